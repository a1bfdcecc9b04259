"""What the sweep's rows add up to. A row's "calls" are to kernels, with each candidate's time."""

import statistics
from collections.abc import Callable, Sequence

from benchmarks.report import Row

MIN_SECONDS = 50e-6  # Below this, a call's overhead hides the kernel.


def best(call: Row) -> str:
    return min(call["seconds"], key=call["seconds"].get)


def kernels(row: Row) -> str:
    names = ((call["default"], best(call)) for call in row["calls"])
    return " + ".join(own + f" (best: {other})" * (own != other) for own, other in names)


def against_best(row: Row) -> float:
    """The best candidates' time over the defaults'."""
    default = sum(call["seconds"][call["default"]] for call in row["calls"])
    return sum(call["seconds"][best(call)] for call in row["calls"]) / default


def _against(peer: str) -> Callable[[Row], float | None]:
    return lambda row: row["seconds"].get(peer, 0) / row["seconds"]["jkernels"] or None


# Each ratio, and the least that is not a loss.
_RATIOS = {
    "plain JAX": (_against("lax"), 0.9),
    "PyTorch": (_against("torch"), 0.7),
    "the best candidate": (against_best, 0.5),
}


def losses(rows: Sequence[Row]) -> list[tuple[str, float, str, list[tuple[float, Row]]]]:
    """For each rival: its name, our mean speed, how many rows lose, and the rows, worst first."""
    found = []
    rows = [row for row in rows if row["seconds"]["jkernels"] > MIN_SECONDS]
    for name, (ratio, least) in _RATIOS.items():
        pairs = [(own, row) for row in rows if (own := ratio(row))]
        if ratios := [own for own, _ in pairs]:
            count = f"{sum(own < least for own in ratios)} of {len(ratios)} under {least}"
            pairs.sort(key=lambda pair: pair[0])
            found.append((name, statistics.geometric_mean(ratios), count, pairs))
    return found
