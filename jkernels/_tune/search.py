"""Finds the fastest right candidate for one pass of one layer."""

import dataclasses
import itertools
import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any

import jax

from jkernels._core import choice
from jkernels._core.choice import Candidate
from jkernels._core.op import Problem
from jkernels._core.tuning import Entry
from jkernels._tune.timing import call_seconds
from jkernels._tune.trial import Run, Trial
from jkernels._version import __version__

MAX_KERNELS = 4  # of a backend, the best guesses
MAX_CONFIGURATIONS = 8  # of a kernel
HOPELESS = 4  # times the least that is expected of a backend, past which a kernel is not tried
PROMISING = 1.5  # times the best so far, within which more of the same kind are tried
ROUNDS, ROUND_SECONDS = 9, 0.002
# A challenger must gain this much in all rounds but one. The seconds are what dispatch varies by.
LEAST_GAIN, LEAST_HOST_SECONDS, LEAST_DEVICE_SECONDS = 0.07, 15e-6, 2e-6


@dataclasses.dataclass
class Search:
    problem: Problem
    dtypes: dict[str, Any]  # of the operands
    deadline: float  # after which no further candidate is compiled
    report: Callable[[str], None]  # a candidate that is dropped
    _runs: dict[Candidate, Run] = dataclasses.field(default_factory=dict)
    _seconds: dict[Candidate, float] = dataclasses.field(default_factory=dict)

    def entry(self) -> Entry | None:
        """None if there is nothing to compare with, or nothing is right."""
        try:
            trial = Trial(self.problem, self.dtypes)
        except Exception as error:
            self._drop("the xla backend at full precision", error)
            return None
        default, named = choice.choose(self.problem), self.problem.op.implementation
        backends: dict[str, dict[str, list[Candidate]]] = {}
        for own in choice.tunable(self.problem):
            if named in (None, own.backend):
                kernels = backends.setdefault(own.backend, {})
                kernels.setdefault(own.configuration.kernel.name, []).append(own)

        self._try(trial, default)
        for name, kernels in backends.items():
            firsts = self._hopeful([own[0] for own in kernels.values()])
            # XLA's later methods are slow to compile, and seldom near its first.
            count = 1 if name == "xla" else None
            self._try_each(trial, (own for own in firsts[:count] if own != default))
            if count and self._is_promising(firsts[0]):
                self._try_each(trial, firsts[count:])
        for first, *others in itertools.chain(*(own.values() for own in backends.values())):
            if self._is_promising(first):
                tuned = [own for own in others if own.configuration.isa != "portable"]
                self._try_each(trial, tuned[: MAX_CONFIGURATIONS - 1])
        return self._race(default) if self._runs else None

    def _hopeful(self, candidates: list[Candidate]) -> list[Candidate]:
        kernels = [own.configuration.kernel for own in candidates[:MAX_KERNELS]]
        times = [kernel.nanoseconds(kernel.share(self.problem)[0]) for kernel in kernels]
        return [
            c for c, own in zip(candidates, times, strict=False) if own <= HOPELESS * min(times)
        ]

    def _is_promising(self, candidate: Candidate) -> bool:
        seconds = self._seconds.get(candidate)
        return seconds is not None and seconds < PROMISING * min(self._seconds.values())

    def _try_each(self, trial: Trial, candidates: Iterable[Candidate]) -> None:
        for candidate in candidates:
            if time.monotonic() < self.deadline:
                self._try(trial, candidate)

    def _try(self, trial: Trial, candidate: Candidate) -> None:
        try:
            run = trial.checked(candidate.configuration)
            self._seconds[candidate], self._runs[candidate] = self._time(run), run
        except Exception as error:  # A compiler may raise anything.
            self._drop(str(candidate), error)

    def _time(self, run: Run) -> float:
        return call_seconds(run, ROUND_SECONDS, is_remote=self.problem.platform != "cpu")

    def _race(self, default: Candidate) -> Entry:
        """The fastest two and the default take turns, so that they share the machine's noise."""
        ranked = sorted(self._runs, key=self._seconds.__getitem__)
        holder = default if default in self._runs else ranked[0]
        rivals = ranked[: min(ranked.index(holder), 2)]
        times = {own: [] if rivals else [self._seconds[own]] for own in (holder, *rivals)}
        for _ in range(ROUNDS if rivals else 0):
            for own, found in times.items():
                found.append(self._time(self._runs[own]))
        least = LEAST_HOST_SECONDS if self.problem.platform == "cpu" else LEAST_DEVICE_SECONDS
        winners = [own for own in rivals if beats(times[own], times[holder], least)]
        medians = {own: statistics.median(found) for own, found in times.items()}
        best = min(winners, key=medians.__getitem__, default=holder)
        return Entry(*self._key(), str(default), medians.get(default), str(best), medians[best])

    def _key(self) -> tuple[str, str, str]:
        signature: Any = choice.signature(self.problem)
        return choice.device_name(self.problem), signature.layer, signature.step

    def _drop(self, name: str, error: Exception) -> None:
        device, layer, step = self._key()
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        self.report(
            f"jkernels {__version__} with JAX {jax.__version__} on {device} dropped '{name}' "
            f"for {layer} ({step}): {cause}"
        )


def beats(rival: list[float], holder: list[float], least_seconds: float) -> bool:
    """Whether the gain is more than the noise, given their times in the same rounds."""
    pairs = zip(rival, holder, strict=True)
    return sum(held - own <= max(LEAST_GAIN * held, least_seconds) for own, held in pairs) <= 1
