"""The program's arithmetic is the user's: what is exact stays so, and no step is merged."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jkernels as jk
from jkernels._rewrite.explain import entries
from tests import structured
from tests.kernels import backends, epilogues
from tests.rewrite.programs import arguments, conv

pytestmark = pytest.mark.host

SHAPE = (2, 32, 32, 32)
X, W, ROWS = arguments(0, SHAPE)
WHOLE_X, WHOLE_W = np.round(4 * X), np.round(40 * W)


def both(f, *args):
    """Accelerated, with the arrays as arguments and as constants; and last, step by step."""
    assert set(backends(jk.accelerate(f), *args)) == {"cpu"}
    constant = jk.accelerate(lambda x: f(x, *args[1:]))
    return jax.device_get((jax.jit(jk.accelerate(f))(*args), jax.jit(constant)(args[0]), f(*args)))


def assert_identical(f, *args):
    *found, expected = both(f, *args)
    for own in found:
        jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), own, expected)


def test_a_blank_background_adds_nothing_to_a_bias_s_gradient():
    def loss(biases, x):
        for bias in biases:
            x = jax.nn.relu(conv(x, W) + bias)
        return x.sum()

    biases, x = np.zeros((2, 32), np.float32), arguments(1, SHAPE, "zero_background")[0]
    expected = jax.grad(loss)(biases, x)
    for step in jax.grad(jk.accelerate(loss)), jk.accelerate(jax.grad(loss)):
        assert "winograd" in jk.explain(step, biases, x)
        np.testing.assert_allclose(jax.jit(step)(biases, x), expected, rtol=1e-4)


@pytest.mark.parametrize("fill", [-1e9, 1e20])
def test_a_fill_value_reaches_only_its_own_windows(fill):
    x = X.copy()
    x[0, 13, 14, 5] = fill
    expected, magnitude = (
        jk.reference.conv(*own, padding="SAME") for own in ((x, W), (abs(x), abs(W)))
    )
    for y in both(conv, x, W)[:2]:
        structured.assert_within(y, expected, magnitude)


def test_counts_and_signs_of_whole_numbers():
    assert_identical(lambda x, w: conv(x, w).astype(int), np.float32(X > 0), np.float32(W > 0))
    assert_identical(lambda x, w: conv(x, w) >= 0, np.sign(X), np.sign(W))


def test_no_later_input_gets_a_gradient_under_pixelcnn_s_mask():
    def pixel(x, w):
        return conv(x, w * ~structured.later_taps(w.shape))[0, 13, 14].sum()

    for step in jax.grad(jk.accelerate(pixel)), jk.accelerate(jax.grad(pixel)):
        reached = np.argwhere(np.any(jax.jit(step)(X, W)[0], -1))
        assert reached.tolist() == [[12, 13], [12, 14], [12, 15], [13, 13]]


def test_a_cast_of_the_weights():
    def f(x, w):
        return conv(x, w.astype(x.dtype))

    x = np.full((1, 8, 8, 2), 1024, jnp.bfloat16)
    for y in both(f, x, np.float32([1.0003, -1]).reshape(1, 1, 2, 1)):
        np.testing.assert_array_equal(y, np.zeros((1, 8, 8, 1)))


CASTING = {
    "dense": (lambda x, w: conv(x, w.astype(x.dtype)), np.s_[:], 1),
    "product": (lambda x, w: jax.nn.relu(jnp.dot(x, w.astype(x.dtype))), np.s_[0, 0], 1),
    "depthwise": (lambda x, w: conv(x, w.astype(x.dtype)), np.s_[:, :, :1], 1),
    "read_twice": (lambda x, w: conv(x, own := w.astype(x.dtype)) + own[0, 0, 0], np.s_[:], 0),
}


@pytest.mark.parametrize("name", CASTING)
def test_a_layer_rounds_float32_weights_itself(name):
    """They are whole numbers, but for a part that the cast drops, and that would not cancel."""
    f, taps, count = CASTING[name]
    x, w = np.sign(X).astype(jnp.bfloat16), np.float32(np.where(W[taps] > 0, 1.003, -1))
    found = [e.problem.op.rounds_weights for e in entries(jk.accelerate(f), x, w) if e.problem]
    assert sum(found) == count
    assert_identical(f, x, w)
    for transform in (
        lambda f: jax.grad(lambda x, w: f(x, w)[0, :3, :3].sum(), (0, 1)),
        lambda f: lambda x, w: jax.vmap(f, (None, 0))(x, jnp.stack([w, -w])),
    ):
        fast, plain = (jax.jit(transform(own))(x, w) for own in (jk.accelerate(f), f))
        jax.tree.map(np.testing.assert_array_equal, fast, plain)


def narrowed(z):
    return z.astype(jnp.bfloat16).astype(z.dtype)


STEPS = {
    "floor_of_a_quotient": (lambda z: jnp.floor(z / np.float32([7] * 32)), ("divisor",)),
    "two_biases": (
        lambda z: (z / 8 + np.float32([2**23] * 32)) - 2**23,
        ("divisor", "bias", "bias"),
    ),
    "a_round_trip": (lambda z: narrowed(z) * 3, ()),
}


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize(
    "taps", [np.s_[:], np.s_[:1, :1], np.s_[:, :, :1]], ids=["dense", "pointwise", "depthwise"]
)
def test_steps_are_not_merged(name, taps):
    """XLA itself merges them when it compiles, so the answer is NumPy's."""
    tail, fused = STEPS[name]

    def f(x, w):
        return tail(conv(x, w))

    x, w = WHOLE_X, WHOLE_W[taps]
    assert epilogues(jk.accelerate(f), x, w) == [fused]
    expected = tail(np.asarray(conv(x, w)))
    for y in both(f, x, w)[:2]:
        np.testing.assert_array_equal(y, expected)


