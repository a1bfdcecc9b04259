"""An item's check and its times. They share compiled programs through JAX's persistent cache."""

import hashlib
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

import jkernels as jk
from benchmarks import with_jax
from benchmarks.check import Work
from benchmarks.qualification.items import DEFAULT, Item
from benchmarks.sweep import cases
from jkernels._core import choice
from jkernels._core.tuning import Entry
from jkernels._rewrite.explain import entries
from jkernels._tune import passes


def describe() -> dict[str, str]:
    """With a digest of the package, since results hold only for the code that gave them."""
    paths = sorted(p for p in Path(jk.__file__).parent.rglob("*") if p.suffix in (".py", ".so"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in paths))
    return with_jax.describe() | {"jkernels": digest.hexdigest()[:12]}


def work_of(item: Item) -> tuple[Work, str]:
    ((layer, layout, dtype),) = cases.parse(item.case)
    with jax.enable_x64():
        return Work.of(layer, item.step, dtype), layout


def check(item: Item) -> str | None:
    """What ran, or None if the kernel does not take the layer. It raises if a result is wrong."""
    work, layout = work_of(item)
    with jax.enable_x64(work.trial.dtype == "float64"):
        runs, args = _contenders(item, work, layout)
        if not runs:
            return None
        lowered = [run.lower(*args) for run in runs.values()]
        with ThreadPoolExecutor() as pool:
            ours, _ = (pool.submit(own.compile) for own in lowered)
        work.check(ours.result()(*args), layout == "channels_first")
        found = entries(runs["jkernels"], *args)[item.step == "backward" :]
        return " + ".join(dict.fromkeys(str(entry.candidate) for entry in found))


def time(item: Item, budget: float) -> tuple[dict[str, float], Work]:
    work, layout = work_of(item)
    with jax.enable_x64(work.trial.dtype == "float64"):
        runs, args = _contenders(item, work, layout)
        try:
            work.check(runs["lax"](*args), layout == "channels_first")
        except (ArithmeticError, jax.errors.JaxRuntimeError) as error:
            print(f"Leaving out lax: {error}", file=sys.stderr)
            del runs["lax"]
        rounds = [{n: with_jax.seconds(f, args, budget) for n, f in runs.items()} for _ in range(3)]
    return {name: min(own[name] for own in rounds) for name in runs}, work


def _contenders(item: Item, work: Work, layout: str) -> tuple[dict[str, Any], list[Any]]:
    ours, args = with_jax.prepare("jkernels", work, layout=layout)
    if item.kernel != DEFAULT:
        if not (tuning := _forcing(item.kernel, ours, args)):
            return {}, args
        ours = jax.jit(jk.accelerate(ours, tuning=tuning))
    return {"jkernels": ours, "lax": with_jax.prepare("lax", work, layout=layout)[0]}, args


def _forcing(kernel: str, run: Callable[..., Any], args: list[Any]) -> jk.Tuning | None:
    found = []
    for problem, _ in passes(run, *args):
        able = (own for own in choice.tunable(problem) if own.backend != "xla")
        if not (chosen := next((c for c in able if c.configuration.kernel.name == kernel), None)):
            return None
        key: Any = choice.signature(problem)
        found.append(Entry(choice.device_name(problem), key.layer, key.step, "", 0, str(chosen), 0))
    return jk.Tuning(found)
