"""Times seeded random layers on a CPU, beside lax and PyTorch and on every candidate kernel."""

import argparse
import functools
from pathlib import Path

import jax

from benchmarks import check, harness, workers
from benchmarks.main import positive
from benchmarks.sweep import cases, report


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="benchmarks/run sweep", description=__doc__)
    add = parser.add_argument
    add(
        "layers",
        nargs="*",
        help="in place of random ones: layers such as '7:64>64/7v@256,first,float64', or suites: "
        + ", ".join(cases.SUITES),
    )
    add("--seed", type=int, default=0, help="default: 0")
    add("--count", type=positive, default=200, help="of layers (default: 200)")
    add("--no-torch", dest="torch", action="store_false", help="leave out PyTorch")
    add("--seconds", type=float, default=0.01, help="for a timing (default: 0.01)")
    add("--output", type=Path, default=Path("benchmarks/results"), help="folder for sweep.json")
    parser.set_defaults(dtype=None)
    return parser


def main() -> None:
    parser = make_parser()
    options = parser.parse_args()
    try:
        named = [case for word in options.layers for case in cases.parse(word)]
    except ValueError as error:
        parser.error(str(error))
    in_jax, in_torch, setup = workers.start(parser, options)
    if setup["platform"] != "cpu":
        parser.error("the sweep times a CPU; set JAX_PLATFORMS=cpu")
    del setup["dtype"]
    options.output.mkdir(parents=True, exist_ok=True)
    harness.announce(setup)
    print(f"The ratios are speed-ups, and the default's time over the best.\n\n{report.HEADING}")

    rows, measure = [], in_jax.using("sweep.with_jax")
    for case in named or cases.draw(options.seed, options.count):
        with jax.enable_x64():
            whole = check.Work.of(case.layer, "training", case.dtype)
        for step, names in (("forward", ["y"]), ("backward", ["dx", "dw"])):
            work = whole._replace(step=step, expected={n: whole.expected[n] for n in names})
            title = f"{case}, {step}"
            ours = functools.partial(measure, "measure", work, case.layout, options.seconds)
            seconds, calls = harness.attempt(title, "jkernels", ours, is_ours=True)
            if options.torch:
                peer = functools.partial(in_torch, "measure", "cpu", work, options.seconds)
                seconds |= harness.race(title, {"torch": peer}, rounds=1)
            rows.append(report.Row(str(case), step, seconds, calls))
            print(rows[-1], flush=True)
        harness.write(options.output / "sweep.json", setup, rows)
    print(f"\nVALID. {report.summary(rows)}\nWrote sweep.json in {options.output}")
