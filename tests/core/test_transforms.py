"""Each JAX transform gives what it gives on the plain lax expression."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jkernels as jk
from tests.plain import BIAS, WS, XS, W, X, assert_trees_close, gradient, loss, ours, plain

ARGS = (X, W, BIAS)


def second_order(f):
    return gradient(lambda *a: jnp.concatenate([0.1 * g.ravel() for g in gradient(f)(*a)]))


def scanned(f):
    return lambda x, w, b: lax.scan(lambda x, w: (f(x, w, b), None), x, jnp.stack([w, -w]))[0]


def jvp(f):
    return lambda *a: jax.jvp(f, a, jax.tree.map(jnp.cos, a))[1]


TRANSFORMS = {
    "value_and_grad": (lambda f: jax.value_and_grad(loss(f), (0, 1, 2)), ARGS),
    "grad_x": (lambda f: jax.grad(loss(f), 0), ARGS),
    "grad_w": (lambda f: jax.grad(loss(f), 1), ARGS),
    "grad_bias": (lambda f: jax.grad(loss(f), 2), ARGS),
    "jvp": (jvp, ARGS),
    "jvp_of_jvp": (lambda f: jvp(jvp(f)), ARGS),
    "linearize": (lambda f: lambda *a: jax.linearize(f, *a)[1](*a), ARGS),
    "grad_of_jvp": (lambda f: gradient(jvp(f)), ARGS),
    "jvp_of_grad": (lambda f: jvp(gradient(f)), ARGS),
    "grad_of_grad": (second_order, ARGS),
    "hessian": (lambda f: jax.hessian(loss(f), (1, 2)), (X[:1, :3, :3], W, BIAS)),
    "transpose_of_vjp": (
        lambda f: lambda *a: jax.linear_transpose(jax.vjp(f, *a)[1], a[0])(a),
        ARGS,
    ),
    "vmap_x": (lambda f: jax.vmap(f, (1, None, None)), (XS, W, BIAS)),
    "vmap_w": (lambda f: jax.vmap(f, (None, 0, None)), (X, WS, BIAS)),
    "vmap_bias": (lambda f: jax.vmap(f, (None, None, 1)), (X, W, WS[:, 0, 0, 0].T)),
    "vmap_x_and_w": (lambda f: gradient(jax.vmap(f, (0, 0, None))), (XS, WS, BIAS)),
    "vmap_of_nothing": (lambda f: lambda *a: jax.vmap(lambda s: s * f(*a))(BIAS), ARGS),
    "vmap_nested": (
        lambda f: gradient(jax.vmap(jax.vmap(f, (None, 0, None)), (0, None, None))),
        (XS, WS, BIAS),
    ),
    "vmap_of_grad": (lambda f: jax.vmap(gradient(f), (0, None, None)), (XS, W, BIAS)),
    "checkpoint": (lambda f: gradient(jax.checkpoint(f)), ARGS),
    "scan": (lambda f: gradient(scanned(f)), ARGS),
}


@functools.cache
def expected(name, activation):
    transform, args = TRANSFORMS[name]
    return jax.jit(transform(plain(activation)))(*args)


@pytest.mark.parametrize("activation", ["relu6", "silu"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transform(name, activation, implementation):
    transform, args = TRANSFORMS[name]
    actual = jax.jit(transform(ours(activation, implementation)))(*args)
    assert_trees_close(actual, expected(name, activation))


@pytest.mark.parametrize(
    "activation", [None, "gelu", "gelu_exact", "hard_swish", "leaky_relu", "sigmoid", "tanh"]
)
def test_second_order_of_the_other_epilogues(activation, kernel):
    actual = jax.jit(second_order(ours(activation, kernel)))(*ARGS)
    assert_trees_close(actual, expected("grad_of_grad", activation))


def test_second_derivative_where_the_first_is_zero():
    def f(z):
        w = jnp.ones((1, 1, 1))
        return jk.depthwise_conv(z.reshape(1, 1, 1), w, activation="hard_swish").sum()

    assert jax.grad(f)(jnp.float32(-1.5)) == pytest.approx(0, abs=1e-7)
    assert jax.grad(jax.grad(f))(jnp.float32(-1.5)) == pytest.approx(1 / 3)


def test_eager(implementation):
    actual = jax.value_and_grad(loss(ours("silu", implementation)), (0, 1, 2))(*ARGS)
    assert_trees_close(actual, expected("value_and_grad", "silu"))


def test_linear_transpose(implementation):
    def transposes(f):
        in_x = jax.linear_transpose(lambda x: f(x, W, None), X)
        return in_x(X), jax.linear_transpose(lambda w: f(X, w, None), W)(X)

    assert_trees_close(transposes(ours(None, implementation)), transposes(plain(None)))


def test_linear_transpose_refuses_an_activation():
    with pytest.raises(TypeError, match="without activation"):
        jax.linear_transpose(lambda x: ours("relu", None)(x, W, None), X)(X)


@pytest.mark.parametrize("activation", [None, "relu6", "silu"])
def test_a_training_step_is_one_call_each_way(activation, kernel):
    step = jax.jit(jax.value_and_grad(loss(ours(activation, kernel)), (0, 1, 2)))
    text = step.lower(*ARGS).compile().as_text()
    target = "jkernels_" if kernel == "cpu" else kernel
    assert text.count(f'custom_call_target="{target}') == 2


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("activation", [None, "relu6", "silu"])
def test_training_keeps_x_w_and_at_most_one_output(activation, dtype):
    x = X.astype(jnp.dtype(dtype))
    f = functools.partial(jk.depthwise_conv, stride=2, activation=activation)
    y, pull_back = jax.vjp(f, x, W, BIAS)
    kept = sum(leaf.nbytes for leaf in jax.tree.leaves(pull_back))
    assert kept == x.nbytes + W.nbytes + (y.nbytes if activation else 0)


def test_per_example_gradients_do_not_grow_the_program(implementation):
    def lines(count):
        per_example = jax.vmap(gradient(ours("relu6", implementation)), (0, None, None))
        x = np.zeros((count, 1, *X.shape[1:]), np.float32)
        return jax.jit(per_example).lower(x, W, BIAS).as_text().count("\n")

    assert lines(512) == lines(2)


def test_explicit_backward_is_differentiable_and_maps(implementation):
    def explicit(*args):
        options = {"padding": "SAME", "activation": "silu", "implementation": implementation}
        return jk.depthwise_conv_backward(X, *args, **options)

    def by_vjp(*args):
        return jax.vjp(plain("silu"), *args)[1](X)

    results = [jax.jit(jax.vmap(jvp(f), (None, 0, None)))(X, WS, BIAS) for f in (explicit, by_vjp)]
    assert_trees_close(*results)


def test_no_retrace_under_jit():
    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(n=1)
    def f(x):
        return ours("relu", None)(x, W, BIAS)

    for x in XS:
        assert_trees_close(f(x), plain("relu")(x, W, BIAS))
