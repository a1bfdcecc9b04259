"""Every derivative and transposition that works on a function works on it accelerated."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jkernels as jk
from jkernels._rewrite.explain import entries
from tests.kernels import backends
from tests.plain import assert_trees_close
from tests.rewrite.programs import arguments, conv, straight_through, with_a_linear_rule

pytestmark = pytest.mark.host

X, W, ROWS = arguments(0, (2, 12, 12, 32))


def check_gradient(f, *args):
    """With `grad` outside and inside."""

    def gradient(f):
        return jax.grad(lambda *a: jnp.sin(f(*a)).sum(), range(len(args)))

    expected = jax.jit(gradient(f))(*args)
    for step in gradient(jk.accelerate(f)), jk.accelerate(gradient(f)):
        assert "cpu" in backends(step, *args)
        assert_trees_close(jax.jit(step)(*args), expected)


@pytest.mark.parametrize("keepdims", [True, False])
@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 1)], ids=str)
@pytest.mark.parametrize(
    "again",
    [
        lambda y, mean, variance: y + mean,
        lambda y, mean, variance: y * variance,
        lambda y, mean, variance: jax.nn.relu(y * variance + mean),
    ],
    ids=["mean", "variance", "both"],
)
def test_a_statistic_that_is_read_again(again, axes, keepdims):
    def f(x, w):
        z = conv(x, w)
        mean, variance = z.mean(axes, keepdims=keepdims), z.var(axes, keepdims=keepdims)
        return again((z - mean) * lax.rsqrt(variance + 1e-3), mean, variance)

    check_gradient(f, X, W)


def like(original, declare):
    """Its derivative is always 1."""
    found = jax.custom_jvp(functools.wraps(original)(lambda z: original(z)))
    declare(found)
    return found


def with_a_vjp():
    found = jax.custom_vjp(functools.wraps(jax.nn.relu)(lambda z: jnp.maximum(z, 0)))
    found.defvjp(lambda z: (found(z), None), lambda _, dy: (dy,))
    return found


@pytest.mark.parametrize(
    "activation",
    [
        straight_through,
        like(jax.nn.relu, lambda f: f.defjvps(lambda t, *_: t)),
        like(jax.nn.relu6, lambda f: f.defjvps(lambda t, *_: t)),
        like(jax.nn.relu, lambda f: f.defjvp(lambda z, t: (f(*z), t[0]))),
        with_a_vjp(),
    ],
    ids=["maximum", "relu", "relu6", "defjvp", "custom_vjp"],
)
def test_a_custom_derivative_that_has_the_name_of_jax_s_own(activation):
    check_gradient(lambda x, w: activation(conv(x, w)), X, W)


def test_a_rule_that_adds_two_convolutions():
    check_gradient(with_a_linear_rule, X, W)


@pytest.mark.parametrize(
    "solve",
    [jnp.linalg.pinv, lambda a: jnp.linalg.lstsq(a, a[:, ::-1] ** 2)[0]],
    ids=["pinv", "lstsq"],
)
def test_the_rules_of_jax_s_linear_algebra(solve):
    a = np.random.default_rng(0).standard_normal((256, 128), np.float32)

    def f(a):
        return jnp.sin(solve(a)).sum() + conv(X, W).mean()

    assert_trees_close(jax.jit(jax.grad(jk.accelerate(f)))(a), jax.jit(jax.grad(f))(a))


LINEAR = {
    "residual": lambda x: x + conv(x, W) / 4,
    "scaled": lambda x: conv(x, W) * ROWS[0] / ROWS[1] / 16 + x,
    "block": lambda x: conv(conv(conv(x, W[:1, :1]), W[:, :, :1]), W[1:2, 1:2]) + x,
    "dense": lambda x: x @ np.tile(W[0, 0], 4) @ np.tile(W[1, 1], (4, 1)) + x,
}


@pytest.mark.parametrize("name", LINEAR)
def test_linear_steps_can_be_transposed(name):
    def uses(f):
        solution, _ = jax.scipy.sparse.linalg.gmres(f, X, maxiter=2, restart=8)
        return jax.linear_transpose(f, X)(X), solution

    f = LINEAR[name]
    assert set(backends(jk.accelerate(f), X)) == {"cpu"}
    assert_trees_close(*(jax.jit(uses, static_argnums=0)(own) for own in (jk.accelerate(f), f)))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32])
@pytest.mark.parametrize("activation", [None, "relu"])
def test_the_weight_gradient_of_our_own_op_is_found_once(activation, dtype):
    def loss(x, w, bias):
        y = jk.conv(x, w, bias, padding="SAME", activation=activation)
        return jnp.sin(y.astype(np.float32)).sum()

    args = [array.astype(dtype) for array in (X, W, ROWS[0])]
    step = jax.grad(loss, (0, 1, 2))
    assert sum("dw" in e.problem.results for e in entries(jk.accelerate(step), *args)) == 1
    assert_trees_close(jax.jit(jk.accelerate(step))(*args), jax.jit(step)(*args))
