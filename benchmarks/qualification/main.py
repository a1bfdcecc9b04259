"""Checks every kernel family against float64, and times it beside XLA and PyTorch.

The defaults come first. Each result is written as it comes, and a second run resumes.
"""

import argparse
import contextlib
import importlib.util
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import flags, harness, processes, workers
from benchmarks.processes import Pool
from benchmarks.qualification import items
from benchmarks.qualification.items import DEFAULT, Item
from benchmarks.sweep import cases

WRONG, UNFINISHED = 1, 3  # exit statuses
LEVEL = 0.97  # Two timings of the same program differ by this much.
IN_JAX, IN_TORCH = "benchmarks.qualification.with_jax", "benchmarks.with_torch"


class Outcome(NamedTuple):
    value: Any = None
    failure: str | None = None

    @classmethod
    def of(cls, found: processes.Outcome) -> "Outcome":
        return cls(found.value, harness.one_line(found.error) if found.error else None)


class Results:
    def __init__(self, path: Path, setup: dict[str, str]) -> None:
        self.path, self.setup, self.journal = path, setup, harness.Journal(path, setup)
        self.done = {
            Item(**own["item"]): Outcome(own["value"], own["failure"])
            for own in self.journal.records
        }

    def add(self, item: Item, outcome: Outcome) -> None:
        self.journal.add(item=item._asdict(), **outcome._asdict())
        self.done[item] = outcome
        if outcome != Outcome():
            print(_line(item, outcome), flush=True)

    def is_due(self, item: Item) -> bool:
        """Only what is right is timed."""
        checked = self.done.get(item._replace(task="check"))
        is_void = item.task == "time" and checked is not None and not checked.value
        return item not in self.done and not is_void

    def verdict(self, kernel: str, wanted: list[Item]) -> str:
        own = [item for item in wanted if item.kernel == kernel]
        done = [(item.task, self.done[item]) for item in own if item in self.done]
        right = sum(task == "check" and bool(outcome.value) for task, outcome in done)
        failed = sum(bool(outcome.failure) for _, outcome in done)
        parts = [f"{right} right", *[f"{failed} FAILED"] * bool(failed)]
        times = [outcome.value for task, outcome in done if task == "time" and outcome.value]
        for peer in ("lax", "torch"):
            if ratios := [own[peer] / own["jkernels"] for own in times if peer in own]:
                slower = sum(ratio < LEVEL for ratio in ratios)
                mean = statistics.geometric_mean(ratios)
                parts.append(f"{mean:.2f}x {peer} (worst {min(ratios):.2f}x, {slower} slower)")
        if left := sum(map(self.is_due, own)):
            parts.append(f"{left} still to do")
        return f"{kernel}: {', '.join(parts)}"


def _line(item: Item, outcome: Outcome) -> str:
    start, found = f"{item.kernel:<21}{item.case:<34}{item.step:<9}", outcome.value
    if outcome.failure:
        return f"{start}FAILED its {item.task}: {outcome.failure}"
    if item.task == "check":
        return f"{start}right on {found}"
    ratios = (f"{found[p] / found['jkernels']:.2f}x {p}" for p in found if p != "jkernels")
    return f"{start}{found['jkernels'] * 1e6:,.1f} us, {', '.join(ratios)}"


def make_parser() -> argparse.ArgumentParser:
    parser = flags.parser("qualify", __doc__, "--no-torch", seconds=0.05)
    add = parser.add_argument
    words = "in place of the usual: '56/144/3@64,first,float16'"
    add("layers", nargs="*", type=flags.checked(cases.parse), help=words)
    add("--minutes", type=float, default=60, help="after which it stops (default: 60)")
    add("--jobs", type=flags.positive, help="processes that compile (default: the cores, up to 8)")
    add("--hang", type=float, default=180, help="seconds that an item may take (default: 180)")
    return parser


def main() -> None:
    parser = make_parser()
    options = parser.parse_args()
    layers = [str(case) for listed in options.layers for case in listed]
    if not all(0 < own < 1e6 for own in (options.minutes, options.hang, options.seconds)):
        parser.error("--minutes, --hang and --seconds must be above 0, and below a million")
    workers.set_environment()
    compiled = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", compiled.name)
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    limits = time.monotonic() + 60 * options.minutes, options.hang
    # After a fault, a card refuses that process any more work.
    in_jax, in_torch = Pool(*limits, fatal=Exception), Pool(*limits, fatal=Exception)
    with compiled, contextlib.closing(in_jax), contextlib.closing(in_torch):
        found = in_jax.one(IN_JAX, "describe")
        setup, failure = Outcome.of(found) if found else Outcome(failure="the time ran out")
        if failure:
            parser.error(f"JAX did not start: {failure}")
        harness.announce(setup)
        has_torch = options.torch and setup["platform"] != "tpu"
        if has_torch and not (has_torch := bool(importlib.util.find_spec("torch"))):
            print("PyTorch is not installed, so it is left out.")
        results = Results(options.output / "qualify.jsonl", setup)
        stages = items.stages(setup["platform"], layers)
        wanted = [item for stage in stages for item in stage.items]
        with contextlib.suppress(KeyboardInterrupt):
            for number, (listed, is_alone) in enumerate(stages):
                if number == 2:
                    print(
                        f"\n{results.verdict(DEFAULT, stages[0].items + stages[1].items)}\n",
                        flush=True,
                    )
                due = [item for item in listed if results.is_due(item)]
                if listed[0].task == "check":
                    jobs = options.jobs or min(os.cpu_count() or 1, 8)
                    _check(due, results, in_jax, 1 if is_alone else jobs)
                else:
                    _time(due, results, options, in_jax, in_torch if has_torch else None)
    print(
        "", *(results.verdict(k, wanted) for k in dict.fromkeys(i.kernel for i in wanted)), sep="\n"
    )
    print(f"Wrote {results.path}")
    if any(results.done.get(item, Outcome()).failure for item in wanted):
        sys.exit(WRONG)
    if any(map(results.is_due, wanted)):
        print("Run it again to go on.")
        sys.exit(UNFINISHED)


def _check(due: list[Item], results: Results, in_jax: Pool, jobs: int) -> None:
    for (*_, item), found in in_jax.run([(IN_JAX, "check", item) for item in due], jobs):
        results.add(item, Outcome.of(found))
    in_jax.close(keep=1)


def _time(
    due: list[Item], results: Results, options: Any, in_jax: Pool, in_torch: Pool | None
) -> None:
    device = "cpu" if results.setup["platform"] == "cpu" else "cuda"
    calls = [(IN_JAX, "time", item, options.seconds) for item in due]
    for (*_, item, _), found in in_jax.run(calls, 1):
        value, failure = Outcome.of(found)
        seconds, work = value or (None, None)
        if in_torch and seconds and work:
            if not (peer := in_torch.one(IN_TORCH, "measure", device, work, options.seconds)):
                return
            if peer.error:
                print(f"Leaving out torch: {peer.error}", file=sys.stderr)
            seconds |= {"torch": peer.value} if peer.value else {}
        results.add(item, Outcome(seconds, failure))
