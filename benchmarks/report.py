"""What every benchmark makes of its rows: a table, a file of results, a summary and a chart."""

import json
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from benchmarks import harness

# Fields of JSON. Each row has a "step", and the "seconds" of the contenders that were right.
Row = dict[str, Any]

FASTEST = "the fastest peer"
OURS = ("jkernels", "constant", "inside")
NAMES = {
    "jax": "plain JAX",
    "lax": "plain JAX",
    "torch": "PyTorch",
    "compiled": "torch.compile",
    "openvino": "OpenVINO",
    "xnnpack": "XNNPACK",
    "scipy": "SciPy",
    "opencv": "OpenCV",
    "against": "another commit",
}


class Suite(NamedTuple):
    name: str  # of its files
    labels: Mapping[str, int]  # the fields that head a row, with their widths
    columns: Mapping[str, Callable[[Row], str]] = {}  # those after the speed-ups
    no_peers: Sequence[str] = ()  # contenders that do not count as the fastest peer

    def fastest(self, row: Row) -> str | None:
        peers = (name for name in row["seconds"] if name not in (*OURS, *self.no_peers))
        return min(peers, key=row["seconds"].get, default=None)

    def speedups(self, row: Row, ours: str = "jkernels") -> dict[str, float]:
        """Over each other contender, and over the fastest peer."""
        seconds = row["seconds"]
        found = {name: own / seconds[ours] for name, own in seconds.items() if name not in OURS}
        return found | ({FASTEST: found[peer]} if (peer := self.fastest(row)) else {})

    def ratios(self, rows: Sequence[Row], ours: str = "jkernels") -> dict[str, dict[str, list]]:
        """The speed-ups of all the rows, by step and by contender."""
        found: dict[str, dict[str, list]] = {}
        for row in (row for row in rows if ours in row["seconds"]):
            for name, ratio in self.speedups(row, ours).items():
                found.setdefault(row["step"], {}).setdefault(name, []).append(ratio)
        return found


class Report:
    """Prints each row as it comes. A run that is stopped leaves the last whole file."""

    def __init__(self, suite: Suite, setup: Row, contenders: Sequence[str], folder: Path) -> None:
        self.suite, self.setup, self.contenders = suite, setup, contenders
        self.path, self.rows = folder / f"{suite.name}.json", list[Row]()
        folder.mkdir(parents=True, exist_ok=True)
        self.others = [name for name in contenders if name not in OURS]
        harness.announce(setup)
        print("Each result is checked against a wider type before it is timed.\n")
        titles = [f"{name} ms" for name in contenders] + [f"x {name}" for name in self.others]
        print(self._line({label: label for label in suite.labels}, [*titles, *suite.columns]))

    def line(self, row: Row) -> str:
        seconds, speedups = row["seconds"], self.suite.speedups(row)
        cells = [f"{seconds[n] * 1e3:.3f}" if n in seconds else "-" for n in self.contenders]
        cells += [f"{speedups[n]:.2f}" if n in speedups else "-" for n in self.others]
        return self._line(row, cells + [column(row) for column in self.suite.columns.values()])

    def add(self, row: Row) -> None:
        self.rows.append(row)
        print(self.line(row), flush=True)
        means = {
            step: {name: statistics.geometric_mean(own) for name, own in ratios.items()}
            for step, ratios in self.suite.ratios(self.rows).items()
        }
        whole = {"version": 1, **self.setup, "rows": self.rows, "geometric_means": means}
        (partial := self.path.with_suffix(".part")).write_text(json.dumps(whole, indent=1) + "\n")
        partial.replace(self.path)

    def finish(self) -> None:
        print("\nVALID. Speed-ups as geometric means, each with its least:")
        for ours in OURS:
            for step, ratios in self.suite.ratios(self.rows, ours).items():
                cells = (
                    f"{statistics.geometric_mean(own):.2f}x ({min(own):.2f}x) {name}"
                    for name, own in ratios.items()
                    if name != FASTEST or len(self.others) > 1
                )
                print(f"  {step}, {ours}: {', '.join(cells)}")
        if self.rows:
            write_chart(self.path.with_suffix(".png"), self.suite, self.setup, self.rows)
            print(f"Wrote {self.path}, and a chart beside it.")

    def _line(self, row: Row, cells: Sequence[str]) -> str:
        labels = (f"{row[label]!s:<{width}}" for label, width in self.suite.labels.items())
        return " ".join([*labels, *(f"{cell:>11}" for cell in cells)])


def write_chart(path: Path, suite: Suite, setup: Row, rows: Sequence[Row]) -> None:
    """A panel for each step, a line for each row, and a dot for its speed-up over each peer."""
    steps = list(dict.fromkeys(row["step"] for row in rows))
    others = list(dict.fromkeys(n for row in rows for n in row["seconds"] if n not in OURS))
    keys = [next(iter(suite.labels)), *suite.labels.keys() & {"batch"}]
    height = 1.8 + 0.25 * len(rows) / len(steps)
    figure = Figure(figsize=(4 + 4 * len(steps), height), layout="constrained")
    panels = figure.subplots(1, len(steps), sharey=True, squeeze=False)[0]
    for panel, step in zip(panels, steps, strict=True):
        own = [row for row in rows if row["step"] == step]
        names = [", batch ".join(str(row[key]) for key in keys) for row in own]
        for other, marker in zip(others, "osD^vP", strict=False):
            ratios = [suite.speedups(row).get(other, float("nan")) for row in own]
            panel.plot(ratios, names, marker, label=NAMES.get(other, other))
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set_xscale("log", base=2)
        panel.xaxis.set_major_formatter("{x:g}\N{MULTIPLICATION SIGN}")
        panel.set(title=step, xlabel="jkernels' speed-up")
        panel.grid(color="#e4e4e4")
    panels[0].invert_yaxis()
    if others:
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=6)
    figure.suptitle(f"JAX {setup['jax']}, {setup['device']}", fontsize=10)
    figure.savefig(path, dpi=100)
