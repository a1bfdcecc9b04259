"""What holds for every op: it runs under jit and outside it, traces once, and names mistakes."""

import functools

import chex
import jax
import numpy as np
import pytest

import jkernels as jk
from tests.cases import assert_close


def ones(*shape):
    return np.ones(shape, np.float32)


def ramp(*shape):
    return np.linspace(-1, 1, np.prod(shape), dtype=np.float32).reshape(shape)


X, SEQUENCE = ramp(2, 5, 6, 4), ramp(2, 5, 4)
CALLS = {
    "conv": (
        (X, ramp(3, 3, 2, 6), ramp(6)),
        {"groups": 2, "stride": [2, 1], "precision": "highest"},
    ),
    "depthwise_conv": ((X, ramp(3, 3, 1, 4)), {"padding": "same", "activation": "gelu"}),
    "pointwise_conv": ((X, ramp(4, 3)), {"precision": "highest"}),
    "conv_transpose": ((X, ramp(3, 3, 2, 4), ramp(2)), {"stride": 2, "precision": "highest"}),
    "causal_conv1d": (
        (SEQUENCE, ramp(3, 4)),
        {"state": ramp(2, 2, 4), "segment_ids": np.arange(10).reshape(2, 5) // 3},
    ),
    "add": ((X, ramp(4), ramp(6, 1)), {}),
    "add_cyclic": ((X, ramp(7)), {}),
    "multiply": ((X, ramp(6, 1)), {}),
}


def forward_and_backward(module, op, *args):
    options = CALLS[op][1]
    y = getattr(module, op)(*args, **options)
    return y, getattr(module, f"{op}_backward")(y, *args, **options)


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    def test_each_op_and_its_backward(self):
        for op, (args, _) in CALLS.items():
            actual = self.variant(functools.partial(forward_and_backward, jk, op))(*args)
            jax.tree.map(assert_close, actual, forward_and_backward(jk.reference, op, *args))


@pytest.mark.parametrize("op", CALLS)
def test_jit_traces_once(op):
    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(n=1)
    def run(*args):
        return forward_and_backward(jk, op, *args)

    first, *rest = CALLS[op][0]
    assert not np.array_equal(run(first, *rest)[0], run(2 * first, *rest)[0])


@pytest.mark.parametrize("op", CALLS)
def test_a_call_outside_jit_does_not_retrace(op):
    first, *rest = CALLS[op][0]
    forward_and_backward(jk, op, first, *rest)
    with jax.no_tracing():
        found = forward_and_backward(jk, op, 2 * first, *rest)
    jax.tree.map(assert_close, found, forward_and_backward(jk.reference, op, 2 * first, *rest))


@pytest.mark.parametrize("op", [op for op in CALLS if "conv" in op])
def test_strict_promotion_settings(op):
    x, *rest = CALLS[op][0]
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        found = forward_and_backward(jk, op, x, *rest)
    jax.tree.map(assert_close, found, forward_and_backward(jk.reference, op, x, *rest))


def test_the_reference_has_every_op():
    others = {"accelerate", "conv_general_dilated", "explain", "reference", "testing"}
    others |= {"autotune", "Tuning"}
    assert set(jk.__all__) - set(jk.reference.__all__) == others


W, FIRST = ones(3, 3, 4, 8), X.transpose(0, 3, 1, 2)


@pytest.mark.parametrize(
    ("op", "args", "options", "message"),
    [
        ("conv", (X, ones(3, 3, 7, 8)), {}, r"w must have shape \(K1, K2, 4, O\).*\(3, 3, 7, 8\)"),
        ("conv", (X, ones(3, 3, 2, 8)), {}, "or pass groups=2"),
        ("conv", (X, ones(3, 3, 2, 5)), {"groups": 2}, "O is a multiple of groups=2"),
        ("conv", (X, W), {"groups": 3}, "groups must divide the 4 channels.*got 3"),
        ("conv", (X, W), {"groups": 0}, "groups must be at least 1"),
        ("conv", (FIRST, ones(8, 4, 3, 3)), {}, "would fit layout='channels_first'"),
        ("conv", (X, W, ones(7)), {}, r"bias must have shape \(8,\)"),
        ("conv", (X, W), {"precision": "best"}, "precision must be one of 'default'.*got 'best'"),
        ("conv", (X, W), {"precision": ["high"] * 3}, "precision must be one value, or a pair"),
        ("conv_backward", (X, X, W), {"strides": 2}, "no option 'strides'; it takes stride,"),
        ("conv_backward", (None, X, W), {}, "dy must be an array"),
        ("depthwise_conv_backward", (X, X, W), {"groups": 4}, "no option 'groups'"),
        ("pointwise_conv", (X, W), {}, r"w must have shape \(4, O\) or \(1, 1, 4, O\)"),
        ("pointwise_conv", (FIRST, ones(8, 4)), {}, "would fit layout='channels_first'"),
        ("conv_transpose", (X, W), {}, r"\(K1, K2, output channels / groups, 4\)"),
        ("conv_transpose", (X, ones(3, 3, 8, 4), ones(4)), {}, r"bias must have shape \(8,\)"),
        ("conv_transpose", (X, ones(3, 3, 8, 4)), {"output_padding": 1}, "less than the stride"),
        ("conv_transpose", (X, ones(3, 3, 8, 4)), {"output_padding": -1}, "at least 0"),
        ("conv_transpose", (X, ones(3, 3, 8, 4)), {"padding": 4}, "leaves no output"),
        (
            "conv_transpose",
            (X, ones(3, 3, 8, 4)),
            {"output_padding": 1, "stride": 2, "padding": "same"},
            "output_padding must be 0 with padding='same'",
        ),
        ("causal_conv1d", (ones(2, 4), ones(3, 4)), {}, "One token is a sequence of length 1"),
        ("causal_conv1d", (SEQUENCE, ones(3, 7)), {}, r"w must have shape \(K, 4\)"),
        ("causal_conv1d", (SEQUENCE, ones(5, 3)), {}, "would fit layout='channels_first'"),
        (
            "causal_conv1d",
            (SEQUENCE, ones(3, 4)),
            {"state": ones(2, 3, 4)},
            r"state must have shape \(2, 2, 4\)",
        ),
        (
            "causal_conv1d",
            (SEQUENCE, ones(3, 4)),
            {"segment_ids": [0] * 5},
            r"segment_ids must have shape \(2, 5\)",
        ),
        ("causal_conv1d", (SEQUENCE, ones(3, 4)), {"segment_ids": ones(2, 5)}, "must be integers"),
        (
            "causal_conv1d_backward",
            (X, SEQUENCE, ones(3, 4)),
            {},
            "dy must have the output's shape",
        ),
        ("add", (), {}, "at least one array"),
        ("add", (X, "1"), {}, "operand 1 must be an array"),
        ("add", (X, ones(4), ones(3)), {}, r"do not broadcast: \(2, 5, 6, 4\), \(4,\), \(3,\)"),
        ("add_cyclic", (X, ones(0)), {}, "b must have at least one element"),
        ("multiply", (X, None), {}, "b must be an array"),
        ("multiply_backward", (ones(4), X, ones(4)), {}, "dy must have the output's shape"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors(op, args, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jax.eval_shape(lambda: getattr(jk, op)(*args, **options))
