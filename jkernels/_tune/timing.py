"""Wall-clock timing."""

import statistics
import time
from collections.abc import Callable

import jax

_QUEUE_SECONDS = 0.01


def median_seconds(run: Callable[[], object], budget: float) -> float:
    """The median of at least three runs, after a warm-up long enough to wake the threads."""
    times: list[float] = []
    for least, seconds in ((1, budget / 4), (3, budget)):
        times.clear()
        end = time.perf_counter() + seconds
        while len(times) < least or time.perf_counter() < end:
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
    return statistics.median(times)


def call_seconds(run: Callable[[], object], budget: float, *, is_remote: bool) -> float:
    """Of a JAX call. Waiting for an accelerator outlasts a small layer, so calls share a wait."""

    def queued(calls: int, budget: float) -> float:
        def queue() -> None:
            for _ in range(calls - 1):
                run()
            jax.block_until_ready(run())

        return median_seconds(queue, budget) / calls

    calls = min(max(int(_QUEUE_SECONDS / queued(1, budget / 4)), 1), 32) if is_remote else 1
    return queued(calls, budget)
