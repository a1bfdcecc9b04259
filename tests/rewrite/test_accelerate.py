"""`accelerate` reaches every convolution, under every transform, and changes nothing else."""

import functools
import gc
import os
import subprocess
import sys
import weakref
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jkernels as jk
from jkernels._rewrite.explain import entries
from tests.kernels import backends
from tests.plain import BIAS, WS, XS, W, X, assert_trees_close, gradient, loss, plain

pytestmark = pytest.mark.host

layer = plain("silu")


def check(ours, theirs, *args):
    """No convolution of lax is left, and the results are the same."""
    lowered = jax.jit(ours).lower(*args)
    assert "stablehlo.convolution" not in lowered.as_text()
    assert "@jkernels_forward" in lowered.as_text()
    assert_trees_close(lowered.compile()(*args), jax.jit(theirs)(*args))


@jax.custom_jvp
def with_jvp(x, w, bias):
    return layer(x, w, bias)


@with_jvp.defjvp
def _(primals, tangents):
    return with_jvp(*primals), 3 * jax.jvp(layer, primals, tangents)[1]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def with_vjp(factor, x, w, bias):
    return layer(x, w, bias)


with_vjp.defvjp(
    lambda factor, *args: (layer(*args), args),
    lambda factor, args, dy: (*jax.vjp(layer, *args)[1](factor * dy)[:2], None),
)

NESTS = {
    "jit": jax.jit(jax.jit(layer)),
    "scan": lambda x, *rest: lax.scan(lambda x, _: (layer(x, *rest), None), x, length=2)[0],
    "cond": lambda x, *rest: lax.cond(x.sum() > 0, layer, plain("relu"), x, *rest),
    "checkpoint": jax.checkpoint(layer),
    "custom_jvp": with_jvp,
    "custom_vjp": jax.jit(functools.partial(with_vjp, 5.0)),
}


@pytest.mark.parametrize("name", NESTS)
def test_it_reaches_inside_and_keeps_the_derivative(name):
    f = NESTS[name]
    check(
        lambda *a: (gradient(jk.accelerate(f))(*a), jk.accelerate(gradient(f))(*a)),
        lambda *a: (gradient(f)(*a),) * 2,
        X,
        W,
        BIAS,
    )


