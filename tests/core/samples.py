"""The functions that the saved programs in saved/ hold. They must not change.

Each program was exported on JAX 0.10.2, with every op forced onto a kernel. The file's name gives
the version of the calls' attributes, the function, and the instruction set.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def _numbers(*shape):
    """Irregular, and the same in any release of NumPy."""
    count = np.prod(shape)
    return np.float32(np.sin(np.arange(count) ** 2 * 0.37 + count).reshape(shape))


def _weights(taps, inputs, outputs):
    return _numbers(taps, taps, inputs, outputs) / np.float32(taps * inputs**0.5)


def _conv(x, w, stride=1, layout="NHWC"):
    channels = x.shape[layout.index("C")]
    numbers = layout, "HWIO" if layout == "NHWC" else "OIHW", layout
    groups = channels // w.shape[numbers[1].index("I")]
    return lax.conv_general_dilated(x, w, (stride,) * 2, "SAME", None, None, numbers, groups)


def _unit(x, taps, inputs, outputs, stride=1):
    z = _conv(x, _weights(taps, inputs, outputs).astype(x.dtype), stride)
    rows = _numbers(3, outputs)
    return ((z - rows[0]) / (2 + rows[1]) + rows[2]).astype(x.dtype)


def _normalised(x, axes):
    centred = x - x.mean(axes, keepdims=True)
    return centred * lax.rsqrt((centred**2).mean(axes, keepdims=True) + 1e-5)


def _max_pool(x):
    return lax.reduce_window(x, -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")


def _inverted_residual(x):
    y = jax.nn.relu6(_unit(jax.nn.relu6(_unit(x, 1, 16, 80)), 3, 1, 80))
    return x + _unit(y, 1, 80, 16)


def inference(x):
    """Packed weights, each kind of block, pooling and a layer normalisation."""
    x = _inverted_residual(_max_pool(jax.nn.relu(_unit(x, 3, 3, 16))))
    y = jax.nn.silu(_unit(jax.nn.silu(_unit(x, 1, 16, 72)), 3, 1, 72))
    x = _unit(y * jax.nn.sigmoid(y.mean((1, 2), keepdims=True)), 1, 72, 16)
    hidden = jax.nn.gelu(_normalised(x, -1) @ _weights(1, 16, 64)[0, 0])
    x = x + hidden @ _weights(1, 64, 16)[0, 0]
    return _unit(x + jax.nn.relu(_unit(x, 3, 16, 16)), 3, 16, 8, stride=2)


def casts(x):
    """A block that rounds what passes between its layers."""
    return _inverted_residual(x.astype(jnp.bfloat16)).astype(jnp.float32)


def pairs(x):
    """bfloat16 on a dot product: weights that are prepared in pairs, and attention."""
    y = _unit(_inverted_residual(x.astype(jnp.bfloat16)), 2, 16, 32).reshape(2, -1, 2, 16) / 2
    return jax.nn.dot_product_attention(y, y, y).astype(jnp.float32)


def _with_gradients(f, *args):
    y, pull_back = jax.vjp(f, *args)
    return y, pull_back(_numbers(*y.shape))


def training(x, ws):
    """Channels-last, with a batch normalisation and both kinds of pooling."""

    def network(x, ws):
        x = jax.nn.silu(_normalised(_conv(x, ws[0]), (0, 1, 2)) * ws[3][0] + ws[3][1])
        x = _max_pool(jnp.tanh(_conv(x, ws[1]) + ws[3][0]))
        x = lax.reduce_window(x, 0.0, lax.add, (1, 2, 2, 1), (1, 1, 1, 1), "SAME")
        return _normalised(_conv(x, ws[2]), -1)

    return _with_gradients(network, x, ws)


def weights_first(x, ws):
    """A channels-first network, which runs channels-last on its own weights."""

    def network(x, ws):
        for w in ws:
            x = jnp.tanh(_conv(x, w, layout="NCHW"))
        return x

    return _with_gradients(network, x, ws)


def branches(x, ws):
    """Sources of each kind, resampling, an embedding and attention."""

    def network(x, ws):
        rows, wide = _numbers(2, 32), jnp.concatenate([x, jnp.sin(x)], -1)
        y = _conv(jax.nn.silu(wide * rows[0] + rows[1]), ws[0], 2) + x[:, :1, :1]
        y = jnp.concatenate([x[..., 4:], jax.image.resize(y, x.shape, "nearest")], -1)
        y = _conv(jnp.pad(_normalised(y, (1, 2)), [(0, 0), (1, 1), (0, 2), (0, 0)], "wrap"), ws[1])
        q = jax.image.resize(y, (2, 9, 8, 16), "linear").reshape(2, -1, 2, 8)
        return jax.nn.dot_product_attention(q, jnp.cos(q), q, is_causal=True)

    return _with_gradients(network, x, ws)


def integers(x):
    """A zero point, both kernels and each type of result. No step rounds."""

    w, numbers = np.int8(127 * _numbers(3, 3, 16, 16)), ("NHWC", "HWIO", "NHWC")

    def conv(x, w, **options):
        options |= {"dimension_numbers": numbers, "feature_group_count": 16 // w.shape[2]}
        return lax.conv_general_dilated(
            x, w, (1, 1), [(1, 1)] * 2, preferred_element_type=np.int32, **options
        )

    sums = conv(x, w) - conv(jnp.full_like(x, -9), w)
    x = jnp.round(jax.nn.relu(sums * np.float32(2**-8)) / 4 + 3).astype(np.int8)
    return conv(x, w[:, :, :1]) * np.float32(2**-12), conv(x, w, lhs_dilation=(2, 2))


def rounded(levels, x, w):
    """Integers by Winograd, and float32 weights that a layer rounds. Every sum is exact."""
    numbers, whole = ("NHWC", "HWIO", "NHWC"), jnp.round(127 * w).astype(np.int8)
    options = {"dimension_numbers": numbers, "preferred_element_type": np.int32}
    sums = lax.conv_general_dilated(levels, whole, (1, 1), "SAME", **options)
    y = _conv(x.astype(jnp.bfloat16), (jnp.sign(w) * 1.001).astype(jnp.bfloat16), 2)
    return sums, y.astype(np.float32)


def each_kernel(xs, ws):
    """Lone layers. Each is on another kernel."""
    layouts = ["NCHW"] * 6 + ["NHWC"] * 3
    return [
        _with_gradients(lambda x, w, own=own: jnp.tanh(_conv(x, w, layout=own)), x, w)
        for x, w, own in zip(xs, ws, layouts, strict=True)
    ]


def _first(taps, inputs, outputs):
    return _weights(taps, inputs, outputs).transpose(3, 2, 0, 1)


ARGUMENTS = {
    inference: [_numbers(2, 36, 32, 3)],
    casts: [_numbers(2, 9, 8, 16)],
    pairs: [_numbers(2, 9, 8, 16)],
    training: [
        _numbers(2, 24, 24, 16),
        [_weights(3, 16, 16), _weights(3, 1, 16), _weights(1, 16, 24), _numbers(2, 16)],
    ],
    weights_first: [_numbers(2, 32, 20, 20), [_first(taps, 32, 32) for taps in (3, 1, 2, 3)]],
    branches: [_numbers(2, 12, 14, 16), [_weights(3, 32, 16), _weights(3, 28, 16)]],
    integers: [np.int8(127 * _numbers(2, 7, 6, 16))],
    rounded: [
        np.int8(127 * _numbers(2, 24, 24, 64)),
        np.sign(_numbers(2, 9, 8, 64)),
        _numbers(3, 3, 64, 64),
    ],
    each_kernel: [
        [*[_numbers(2, 6, 9, 10)] * 6, *[_numbers(2, 9, 10, 6)] * 2, _numbers(2, 1, 90, 1)],
        [
            *[_first(3, 1, 6)] * 3,
            *[_first(3, 6, 5)] * 3,
            _weights(1, 6, 20),
            _weights(2, 6, 2),
            _numbers(1, 17, 1, 1) / 4,
        ],
    ],
}
