"""Arguments as people type them, and the errors for those that cannot work."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jkernels as jk
from tests.cases import Case, assert_close

X, W, BIAS, _ = Case((2, 6, 7, 8), (3, 3)).draw()


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ({"stride": [2, 1]}, {"stride": (2, 1)}),
        ({"stride": np.int64(2)}, {"stride": (2, 2)}),
        ({"stride": np.array([2])}, {"stride": (2, 2)}),
        ({"dilation": np.array([1, 2], np.uint8)}, {"dilation": (1, 2)}),
        ({"padding": "same"}, {"padding": 1}),
        ({"padding": "Causal", "dilation": 2}, {"padding": ((4, 0), (4, 0)), "dilation": 2}),
        ({"padding": "SAME", "stride": 2}, {"padding": ((0, 1), (1, 1)), "stride": 2}),
        ({"padding": "same_lower", "stride": 2}, {"padding": ((1, 0), (1, 1)), "stride": 2}),
        ({"padding": [2]}, {"padding": ((2, 2), (2, 2))}),
        ({"padding": (1, 2)}, {"padding": ((1, 1), (2, 2))}),
        ({"padding": [1, [0, np.int32(2)]]}, {"padding": ((1, 1), (0, 2))}),
        ({"padding": np.array([[1, 0], [-1, 2]])}, {"padding": ((1, 0), (-1, 2))}),
        ({"activation": "Swish", "layout": "CHANNELS_LAST"}, {"activation": "silu"}),
        ({"activation": "ReLU6", "implementation": "XLA"}, {"clamp": (0, 6)}),
        ({"clamp": [np.float32(0.5), None]}, {"clamp": (0.5, None)}),
        ({"clamp": np.array([-np.inf, 1])}, {"clamp": (None, 1)}),
        ({"clamp": (jnp.bfloat16.dtype.type(0), np.int8(2))}, {"clamp": (0, 2)}),
        ({"clamp": (None, None)}, {}),
    ],
    ids=str,
)
def test_spellings(typed, meant):
    expected = jk.reference.depthwise_conv(X, W, BIAS, **meant)
    assert_close(jk.depthwise_conv(X, W, BIAS, **typed), expected)
    np.testing.assert_array_equal(jk.reference.depthwise_conv(X, W, BIAS, **typed), expected)


@pytest.mark.parametrize("padding", [(2, 0), [(2, 0)], np.array([2, 0])], ids=str)
def test_with_one_axis_a_bare_pair_is_low_and_high(padding):
    y = jk.depthwise_conv([[[1.0], [2.0], [3.0]]], [[[100.0]], [[10.0]], [[1.0]]], padding=padding)
    assert y.ravel().tolist() == [1, 12, 123]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_integer_x_takes_the_type_of_w(dtype):
    x, w = (X * 3).astype(np.int8), W.astype(jnp.dtype(dtype))
    y = jk.depthwise_conv(x, w, [1] * 8)
    assert y.dtype == jk.depthwise_conv_backward(y, x, w)[0].dtype == dtype
    assert_close(y, jk.reference.depthwise_conv(x, w, [1] * 8))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": X[0, 0]}, ValueError, r"x must be \(batch, \*spatial, channels\).*\(7, 8\)"),
        ({"x": X[..., :0]}, ValueError, "x must have at least one channel"),
        ({"x": None}, TypeError, "x must be an array; got NoneType"),
        ({"x": X.astype(np.complex64)}, TypeError, "x must be float32.*got complex64"),
        ({"x": X.astype(np.int32), "w": W.astype(np.int32)}, TypeError, "x or w must have a float"),
        ({"w": W[..., :7]}, ValueError, r"w must have shape \(K1, K2, 1, O\).*8.*\(3, 3, 1, 7\)"),
        ({"w": W[:, :, 0]}, ValueError, r"w must have shape.*got \(3, 3, 8\)"),
        ({"w": W.reshape(3, 3, 8, 1)}, ValueError, r"w must have shape.*got \(3, 3, 8, 1\)"),
        ({"w": W[:0]}, ValueError, "w must have shape"),
        ({"layout": "channels_first"}, ValueError, "would fit layout='channels_last'"),
        (
            {"x": X.transpose(0, 3, 1, 2), "w": W.transpose(3, 2, 0, 1)},
            ValueError,
            "would fit layout='channels_first'",
        ),
        ({"bias": BIAS[:7]}, ValueError, r"bias must have shape \(8,\).*got \(7,\)"),
        ({"dilation": 3}, ValueError, "kernel is larger than the padded input on spatial axis 0"),
        ({"padding": -3}, ValueError, r"size 6, or 0 with padding \(-3, -3\)"),
        ({"stride": 0}, ValueError, "stride must be at least 1; got 0"),
        ({"stride": 1.5}, TypeError, "stride takes integers; got 1.5"),
        ({"stride": True}, TypeError, "stride takes integers; got True"),
        (
            {"dilation": (1, 1, 1)},
            ValueError,
            "dilation must be one integer, or one for each of the 2",
        ),
        ({"padding": "full"}, ValueError, "padding must be one of 'VALID'.*got 'full'"),
        ({"padding": None}, TypeError, "padding takes integers; got None"),
        ({"padding": (1, 1, 1, 1)}, ValueError, r"padding must be.*got \(1, 1, 1, 1\)"),
        ({"padding": [(1, 2, 3), 1]}, ValueError, "padding must be"),
        ({"layout": "NHWC"}, ValueError, "layout must be one of 'channels_last'.*got 'NHWC'"),
        ({"activation": "mish"}, ValueError, "activation must be one of 'relu'.*got 'mish'"),
        ({"activation": jax.nn.relu}, TypeError, "activation must be one of"),
        ({"clamp": 6}, TypeError, r"clamp must be a pair \(low, high\).*got 6"),
        ({"clamp": (6, 0)}, ValueError, "clamp needs low <= high"),
        ({"clamp": (np.nan, 0)}, ValueError, "no NaN"),
        ({"clamp": ("0", 6)}, TypeError, "clamp takes numbers"),
        ({"implementation": "cudnn"}, ValueError, "implementation must be one of 'xla'"),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
def test_errors_come_at_trace_time(change, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: jk.depthwise_conv(**{"x": X, "w": W, "bias": BIAS} | change))


@pytest.mark.parametrize("name", ["stride", "padding", "clamp"])
def test_a_traced_option(name):
    with pytest.raises(TypeError, match=f"{name} must be known at trace time"):
        jax.jit(lambda value: jk.depthwise_conv(X, W, **{name: value}))((1, 1))


def test_a_cotangent_of_the_wrong_shape():
    with pytest.raises(ValueError, match=r"dy must have the output's shape, \(2, 4, 5, 8\)"):
        jk.depthwise_conv_backward(X, X, W)
