"""Validates and times layers beside their peers. See also `models`, `sweep` and `signals`."""

import argparse
import functools
import importlib.util
import math
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks import check, harness, layers, operators, report, workers
from jkernels._backends import BACKENDS
from jkernels._core import activations

MAX_SLICES = 64  # More shifted slices take too long to compile.
MAX_REPEATED_SECONDS = 0.01  # A slower call is timed in one round.


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def layer_or_suite(word: str) -> str:
    if word.lower() == "operators":
        return "operators"
    try:
        layers.parse(word, [1])
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from error
    return word


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="benchmarks/run", description=__doc__)
    add = parser.add_argument
    add(
        "layers",
        nargs="*",
        type=layer_or_suite,
        default=["mobilenet_v2"],
        help=f"layers such as 56/144/3s2 or '56:24>144', or suites: {', '.join(layers.SUITES)}; or "
        "operators, for every op beside plain JAX",
    )
    add("--torch", action="store_true", help="add PyTorch to the peers")
    add(
        "--xnnpack", action="store_true", help="add XNNPACK, for inference on a CPU, through LiteRT"
    )
    add(
        "--no-lax", action="store_true", help="leave out lax, which takes most of the time on a CPU"
    )
    add("--batch", nargs="+", type=positive, help="default: 1 and 8 on a CPU, else 64")
    add(
        "--dtype",
        type=str.lower,
        choices=check.TOLERANCES,
        help="default: float32 on a CPU, else bfloat16",
    )
    add(
        "--passes",
        nargs="+",
        type=str.lower,
        choices=layers.PASSES,
        help="default: forward, and training on a CPU, else backward",
    )
    add(
        "--layout",
        type=str.lower,
        choices=("channels_last", "channels_first"),
        default="channels_last",
        help="of the JAX contenders (default: channels_last)",
    )
    add(
        "--activation",
        type=str.lower,
        choices=activations.NAMES,
        default="relu6",
        help="of the fused pass (default: relu6)",
    )
    add(
        "--implementation",
        type=str.lower,
        choices=BACKENDS,
        help="run this backend, and leave out the layers that it declines",
    )
    add(
        "--constant-weights", action="store_true", help="of jkernels' forward passes, as in serving"
    )
    add("--seconds", type=float, default=0.05, help="for a CPU or TPU timing (default: 0.05)")
    add("--output", type=Path, default=Path("benchmarks/results"), help="folder for JSON and chart")
    return parser


