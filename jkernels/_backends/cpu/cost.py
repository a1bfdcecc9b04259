"""The cost model: a kernel's time is the work that work.py counts, at the rates of rates.py."""

import math
from collections import Counter

from jkernels._backends import xla
from jkernels._backends.convolution import Problem
from jkernels._backends.cpu import library, work
from jkernels._backends.cpu.rates import RATES
from jkernels._backends.xla.slices import SLICES

Terms = Counter[tuple[str, str]]  # amounts of work, by table of rates and by unit


def terms(kernel: str, problem: Problem) -> Terms:
    lanes = library.load().best.lanes // (1 + (problem.dtype.itemsize == 8))
    elements = math.prod(problem.shape("x")) + math.prod(problem.shape("y"))
    found = Terms()
    for result in (name for name in ("y", "dx", "dw") if name in problem.results):
        table, count, is_backward = work.LOOPS[kernel][result]
        own = count(work.Pass(problem, is_backward, lanes))
        own |= {"calls": 1, "bytes": elements * max(problem.dtype.itemsize, 4)}
        own |= {"converted": elements * (problem.dtype.itemsize == 2)}
        found.update({(table, unit): amount for unit, amount in own.items()})
    return found


def of_xla(problem: Problem) -> dict[str, Terms]:
    """By the name of its method, if that ever wins. With groups it is otherwise far behind.

    In float64, `lax` is too erratic to count on.
    """
    method, *_ = xla.methods(problem)
    own, is_double = method.view(problem), problem.dtype.itemsize == 8
    if method is SLICES:
        is_short = math.prod(problem.op.kernel) < 8 and not problem.op.is_backward
        return {method.name: terms(method.name, own)} if is_short and is_double else {}
    if problem.groups > 1 or method.name not in work.LOOPS or (is_double and method is xla.LAX):
        return {}
    found = terms(method.name, own)
    # It multiplies no faster than `igemm`, so its own rate is only what it takes longer.
    found["igemm", "products"] = sum(n for (_, unit), n in found.items() if unit == "products")
    return {method.name: found}


def nanoseconds(terms: Terms) -> float:
    return sum(RATES[table].get(unit, 0) * amount for (table, unit), amount in terms.items())