def test_a_product_of_constants_in_a_wider_type():
    a = np.full(32, 1 + 2**-7, jnp.bfloat16)

    def f(x, w):
        return conv(x, w) * lax.mul(a, a, out_dtype=jnp.float32)

    assert_identical(f, WHOLE_X, WHOLE_W)


SMALL_X, SMALL_W = np.sign(X).astype(jnp.bfloat16), np.sign(W).astype(jnp.bfloat16)


@pytest.mark.parametrize(
    "tail",
    [
        lambda z: (z + 256) - 256,
        lambda z: (z.astype(np.float32) * 1.01).astype(z.dtype) + SMALL_X,
        lambda z: jnp.maximum((z.astype(np.float32) * 1.01).astype(z.dtype), 0),
        lambda z: conv((z.astype(np.float32) * 1.01).astype(z.dtype), SMALL_W[:1, :1]),
    ],
    ids=["two_biases", "residual", "clamp", "block"],
)
def test_16_bit_values_are_rounded_where_the_program_casts_them(tail):
    assert_identical(lambda x, w: tail(conv(x, w)), SMALL_X, SMALL_W[:, :, :1])


def test_an_infinity_spoils_one_element_of_an_rms_normalisation():
    def f(x):
        y = x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6)
        return y, conv(X, W)

    x = np.ones((64, 96), np.float32)
    x[3, 5] = np.inf
    assert "normalisation" in jk.explain(jk.accelerate(f), x)
    y, _ = jax.jit(jk.accelerate(f))(x)
    np.testing.assert_allclose(y, f(x)[0], rtol=1e-6)
    assert np.isnan(y).sum() == 1


@pytest.mark.parametrize("is_returned", [False, True])
def test_two_normalisations_with_a_scale_that_an_inner_jit_broadcasts(is_returned):
    def normalised(z, scale):
        centred = z - z.mean(-1, keepdims=True)
        return centred * lax.rsqrt(z.var(-1, keepdims=True) + 1e-3) * scale

    def f(x, w, row):
        scale = jax.jit(lambda row: jnp.broadcast_to(row * 2, SHAPE))(row)
        y = normalised(conv(normalised(x, scale), w), scale)
        return y + scale if is_returned else y

    *found, expected = both(f, X, W, ROWS[0])
    for y in found:
        np.testing.assert_allclose(y, expected, atol=3e-5)