class Bench:
    """Measures rows, one contender after another."""

    def __init__(self, parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
        self.jax, torch, self.setup = workers.start(parser, options)
        self.on_cpu, self.dtype = self.setup["platform"] == "cpu", self.setup["dtype"]
        self.budget = options.seconds
        self.steps = options.passes or ["forward", "training" if self.on_cpu else "backward"]
        self.activation, self.named = options.activation, options.implementation
        self.setup |= {"layout": options.layout, "activation": options.activation}
        self.own = {"layout": options.layout, "implementation": options.implementation}
        in_jax = functools.partial(self.jax, "measure", layout=options.layout)
        self.setup |= (weights := {"constant_weights": options.constant_weights})
        self.contenders = {
            "jkernels": functools.partial(in_jax, "jkernels", **self.own, **weights),
            "lax": functools.partial(in_jax, "lax"),
        }
        if options.no_lax and "operators" not in options.layers:
            del self.contenders["lax"]
        if not self.on_cpu:
            self.contenders["slices"] = functools.partial(in_jax, "slices")
        if self.named not in (None, "xla"):
            self.contenders["xla"] = functools.partial(in_jax, "jkernels", implementation="xla")
        if options.layout == "channels_first":
            self.contenders["last"] = functools.partial(
                in_jax, "jkernels", layout="channels_last", implementation=self.named
            )
        if options.torch:
            self.contenders["torch"] = functools.partial(
                torch, "measure", "cpu" if self.on_cpu else "cuda"
            )
        if options.xnnpack and self.on_cpu:
            xnnpack = workers.Worker("with_xnnpack")
            self.setup |= xnnpack("describe")
            self.contenders["xnnpack"] = functools.partial(xnnpack, "measure")
        harness.announce(self.setup)
        self.setup["peak_flops"] = self.jax("flops_ceiling", self.budget)

    def layer(self, layer: layers.Layer) -> Iterator[report.Row]:
        try:
            backend = self.jax("implementation", layer, self.dtype, **self.own)
        except ValueError as error:
            print(f"Leaving out {layer.name}: {error}", file=sys.stderr)
            return
        for step in self.steps:
            seconds = self.race(check.Work.of(layer, step, self.dtype, self.activation))
            flops, moved = layer.cost(step, 4 if self.dtype == "float32" else 2)
            on_tensor_cores = layer.outputs and not self.on_cpu
            floor = self.floor(0 if on_tensor_cores else flops, moved)
            yield report.Row(layer.name, layer.batch, step, backend, seconds, floor)

    def race(self, work: check.Work) -> dict[str, float]:
        layer = work.layer
        has_slices = layer.op == "depthwise_conv" and math.prod(layer.kernel) <= MAX_SLICES
        contenders = {
            name: functools.partial(measure, work, self.budget)
            for name, measure in self.contenders.items()
            if has_slices or name != "slices"
        }
        title, rounds = f"{layer.name}, {work.step}", 3 if self.on_cpu else 1
        return harness.race(title, contenders, rounds=rounds, slow=MAX_REPEATED_SECONDS)

    def operator(self, name: str) -> Iterator[report.Row]:
        for step in ("forward", "training"):
            trial = operators.trial(name, self.dtype, 1 if self.on_cpu else 8, self.named, step)
            try:
                backend, seconds, cost = self.jax("measure_trial", trial, self.budget)
            except ArithmeticError as error:
                sys.exit(f"INVALID: {name}, {step}: {error}")
            except ValueError as error:
                print(f"Leaving out {name}: {error}", file=sys.stderr)
                return
            yield report.Row(name, trial.shapes[0][0], step, backend, seconds, self.floor(*cost))

    def floor(self, flops: int, moved: int) -> float:
        bandwidth = self.jax("bandwidth_ceiling", 2 ** max(moved.bit_length() - 1, 21), self.budget)
        return max(flops / self.setup["peak_flops"], moved / bandwidth)


def main() -> None:
    parser = make_parser()
    options = parser.parse_args()
    if options.xnnpack and not importlib.util.find_spec("ai_edge_litert"):
        parser.error("--xnnpack needs LiteRT: pip install ai-edge-litert")
    options.output.mkdir(parents=True, exist_ok=True)
    bench, jobs = Bench(parser, options), list[Iterator[report.Row]]()
    batches = options.batch or ([1, 8] if bench.on_cpu else [64])
    for word in options.layers:
        if word == "operators":
            jobs += map(bench.operator, operators.OPERATORS)
        else:
            jobs += map(bench.layer, layers.parse(word, batches))

    print("Each result is checked against float64 before it is timed.\n")
    print(report.heading([*bench.contenders]))
    rows = []
    for number, job in enumerate(jobs, 1):
        for row in job:
            rows.append(row)
            print(f"{report.line(row, [*bench.contenders])}  [{number}/{len(jobs)}]", flush=True)
            means = report.means(rows)
            harness.write(options.output / "results.json", bench.setup, rows, geometric_means=means)

    report.write_chart(options.output / "results.png", bench.setup, rows)
    print("\nVALID. Geometric means of the speed-up:")
    for step, ratios in report.means(rows).items():
        if len(ratios) == 2:  # There is only one peer.
            del ratios[report.FASTEST]
        print(f"  {step}: " + ", ".join(f"{ratio:.2f}x {peer}" for peer, ratio in ratios.items()))
    print(f"Wrote results.json and results.png in {options.output}")
