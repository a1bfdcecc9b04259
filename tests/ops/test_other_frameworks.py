"""Weights from PyTorch and Flax layers work unchanged."""

import jax
import numpy as np
import pytest

import jkernels as jk
from tests.plain import assert_trees_close

pytestmark = pytest.mark.host


@pytest.mark.peers
@pytest.mark.parametrize(
    ("op", "kernel", "options"),
    [
        ("conv", (3, 5), {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}),
        ("conv", (4, 4), {"padding": "same", "groups": 2}),
        ("conv", (3, 3), {"padding": 1, "groups": 4}),
        ("conv", (1, 1), {"stride": 2}),
        ("conv_transpose", (4, 4), {"stride": 2, "padding": 1}),
        ("conv_transpose", (3, 2), {"stride": (2, 3), "output_padding": (1, 2), "groups": 2}),
        ("conv_transpose", (3, 3), {"dilation": 3, "output_padding": 2, "padding": 4, "groups": 4}),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_pytorch(op, kernel, options):
    import torch

    torch.manual_seed(0)
    kind = torch.nn.Conv2d if op == "conv" else torch.nn.ConvTranspose2d
    layer, x = kind(4, 8, kernel, **options), torch.randn(2, 4, 7, 9, requires_grad=True)
    y = layer(x)
    dy, operands = torch.randn_like(y), (x, layer.weight, layer.bias)
    expected = [t.detach().numpy() for t in (y, *torch.autograd.grad(y, operands, dy))]

    arrays, options = [t.detach().numpy() for t in operands], options | {"layout": "channels_first"}
    gradients = getattr(jk, f"{op}_backward")(dy.numpy(), *arrays, **options)
    assert_trees_close([getattr(jk, op)(*arrays, **options), *gradients], expected)


@pytest.mark.frameworks
@pytest.mark.parametrize(
    ("kernel", "stride", "padding", "dilation", "groups"),
    [
        ((3, 3), 2, "SAME", 1, 1),
        ((5, 5), 1, "SAME", 1, 8),
        ((2, 3), (2, 1), [(1, 0), (2, 2)], (1, 2), 2),
        ((4,), 1, "CAUSAL", 2, 8),
        ((1, 1, 1), 1, "VALID", 1, 1),
    ],
    ids=str,
)
def test_flax(kernel, stride, padding, dilation, groups):
    from flax import linen

    layer = linen.Conv(
        8,
        kernel,
        stride,
        padding,
        kernel_dilation=dilation,
        feature_group_count=groups,
        bias_init=jax.nn.initializers.normal(1),
    )
    x = np.random.default_rng(0).standard_normal((2, *[7] * len(kernel), 8), np.float32)

    def ours(variables, x):
        w, bias = variables["params"]["kernel"], variables["params"]["bias"]
        return jk.conv(x, w, bias, stride=stride, padding=padding, dilation=dilation, groups=groups)

    def results(f):
        y, pull_back = jax.vjp(f, layer.init(jax.random.key(0), x), x)
        return y, pull_back(np.cos(y))

    assert_trees_close(results(ours), results(layer.apply))


@pytest.mark.peers
@pytest.mark.parametrize("name", ["9/8/3s2", "8/8/3d2", "L20/8/4c", "5:8>16", "8:8>16/3s2g4"])
def test_the_benchmarks_peers_pass_its_check(name):
    from benchmarks import check, layers, with_torch, with_xnnpack

    (layer,) = layers.parse(name, [2])
    training, fused = (check.Work.of(layer, step, "float32") for step in ("training", "fused"))
    assert all(with_torch.measure("cpu", work, 0.001) > 0 for work in (training, fused))
    assert with_xnnpack.measure(fused, 0.001) > 0
