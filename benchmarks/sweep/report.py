"""The sweep's rows, and the worst of them."""

import statistics
from collections.abc import Callable
from typing import NamedTuple

MIN_SECONDS = 50e-6  # Below this, a call's overhead hides the kernel.
LEVEL = 0.97  # Two timings of the same program differ by this much.


class Call(NamedTuple):
    """To a kernel. The backward pass of a transposed layer makes two."""

    results: tuple[str, ...]
    default: str
    seconds: dict[str, float]  # by candidate

    @property
    def best(self) -> str:
        return min(self.seconds, key=self.seconds.__getitem__)


class Row(NamedTuple):
    case: str
    step: str
    seconds: dict[str, float]  # of jkernels and its peers
    calls: list[Call]

    def speedup(self, peer: str) -> float:
        return self.seconds.get(peer, float("inf")) / self.seconds["jkernels"]

    @property
    def regret(self) -> float:
        """The defaults' time over the best candidates'."""
        default = sum(call.seconds[call.default] for call in self.calls)
        return default / sum(call.seconds[call.best] for call in self.calls)

    def __str__(self) -> str:
        ratios = "".join(f"{self.speedup(peer):8.2f}" for peer in ("lax", "torch"))
        names = (c.default + f" (best: {c.best})" * (c.best != c.default) for c in self.calls)
        start = f"{self.case:<48}{self.step:<9}{self.seconds['jkernels'] * 1e6:9.0f}"
        return f"{start}{ratios}{self.regret:8.2f}  {' + '.join(names)}"


HEADING = f"{'layer':<48}{'pass':<9}{'µs':>9}{'lax':>8}{'torch':>8}{'/ best':>8}  kernels"


def summary(rows: list[Row], shown: int = 8) -> str:
    rows = [row for row in rows if row.seconds["jkernels"] > MIN_SECONDS]
    lines = [f"{len(rows)} rows take over {MIN_SECONDS * 1e6:.0f} µs."]
    if not rows:
        return lines[0]

    def worst(title: str, key: Callable[[Row], float]) -> list[str]:
        return ["", title, *map(str, sorted(rows, key=key)[:shown])]

    for peer, least in (("lax", 0.9), ("torch", 0.7)):
        if ratios := [row.speedup(peer) for row in rows if peer in row.seconds]:
            title = f"Against {peer}: {statistics.geometric_mean(ratios):.2f}x as a geometric mean"
            title += f", and {sum(ratio < least for ratio in ratios)} under {least}x. The worst:"
            lines += worst(title, lambda row, peer=peer: row.speedup(peer))  # type: ignore[misc]
    regrets = [row.regret for row in rows]
    title = f"The default takes {statistics.geometric_mean(regrets):.2f}x the best candidate's time"
    title += f", and {sum(regret > 2 for regret in regrets)} take over 2x. The worst:"
    level = statistics.mean(min(map(row.speedup, ("lax", "torch"))) >= LEVEL for row in rows)
    lines += worst(title, lambda row: -row.regret)
    return "\n".join([*lines, "", f"{level:.1%} are at least level with every peer."])
