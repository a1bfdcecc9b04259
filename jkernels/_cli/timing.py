"""Wall-clock timing."""

import statistics
import time
from collections.abc import Callable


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
