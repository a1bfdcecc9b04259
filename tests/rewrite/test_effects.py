"""What a function does to Python objects, and under JAX's debugging aids, is left as it was."""

import collections
import dataclasses
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jkernels as jk
from tests.plain import BIAS, W, X, assert_trees_close, gradient, plain

pytestmark = pytest.mark.host

layer = functools.partial(plain("relu"), w=W, bias=BIAS)
Pair = collections.namedtuple("Pair", "name y")
LAST = None


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    y: object


HOLDERS = {
    "object": (lambda y: types.SimpleNamespace(y=y), lambda own: own.y),
    "frozen_slots": (Frozen, lambda own: own.y),
    "nested_tuples": (lambda y: [(1, Pair("y", y))], lambda own: own[0][1].y),
    "deque": (lambda y: collections.deque([y]), lambda own: own[0]),
    "closure": (lambda y: lambda: y, lambda own: own()),
    "partial": (lambda y: functools.partial(jnp.add, y), lambda own: own(0)),
    "pull_back": (lambda y: jax.vjp(lambda a: a * y, y)[1], lambda own: own(X * 0 + 1)[0]),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_a_result_that_is_not_a_pytree(name):
    wrap, unwrap = HOLDERS[name]
    found = unwrap(jk.accelerate(lambda x: wrap(layer(x)))(X))
    assert not isinstance(found, jax.core.Tracer)
    assert_trees_close(found, layer(X))


def test_a_result_that_cannot_be_filled_in():
    with pytest.raises(TypeError, match="Return them in a list"):
        jk.accelerate(lambda x: iter((layer(x),)))(X)


def test_constants_are_arrays_and_dictionaries_keep_their_order():
    found = jk.accelerate(lambda x: {"z": jnp.float32(2), "y": layer(x), "a": jnp.array([1, 2])})(X)
    assert list(found) == ["z", "y", "a"]
    assert all(isinstance(value, jax.Array) for value in found.values())
    assert found["a"].at[0].set(3).tolist() == [3, 2]


def test_changes_to_arguments_closures_and_globals():
    log, total = [], 0

    def f(x, state):
        global LAST
        nonlocal total
        LAST = state["y"] = y = layer(x)
        log.append(y)
        total, state["calls"] = total + y.sum(), state["calls"] + 1

    state = {"calls": 0}
    jk.accelerate(f)(X, state)
    assert state["calls"] == 1
    assert state["y"] is log[0] is LAST
    assert_trees_close((state["y"], total), (layer(X), layer(X).sum()))


def test_an_error_leaves_no_tracer_behind():
    state = types.SimpleNamespace(y=None, log=[1], table={"n": 1})

    def f(x):
        state.y = state.new = state.table["y"] = y = layer(x)
        state.log.append(y)
        return float(y.sum())

    with pytest.raises(jax.errors.ConcretizationTypeError):
        jk.accelerate(f)(X)
    assert state == types.SimpleNamespace(y=None, log=[1], table={"n": 1})


def test_with_jit_disabled_it_runs_in_python():
    def f(x):
        y = layer(x)
        return y if y.sum() > 0 else -y

    with jax.disable_jit():
        assert_trees_close(jk.accelerate(f)(X), f(X))


NAN = np.where(np.arange(X.size).reshape(X.shape) == 40, np.inf, X)


@pytest.mark.parametrize("around", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_debug_nans(around):
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        around(jk.accelerate(lambda x: plain("relu")(x, W * 0, BIAS)))(NAN)


@pytest.mark.parametrize(
    "f",
    [
        lambda fast: fast(lambda x: plain("relu")(x, W * 0, BIAS))(NAN),
        lambda fast: fast(lambda x: plain(None)(x, W, None) / (BIAS * 0))(X),
        lambda fast: jax.vjp(fast(lambda w: plain(None)(X * 0, w, None)), W)[1](NAN),
    ],
    ids=["forward", "division", "backward"],
)
def test_checkify_s_float_checks(f):
    for fast in (lambda f: f, jk.accelerate):
        error, _ = checkify.checkify(functools.partial(f, fast), checkify.float_checks)()
        assert error.get()
    clean = gradient(jk.accelerate(plain("silu")))
    assert checkify.checkify(clean, checkify.float_checks)(X, W, BIAS)[0].get() is None
