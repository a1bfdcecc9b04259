"""On a GPU or a TPU, a default is plain JAX's program, unless it was timed on such a card."""

import collections
import dataclasses
import functools
import re

import jax
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from tests.backends import accelerators as own
from tests.cases import sweep

pytestmark = [
    pytest.mark.host,
    pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs JAX 0.11.2"),
]

TPU, A100, H100 = ("TPU v5p", "tpu"), ("NVIDIA A100", "cuda"), ("NVIDIA H100", "cuda")
LAX_LAYERS = [layer for layer in own.LAYERS if layer.op != "causal_conv1d"]


def lowered(function, program, device, count):
    kind, platform = device
    named = AbstractDevice(kind, None, platform)
    mesh = AbstractMesh((count,), ("data",), (AxisType.Auto,), abstract_device=named)
    traced = jax.jit(functools.partial(function)).trace(*program.types(mesh))
    return traced.lower(lowering_platforms=(platform,)).as_text().partition("\n")[2]


def products(text):
    """Each convolution and matrix product, with its attributes and its arrays' types."""
    found = re.findall(r"stablehlo\.(?:convolution|dot_general|custom_call).*", text)
    return collections.Counter(re.sub(r"%[\w#]+", "", line) for line in found)


@pytest.mark.parametrize("count", sweep([2, 1], slice(1)))
@pytest.mark.parametrize("program", [*own.LAYERS, *sweep(own.NETWORKS, slice(0))], ids=str)
def test_accelerate_changes_nothing_on_a_tpu(program, count):
    expected = lowered(program.step("plain"), program, TPU, count)
    for way in own.WAYS[1:]:
        assert lowered(program.step(way), program, TPU, count) == expected


@pytest.mark.parametrize(("device", "count"), [(TPU, 1), (A100, 2)], ids=str)
@pytest.mark.parametrize("layer", LAX_LAYERS, ids=str)
def test_an_op_has_plain_jax_s_products(layer, device, count):
    ours, plain = (lowered(layer.step(way), layer, device, count) for way in ("directly", "plain"))
    found, expected = products(ours), products(plain)
    if layer.op in ("pointwise_conv", "conv_transpose"):  # Their axes are arranged otherwise.
        found, expected = (
            sorted(re.findall(r"^\S+?\b(?=[ (])|b?f\d\d", line) for line in p)
            for p in (found, expected)
        )
    assert found == expected
    assert "stablehlo.while" not in ours


@pytest.mark.parametrize(
    ("layer", "was_timed"),
    [
        (own.ATROUS, True),
        (own.Layer(own.SEQUENCE, (4,)), True),
        (dataclasses.replace(own.ATROUS, dtype="float32"), False),
        (dataclasses.replace(own.ATROUS, multiplier=2), False),
        (own.CONFORMER, False),
        (own.MOBILENET, False),
        (own.Layer(own.PLANE, (31, 31)), False),
    ],
    ids=str,
)
def test_shifted_slices_replace_lax_only_where_they_were_timed(layer, was_timed):
    for way in own.WAYS:
        assert bool(products(lowered(layer.step(way), layer, H100, 1))) != was_timed
        assert len(products(lowered(layer.step(way), layer, A100, 1))) == 3
