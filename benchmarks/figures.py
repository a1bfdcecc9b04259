"""Writes the tables and the charts of the README and the docs, from benchmarks/headline.json.

A table goes between `<!-- figures: NAME -->` and `<!-- end -->`.
"""

import functools
import json
import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from benchmarks import main as layers
from benchmarks import signals
from benchmarks.headline import PATH
from benchmarks.models.main import SUITE as MODELS
from benchmarks.report import FASTEST, NAMES, Row, write_chart
from benchmarks.sweep import summary

ROOT = Path(__file__).parents[1]
TIMES = "\N{MULTIPLICATION SIGN}"
KINDS = {
    "agent": "An RL policy under `scan`",
    "simulator": "A PDE solver under `scan`",
    "unet_3d": "A 3D U-Net",
    "mobilenet_v2": "MobileNetV2, with depthwise layers",
    "resnet_18": "ResNet-18, with dense 2D layers",
}
_PLACE = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def _runs(table: str) -> list[Row]:
    return [run for run in json.loads(PATH.read_text())["runs"] if run["table"] == table]


def _rows(table: str) -> list[Row]:
    """Each with the facts about its run."""
    return [run | row for run in _runs(table) for row in run["rows"]]


def _table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (heading, ["---"] * len(heading), *rows))


def _times(ratio: float) -> str:
    return f"{ratio:.{2 if ratio < 3 else 1}f}{TIMES}"


def _cells(row: Row) -> list[str]:
    """Its time, the fastest peer, and its speed-ups."""
    ratios, other = MODELS.speedups(row), "constant" if "constant" in row["seconds"] else "inside"
    shown = ratios[FASTEST], MODELS.speedups(row, other)[FASTEST], ratios["jax"]
    milliseconds = f"{row['seconds']['jkernels'] * 1e3:.1f}"
    return [milliseconds, NAMES[str(MODELS.fastest(row))], *map(_times, shown)]


def _heading(other: str) -> list[str]:
    return ["ms", "Fastest peer", "Against it", f"The same, {other}", "Against plain JAX"]


def _networks(table: str, other: str) -> str:
    def line(row: Row) -> list[str]:
        in_xla = sum(own for name, own in row["profile"].items() if name.startswith("XLA "))
        share = f"{in_xla / sum(row['profile'].values()):.0%}"
        return [f"`{row['network']}`", *_cells(row), share, MODELS.columns["memory/jax"](row)]

    heading = ["Network", *_heading(other), "Time in XLA", "Memory, of plain JAX's"]
    return _table(heading, map(line, _rows(table)))


def _variants() -> str:
    def line(row: Row) -> list[str]:
        layout = row["layout"].replace("_", "-")
        return [
            f"`{row['network']}`",
            f"{row['step']}, {row['batch']}",
            layout,
            row["dtype"],
            *_cells(row),
        ]

    heading = [
        "Network",
        "Pass and batch",
        "Layout",
        "Type",
        *_heading("with constant weights or `grad` inside"),
    ]
    return _table(heading, map(line, _rows("variants")))


def _cores() -> str:
    def line(row: Row) -> list[str]:
        most = row["scaling"][-1]
        shares = f"{most['serial_share']:.0%}", f"{most['work']:.2f}"
        return [f"`{row['network']}`", *(_times(own["speedup"]) for own in row["scaling"]), *shares]

    rows, kinds = _rows("cores"), {True: "simulated", False: "measured"}
    counts = (f"{s['threads']} threads, {kinds[s['is_simulated']]}" for s in rows[0]["scaling"])
    return _table(["Network", *counts, "Serial share", "Work, of one thread's"], map(line, rows))


def _layers() -> str:
    lines = (
        [step, NAMES[peer], _times(statistics.geometric_mean(own)), _times(min(own))]
        for step, ratios in layers.SUITE.ratios(_rows("layers")).items()
        for peer, own in ratios.items()
        if peer != FASTEST
    )
    return _table(["Pass", "Against", "Geometric mean", "Worst"], lines)


def _sweep() -> str:
    lines = (
        [name, _times(mean), count + TIMES, f"{_times(worst)}: `{row['case']}`, {row['step']}"]
        for name, mean, count, ((worst, row), *_) in summary.losses(_rows("sweep"))
    )
    return _table(["Against", "Geometric mean", "Passes", "Worst"], lines)


def _signals() -> str:
    def line(name: str) -> list[str]:
        rows = [row for row in _rows("signals") if row["filter"] == name]
        times = ", ".join(f"{row['seconds']['jkernels'] * 1e3:.2f}" for row in rows)
        ratios = [*map(signals.SUITE.speedups, rows)]
        cells = (", ".join(_times(own[p]) for own in ratios if p in own) for p in signals.PEERS)
        return [name, TIMES.join(map(str, signals.FILTERS[name].x)), times, *cells]

    heading = ["Filter", "Input", "ms", *(f"Against {NAMES[peer]}" for peer in signals.PEERS)]
    return _table(heading, map(line, signals.FILTERS))


def _summary() -> str:
    def cell(ratios: list[float]) -> str:
        least, most = _times(min(ratios)), _times(max(ratios))
        return f"{_times(statistics.geometric_mean(ratios))} ({least} to {most})"

    def line(title: str, rows: list[Row], ours: str) -> list[str]:
        (ratios,) = MODELS.ratios(rows, ours).values()
        losses = (f"`{r['network']}`" for r in rows if MODELS.speedups(r, ours)[FASTEST] < 0.9)
        against_jax = cell(ratios["jax"]) if ours == "jkernels" else ""
        return [title, against_jax, cell(ratios[FASTEST]), ", ".join(losses) or "None"]

    inference, training = _rows("inference"), _rows("training")
    lines = [
        line(f"Inference, {len(inference)} networks", inference, "jkernels"),
        line("The same, with constant weights", inference, "constant"),
        line(f"Training, {len(training)} networks", training, "jkernels"),
    ]
    heading = ["", "Against plain JAX", "Against the fastest peer", f"Under 0.9{TIMES} of it"]
    return _table(heading, lines)


def _gains() -> str:
    def cells(network: str, table: str) -> list[str]:
        (ratios,) = (MODELS.speedups(row) for row in _rows(table) if row["network"] == network)
        return [_times(ratios["jax"]), _times(ratios[FASTEST])]

    lines = (
        [title, *cells(name, "inference"), *cells(name, "training")]
        for name, title in KINDS.items()
    )
    heading = [
        "",
        "Inference, against plain JAX",
        "Against the fastest peer",
        "Training, against plain JAX",
        "Against PyTorch",
    ]
    return _table(heading, lines)


def _machine() -> str:
    run = _runs("inference")[0]
    versions = f"JAX {run['jax']}, PyTorch {run['torch']} and OpenVINO {run['openvino']}"
    return f"Measured on {run['device']}, with {run['isa']} kernels; {versions}.\n"


TABLES: dict[str, Callable[[], str]] = {
    "machine": _machine,
    "summary": _summary,
    "inference": functools.partial(_networks, "inference", "with constant weights"),
    "training": functools.partial(_networks, "training", "with `grad` inside"),
    "gains": _gains,
    "variants": _variants,
    "cores": _cores,
    "layers": _layers,
    "sweep": _sweep,
    "signals": _signals,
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
    write_chart(ROOT / "docs/models.png", MODELS, _runs("inference")[0], _rows("inference"))
    write_chart(ROOT / "docs/cpu.png", layers.SUITE, _runs("layers")[0], _rows("layers"))


if __name__ == "__main__":
    main()
