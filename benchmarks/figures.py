"""Writes the tables and the charts of the README and the docs, from benchmarks/headline.json.

A table goes between `<!-- figures: NAME -->` and `<!-- end -->`.
"""

import functools
import json
import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks import report as layers
from benchmarks.headline import PATH
from benchmarks.models import report
from benchmarks.models.report import LOOKS, PEERS, Row

ROOT = Path(__file__).parents[1]
TIMES = "\N{MULTIPLICATION SIGN}"
_PLACE = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def _runs(table: str) -> list[dict[str, Any]]:
    return [run for run in json.loads(PATH.read_text())["runs"] if run["table"] == table]


def _rows(table: str) -> list[Row]:
    return [Row(**row) for run in _runs(table) for row in run["rows"]]


def _table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (heading, ["---"] * len(heading), *rows))


def _times(ratio: float) -> str:
    return f"{ratio:.{2 if ratio < 3 else 1}f}{TIMES}"


def _fastest(row: Row) -> str:
    return min((name for name in PEERS if name in row.seconds), key=row.seconds.__getitem__)


def _cells(row: Row) -> list[str]:
    """Its time, the fastest peer, and its speed-ups."""
    ratios, other = row.speedups(), "constant" if "constant" in row.seconds else "inside"
    names = "jkernels/peer", f"{other}/peer", "jkernels/jax"
    start = f"{row.seconds['jkernels'] * 1e3:.1f}", LOOKS[_fastest(row)][0]
    return [*start, *(_times(ratios[name]) for name in names)]


def _heading(other: str) -> list[str]:
    return ["ms", "Fastest peer", "Against it", f"The same, {other}", "Against plain JAX"]


def _networks(table: str, other: str) -> str:
    def line(row: Row) -> list[str]:
        in_xla = sum(own for name, own in row.profile.items() if name.startswith("XLA "))
        memory = row.peak_bytes["jkernels"] / row.peak_bytes["jax"]
        shares = f"{in_xla / sum(row.profile.values()):.0%}", f"{memory:.2f}"
        return [f"`{row.network}`", *_cells(row), *shares]

    heading = ["Network", *_heading(other), "Time in XLA", "Memory, of plain JAX's"]
    return _table(heading, map(line, _rows(table)))


def _variants() -> str:
    lines = (
        [f"`{row['network']}`", run["layout"].replace("_", "-"), run["dtype"], *_cells(Row(**row))]
        for run in _runs("variants")
        for row in run["rows"]
    )
    return _table(["Network", "Layout", "Type", *_heading("with constant weights")], lines)


def _cores() -> str:
    def line(row: Row) -> list[str]:
        most = row.scaling[-1]
        speedups = (_times(own["speedup"]) for own in row.scaling)
        return [f"`{row.network}`", *speedups, f"{most['serial_share']:.0%}", f"{most['work']:.2f}"]

    rows = _rows("cores")
    kinds = {True: "simulated", False: "measured"}
    counts = (f"{own['threads']} threads, {kinds[own['is_simulated']]}" for own in rows[0].scaling)
    return _table(["Network", *counts, "Serial share", "Work, of one thread's"], map(line, rows))


def _layer_rows() -> list[layers.Row]:
    return [layers.Row(**row) for run in _runs("layers") for row in run["rows"]]


def _layers() -> str:
    rows, names = _layer_rows(), {"torch": "PyTorch", "xnnpack": "XNNPACK"}
    lines = (
        [
            step,
            names[peer],
            _times(mean),
            _times(min(r.speedup(peer) for r in rows if r.step == step)),
        ]
        for step, means in layers.means(rows).items()
        for peer, mean in means.items()
        if peer in names
    )
    return _table(["Pass", "Against", "Geometric mean", "Worst"], lines)


def _summary() -> str:
    def cell(rows: list[Row], name: str) -> str:
        ratios = [row.speedups()[name] for row in rows]
        least, most = _times(min(ratios)), _times(max(ratios))
        return f"{_times(statistics.geometric_mean(ratios))} ({least} to {most})"

    def line(title: str, rows: list[Row], ours: str) -> list[str]:
        losses = ", ".join(f"`{r.network}`" for r in rows if r.speedups()[f"{ours}/peer"] < 0.9)
        ratios = (
            cell(rows, "jkernels/jax") if ours == "jkernels" else "",
            cell(rows, f"{ours}/peer"),
        )
        return [title, *ratios, losses or "None"]

    inference, training = _rows("inference"), _rows("training")
    lines = [
        line(f"Inference, {len(inference)} networks", inference, "jkernels"),
        line("The same, with constant weights", inference, "constant"),
        line(f"Training, {len(training)} networks", training, "jkernels"),
    ]
    return _table(
        ["", "Against plain JAX", "Against the fastest peer", f"Under 0.9{TIMES} of it"], lines
    )


def _machine() -> str:
    run = _runs("inference")[0]
    versions = f"JAX {run['jax']}, PyTorch {run['torch']} and OpenVINO {run['openvino']}"
    return f"Measured on {run['device']}, with {run['isa']} kernels; {versions}.\n"


TABLES: dict[str, Callable[[], str]] = {
    "machine": _machine,
    "summary": _summary,
    "inference": functools.partial(_networks, "inference", "with constant weights"),
    "training": functools.partial(_networks, "training", "with `grad` inside"),
    "variants": _variants,
    "cores": _cores,
    "layers": _layers,
}


def pages() -> dict[Path, str]:
    """What each page that has figures should say."""
    paths = ROOT / "README.md", *(ROOT / "docs").glob("*.md")
    texts = {path: path.read_text(encoding="utf-8") for path in paths}
    return {
        path: _PLACE.sub(lambda found: f"{found[1]}\n{TABLES[found[2]]()}\n{found[3]}", text)
        for path, text in texts.items()
        if _PLACE.search(text)
    }


def main() -> None:
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
    report.write_chart(ROOT / "docs/models.png", _runs("inference")[0], _rows("inference"))
    layers.write_chart(ROOT / "docs/cpu.png", _runs("layers")[0], _layer_rows())


if __name__ == "__main__":
    main()
