"""The JAX contenders, jkernels and its peers, and the hardware's ceilings."""

import dataclasses
import functools
import os
import platform
import re
import statistics
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jkernels as jk
from benchmarks import harness, slices
from benchmarks.check import Work
from benchmarks.layers import Layer
from jkernels import _cli
from jkernels._backends import BACKENDS
from jkernels._cli import plain
from jkernels._cli.trial import Trial
from jkernels._tune.timing import call_seconds, median_seconds


def describe() -> dict[str, str]:
    device, cpuinfo = jax.devices()[0], Path("/proc/cpuinfo")
    name = device.device_kind
    if device.platform == "cpu":
        models = re.findall(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
        name = f"{models[0]}, {len(models)} threads" if models else platform.machine()
    found = {"platform": device.platform, "device": name, "jax": jax.__version__}
    return found | ({"isa": BACKENDS["cpu"].variant()} if device.platform == "cpu" else {})


def implementation(layer: Layer, dtype: str, **options: Any) -> str:
    """The backend that jkernels chooses."""
    trial = Trial(layer.op, layer.shapes(options.get("layout")), layer.options | options, dtype)
    return _cli.implementation(trial)["implementation"]


def measure(contender: str, work: Work, budget: float, **options: Any) -> float:
    """`options` are a `layout` and, for jkernels, an `implementation` and `constant_weights`."""
    run, args = prepare(contender, work, **options)
    work.check(run(*args), channels_first=options["layout"] == "channels_first")
    return seconds(run, args, budget)


def prepare(contender: str, work: Work, **options: Any) -> tuple[Callable[..., Any], list[Any]]:
    is_constant = options.pop("constant_weights", False) and work.step in ("forward", "fused")
    shapes, own = work.layer.shapes(options["layout"]), work.trial.options | options
    if jax.default_backend() == "cpu":
        own.pop("precision", None)  # It is there to rule out TF32.
    trial = dataclasses.replace(work.trial, shapes=shapes, options=own)
    run = trial.function({"jkernels": jk, "lax": plain, "slices": slices}[contender])
    arrays = jax.device_put(work.arrays(options["layout"] == "channels_first"))
    if is_constant:
        return jax.jit(jk.accelerate(lambda x: run(arrays | {"x": x}))), [arrays["x"]]
    return jax.jit(lambda arrays: run(arrays)[work.step == "backward" :]), [arrays]


def measure_trial(trial: Trial, budget: float) -> tuple[str, dict[str, float], tuple[int, int]]:
    """The backend, the times of jkernels and of plain JAX, and the cost of one op."""
    args = [jax.device_put(trial.arrays)]
    runs = {"jkernels": jax.jit(trial.function()), "lax": jax.jit(trial.function(plain))}
    for name, report in trial.validate(runs["jkernels"](*args)).items():
        if not report:
            raise ArithmeticError(f"{name} is wrong:\n{report}")
    contenders = {name: functools.partial(seconds, run, args, budget) for name, run in runs.items()}
    times = harness.race(trial.op, contenders)
    return _cli.implementation(trial)["implementation"], times, (trial.flops, trial.bytes_moved)


def flops_ceiling(budget: float) -> float:
    """The rate of a large float32 matrix product, without tensor cores."""
    side = 1536 if jax.default_backend() == "cpu" else 8192
    a = jnp.asarray(np.random.default_rng(0).random((side, side), np.float32))
    product = jax.jit(functools.partial(jnp.dot, precision="highest"))
    return 2 * side**3 / min(seconds(product, [a, a], budget) for _ in range(3))


@functools.cache
def bandwidth_ceiling(size: int, budget: float) -> float:
    """Bytes read and written in a second, by a copy that moves `size` bytes."""
    source = np.random.default_rng(0).random(size // 8, np.float32)
    if jax.default_backend() != "cpu":
        return size / seconds(jax.jit(jnp.negative), [jnp.asarray(source)], budget)
    threads, repeats = os.cpu_count() or 1, max(2**28 // size, 1)
    sources, targets = (np.array_split(array, threads) for array in (source, source.copy()))

    def copy(target: np.ndarray, source: np.ndarray) -> None:
        for _ in range(repeats):
            np.copyto(target, source)

    with ThreadPoolExecutor(threads) as pool:
        return repeats * size / median_seconds(lambda: [*pool.map(copy, targets, sources)], budget)


def seconds(run: Callable[..., Any], args: list[jax.Array], budget: float) -> float:
    if (backend := jax.default_backend()) != "gpu":
        return call_seconds(lambda: run(*args), budget, is_remote=backend == "tpu")
    from jax.experimental.mosaic.gpu import profiler

    _, milliseconds = profiler.Cupti(finalize=False).measure(run, iterations=10)(*args)
    return statistics.median(milliseconds) / 1e3
