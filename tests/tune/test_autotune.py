"""`autotune`, for real on the CPU, and with kernels that are made wrong or slow."""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jkernels as jk
from jkernels import _tune
from jkernels._backends.cpu.dwconv import NHWC, Nhwc
from jkernels._core import choice
from jkernels._rewrite.explain import entries
from jkernels._tune import passes, search
from jkernels._tune.trial import Trial
from tests.plain import assert_trees_close
from tests.tune.programs import P, X, conv, depthwise, kernels, loss

pytestmark = [pytest.mark.host, pytest.mark.filterwarnings("error:jkernels")]


def test_a_training_step(capsys, tmp_path):
    step = jax.grad(loss)
    tuning = jk.autotune(step, P, jax.ShapeDtypeStruct(X.shape, X.dtype))
    assert sorted(entry.step for entry in tuning._entries) == [
        "dw dbias, silu",
        "dx dw",
        "dx dw dbias, silu",
        "y",
        "y derivative, bias silu",
    ]
    assert "5/5" in capsys.readouterr().err
    heading, *rows = str(tuning).splitlines()[1:]
    assert heading.split()[0] == "layer" and len(rows) == 5
    assert all(entry.seconds <= entry.default_seconds for entry in tuning._entries)

    tuning.save(tmp_path / "tuning.json")
    fast = jk.accelerate(step, tuning=tuning)
    assert [entry.notes for entry in entries(fast, P, X)] == [["as tuned"]] * 6
    assert_trees_close(found := jax.jit(fast)(P, X), step(P, X))
    again = jk.accelerate(step, tuning=jk.Tuning.load(tmp_path / "tuning.json"))
    jax.tree.map(np.testing.assert_array_equal, jax.jit(again)(P, X), found)


def _block(x):
    y = jax.nn.relu6(conv(x, np.ones((1, 1, 16, 96), "f")))
    return conv(conv(y, np.ones((3, 3, 1, 96), "f")), np.ones((1, 1, 96, 16), "f"))


def _both_ways(layer):
    return jax.grad(lambda x, w: layer(x, w).astype("f").sum(), (0, 1))


_PACKED = functools.partial(jk.causal_conv1d, segment_ids=np.zeros((2, 9), int), activation="relu")
_CLAMPED = functools.partial(jk.depthwise_conv, activation="relu6")


@pytest.mark.parametrize(
    ("fn", "args", "word"),
    [
        (_block, [X], "prepared"),
        (_both_ways(_PACKED), [X[:, 0], P["taps"][0]], "segments"),
        (_both_ways(_CLAMPED), [X.astype(jnp.bfloat16), P["taps"]], "float32 weights"),
        (jax.vmap(jk.conv_transpose), [X[:, None, ..., :8], np.stack([P["dense"]] * 2)], "[2,1,"),
    ],
    ids=["block", "segments", "bfloat16", "transposed"],
)
def test_the_first_and_last_candidates_pass_the_check(fn, args, word):
    found = passes(fn, *args)
    assert word in str([choice.signature(problem) for problem, _ in found])
    for problem, dtypes in found:
        trial, (first, *_, last) = Trial(problem, dtypes), choice.tunable(problem)
        assert "cpu" in (first.backend, last.backend)
        for candidate in (first, last):
            assert trial.checked(candidate.configuration)().keys() == set(problem.results)


def test_it_runs_nothing_and_leaves_the_arrays_alone(monkeypatch):
    calls, state = [], {}

    @functools.partial(jax.jit, donate_argnums=0)
    def layer(x):
        jax.debug.callback(calls.append, x)
        return depthwise(P, x)

    x = jnp.array(X)
    tuning = jk.autotune(lambda x, own: own.update(last=layer(x)), x, state, progress=False)
    jax.effects_barrier()
    assert len(tuning._entries) == 1
    assert (calls, state) == ([], {})
    np.testing.assert_array_equal(x, X)


def test_arguments_on_a_mesh():
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh):
        x = jax.device_put(X, jax.P("data"))
        tuning = jk.autotune(depthwise, P, x, progress=False)
        assert "as tuned" in jk.explain(jk.accelerate(depthwise, tuning=tuning), P, x)
    assert "float32[1,9,9,16]" in str(tuning)


def _off_by_one(found):
    return {"y": found["y"].at[0, 0, 0, 0].add(1)}


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (_off_by_one, "ArithmeticError: 1 of the 2592 elements of y are wrong"),
        (lambda found: {"y": found["y"].at[0, 0, 0, 0].set(np.nan)}, "1 of the 2592 elements"),
        (lambda found: 1 / 0, "ZeroDivisionError"),
    ],
    ids=["wrong", "nan", "does not compile"],
)
def test_a_faulty_default_is_dropped_and_reported(damage, cause, monkeypatch):
    run = Nhwc.run
    monkeypatch.setattr(Nhwc, "run", lambda *args: damage(run(*args)))
    assert kernels(jk.accelerate(depthwise), P, X) == [NHWC.name]
    with pytest.warns(UserWarning, match=f"jkernels .* JAX .* 'cpu: dwconv_nhwc.*{cause}") as said:
        tuning = jk.autotune(depthwise, P, X, progress=False)
    assert str(said[0].message) in str(tuning).splitlines()
    fast = jk.accelerate(depthwise, tuning=tuning)
    assert kernels(fast, P, X) != [NHWC.name]
    assert_trees_close(jax.jit(fast)(P, X), depthwise(P, X))


@pytest.mark.parametrize(("others", "is_replaced"), [(0.5e-3, True), (0.97e-3, False)])
def test_only_a_clear_gain_replaces_the_default(others, is_replaced, monkeypatch):
    runs = []

    def seconds(self, run):
        runs.append(run)
        return 1e-3 if run is runs[0] else others

    monkeypatch.setattr(search.Search, "_time", seconds)
    (entry,) = jk.autotune(depthwise, P, X, progress=False)._entries
    assert (entry.choice != entry.default) == is_replaced
    assert (entry.default_seconds, entry.seconds) == (1e-3, others if is_replaced else 1e-3)


def test_noise_is_no_gain():
    assert search.beats([1, 1, 3, 1], [2, 2, 2, 2], 0)
    assert not search.beats([1, 3, 3, 1, 1], [2, 2, 2, 2, 2], 0)
    assert not search.beats([1, 1, 1], [2, 2, 2], 1.5)


@pytest.mark.parametrize("how", ["interrupt", "budget"])
def test_it_keeps_what_it_has(how, monkeypatch):
    entry, done = search.Search.entry, []

    def first_only(self):
        if done:
            raise KeyboardInterrupt
        done.append(entry(self))
        if how == "budget":
            monkeypatch.setattr(_tune.time, "monotonic", lambda: time.time() * 2)
            monkeypatch.setattr(search.Search, "entry", None)
        return done[0]

    monkeypatch.setattr(search.Search, "entry", first_only)
    assert jk.autotune(loss, P, X, budget=np.int64(1000))._entries == tuple(done)


def test_nothing_to_tune():
    assert str(jk.autotune(jnp.sin, X)) == str(jk.autotune(loss, P, X, budget=0))
    assert str(jk.autotune(jnp.sin, X)) == "No layers were tuned."


def test_bad_arguments():
    for budget in (-1, "60", float("nan"), True):
        with pytest.raises(ValueError, match="budget must be a number of seconds"):
            jk.autotune(loss, P, X, budget=budget)
    with pytest.raises(TypeError, match="autotune takes a function"):
        jk.autotune(P, X)
    with pytest.raises(TypeError, match=r"Tuning\.load"):
        jk.accelerate(loss, tuning="tuning.json")