@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs JAX 0.11.2")
def test_with_the_coming_checkpoint_and_custom_derivatives():
    """These flags act when JAX is imported."""
    flags = dict.fromkeys(("JAX_REMAT3", "JAX_CUSTOM_VJP3", "JAX_CUSTOM_JVP3"), "1")
    tests = [__file__, str(Path(__file__).with_name("test_fusion.py"))]
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        *tests,
        "-k",
        "reaches_inside or straight or relu6-float32",
    ]
    done = subprocess.run(command, env=os.environ | flags, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_while_loop():
    def f(x, *rest):
        return lax.while_loop(
            lambda c: (c[0] < 3) & (layer(c[1], *rest).max() > 0),
            lambda c: (c[0] + 1, layer(c[1], *rest)),
            (0, x),
        )

    check(jk.accelerate(f), f, X, W, BIAS)


def test_a_linear_solve():
    def f(x, w):
        def operator(v):
            return v + 0.05 * plain(None)(v, w, None)

        return lax.custom_linear_solve(operator, x, lambda a, b: 2 * b - a(b))

    check(jk.accelerate(f), f, X, W)


@pytest.mark.parametrize(
    ("transform", "args"),
    [
        (lambda f: jax.vmap(f, (0, None, None)), (XS, W, BIAS)),
        (lambda f: jax.vmap(f, (0, 0, None)), (XS, WS, BIAS)),
        (lambda f: jax.vmap(gradient(f), (0, None, None)), (XS, W, BIAS)),
        (lambda f: lambda *a: jax.jvp(gradient(f), a, a)[1], (X, W, BIAS)),
    ],
    ids=["vmap", "ensemble", "per_example", "second_order"],
)
def test_transforms_in_either_order(transform, args):
    inside, outside = transform(jk.accelerate(layer)), jk.accelerate(transform(layer))
    check(lambda *a: (inside(*a), outside(*a)), lambda *a: (transform(layer)(*a),) * 2, *args)


def dense(x, w, bias):
    z = lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
    return jax.nn.silu(z + bias)


def transposed(x, w, bias):
    return lax.conv_transpose(x, w, (2, 2), "SAME") + bias


@pytest.mark.parametrize("f", [dense, transposed])
@pytest.mark.parametrize("axes", [(0, None, None), (0, 0, None), (None, 0, None)], ids=str)
def test_weight_gradients_under_vmap_in_every_order(f, axes):
    w = W * np.linspace(-1, 1, 16, dtype=np.float32)[:, None] / 4
    args = XS if axes[0] == 0 else X, np.stack([w, -w, w, 2 * w]) if axes[1] == 0 else w, BIAS
    expected, fast = jax.vmap(gradient(f), axes), jk.accelerate
    for ours in (
        fast(expected),
        jax.vmap(fast(gradient(f)), axes),
        jax.vmap(gradient(fast(f)), axes),
    ):
        check(ours, expected, *args)


def test_a_transposed_layer_with_no_stride_multiplies_no_padding():
    def f(x, w):
        return lax.conv_general_dilated(x, w, (1, 1), [(5, 5)] * 2)

    x, w = X.reshape(60, 16, 1, 1), np.resize(WS, (8, 16, 6, 6))
    (entry,) = entries(jk.accelerate(f), x, w)
    assert [(axis.low, axis.high) for axis in entry.problem.op.axes] == [(0, 0)] * 2
    assert_trees_close(jk.accelerate(f)(x, w), f(x, w))


def test_an_implementation_for_every_layer():
    def f(x):
        few = jk.causal_conv1d(x[:, 0, :1], W[0])
        return layer(x, W, BIAS), few, jk.depthwise_conv(x, W), jk.conv_transpose(x, W, groups=16)

    assert sorted(backends(jk.accelerate(f), X)) == ["cpu", "cpu", "cpu", "xla"]
    for name in ("cpu", "xla"):
        fast = jk.accelerate(f, implementation=name.upper())
        assert backends(fast, X) == [name] * 4
        assert_trees_close(jax.jit(fast)(X), f(X))
    with pytest.raises(ValueError, match="implementation='mosaic_gpu' cannot run"):
        jk.accelerate(f, implementation="mosaic_gpu")(X)
    with pytest.raises(ValueError, match="implementation must be one of"):
        jk.accelerate(f, implementation="cudnn")


def test_a_jit_that_repeats_its_inputs_and_holds_constants():
    weights = jnp.asarray(W)

    @jax.jit
    def inner(x):
        z = plain(None)(x, weights, None)
        return x, z, z, 1.5, 2 * x

    def f(x):
        same, z, again, number, _ = inner(x)
        a, b, c = jax.jit(lambda z: (z, z * z, z * z))(z)
        return jax.nn.relu(again + same) * number + a + b + c

    check(jk.accelerate(f), f, X)


def test_pytrees_and_static_arguments():
    def model(params, x, repeats, *, mode, act=jax.nn.relu):
        """A model."""
        for _ in range(repeats):
            x = act(plain(None)(x, **params)) if mode == "on" else x
        return {"y": x, "mode": mode, "more": (None, repeats, params["w"])}

    args, fast = ({"w": W, "bias": BIAS}, X, np.int64(2)), jk.accelerate(model)
    found, expected = (f(*args, mode="on", act=jnp.tanh) for f in (fast, model))
    assert_trees_close(found.pop("y"), expected.pop("y"))
    assert found["mode"] == "on"
    assert found["more"] == (None, 2, W)
    assert (fast.__name__, fast.__doc__) == ("model", "A model.")
    assert backends(fast, *args, mode="on") == ["cpu"] * 2

    def picked(params, x, repeats):
        return model(params, x, repeats, mode="on")["y"]

    static = functools.partial(jax.jit, static_argnames="repeats")
    for f in (static(jk.accelerate(picked)), jk.accelerate(static(picked))):
        assert_trees_close(f(*args[:2], 2), picked(*args))


def test_effects_and_random_numbers():
    seen = []

    def f(key, x):
        y = layer(x, W, BIAS)
        jax.debug.callback(lambda total: seen.append(float(total)), y.sum(), ordered=True)
        total = jax.new_ref(0.0)
        total[...] += y.max()
        return y * jax.random.bernoulli(key, 0.5, y.shape) / total[...]

    check(jk.accelerate(f), f, jax.random.key(0), X)
    jax.effects_barrier()
    assert seen == pytest.approx([seen[1]] * 2, rel=1e-5)


def test_the_original_is_untouched():
    f = jax.jit(plain("relu"))
    assert backends(jk.accelerate(f), X, W, BIAS) == ["cpu"]
    assert backends(f, X, W, BIAS) == ["lax"]
    assert "stablehlo.convolution" in f.lower(X, W, BIAS).as_text()


def test_a_repeated_call_compiles_nothing(caplog):
    for f in (jk.accelerate(jax.jit(layer)), jk.accelerate(layer)):
        f(X, W, BIAS)
        with jax.log_compiles():
            f(2 * X, W, BIAS)
    assert "Compiling" not in caplog.text


def test_it_keeps_nothing_alive():
    x = jnp.asarray(X)
    with jax.checking_leaks():
        jax.grad(loss(jk.accelerate(layer)), 1)(x, W, BIAS)
    jk.accelerate(layer)(x, W, BIAS)
    held = weakref.ref(x)
    del x
    gc.collect()
    assert held() is None


def test_it_takes_only_functions():
    with pytest.raises(TypeError, match="takes a function or a callable model; got dict"):
        jk.accelerate({})
