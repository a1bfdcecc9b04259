"""One small layer, written with jkernels and with lax, for the tests of transforms."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jkernels as jk
from jkernels._core import activations

_random = np.random.default_rng(0)
X, XS, W, WS, BIAS = (
    (scale * _random.standard_normal(shape)).astype(np.float32)
    for scale, shape in (
        (1, (2, 5, 6, 16)),
        (1, (4, 2, 5, 6, 16)),
        (0.4, (3, 3, 1, 16)),
        (0.4, (4, 3, 3, 1, 16)),
        (1, 16),
    )
)


def ours(activation, implementation):
    return functools.partial(
        jk.depthwise_conv, padding="SAME", activation=activation, implementation=implementation
    )


def plain(activation):
    def layer(x, w, bias):
        z = lax.conv_general_dilated(
            x,
            w,
            (1, 1),
            "SAME",
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=x.shape[-1],
            precision="highest",
        )
        z = z if bias is None else z + bias
        return activations.plain(activation)(z) if activation else z

    return layer


def loss(f):
    return lambda *args: jnp.sum(jnp.sin(f(*args)))


def gradient(f):
    return jax.grad(loss(f), (0, 1, 2))


def assert_trees_close(actual, expected):
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (e.shape, e.dtype)
        np.testing.assert_allclose(a, e, rtol=0, atol=3e-5 * np.abs(np.asarray(e)).max(initial=1))
