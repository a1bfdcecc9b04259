"""One pass of a layer in plain JAX, through `accelerate`, and on each candidate kernel."""

import functools
from collections.abc import Callable
from typing import Any

import jax

import jkernels as jk
from benchmarks import harness
from benchmarks.check import Work
from benchmarks.report import Row
from benchmarks.sweep.cases import Case, lax_products
from jkernels._core import Configuration, Kernel, choice, lowering
from jkernels._core.op import Problem
from jkernels._rewrite.explain import entries
from jkernels._tune.timing import median_seconds

HOPELESS_PRODUCTS = 3e10  # With more, the gradients in lax take minutes.
HOPELESS_NANOSECONDS = 1e9  # A kernel that is expected to take longer is not run.

# To a kernel, a transposed layer's x is dy, and its y is dx.
_TRANSPOSED = {"x": "dy", "dy": "x", "y": "dx", "dx": "y"}


def measure(work: Work, layout: str, budget: float) -> tuple[dict[str, float], list[Row]]:
    """The times of jkernels and of lax, and those of the candidates for each call to a kernel."""
    is_first = layout == "channels_first"
    has_lax = work.step == "forward" or lax_products(work.layer) < HOPELESS_PRODUCTS
    case = Case(work.layer, layout, work.trial.dtype)

    def one_pass(layer: Callable[..., Any], arrays: dict[str, Any]) -> tuple:
        y, pull_back = jax.vjp(layer, arrays["x"], arrays["w"])
        return pull_back(arrays["dy"]) if work.step == "backward" else (y,)

    with jax.enable_x64(case.dtype == "float64"):
        arrays = jax.device_put(work.arrays(is_first))
        layers = {"jkernels": jk.accelerate(case.in_lax)} | (
            {"lax": case.in_lax} if has_lax else {}
        )
        runs = {n: _compiled(functools.partial(one_pass, f), arrays) for n, f in layers.items()}
        work.check(runs["jkernels"](), is_first)
        seconds = _race(runs, budget)
        calls = problems(case, work.step)
        return seconds, [_candidates(work, problem, arrays, budget, has_lax) for problem in calls]


def problems(case: Case, step: str) -> list[Problem]:
    """The calls to kernels that one pass makes."""
    layer = functools.partial(getattr(jk, case.layer.op), **case.layer.options, layout=case.layout)

    def training(x: Any, w: Any) -> Any:
        y, pull_back = jax.vjp(layer, x, w)
        return pull_back(y)

    types = (jax.ShapeDtypeStruct(shape, case.dtype) for shape in case.layer.shapes(case.layout))
    with jax.enable_x64(case.dtype == "float64"):
        first, *others = (entry.problem for entry in entries(training, *types))
    return [first] if step == "forward" else others


def _candidates(
    work: Work, problem: Problem, arrays: dict[str, Any], budget: float, has_lax: bool
) -> Row:
    names = _TRANSPOSED if problem.op.transposed else {}
    needs = {"y": ("x", "w"), "dx": ("dy", "w"), "dw": ("dy", "x")}
    operands = {n: arrays[names.get(n, n)] for result in problem.results for n in needs[result]}

    def run(configuration: Configuration, operands: dict[str, Any]) -> dict[str, Any]:
        flat = {name: array.reshape(problem.shape(name)) for name, array in operands.items()}
        found = lowering.run(problem, configuration, flat)
        return {names.get(name, name): found[name][0] for name in problem.results}

    def is_hopeful(kernel: Kernel) -> bool:
        expected = kernel.nanoseconds(kernel.view(problem))
        return expected < HOPELESS_NANOSECONDS if expected else has_lax

    runs: dict[str, Callable[[], Any]] = {}
    for candidate in choice.candidates(problem):  # A kernel's best instruction set is its first.
        own = candidate.configuration
        if own and own.kernel.name not in runs and (not runs or is_hopeful(own.kernel)):
            runs[own.kernel.name] = _compiled(functools.partial(run, own), operands)
            work.check_named(runs[own.kernel.name](), problem.op.channels_first)
    return {"results": problem.results, "default": next(iter(runs)), "seconds": _race(runs, budget)}


def _compiled(function: Callable[..., Any], arrays: dict[str, Any]) -> Callable[[], Any]:
    compiled = jax.jit(function).lower(arrays).compile()
    return lambda: jax.block_until_ready(compiled(arrays))


def _race(runs: dict[str, Callable[[], Any]], budget: float) -> dict[str, float]:
    contenders = {name: functools.partial(median_seconds, r, budget) for name, r in runs.items()}
    return harness.race("the sweep", contenders, ours=runs, slow=5 * budget)
