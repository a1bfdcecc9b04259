"""Runs calls in processes that may crash or hang, and replaces those that do."""

import dataclasses
import functools
import importlib
import math
import multiprocessing
import time
from collections.abc import Iterable, Iterator
from multiprocessing import connection
from typing import Any, NamedTuple

from benchmarks.harness import one_line


class Outcome(NamedTuple):
    value: Any = None
    error: Exception | None = None  # what it raised; a ChildProcessError if it crashed or hung


def _next_call(pipe: Any) -> tuple | None:
    try:
        return pipe.recv()
    except EOFError:  # The benchmark has ended.
        return None


def _serve(pipe: Any) -> None:
    for module, function, *args in iter(functools.partial(_next_call, pipe), None):
        try:
            pipe.send(Outcome(getattr(importlib.import_module(module), function)(*args)))
        except Exception as error:  # A framework's own exception may not survive pickling.
            is_builtin = type(error).__module__ == "builtins"
            pipe.send(Outcome(error=error if is_builtin else RuntimeError(one_line(error))))


class _Process:
    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs,), daemon=True)
        self.process.start()
        theirs.close()

    def outcome(self) -> Outcome:
        try:
            return self.pipe.recv()
        except (EOFError, OSError):
            self.process.join()
            return Outcome(
                error=ChildProcessError(f"it crashed, with status {self.process.exitcode}")
            )

    def stop(self) -> None:
        self.process.kill()
        self.process.join()


@dataclasses.dataclass
class Pool:
    """A call is the name of a module, that of a function in it, and then the arguments."""

    deadline: float = math.inf  # at which calls are abandoned
    patience: float = 3600  # seconds, after which a call has hung
    fatal: type[Exception] = ChildProcessError  # the errors after which a process is replaced
    _idle: list[_Process] = dataclasses.field(default_factory=list)

    def run(self, calls: Iterable[tuple], jobs: int) -> Iterator[tuple[tuple, Outcome]]:
        """Each call with its outcome, as it ends."""
        waiting, busy = list(calls)[::-1], dict[_Process, tuple[tuple, float]]()
        try:
            while (waiting or busy) and time.monotonic() < self.deadline:
                while waiting and len(busy) < jobs:
                    worker = self._idle.pop() if self._idle else _Process()
                    worker.pipe.send(waiting[-1])
                    busy[worker] = waiting.pop(), time.monotonic() + self.patience
                end = min(self.deadline, *(end for _, end in busy.values()))
                ready = connection.wait([own.pipe for own in busy], end - time.monotonic())
                for worker, (call, end) in list(busy.items()):
                    if worker.pipe in ready:
                        outcome = worker.outcome()
                    elif time.monotonic() >= end:
                        outcome = Outcome(
                            error=ChildProcessError(f"it hung for {self.patience:g} s")
                        )
                    else:
                        continue
                    del busy[worker]
                    if isinstance(outcome.error, self.fatal):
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
