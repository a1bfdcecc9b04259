"""Times seeded random layers on a CPU, beside lax and PyTorch and on every candidate kernel."""

import functools

import jax

from benchmarks import check, flags, harness, report, workers
from benchmarks.sweep import cases, summary

SUITE = report.Suite(
    "sweep",
    {"case": 47, "step": 8},
    {"x best": lambda row: f"{summary.against_best(row):.2f}", "kernels": summary.kernels},
)
WORST_SHOWN = 8


def main() -> None:
    parser = flags.parser("run sweep", __doc__, "--no-torch", seconds=0.01)
    add = parser.add_argument
    words = f"in place of random ones: '7:64>64/7v@256,first,float64', {', '.join(cases.SUITES)}"
    add("layers", nargs="*", type=flags.checked(cases.parse), help=words)
    add("--seed", type=int, default=0, help="default: 0")
    add("--count", type=flags.positive, default=200, help="of layers (default: 200)")
    parser.set_defaults(dtype=None)
    options = parser.parse_args()
    in_jax, in_torch, setup = workers.start(parser, options)
    if setup["platform"] != "cpu":
        parser.error("the sweep times a CPU; set JAX_PLATFORMS=cpu")
    del setup["dtype"]
    contenders = ["jkernels", "lax"] + ["torch"] * options.torch
    results = report.Report(SUITE, setup, contenders, options.output)

    named = [case for listed in options.layers for case in listed]
    measure = in_jax.using("sweep.with_jax")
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
            results.add({"case": str(case), "step": step, "seconds": seconds, "calls": calls})
    for name, mean, count, rows in summary.losses(results.rows):
        print(f"\nAgainst {name}: {mean:.2f}x as a geometric mean, and {count}x. The worst:")
        print(*(results.line(row) for _, row in rows[:WORST_SHOWN]), sep="\n")
    results.finish()
