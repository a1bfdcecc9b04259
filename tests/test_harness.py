"""What the benchmarks share: the race, the processes and the simulation of many cores."""

import time

import jax
import numpy as np
import pytest

import jkernels as jk
from benchmarks import commits, figures, harness
from benchmarks.models.cores import simulate
from benchmarks.processes import Pool

pytestmark = pytest.mark.host


def raising(error):
    def contender():
        raise error

    return contender


def test_contenders_take_turns_and_keep_their_medians():
    turns, times = [], {"jkernels": iter([3, 1, 2]), "peer": iter([4, 9, 3]), "slow": iter([6])}
    contenders = {name: lambda name=name: turns.append(name) or next(times[name]) for name in times}
    assert harness.race("", contenders) == {"jkernels": 2, "peer": 4, "slow": 6}
    assert turns == [*times, *["jkernels", "peer"] * 2]


@pytest.mark.parametrize("error", [ArithmeticError("y is wrong"), ChildProcessError("it crashed")])
def test_a_peer_that_fails_is_left_out_with_a_note(error, capsys):
    assert harness.race("conv", {"jkernels": lambda: 1, "peer": raising(error)}) == {"jkernels": 1}
    assert f"Leaving out peer for conv: {type(error).__name__}: {error}" in capsys.readouterr().err


def test_a_wrong_result_of_ours_stops_the_run():
    with pytest.raises(SystemExit, match=r"INVALID: conv.*y is wrong"):
        harness.race("conv", {"jkernels": raising(ArithmeticError("y is wrong"))})


def test_a_pool_survives_a_crash_an_error_and_a_hang():
    pool, pid = Pool(), ("os", "getpid")
    calls = [pid, ("os", "stat", ""), pid, ("os", "abort"), pid]
    first, raised, second, crashed, last = (outcome for _, outcome in pool.run(calls, 1))
    assert first == second != last and not last.error
    assert isinstance(raised.error, FileNotFoundError)
    assert "crashed, with status -6" in str(crashed.error)
    pool.close()

    calls = [("time", "sleep", 600)] * 2
    hung = [str(outcome.error) for _, outcome in Pool(patience=0.5).run(calls, 2)]
    assert hung == ["it hung for 0.5 s"] * 2
    assert list(Pool(deadline=time.monotonic() + 0.5).run(calls, 2)) == []


def test_simulated_threads_give_the_same_result_and_pay_for_waking():
    random = np.random.default_rng(0)
    x, w = (random.standard_normal(s, np.float32) for s in ((4, 32, 32, 64), (3, 3, 64, 64)))
    expected, totals = jax.device_get(jk.conv(x, w)), []
    for wake in (0, 1000):
        simulate(16, wake)
        try:
            np.testing.assert_array_equal(jk.conv(x, w), expected)
        finally:
            totals.append(simulate(0, 0))
    assert 0 < totals[0].in_loops < totals[0].in_tasks < totals[0].in_calls
    assert totals[1].in_loops == pytest.approx(totals[1].in_tasks)  # No helper wakes in time.


def test_a_mistyped_commit(tmp_path):
    with pytest.raises(ValueError, match="no commit"):
        commits.build("--no-such-commit", tmp_path)


def test_the_figures_in_the_docs_are_those_that_were_measured():
    pages = figures.pages()
    assert len(pages) == 3
    for path, text in pages.items():
        assert path.read_text(encoding="utf-8") == text, "run benchmarks/run figures"
