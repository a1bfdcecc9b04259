"""The cost model: a kernel's time is the work that its plan counts, at a few rates."""

import ctypes
import functools
import math
from collections import Counter

from jkernels._backends import xla
from jkernels._backends.convolution import Problem
from jkernels._backends.cpu import library
from jkernels._backends.xla.matmul import BY_TAP, MATMUL
from jkernels._backends.xla.slices import SLICES
from jkernels._core import cdiv

Terms = Counter[str]  # amounts of work, by unit

# Nanoseconds on two cores, as `benchmarks/sweep/fit.py` prints them. Plans count whole vectors, so
# one table serves every instruction set.
RATES = {
    "products": 0.1,
    "loads": 0.099,
    "moves": 0.82,
    "transposes": 0.6,
    "scalars": 0.39,
    "steps": 1.8,
    "bytes": 0.0094,
    "loops": 31_000,
}


class _Cost(ctypes.Structure):
    """That of csrc/runtime/cost.h."""

    units = "products", "loads", "moves", "transposes", "scalars", "steps", "bytes", "loops"
    _fields_ = tuple((unit, ctypes.c_double) for unit in units)


@functools.lru_cache(maxsize=4096)
def of_call(layers: str) -> tuple[Terms, str | None]:
    """From a call's text, its work; or the library's reason to refuse it."""
    estimate, cost = library.opened().jkernels_estimate, _Cost()
    estimate.restype = ctypes.c_char_p
    reason = estimate(layers.encode(), ctypes.byref(cost))
    return Terms({unit: getattr(cost, unit) for unit in cost.units}), reason and reason.decode()


def of_xla(problem: Problem) -> dict[str, Terms]:
    """By the name of its method, if that often wins. `lax` is too erratic to count on."""
    method, *_ = xla.methods(problem)
    own, is_double = method.view(problem), problem.dtype.itemsize == 8
    op, taps, outputs = own.op, math.prod(own.op.kernel), math.prod(own.shape("y"))
    if method is SLICES and is_double and taps < 8 and not op.is_backward:
        return {method.name: Terms(scalars=outputs * taps, loops=1)}
    if own.groups > 1 or method not in (MATMUL, BY_TAP):
        return {}
    passes = len({"y", "dx", "dw"}.intersection(own.results))
    rows = outputs // op.out_per_group * taps
    vectors = cdiv(op.out_per_group * (1 + is_double), library.load().best.lanes)
    elements = rows * (op.in_per_group + op.out_per_group) + math.prod(own.shape("w"))
    each = {"products": 2 * rows * op.in_per_group * vectors, "bytes": 28 * elements, "loops": 2}
    return {method.name: Terms({unit: passes * amount for unit, amount in each.items()})}


def nanoseconds(terms: Terms) -> float:
    return sum(RATES[unit] * amount for unit, amount in terms.items())
