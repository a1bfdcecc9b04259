"""Seeded small programs, with and without `accelerate`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jkernels as jk
from tests.cases import sweep
from tests.kernels import backends

pytestmark = pytest.mark.host

SHAPE = (2, 4, 5, 8)
LAST = ("NHWC", "HWIO", "NHWC")


def conv(x, w, **options):
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=LAST, **options)


def channels_first(x, w):
    return lax.conv(x.transpose(0, 3, 1, 2), w.transpose(3, 2, 0, 1), (1, 1), "SAME").transpose(
        0, 2, 3, 1
    )


LAYERS = [
    conv,
    channels_first,
    lambda x, w: conv(x, w[:, :, :1], feature_group_count=8),
    lambda x, w: conv(x, w[:1, :1]),
    lambda x, w: jax.vmap(lambda image: conv(image[None], w)[0])(x),
    lambda x, w: lax.conv_transpose(x, w[:2, :2], (2, 2), "SAME")[:, 1:5, 2:7],
    lambda x, w: jk.depthwise_conv(x, w[:, :, :1], padding="SAME"),
    lambda x, w: jax.linear_transpose(lambda a: conv(a, w), x)(x)[0],
]
# Each takes z, a number for each channel, and an earlier value.
STEPS = [
    lambda z, row, old: z + row,
    lambda z, row, old: z - row,
    lambda z, row, old: row * z,
    lambda z, row, old: z / row,
    lambda z, row, old: (z - row) * row + row,
    lambda z, row, old: old + z,
    lambda z, row, old: z * old,
    lambda z, row, old: jnp.maximum(z, 0),
    lambda z, row, old: jnp.clip(z, -1, 2),
    lambda z, row, old: jax.nn.leaky_relu(z, 0.3),
    lambda z, row, old: jax.nn.gelu(z, approximate=False),
    *(lambda z, row, old, f=f: f(z) for f in (jax.nn.relu, jax.nn.relu6, jax.nn.silu, jnp.tanh)),
]
WRAPPERS = [
    *[lambda f: f] * 4,
    jax.jit,
    jax.jit,
    jax.checkpoint,
    lambda f: lambda *a: lax.cond(True, f, lambda z, *_: z, *a),
    lambda f: lambda z, *a: lax.scan(lambda z, _: (f(z, *a), None), z, length=1)[0],
]
TRANSFORMS = [
    lambda f: f,
    lambda f: jax.grad(lambda *a: sum(jnp.sin(y).mean() for y in f(*a)), (0, 1, 2)),
    lambda f: lambda *a: jax.jvp(f, a, tuple(map(jnp.cos, a))),
    lambda f: lambda x, *a: jax.vmap(f, (0, None, None))(jnp.stack([x, x / 2]), *a),
    lambda f: lambda x, w, rows: jax.vmap(f, (None, 0, None))(x, jnp.stack([w, -w]), rows),
]


def program(seed):
    """A function of x, weights and rows that returns its last value and one before, and those."""

    def f(x, w, rows):
        random, values = np.random.default_rng(seed), [x]

        def pick(choices):
            return choices[random.integers(len(choices))]

        for _ in range(2):
            values.append(pick(WRAPPERS)(pick(LAYERS))(values[-1], w))
            for _ in range(random.integers(5)):
                step = pick(WRAPPERS[:6])(pick(STEPS))
                values.append(step(values[-1], pick(rows), pick(values)))
        return values[-1], pick(values)

    random = np.random.default_rng(seed)
    x, w, rows = (random.standard_normal(s, np.float32) for s in (SHAPE, (3, 3, 8, 8), (3, 8)))
    return f, (x, w / 8, rows / 4 + np.sign(rows))


def assert_same(found, expected):
    for actual, wanted in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=1e-3)
        np.testing.assert_allclose(actual, wanted, rtol=0, atol=1e-4 * largest, strict=True)


@pytest.mark.parametrize("seed", sweep(range(200), slice(10)))
def test_transforms_inside_and_outside(seed):
    (f, args), random = program(seed), np.random.default_rng([seed, 1])
    inner, outer = (TRANSFORMS[index] for index in random.integers(len(TRANSFORMS), size=2))

    def whole(speed_up):
        return outer(speed_up(lambda *a: jax.tree.leaves(inner(f)(*a))))

    assert "lax" not in backends(whole(jk.accelerate), *args)
    assert_same(*(jax.device_get(jax.jit(whole(s))(*args)) for s in (jk.accelerate, lambda f: f)))


@pytest.mark.parametrize("seed", sweep(range(200, 400), slice(10)))
def test_numbers_that_are_not_finite(seed):
    """They are in the rows, since a weight that is not finite has no one result over padding."""
    (f, (x, w, rows)), random = program(seed), np.random.default_rng([seed, 2])
    rows[range(3), random.integers(8, size=3)] = random.choice([np.inf, -np.inf, np.nan, 0], 3)
    assert_same(*(jax.device_get(jax.jit(own)(x, w, rows)) for own in (jk.accelerate(f), f)))
