"""An item's check and its times. They share compiled programs through JAX's persistent cache."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

import jkernels as jk
from benchmarks import harness, with_jax
from benchmarks.check import Work
from benchmarks.qualification import programs
from benchmarks.qualification.items import DEFAULT, Item
from jkernels._core import choice
from jkernels._core.tuning import Entry
from jkernels._rewrite.explain import entries
from jkernels._tune import passes


def describe() -> dict[str, str]:
    """With a digest of the package, since results hold only for the code that gave them."""
    paths = sorted(p for p in Path(jk.__file__).parent.rglob("*") if p.suffix in (".py", ".so"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in paths))
    return with_jax.describe() | {"jkernels": digest.hexdigest()[:12]}


def check(item: Item) -> str | None:
    """What ran, or None if the kernel does not take the layer. It raises if a result is wrong."""
    with jax.enable_x64("float64" in item.case):
        if not (program := _program(item)):
            return None
        program.check(program.ours(*program.args))
        found = entries(program.ours, *program.args)[item.step == "backward" :]
        if item.step == "training":
            return " + ".join(dict.fromkeys(entry.backend for entry in found))
        return " + ".join(dict.fromkeys(str(entry.candidate or "xla: lax") for entry in found))


def time(item: Item, budget: float) -> tuple[dict[str, float], Work | None]:
    """Only one process runs this, so XLA has the card to itself while it tunes the baseline."""
    with jax.enable_x64("float64" in item.case):
        program: Any = _program(item)

        def contender(run: Callable[..., Any]) -> float:
            program.check(run(*program.args))
            return with_jax.seconds(run, program.args, budget)

        runs = {"jkernels": program.ours, "lax": program.lax}
        contenders = {name: functools.partial(contender, run) for name, run in runs.items()}
        return harness.race(item.case, contenders), program.work


def _program(item: Item) -> programs.Program | None:
    """A kernel must take every pass of a layer. Of a network, it takes those that it can."""
    program, found = programs.of(item), []
    if item.kernel == DEFAULT:
        return program
    for problem, _ in passes(program.ours, *program.args):
        able = (own for own in choice.tunable(problem) if own.backend != "xla")
        if chosen := next((c for c in able if c.configuration.kernel.name == item.kernel), None):
            key: Any = choice.signature(problem)
            device = choice.device_name(problem)
            found.append(Entry(device, key.layer, key.step, "", 0, str(chosen), 0))
        elif item.step != "training":
            return None
    return program._replace(ours=jax.jit(jk.accelerate(program.ours, tuning=jk.Tuning(found))))
