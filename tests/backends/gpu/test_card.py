"""What only a real card can show. Needs --gpu."""

import numpy as np
import pytest

import jkernels as jk
from benchmarks import layers
from tests.backends.cpu.cases import LARGE
from tests.backends.gpu.cases import FIRST, FORCED, SEQUENCES
from tests.backends.hardware import check_model_layer, check_sequences
from tests.cases import GENERAL, Case, check, random_cases
from tests.kernels import backends
from tests.plain import W, X
from tests.sequences import random_sequences

pytestmark = pytest.mark.card


def test_the_kernel_is_the_default():
    assert backends(jk.depthwise_conv, X, W) == ["mosaic_gpu"]


@pytest.mark.parametrize("name", FORCED)
def test_each_path(name):
    FORCED[name].check()


@pytest.mark.parametrize("case", SEQUENCES + random_sequences(3, 20), ids=str)
def test_sequences(case):
    check_sequences(case, "mosaic_gpu")


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(
    "case",
    [
        *(case for case in LARGE if case.op == "depthwise_conv"),
        *(case for case in GENERAL if np.max(case.stride) <= 8),
        *random_cases(5, 20, general=True),
        *(Case((8, 1001, channels), (4,)) for channels in (32, 64, 128)),
        Case((3, 1, 9, 8), (1, 3), padding=1),
    ],
    ids=str,
)
def test_other_sizes(case, dtype):
    check(case.but(dtype=dtype), "mosaic_gpu")


@pytest.mark.parametrize(
    ("layer", "layout"),
    [
        *((layer, "channels_last") for layer in layers.parse("pointwise", [20])),
        *((layer, "channels_last") for layer in layers.parse("all", [20])),
        *((layer, FIRST) for layer in layers.parse("all", [20])[::3]),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_model_layers_are_right_and_deterministic(layer, layout):
    check_model_layer(layer, layout, "mosaic_gpu")
