"""Resizing and padding, as `accelerate` finds them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jkernels as jk
from jkernels._rewrite.explain import entries, sites_of
from tests.cases import sweep
from tests.plain import assert_trees_close, loss

pytestmark = pytest.mark.host

_random = np.random.default_rng(0)
X, W = (_random.standard_normal(s, np.float32) for s in ((2, 14, 18, 12), (3, 3, 1, 12)))


def resamplings(f, *args):
    found = entries(f, *args)
    return sum(e.title.startswith("resampling") and e.backend == "cpu" for e in found)


def primitives(f, *args):
    """Of those that make an array of any size."""
    nodes = (site.node for site in sites_of(f, args, {}))
    return {node.name for node in nodes if any(v.users and v.aval.size > 999 for v in node.outputs)}


def check(f, x):
    assert resamplings(jk.accelerate(f), x) == 1
    assert_trees_close(jax.jit(jk.accelerate(f))(x), jax.jit(f)(x))
    expected = jax.jit(jax.grad(loss(f)))(x)
    for step in (jax.grad(loss(jk.accelerate(f))), jk.accelerate(jax.grad(loss(f)))):
        assert_trees_close(jax.jit(step)(x), expected)


def resize(shape, method="linear", **options):
    return functools.partial(jax.image.resize, shape=shape, method=method, **options)


def depthwise(x):
    rank = x.ndim - 2
    w = np.resize(W / 3, (*[3] * rank, 1, x.shape[-1]))
    return jk.depthwise_conv(x, w, implementation="cpu")


RESIZES = {
    "twice": resize((2, 28, 36, 12)),
    "uneven": resize((2, 31, 25, 12)),
    "down": resize((2, 5, 7, 12)),
    "aliased": resize((2, 3, 4, 12), antialias=False),
    "one axis": resize((2, 14, 40, 12), "cubic"),
    "lanczos": resize((2, 20, 20, 12), "lanczos3"),
    "channels-first": resize((2, 14, 27, 30)),
    "volume": resize((2, 21, 9, 17)),
    "vmap": jax.vmap(resize((28, 36, 12))),
    "moved": lambda x: jax.image.scale_and_translate(
        x, (2, 30, 30, 12), (1, 2), *[lax.iota(np.float32, 2) + 1.5] * 2, "linear"
    ),
    "nearest": resize((2, 28, 36, 12), "nearest"),
    "nearest, uneven": resize((2, 49, 41, 12), "nearest"),
    "nearest, channels-first": resize((2, 14, 36, 36), "nearest"),
}


@pytest.mark.parametrize("name", sweep(RESIZES, slice(None, None, 2)))
def test_each_resizing(name):
    def f(x):
        return RESIZES[name](depthwise(jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])))

    check(f, X)
    assert not {"dot_general", "gather"} & primitives(jax.grad(loss(jk.accelerate(f))), X)
    if "nearest" not in name:
        assert "dot_general" not in primitives(jk.accelerate(jax.grad(loss(f))), X)


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap", "symmetric"])
@pytest.mark.parametrize("shape", [(2, 252, 12), X.shape, (2, 7, 2, 18, 12)], ids=str)
def test_each_padding(mode, shape):
    def f(x):
        return depthwise(
            jnp.pad(x, [(0, 0), *[(3, 1), (1, 2), (2, 2)][: x.ndim - 2], (0, 0)], mode)
        )

    x = X.reshape(shape)
    check(f, x)
    assert not {"concatenate", "pad", "split"} & primitives(jax.grad(loss(jk.accelerate(f))), x)


def test_the_gradient_of_padding_is_found_inside():
    def f(x):
        x = jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], "reflect")
        return lax.conv_general_dilated(
            x, W, (1, 1), "VALID", None, None, ("NHWC", "HWIO", "NHWC"), 12
        )

    assert resamplings(jk.accelerate(jax.grad(loss(f))), X) == 2


REPEATS = {
    "repeat": lambda x: x.repeat(2, 1).repeat(3, 2),
    "broadcast": lambda x: jnp.broadcast_to(x[:, :, None, :, None], (2, 14, 2, 18, 2, 12)).reshape(
        2, 28, 36, 12
    ),
    "tile": lambda x: jnp.tile(x, (1, 2, 1, 1)),
    "take": lambda x: jnp.take(x, np.arange(-2, 20) % 18, 2),
    "twice over": lambda x: jnp.concatenate([x, x], 2),
}


@pytest.mark.parametrize("name", REPEATS)
def test_each_repeat(name):
    check(lambda x: depthwise(REPEATS[name](x)), X)


NEAR_MISSES = {
    "mean padding": lambda x: jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], "mean"),
    "odd reflection": lambda x: jnp.pad(
        x, [(0, 0), (1, 1), (0, 0), (0, 0)], "reflect", reflect_type="odd"
    ),
    "another array": lambda x: jnp.concatenate([x[:, -1:], x, 2 * x[:, :1]], 1)[:, 1:],
    "over the pole": lambda x: jnp.concatenate([x[:, :1, ::-1], x], 1),
    "mixed axes": lambda x: x.repeat(2, 1).reshape(2, 14, 36, 12),
    "outside": lambda x: jnp.take(x, np.arange(20), 2, mode="fill", fill_value=3),
    "unknown indices": lambda x: x[:, :, jnp.argsort(jnp.tile(x[0, 0, :, 0], 2)) % 18],
    "unknown scale": lambda x: jax.image.scale_and_translate(
        x, (2, 30, 30, 12), (1, 2), 2 + x[0, 0, 0, :2] / 9, jnp.zeros(2), "linear"
    ),
    "stored matrix": lambda x: jnp.einsum("nhwc,wv->nhvc", x, np.eye(18, 20, dtype=np.float32)),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_keeps_its_values(name):
    def f(x):
        return depthwise(NEAR_MISSES[name](x))

    assert name in ("another array", "mixed axes") or not resamplings(jk.accelerate(f), X)
    for own in (f, jax.grad(loss(f))):
        assert_trees_close(jax.jit(jk.accelerate(own))(X), jax.jit(own)(X))


@pytest.mark.parametrize("name", ["twice", "aliased", "one axis", "channels-first"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_what_is_not_finite_spreads_as_it_does_without(name, value):
    x, f = X.copy(), RESIZES[name]
    x[1, 0, 0, 3] = x[1, 6, 7, 5] = value
    found, expected = jax.jit(jk.accelerate(f))(x), jax.jit(f)(x)
    assert resamplings(jk.accelerate(f), x) == 1
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_nearest_takes_the_pixels_that_jax_does():
    """Some of these fall within rounding of the edge of a pixel."""
    for size, out_size in ((14, 41), (26, 97), (22, 55), (46, 161)):
        x = np.arange(size * 256, dtype=np.float32).reshape(1, size, 256)

        def f(x, out_size=out_size):
            return jax.image.resize(jnp.sqrt(x), (1, out_size, 256), "nearest")

        assert resamplings(jk.accelerate(f), x) == 1
        np.testing.assert_array_equal(jax.jit(jk.accelerate(f))(x), jax.jit(f)(x))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_16_bits(dtype):
    f, x = RESIZES["uneven"], X.astype(dtype)
    found = jax.jit(jk.accelerate(f))(x)
    assert found.dtype == dtype and resamplings(jk.accelerate(f), x) == 1
    errors = (np.abs(np.float32(y) - f(np.float32(x))).mean() for y in (found, jax.jit(f)(x)))
    assert next(errors) <= next(errors)


def test_under_each_transform():
    def f(x):
        return RESIZES["uneven"](jnp.pad(depthwise(x), [(0, 0), (1, 1), (1, 1), (0, 0)], "wrap"))

    xs = np.stack([X, X[::-1]])
    transforms = [
        lambda g: jax.vmap(jax.grad(loss(g)))(xs),
        lambda g: jax.jvp(g, (X,), (xs[1],)),
        lambda g: jax.grad(loss(jax.grad(loss(g))))(X),
        lambda g: jax.linear_transpose(g, X)(g(X)),
        lambda g: jax.grad(loss(jax.checkpoint(g)))(X),
    ]
    for transform in transforms:
        assert_trees_close(
            *(jax.jit(functools.partial(transform, g))() for g in (jk.accelerate(f), f))
        )
