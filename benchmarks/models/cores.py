"""A step's time on more cores than there are: simulated, as csrc/runtime/simulation.h describes."""

import ctypes
import os
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from jkernels._backends.cpu import library

ROUNDS = 7


class Totals(ctypes.Structure):
    """Those of Simulation, in seconds."""

    _fields_ = tuple((name, ctypes.c_double) for name in ("in_calls", "in_tasks", "in_loops"))


class Scaling(NamedTuple):
    """The last three are of our own calls alone. XLA's operations are taken to stay serial."""

    threads: int
    is_simulated: bool
    speedup: float  # of the whole step, over one thread
    of_our_calls: float
    serial_share: float  # of their time on this many threads, spent outside parallel loops
    work: float  # of theirs on one thread

    def __str__(self) -> str:
        start = f"    {self.threads:>3} threads: {self.speedup:5.2f}x"
        if not self.is_simulated:
            return f"{start} measured"
        return (
            f"{start} simulated, and {self.of_our_calls:5.2f}x in our own calls, "
            f"with {self.serial_share:4.0%} serial and {self.work:.2f} of the work"
        )


def available() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def confine(count: int) -> None:
    """To so many cores. XLA sizes its pool by them, so call it before JAX runs anything."""
    os.sched_setaffinity(0, available()[:count])


def wake_seconds() -> float:
    """From asking a sleeping thread to work until it does."""
    measure = library.opened().jkernels_wake_seconds
    measure.restype = ctypes.c_double
    return measure()


def simulate(threads: int, wake: float) -> Totals:
    """Starts afresh with so many threads, or with 0 stops. Returns the totals until now."""
    function = library.opened().jkernels_simulate
    function.argtypes, function.restype = (ctypes.c_int64, ctypes.c_double), Totals
    return function(threads, wake)


def simulated(run: Callable[[], Any], threads: int, wake: float) -> Scaling:
    """The process must be confined to one core, so that XLA runs one operation at a time."""

    def once(threads: int) -> tuple[float, Totals]:
        simulate(threads, wake)
        run()  # Each worker's scratch is allocated.
        simulate(threads, wake)
        start = time.perf_counter()
        run()
        seconds = time.perf_counter() - start
        return seconds, simulate(0, 0)

    rounds = []
    for _ in range(ROUNDS):
        (whole, one), (_, many) = once(1), once(threads)
        serial = many.in_calls - many.in_tasks
        ours = serial + many.in_loops
        step = whole / (whole - one.in_calls + ours)
        rounds.append((step, one.in_calls / ours, serial / ours, many.in_calls / one.in_calls))
    return Scaling(threads, True, *map(statistics.median, zip(*rounds, strict=True)))
