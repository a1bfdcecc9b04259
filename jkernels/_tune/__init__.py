"""Checks and times the candidates for each layer of a program, on the device at hand."""

import collections
import math
import numbers
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jkernels._core import choice, placement, source
from jkernels._core.op import Problem
from jkernels._core.tuning import Entry, Tuning
from jkernels._rewrite import accelerate, explain
from jkernels._tune.search import Search


class Pass(NamedTuple):
    problem: Problem
    dtypes: dict[str, Any]  # of the operands


class _EveryKernel(Tuning):
    """Makes `accelerate` take each layer that a kernel can run, and fuse what that kernel can."""

    def _changes(self, device: str, layer: str, plain: str | None) -> bool:
        return True


def autotune(
    fn: Callable[..., Any],
    /,
    *args: Any,
    budget: float | None = None,
    progress: bool = True,
    **kwargs: Any,
) -> Tuning:
    """The fastest right kernel for each pass of each convolution in `fn(*args, **kwargs)`.

        tuning = jk.autotune(train_step, params, batch)
        step = jax.jit(jk.accelerate(train_step, tuning=tuning))

    `fn` is traced and not run, so `jax.ShapeDtypeStruct`s may stand in for arrays. Candidates run
    on random arrays, on the device of the arguments. One that is wrong or does not compile is
    dropped with a warning, and one that wins by less than the noise does not replace the default.

    Args:
        fn: What `accelerate` will be given. To tune the backward pass too, have `grad` inside it.
        budget: The seconds after which to stop, with the largest layers done. An interrupt from
            the keyboard also returns what is done.
        progress: Whether to write a line for each pass to standard error.
    """
    if not callable(fn):
        raise TypeError(f"autotune takes a function or a callable model; got {type(fn).__name__}")
    is_number = isinstance(budget, numbers.Real) and not isinstance(budget, bool)
    if budget is not None and not (is_number and budget >= 0):
        raise ValueError(f"budget must be a number of seconds, 0 or more; got {budget!r}")
    deadline = time.monotonic() + (math.inf if budget is None else float(budget))
    entries, dropped, done = list[Entry](), list[str](), 0

    def say(line: str) -> None:
        if progress:
            print(f"autotune: {line}", file=sys.stderr, flush=True)

    device = placement.devices_of(jax.tree.leaves((args, kwargs)))[0]
    with jax.default_device(device):
        work = passes(fn, *args, **kwargs)
        try:
            # A pass is one device's share, whatever mesh the program has.
            with jax.set_mesh(None):
                while done < len(work) and time.monotonic() < deadline:
                    if entry := Search(*work[done], deadline, dropped.append).entry():
                        entries.append(entry)
                        say(f"{done + 1}/{len(work)} {entry.layer} ({entry.step}): {entry.choice}")
                    done += 1
        except KeyboardInterrupt:
            say("interrupted")
    changed = sum(entry.choice != entry.default for entry in entries)
    say(f"{done} of {len(work)} passes are done, and {changed} left their defaults")
    for line in dropped:
        warnings.warn(line, stacklevel=2)
    return Tuning(entries, dropped)


def passes(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Pass]:
    """The distinct ones, from that which moves the most in all to that which moves the least."""
    sites = explain.sites_of(accelerate(fn, tuning=_EveryKernel()), args, kwargs)
    found, sizes = dict[Any, Pass](), collections.Counter[Any]()
    for site in (site for site in sites if site.node.op):
        problem = site.problem(tuning=None)
        operands = source.grouped(problem.op, {n: v.aval for n, v in site.node.operands.items()})
        problem, results = problem.replace(op=problem.op.replace(source=None)), problem.results
        if (key := choice.signature(problem)) and results != ("dbias",):
            dtypes = {name: like.dtype for name, like in operands.items()}
            found.setdefault(key, Pass(problem, dtypes))
            sizes[key] += sum(math.prod(problem.shape(name)) for name in (*operands, *results))
    return [found[key] for key, _ in sizes.most_common()]
