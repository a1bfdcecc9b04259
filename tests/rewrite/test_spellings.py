"""The other ways to write a layer, and what training keeps in a loop."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jkernels as jk
from jkernels._rewrite import explain, moves
from jkernels._rewrite.explain import entries
from tests.plain import assert_trees_close
from tests.rewrite.test_layout import conv as channels_first
from tests.rewrite.test_networks import conv

pytestmark = pytest.mark.host


def normal(*shapes):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape, np.float32) / 4 for shape in shapes]


def gradient(f):
    return jax.grad(lambda *args: jnp.sin(f(*args)).sum() / 8, (0, 1, 2))


def einsum(spec, axis=-1):
    return lambda x, w, b: jnp.moveaxis(
        jnp.moveaxis(jnp.einsum(spec, x, w), axis, -1) + b, -1, axis
    )


def affine(x, w, b):
    return x @ w + b


PRODUCTS = {
    "transposed": (lambda x, w, b: x @ w.T + b, (4, 96, 40), (48, 40), 48),
    "equinox": (jax.vmap(lambda x, w, b: w @ x + b, (0, None, None)), (384, 40), (48, 40), 48),
    "sequence": (lambda x, w, b: w @ x + b[:, None], (40, 384), (48, 40), 48),
    "out_in": (einsum("nti,oi->nto"), (4, 96, 40), (48, 40), 48),
    "into_heads": (einsum("nti,ihd->nthd"), (4, 96, 40), (40, 4, 12), (4, 12)),
    "from_heads": (einsum("nthd,hdo->nto"), (4, 96, 4, 10), (4, 10, 48), 48),
    "channels_first": (einsum("nihw,oi->nohw", 1), (4, 40, 8, 12), (48, 40), 48),
    "six_axes": (affine, (2, 2, 4, 4, 6, 40), (40, 48), 48),
    "ensemble": (jax.vmap(affine), (3, 128, 40), (3, 40, 48), (3, 48)),
    "ensemble_on_one_x": (jax.vmap(affine, (None, 0, 0)), (256, 40), (3, 40, 48), (3, 48)),
    "convolutions": (
        jax.vmap(lambda x, w, b: conv(x, w) + b),
        (3, 2, 8, 8, 16),
        (3, 3, 3, 16, 24),
        (3, 24),
    ),
    "ours_mapped": (
        jax.vmap(lambda x, w, b: jk.conv(x, w) + b),
        (3, 2, 8, 8, 16),
        (3, 3, 3, 16, 24),
        (3, 24),
    ),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_layer_and_its_steps_are_taken(name):
    layer, *shapes = PRODUCTS[name]
    args = normal(*shapes)

    def f(*args):
        return jax.nn.silu(layer(*args))

    fast = jk.accelerate(f)
    (entry,) = entries(fast, *args)
    assert (entry.backend, entry.fused) == ("cpu", ["bias", "silu"])
    assert len(entries(jk.accelerate(gradient(f)), *args)) == 2

    def of_each(x, w, b):
        constant = fast(x, *args[1:])
        return fast(x, w, b), constant, gradient(fast)(x, w, b), jk.accelerate(gradient(f))(x, w, b)

    y, gradients = jax.jit(lambda *args: (f(*args), gradient(f)(*args)))(*args)
    assert_trees_close(jax.jit(of_each)(*args), (y, y, gradients, gradients))


@pytest.mark.parametrize(
    ("f", "shapes"),
    [
        (lambda x, w: jnp.tanh(x @ w.T), [(384, 40), (48, 40)]),
        (lambda x, w: jnp.tanh(conv(x, w.transpose(2, 3, 1, 0))), [(2, 9, 9, 16), (24, 16, 3, 3)]),
        (lambda x, w: conv(x, w[0])[:, 0, 0] @ w[1, 0, 0].T, [(1, 9, 9, 16), (2, 3, 3, 16, 16)]),
        (lambda x, w: conv(x, w[0])[:, 0, 0] @ w[1, 0, 0].T, [(3, 9, 9, 16), (2, 3, 3, 16, 16)]),
    ],
    ids=["dense", "convolution", "one_row_on_xla", "rows_on_xla"],
)
def test_weights_are_not_transposed(f, shapes):
    args = normal(*shapes)
    nodes = [site.node for site in explain.sites_of(jk.accelerate(f), (*args,), {})]
    assert all(node.name != "transpose" or moves.is_reshape(node) for node in nodes)
    steps = (
        jax.grad(lambda *a, f=own: jnp.sin(f(*a)).sum(), (0, 1)) for own in (jk.accelerate(f), f)
    )
    assert_trees_close(*(jax.jit(step)(*args) for step in steps))


def test_attention_is_no_layer():
    def f(q, k):
        return jnp.einsum("hqd,hkd->hqk", jnp.tanh(q), jnp.tanh(k)) / 8

    assert "attention" in jk.explain(jk.accelerate(f), *normal((4, 96, 32), (4, 96, 32)))


def test_a_normalisation_with_no_convolution_does_not_cancel():
    def f(x):
        mean = x.mean(-1, keepdims=True)
        return (x - mean) * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) - mean**2 + 1e-6)

    x = np.float32(100 + normal((64, 96))[0] / 5)
    wide = np.float64(x)
    expected = (wide - wide.mean(-1, keepdims=True)) / np.sqrt(wide.var(-1, keepdims=True) + 1e-6)
    # A float32 mean of 100 is itself rounded by up to 4e-6, which is 8e-5 of the deviation.
    np.testing.assert_allclose(jax.jit(jk.accelerate(f))(x), expected, rtol=0, atol=3e-4)


def test_a_complex_convolution_is_four_real_ones():
    a, b, c, d = (np.round(8 * own) for own in normal(4096, 4096, 65, 65))
    x, w, f = a + 1j * b, c + 1j * d, functools.partial(jnp.convolve, mode="same")
    assert [entry.backend for entry in entries(jk.accelerate(f), x, w)] == ["cpu"] * 4
    np.testing.assert_array_equal(jk.accelerate(f)(x, w), np.convolve(np.complex128(x), w, "same"))
    steps = (
        jax.grad(lambda *a, f=own: abs(f(*a) + 0.5).mean(), (0, 1)) for own in (jk.accelerate(f), f)
    )
    for found, expected in zip(*(jax.jit(step)(x, w) for step in steps), strict=True):
        assert_trees_close((found.real, found.imag), (expected.real, expected.imag))


def unbatched(x, w):
    return conv(x[None], w)[0]


BODIES = {
    "unbatched": (lambda x, w: unbatched(jax.nn.relu(unbatched(x, w)), w), (1, 1, 32, 32)),
    "clamp_last": (lambda x, w: jax.nn.relu(unbatched(x, w)), (3, 3, 32, 32)),
    "dense": (lambda x, w: jax.nn.relu(x @ w) @ w.T, (32, 32)),
    "channels_first": (
        lambda x, w: channels_first(jax.nn.relu(channels_first(x[None], w)), w)[0],
        (32, 32, 3, 3),
    ),
}


@pytest.mark.parametrize("is_carried", [True, False])
@pytest.mark.parametrize("name", BODIES)
def test_a_scan_keeps_no_more_than_plain_jax(name, is_carried):
    body, shape = BODIES[name]
    layers, (xs, w) = jax.vmap(body, (0, None)), normal((16, 2, 32, 32, 32), shape)

    def f(w, xs):
        if is_carried:
            return lax.scan(lambda x, _: (layers(x, w), None), xs[0], length=len(xs))[0].sum()
        return lax.scan(lambda _, x: (None, layers(x, w).sum()), None, xs)[1].sum()

    def stacked(f):
        """The bytes that the forward loop makes."""
        eqns = jax.make_jaxpr(lambda *args: jax.vjp(f, *args))(w, xs).eqns
        (loop,) = (eqn for eqn in eqns if eqn.primitive.name == "scan")
        return sum(var.aval.size * var.aval.dtype.itemsize for var in loop.outvars)

    assert entries(jk.accelerate(f), w, xs)
    assert stacked(jk.accelerate(f)) <= stacked(f)
