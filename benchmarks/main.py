"""Validates and times layers beside their peers. See also `models`, `sweep` and `signals`."""

import argparse
import functools
import importlib.util
import itertools
import math
import sys
from collections.abc import Iterator

from benchmarks import check, flags, harness, layers, operators, report, workers
from jkernels._backends import BACKENDS
from jkernels._core import activations

MAX_SLICES = 64  # More shifted slices take too long to compile.
MAX_REPEATED_SECONDS = 0.01  # A slower call is timed in one round.

SUITE = report.Suite(
    "results",
    {"layer": 16, "batch": 5, "step": 8, "implementation": 14},
    {"of limit": lambda row: f"{row['floor_seconds'] / row['seconds']['jkernels']:.0%}"},
)


def _word(word: str) -> str:
    if word.lower() == "operators":
        return "operators"
    layers.parse(word, [1])
    return word


def make_parser() -> argparse.ArgumentParser:
    parser = flags.parser("run", __doc__, "--torch", "--batch", "--layout", seconds=0.05)
    add, among = parser.add_argument, flags.among
    words = f"layers such as 56/144/3s2 or '56:24>144', or: operators, {', '.join(layers.SUITES)}"
    add("layers", nargs="*", type=flags.checked(_word), default=["mobilenet_v2"], help=words)
    add("--xnnpack", action="store_true", help="add XNNPACK, for inference on a CPU")
    add("--no-lax", action="store_true", help="leave out lax, which takes most of a CPU's time")
    add("--dtype", **among(check.TOLERANCES, "default: float32 on a CPU, else bfloat16"))
    add("--passes", **among(layers.PASSES, "default: forward, and training or backward", nargs="+"))
    add("--activation", **among(activations.NAMES, "of the fused pass", default="relu6"))
    add("--implementation", **among(BACKENDS, "run it, and leave out the layers that it declines"))
    add("--constant-weights", action="store_true", help="of jkernels' forward passes")
    return parser


def _row(*values: object) -> report.Row:
    return dict(zip([*SUITE.labels, "seconds", "floor_seconds"], values, strict=True))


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
            yield _row(layer.name, layer.batch, step, backend, seconds, floor)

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
            yield _row(name, trial.shapes[0][0], step, backend, seconds, self.floor(*cost))

    def floor(self, flops: int, moved: int) -> float:
        bandwidth = self.jax("bandwidth_ceiling", 2 ** max(moved.bit_length() - 1, 21), self.budget)
        return max(flops / self.setup["peak_flops"], moved / bandwidth)


def main() -> None:
    parser = make_parser()
    options = parser.parse_args()
    if options.xnnpack and not importlib.util.find_spec("ai_edge_litert"):
        parser.error("--xnnpack needs LiteRT: pip install ai-edge-litert")
    bench, jobs = Bench(parser, options), list[Iterator[report.Row]]()
    batches = options.batch or ([1, 8] if bench.on_cpu else [64])
    for word in options.layers:
        if word == "operators":
            jobs += map(bench.operator, operators.OPERATORS)
        else:
            jobs += map(bench.layer, layers.parse(word, batches))

    results = report.Report(SUITE, bench.setup, [*bench.contenders], options.output)
    for row in itertools.chain(*jobs):
        results.add(row)
    results.finish()
