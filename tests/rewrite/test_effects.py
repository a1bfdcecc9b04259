"""A change to an argument is kept or refused, nothing else is touched, and debugging aids work."""

import collections
import contextlib
import dataclasses
import functools
import threading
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


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    y: object


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Node:
    y: object
    log: list


PYTREES = {
    "nested_tuples": (lambda y: [(1, Pair("y", y))], lambda own: own[0][1].y),
    "dataclass": (lambda y: Node(y, []), lambda own: own.y),
    "partial": (lambda y: jax.tree_util.Partial(jnp.add, y), lambda own: own(0)),
    "pull_back": (lambda y: jax.vjp(lambda a: a * y, y)[1], lambda own: own(X * 0 + 1)[0]),
}


@pytest.mark.parametrize("name", PYTREES)
def test_a_result_is_any_pytree(name):
    wrap, unwrap = PYTREES[name]
    found = unwrap(jk.accelerate(lambda x: wrap(layer(x)))(X))
    assert not isinstance(found, jax.core.Tracer)
    assert_trees_close(found, layer(X))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda y: types.SimpleNamespace(y=y),
        Frozen,
        lambda y: collections.deque([y]),
        lambda y: lambda: y,
        lambda y: functools.partial(jnp.add, y),
        lambda y: iter((y,)),
    ],
    ids=["object", "slots", "deque", "closure", "partial", "iterator"],
)
def test_arrays_in_a_result_that_is_no_pytree_are_refused(wrap):
    with pytest.raises(TypeError, match="not a pytree"):
        jk.accelerate(lambda x: wrap(layer(x)))(X)


def test_constants_are_arrays_and_dictionaries_keep_their_order():
    found = jk.accelerate(lambda x: {"z": jnp.float32(2), "y": layer(x), "a": jnp.array([1, 2])})(X)
    assert list(found) == ["z", "y", "a"]
    assert all(isinstance(value, jax.Array) for value in found.values())
    assert found["a"].at[0].set(3).tolist() == [3, 2]


def test_changes_to_lists_and_dictionaries_among_the_arguments():
    def f(x, state, *, node):
        state["y"] = y = layer(x)
        state["calls"] += 1
        del state["old"]
        node.log.append(y)
        return state

    state, log = {"calls": 0, "old": X}, ["first"]
    assert jk.accelerate(f)(X, state, node=Node(X, log)) is state
    assert (list(state), state["calls"], log[0]) == (["calls", "y"], 1, "first")
    assert_trees_close((state["y"], log[1]), (layer(X),) * 2)


def test_a_change_to_another_pytree_is_refused():
    def f(node):
        node.y = layer(node.y)

    with pytest.raises(TypeError, match="changed a Node"):
        jk.accelerate(f)(node := Node(X, []))
    assert node.y is X


def test_what_was_logged_before_an_exception_stays():
    def f(x, log):
        log.append("started")
        log.append(layer(x))
        raise KeyError("stopped")

    with pytest.raises(KeyError, match="stopped"):
        jk.accelerate(f)(X, log := ["earlier"])
    assert log[:2] == ["earlier", "started"]
    assert_trees_close(log[2], layer(X))


def test_a_fault_of_tracing_leaves_no_tracer_in_an_argument():
    def f(x, state):
        state["log"].append(y := layer(x))
        return float(y.sum())

    with pytest.raises(jax.errors.ConcretizationTypeError):
        jk.accelerate(f)(X, state := {"log": [1]})
    assert state == {"log": [1]}


@pytest.mark.parametrize("raises", [False, True])
def test_what_another_thread_adds_meanwhile_stays(raises):
    given, reached = [], collections.deque()

    def other():
        given.append("other")
        reached.append("other")

    def f(x, log):
        log.append("own")
        reached.append("own")
        (thread := threading.Thread(target=other)).start()
        thread.join()
        return [layer(x)][raises]

    with pytest.raises(IndexError) if raises else contextlib.nullcontext():
        jk.accelerate(f)(X, given)
    assert sorted(given) == sorted(reached) == ["other", "own"]


def test_a_closure_is_not_searched():
    class Records(list):
        def __iter__(self):
            raise AssertionError("the records were read")

    records = Records([2.0])
    assert_trees_close(jk.accelerate(lambda x: layer(x) * records[0])(X), layer(X) * 2)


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
