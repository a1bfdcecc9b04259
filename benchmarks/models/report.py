"""The networks' table and chart."""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

LOOKS = {
    "jax": ("plain JAX", "#b9b9b9"),
    "torch": ("PyTorch", "#f0cf9f"),
    "compiled": ("torch.compile", "#e0a458"),
    "openvino": ("OpenVINO", "#a9683a"),
    "against": ("another commit", "#7d9c7a"),
    "jkernels": ("jk.accelerate", "#8fbad0"),
    "inside": ("jk.accelerate, grad inside", "#5f9bbb"),
    "constant": ("jk.accelerate, constant weights", "#3b7ea1"),
}
PEERS = ("torch", "compiled", "openvino")


class Row(NamedTuple):
    network: str
    batch: int
    step: str
    seconds: dict[str, float]  # by contender; a peer with a wrong result is left out
    peak_bytes: dict[str, int]
    errors: dict[str, list[float]]  # of the logits, and of any gradients
    profile: Mapping[str, float] = {}  # jkernels' seconds, by kernel
    scaling: Sequence[Any] = ()  # of `cores.Scaling`

    def speedups(self) -> dict[str, float]:
        """Over plain JAX, and of each of ours over the fastest other framework."""
        found = {"jkernels/jax": self.seconds["jax"] / self.seconds["jkernels"]}
        if "against" in self.seconds:
            found["jkernels/against"] = self.seconds["against"] / self.seconds["jkernels"]
        if peers := [self.seconds[name] for name in PEERS if name in self.seconds]:
            ours = [name for name in ("jkernels", "constant", "inside") if name in self.seconds]
            found |= {f"{name}/peer": min(peers) / self.seconds[name] for name in ours}
        return found


def _ratios(contenders: list[str]) -> list[str]:
    return [*Row("", 0, "", dict.fromkeys(contenders, 1), {}, {}).speedups()]


def heading(contenders: list[str]) -> str:
    times = "".join(f"{name + ' ms':>12}" for name in contenders)
    ratios = "".join(f"{name:>17}" for name in _ratios(contenders))
    return f"{'network':<16}{'batch':>5} {'pass':<10}{times}{ratios}{'memory/jax':>12}"


def line(row: Row, contenders: list[str]) -> str:
    seconds, speedups = row.seconds, row.speedups()
    times = "".join(f"{f'{seconds[n] * 1e3:.1f}' if n in seconds else '-':>12}" for n in contenders)
    ratios = "".join(
        f"{f'{speedups[n]:.2f}x' if n in speedups else '-':>17}" for n in _ratios(contenders)
    )
    memory = row.peak_bytes["jkernels"] / row.peak_bytes["jax"]
    return f"{row.network:<16}{row.batch:>5} {row.step:<10}{times}{ratios}{memory:12.2f}"


def summary(rows: list[Row]) -> str:
    found: dict[tuple[str, str], list[float]] = {}
    for row in rows:
        for name, ratio in row.speedups().items():
            found.setdefault((row.step, name), []).append(ratio)
    return "".join(
        f"\n{step}, {name}: geometric mean {statistics.geometric_mean(own):.2f}x, "
        f"least {min(own):.2f}x"
        for (step, name), own in found.items()
    )


def write_chart(path: Path, setup: dict[str, Any], rows: list[Row]) -> None:
    """A panel for each pass and batch. A network's speeds are shares of its highest."""
    panels: dict[str, list[Row]] = {}
    for row in rows:
        panels.setdefault(f"{row.step}, batch {row.batch}", []).append(row)
    parts = [(t, own[i : i + 7]) for t, own in panels.items() for i in range(0, len(own), 7)]
    figure = Figure(
        figsize=(10, 0.9 + 2 * len(parts)),
        layout="constrained",
    )
    axes, keys = figure.subplots(len(parts), squeeze=False)[:, 0], {}
    for panel, (title, own) in zip(axes, parts, strict=True):
        for place, row in enumerate(own):
            names, least = (
                [name for name in LOOKS if name in row.seconds],
                min(row.seconds.values()),
            )
            for index, name in enumerate(names):
                (label, colour), rate = LOOKS[name], row.batch / row.seconds[name]
                middle = place + (index - (len(names) - 1) / 2) * 0.125
                keys[label] = panel.bar(middle, least / row.seconds[name], 0.12, color=colour)
                panel.bar_label(keys[label], [f"{rate:.{1 if rate < 10 else 0}f}"], fontsize=6.5)
        panel.set_xticks(range(len(own)), [row.network for row in own])
        panel.set_yticks([])
        panel.set_title(title, fontsize=10)
        panel.spines[["left", "top", "right"]].set_visible(False)
        panel.margins(x=0.01, y=0.1)
    figure.legend(
        keys.values(), keys, loc="outside lower center", ncols=6, frameon=False, fontsize=9
    )
    facts = f"side {setup['side']}, {setup['dtype']}, JAX {setup['jax']}, {setup['device']}"
    figure.suptitle(f"Inputs a second: {facts}", fontsize=11)
    figure.savefig(path, dpi=110)
