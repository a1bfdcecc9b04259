"""Times seeded random layers on a CPU, beside lax and PyTorch and on every candidate kernel."""

import argparse
import json
import sys
from pathlib import Path

import jax

from benchmarks import check, workers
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
    print(", ".join(f"{key}: {value}" for key, value in setup.items()))
    print(f"The ratios are speed-ups, and the default's time over the best.\n\n{report.HEADING}")

    rows, measure = [], in_jax.using("sweep.with_jax")
    for case in named or cases.draw(options.seed, options.count):
        with jax.enable_x64():
            whole = check.Work.of(case.layer, "training", case.dtype)
        for step, names in (("forward", ["y"]), ("backward", ["dx", "dw"])):
            work = whole._replace(step=step, expected={n: whole.expected[n] for n in names})
            try:
                seconds, calls = measure("measure", work, case.layout, options.seconds)
            except ArithmeticError as error:
                sys.exit(f"INVALID: {case}, {step}: {error}")
            try:
                if options.torch and (own := in_torch("measure", "cpu", work, options.seconds)):
                    seconds["torch"] = own
            except (ArithmeticError, RuntimeError) as error:
                print(f"Leaving out torch: {str(error).splitlines()[0]}", file=sys.stderr)
            rows.append(report.Row(str(case), step, seconds, calls))
            print(rows[-1], flush=True)
        records = [row._asdict() | {"calls": [c._asdict() for c in row.calls]} for row in rows]
        text = json.dumps({"version": 1, **setup, "rows": records}, indent=1)
        (options.output / "sweep.json").write_text(text + "\n")
    print(f"\nVALID. {report.summary(rows)}\nWrote sweep.json in {options.output}")
