"""Validates and times depthwise layers on jkernels and its peers."""

import argparse
import importlib
import importlib.util
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks import layers, report, workload


class Worker:
    """A framework in a process of its own, so that its threads and allocator are its own too."""

    def __init__(self, module: str) -> None:
        self.module = module
        self.pool = ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn"))

    def __call__(self, function: str, *args: Any) -> Any:
        result = self.pool.submit(_call, self.module, function, *args).result()
        time.sleep(0.02)  # Its threads spin for a while before they sleep.
        return result


def _call(module: str, function: str, *args: Any) -> Any:
    return getattr(importlib.import_module(f"benchmarks.{module}"), function)(*args)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def layer_or_suite(word: str) -> str:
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
        help=f"layers such as 56/144/3s2, or suites: {', '.join(layers.SUITES)}",
    )
    add("--torch", action="store_true", help="add PyTorch to the peers")
    add("--batch", nargs="+", type=positive, help="default: 1 and 8 on a CPU, else 64")
    add(
        "--dtype",
        type=str.lower,
        choices=workload.TOLERANCES,
        help="default: float32 on a CPU, else bfloat16",
    )
    add(
        "--passes",
        nargs="+",
        type=str.lower,
        choices=layers.PASSES,
        help="default: forward, and training on a CPU, else backward",
    )
    add("--seconds", type=float, default=0.2, help="for each timing on a CPU (default: 0.2)")
    add("--output", type=Path, default=Path("benchmarks/results"), help="folder for JSON and chart")
    return parser


def main() -> None:
    parser = make_parser()
    options = parser.parse_args()
    if options.torch and not importlib.util.find_spec("torch"):
        parser.error("--torch needs PyTorch: pip install torch")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the card.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Huge pages for PyTorch's large tensors.

    jax, torch = Worker("with_jax"), Worker("with_torch")
    setup = jax("describe") | (torch("describe") if options.torch else {})
    on_cpu, budget = setup["platform"] == "cpu", options.seconds
    dtype = setup["dtype"] = options.dtype or ("float32" if on_cpu else "bfloat16")
    steps = options.passes or ["forward", "training" if on_cpu else "backward"]
    batches = options.batch or ([1, 8] if on_cpu else [64])
    chosen = [layer for word in options.layers for layer in layers.parse(word, batches)]
    contenders = {"jkernels": (jax, "jkernels"), "lax": (jax, "lax")}
    if options.torch:
        contenders["torch"] = (torch, "cpu" if on_cpu else "cuda")

    print(", ".join(f"{key}: {value}" for key, value in setup.items()))
    setup["peak_flops"] = jax("flops_ceiling", budget)
    print("Each result is checked against float64 before it is timed.\n")
    print(report.heading([*contenders]))
    options.output.mkdir(parents=True, exist_ok=True)
    rows = []
    for number, layer in enumerate(chosen, 1):
        work, implementation = workload.draw(layer, dtype), jax("implementation", layer, dtype)
        for step in steps:
            seconds = {}
            for name, (worker, argument) in contenders.items():
                try:
                    seconds[name] = worker("measure", argument, work, step, budget)
                except ArithmeticError as error:
                    print(f"INVALID: {name}, {layer.name}, {step}: {error}", file=sys.stderr)
                    if name == "jkernels":
                        sys.exit(1)
            flops, moved = layer.cost(step, 4 if dtype == "float32" else 2)
            bandwidth = jax("bandwidth_ceiling", 2 ** max(moved.bit_length() - 1, 19), budget)
            floor = max(flops / setup["peak_flops"], moved / bandwidth)
            rows.append(report.Row(layer.name, layer.batch, step, implementation, seconds, floor))
            print(f"{report.line(rows[-1], [*contenders])}  [{number}/{len(chosen)}]", flush=True)
            report.write_json(options.output / "results.json", setup, rows)

    report.write_chart(options.output / "results.png", setup, rows)
    print("\nVALID. Geometric means of the speed-up:")
    for step, ratios in report.means(rows).items():
        print(f"  {step}: " + ", ".join(f"{ratio:.2f}x {peer}" for peer, ratio in ratios.items()))
    print(f"Wrote results.json and results.png in {options.output}")
