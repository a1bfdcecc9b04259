"""A call with no `jit` around it is compiled once, and is never stale."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jkernels as jk
from jkernels._rewrite.passes import Compiler
from tests.plain import BIAS, W, X, assert_trees_close, plain

pytestmark = pytest.mark.host

layer = plain("relu")


def with_a_slope(slope):
    step = jax.custom_jvp(lambda z: jnp.maximum(z, 0))
    step.defjvps(lambda tangent, *_: slope * tangent)
    return step


def with_a_pull_back(slope):
    step = jax.custom_vjp(lambda z: jnp.maximum(z, 0))
    step.defvjp(lambda z: (step(z), None), lambda _, dy: (slope * dy,))
    return step


# Each is a step, given what a closure holds.
CHANGING = {
    "number": lambda z, held: jnp.minimum(z * held, held),
    "array": lambda z, held: z * jnp.asarray(BIAS * held),
    "branch": lambda z, held: jnp.tanh(z) if held > 1 else jnp.sin(z),
    "parameter": lambda z, held: z ** int(held + 1),
    "loop": lambda z, held: lax.scan(lambda z, _: (z * held, None), z, length=2)[0],
    "jit": lambda z, held: jax.jit(lambda z: z * held)(z),
    "callback": lambda z, held: z + jax.pure_callback(lambda: np.float32(held), z[0, 0, 0, 0]),
    "custom_jvp": lambda z, held: with_a_slope(held)(z),
    "custom_vjp": lambda z, held: with_a_pull_back(held)(z),
}


@pytest.mark.parametrize("name", CHANGING)
def test_a_change_in_a_closure_is_seen(name):
    def f(x):
        return CHANGING[name](layer(x, W, BIAS), held)

    def run(f):
        return jax.grad(lambda x: f(x).sum())(X) if "custom" in name else f(X)

    fast = jk.accelerate(f)
    for held in (0.5, 2.0, 0.5):  # noqa: B007 (f reads it)
        assert_trees_close(run(fast), run(f))


@pytest.mark.parametrize("transform", [lambda f: f, jax.vmap], ids=["plain", "vmap"])
def test_it_is_rewritten_once_and_once_more_when_a_number_varies(transform, monkeypatch, caplog):
    fast = jk.accelerate(lambda x, time: layer(x[None], W, BIAS)[0] * time)
    x = X if transform is jax.vmap else X[0]

    def run(time):
        return transform(lambda x: fast(x, time))(x)

    expected, _ = run(1.0), run(2.0)
    monkeypatch.setattr(Compiler, "_compiled", None)
    with jax.log_compiles():
        found = [run(time) for time in (3.0, -0.0)]
    assert "Compiling" not in caplog.text
    assert_trees_close(found[0], 3 * expected)
    assert np.signbit(found[1]).all()


def test_arrays_on_several_devices_stay_there():
    given = [jax.device_put(X, device) for device in jax.devices()[:2]]
    found = jk.accelerate(lambda xs: [layer(x, W, BIAS) for x in xs])(given)
    assert [y.devices() for y in found] == [x.devices() for x in given]
