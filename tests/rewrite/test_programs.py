"""Seeded small programs, with and without `accelerate`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jkernels as jk
from tests import structured
from tests.cases import sweep
from tests.kernels import backends
from tests.rewrite.programs import arguments, conv, program

pytestmark = pytest.mark.host

SMALL, LARGE = (2, 4, 5, 8), (2, 16, 16, 32)
TRANSFORMS = [
    lambda f: f,
    lambda f: jax.grad(lambda *a: sum(jnp.sin(y).mean() for y in f(*a)), (0, 1, 2)),
    lambda f: lambda *a: jax.jvp(f, a, tuple(map(jnp.cos, a))),
    lambda f: lambda x, *a: jax.vmap(f, (0, None, None))(jnp.stack([x, x / 2]), *a),
    lambda f: lambda x, w, rows: jax.vmap(f, (None, 0, None))(x, jnp.stack([w, -w]), rows),
]


def assert_same(found, expected):
    for actual, wanted in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=1e-3)
        np.testing.assert_allclose(actual, wanted, rtol=0, atol=1e-4 * largest, strict=True)


@pytest.mark.parametrize("seed", sweep(range(200), slice(5)))
def test_transforms_inside_and_outside(seed):
    f, args, random = program(seed), arguments(seed, SMALL), np.random.default_rng([seed, 1])
    inner, outer = (TRANSFORMS[index] for index in random.integers(len(TRANSFORMS), size=2))

    def whole(speed_up):
        return outer(speed_up(lambda *a: jax.tree.leaves(inner(f)(*a))))

    assert "lax" not in backends(whole(jk.accelerate), *args)
    assert_same(*(jax.device_get(jax.jit(whole(s))(*args)) for s in (jk.accelerate, lambda f: f)))


@pytest.mark.parametrize("seed", sweep(range(200, 400), slice(10)))
def test_numbers_that_are_not_finite(seed):
    """They are in the rows, since a weight that is not finite has no one result over padding."""
    f, (x, w, rows), random = (
        program(seed),
        arguments(seed, SMALL),
        np.random.default_rng([seed, 2]),
    )
    rows[range(3), random.integers(8, size=3)] = random.choice([np.inf, -np.inf, np.nan, 0], 3)
    assert_same(*(jax.device_get(jax.jit(own)(x, w, rows)) for own in (jk.accelerate(f), f)))


def both_passes(f, dy, *args):
    y, pull_back = jax.vjp(f, *args)
    return *y, *pull_back((dy, dy[::-1]))


def with_bounds(seed, *args):
    """The float64 results, and for each element how far rounding at each step can move it.

    An element is thus held to its own window's terms, and one that only zeros reach to exactly 0.
    Eight draws can miss a tie that tips at a kink, so plain JAX too fails about one seed in 100.
    """
    noises = np.random.default_rng(0).uniform(-(2.0**-15), 2.0**-15, (9, np.prod(LARGE) + 10**4))
    noises[0] = 0
    with jax.enable_x64():
        run = jax.jit(lambda noise, *a: both_passes(program(seed, noise), *a))
        runs = [jax.device_get(run(noise, *map(np.float64, args))) for noise in noises]
    return [(exact, np.abs(moved - exact).max(0)) for exact, *moved in zip(*runs, strict=True)]


def test_the_large_programs_reach_winograd():
    x, w, _ = arguments(0, LARGE)
    report = jk.explain(jk.accelerate(lambda x, w: jax.vjp(conv, x, w)[1](x)), x, w)
    assert "winograd" in report
    assert "igemm" not in report


@pytest.mark.parametrize("seed", sweep(range(400, 560), slice(10)))
def test_each_element_on_structured_data(seed):
    random, kinds = np.random.default_rng([seed, 3]), [*structured.ACTIVATIONS]
    w_kind = random.choice(["gaussian", "gaussian", *structured.WEIGHTS])
    x, w, rows = arguments(seed, LARGE, kinds[seed % len(kinds)], w_kind)
    dy, *_ = arguments([seed, 4], LARGE, random.choice(["gaussian", "zero_background"]))
    f, args = program(seed), (dy, x, w, rows)
    inside, outside = (
        jk.accelerate(lambda *a: both_passes(f, *a)),
        lambda *a: both_passes(jk.accelerate(f), *a),
    )
    found = jax.device_get(jax.jit(inside if random.integers(2) else outside)(*args))
    names = "y", "earlier", "dx", "dw", "drows"
    for name, actual, (exact, bound) in zip(names, found, with_bounds(seed, *args), strict=True):
        excess = np.abs(actual - exact) - bound - np.finfo(np.float32).tiny
        worst = np.unravel_index(np.argmax(excess), excess.shape)
        assert excess[worst] <= 0, f"{name}: {actual[worst]} for {exact[worst]} ± {bound[worst]}"
