"""Runs calls in processes that may crash or hang, and replaces those that do."""

import dataclasses
import importlib
import multiprocessing
import time
from collections.abc import Iterable, Iterator
from multiprocessing import connection
from typing import Any, NamedTuple


class Outcome(NamedTuple):
    value: Any = None
    failure: str | None = None


def _serve(module: str, pipe: Any) -> None:
    while True:
        function, *args = pipe.recv()
        try:
            pipe.send(Outcome(getattr(importlib.import_module(module), function)(*args)))
        except Exception as error:
            pipe.send(Outcome(failure=" ".join(f"{type(error).__name__}: {error}".split())[:400]))


class _Worker:
    def __init__(self, module: str) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(module, theirs), daemon=True)
        self.process.start()
        theirs.close()

    def outcome(self) -> Outcome:
        try:
            return self.pipe.recv()
        except (EOFError, OSError):
            self.process.join()
            return Outcome(failure=f"its process crashed, with status {self.process.exitcode}")

    def stop(self) -> None:
        self.process.kill()
        self.process.join()


@dataclasses.dataclass
class Pool:
    """A call is the name of a function of `module`, and then its arguments."""

    module: str
    deadline: float  # at which calls are abandoned
    patience: float  # seconds, after which a call has hung
    _idle: list[_Worker] = dataclasses.field(default_factory=list)

    def run(self, calls: Iterable[tuple], jobs: int) -> Iterator[tuple[tuple, Outcome]]:
        """Each call with its outcome, as it ends."""
        waiting, busy = list(calls)[::-1], dict[_Worker, tuple[tuple, float]]()
        try:
            while (waiting or busy) and time.monotonic() < self.deadline:
                while waiting and len(busy) < jobs:
                    worker = self._idle.pop() if self._idle else _Worker(self.module)
                    worker.pipe.send(waiting[-1])
                    busy[worker] = waiting.pop(), time.monotonic() + self.patience
                end = min(self.deadline, *(end for _, end in busy.values()))
                ready = connection.wait([own.pipe for own in busy], end - time.monotonic())
                for worker, (call, end) in list(busy.items()):
                    if worker.pipe in ready:
                        outcome = worker.outcome()
                    elif time.monotonic() >= end:
                        outcome = Outcome(failure=f"it hung for {self.patience:g} s")
                    else:
                        continue
                    del busy[worker]
                    if outcome.failure:  # After a fault, a card refuses that process any more work.
                        worker.stop()
                    else:
                        self._idle.append(worker)
                    yield call, outcome
        finally:
            for worker in busy:
                worker.stop()

    def one(self, *call: Any) -> Outcome | None:
        """None if the deadline came first."""
        return dict(enumerate(outcome for _, outcome in self.run([call], 1))).get(0)

    def close(self, keep: int = 0) -> None:
        while len(self._idle) > keep:
            self._idle.pop().stop()
