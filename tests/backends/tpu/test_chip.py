"""What only a real TPU can show. Needs --tpu."""

import math

import jax
import pytest

import jkernels as jk
from benchmarks import layers
from jkernels._backends.tpu.convolution import MAX_TAPS
from tests.backends.hardware import check_model_layer, check_sequences
from tests.backends.tpu.cases import FORCED, SEQUENCES, odd_cases, own_candidate
from tests.cases import SHARED, check
from tests.kernels import backends
from tests.plain import W, X
from tests.sequences import random_sequences

pytestmark = pytest.mark.chip


def test_xla_is_the_default():
    assert jax.default_backend() == "tpu"
    assert backends(jk.depthwise_conv, X, W) == ["xla"]


@pytest.mark.parametrize("case", SHARED, ids=str)
def test_shared_cases_through_xla(case):
    check(case, "xla")


@pytest.mark.parametrize("name", FORCED)
def test_each_path(name):
    FORCED[name].check()


@pytest.mark.parametrize("case", SEQUENCES + random_sequences(3, 20), ids=str)
def test_sequences(case):
    check_sequences(case.but(layout="channels_last", multiplier=1), "mosaic_tpu")


@pytest.mark.parametrize(
    "case", [case for case in odd_cases(0, 120) if math.prod(case.shape) < 2**23], ids=str
)
def test_other_sizes(case):
    if reason := own_candidate(case.problem("tpu")).unsupported:
        pytest.skip(reason)
    check(case, "mosaic_tpu")


@pytest.mark.parametrize(
    "layer",
    [
        layer
        for suite in ("all", "pointwise")
        for layer in layers.parse(suite, [5])
        if layer.rank < 3 and math.prod(layer.kernel) <= MAX_TAPS
    ],
    ids=lambda layer: layer.name,
)
def test_model_layers_are_right_and_deterministic(layer):
    check_model_layer(layer, "channels_last", "mosaic_tpu")
