"""The layers' table and chart."""

from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from benchmarks import harness

FASTEST = "the fastest peer"


class Row(NamedTuple):
    layer: str
    batch: int
    step: str
    implementation: str
    seconds: dict[str, float]  # by contender; a peer with a wrong result is left out
    floor_seconds: float  # at the measured ceilings

    @property
    def peers(self) -> list[str]:
        return [name for name in self.seconds if name != "jkernels"]

    def speedup(self, peer: str | None = None) -> float:
        """How many times as fast as one peer, or as the fastest."""
        times = [self.seconds[name] for name in ([peer] if peer else self.peers)]
        return min(times, default=float("nan")) / self.seconds["jkernels"]

    @property
    def share_of_limit(self) -> float:
        return self.floor_seconds / self.seconds["jkernels"]


def heading(contenders: list[str]) -> str:
    times = "".join(f"{name + ' µs':>13}" for name in contenders)
    start = f"{'layer':<16}{'batch':>5} {'pass':<9}{'runs on':<11}"
    return f"{start}{times}{'speed-up':>10}{'of limit':>10}"


def line(row: Row, contenders: list[str]) -> str:
    times = "".join(
        f"{row.seconds[name] * 1e6:13.1f}" if name in row.seconds else f"{'-':>13}"
        for name in contenders
    )
    start = f"{row.layer:<16}{row.batch:>5} {row.step:<9}{row.implementation:<11}"
    speedup = f"{row.speedup():.2f}x" if row.peers else "-"
    return f"{start}{times}{speedup:>10}{row.share_of_limit:10.0%}"


def means(rows: list[Row]) -> dict[str, dict[str, float]]:
    """For each pass, the geometric mean of the speed-up over each peer and over the fastest."""
    found: dict[str, dict[str, float]] = {}
    ratios = [((row.step, peer), row.speedup(peer)) for row in rows for peer in row.peers]
    ratios += [((row.step, FASTEST), row.speedup()) for row in rows if row.peers]
    for (step, peer), mean in harness.geometric_means(ratios).items():
        found.setdefault(step, {})[peer] = mean
    return found


def write_chart(path: Path, setup: dict[str, Any], rows: list[Row]) -> None:
    steps = list(dict.fromkeys(row.step for row in rows))
    size = (1.5 + 3.5 * len(steps), 1.4 + 0.2 * len(rows) / len(steps))
    figure = Figure(figsize=size, layout="constrained")
    panels = figure.subplots(1, len(steps), sharey=True, squeeze=False)[0]
    for panel, step in zip(panels, steps, strict=True):
        own = [row for row in rows if row.step == step]
        labels = [f"{row.layer}, batch {row.batch}" for row in own]
        bars = panel.barh(labels, [row.speedup() for row in own], color="#3b7ea1")
        panel.bar_label(bars, fmt="%.1f", padding=2, fontsize=8)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.margins(x=0.12, y=0.01)
        first, *others = {peer for row in rows for peer in row.peers} or {FASTEST}
        panel.set(title=step, xlabel=f"speed-up over {FASTEST if others else first}")
        panel.tick_params(labelsize=8)
    panels[0].invert_yaxis()
    peers = " and ".join(dict.fromkeys(peer for row in rows for peer in row.peers))
    figure.suptitle(f"jkernels against {peers}: {setup['dtype']}, {setup['device']}", fontsize=10)
    figure.savefig(path, dpi=110)
