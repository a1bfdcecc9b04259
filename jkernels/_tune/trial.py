"""One pass of one layer on random arrays: its right results, and a candidate's."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jkernels._core import Arrays, Configuration, choice, lowering, sum_dtype
from jkernels._core.op import Problem
from jkernels._ops.conv import sequence

# Of a result's largest element. They allow for the two roundings of `lax` in 16 bits.
TOLERANCES = {"float64": 1e-11, "float32": 1e-4, "float16": 2e-3, "bfloat16": 1.6e-2}
PERIOD = 262_147  # of the random numbers. It is prime, so that no tile divides it.

Run = Callable[[], Arrays]


class Trial:
    def __init__(self, problem: Problem, dtypes: dict[str, Any]) -> None:
        self.problem, random = problem, np.random.default_rng(0)
        own = {name: _drawn(problem, name, dtype, random) for name, dtype in dtypes.items()}
        self._arrays = jax.device_put(own)
        self._expected = jax.device_get(self._compiled(self._exactly)())

    def checked(self, configuration: Configuration) -> Run:
        """The compiled call. It raises `ArithmeticError` if a result is wrong."""
        run = self._compiled(lambda arrays: _results(self.problem, configuration, arrays))
        tolerance = _tolerance(self.problem)
        for name, found in jax.device_get(run()).items():
            expected = self._expected[name]
            errors = np.abs(found.astype(expected.dtype) - expected)
            limit = tolerance * (largest := np.abs(expected).max())
            # Within rounding of a kink, either derivative is right.
            excused = 1 + tolerance * found.size if name == "derivative" else 0
            if (wrong := found.size - np.count_nonzero(errors <= limit)) > excused:
                raise ArithmeticError(
                    f"{wrong} of the {found.size} elements of {name} are wrong, by up to "
                    f"{errors.max():.2g} where the largest is {largest:.2g}"
                )
        return run

    def _exactly(self, arrays: Arrays) -> Arrays:
        op, arrays = self.problem.op.exact(arrays)
        problem = self.problem.replace(op=op, dtype=sum_dtype(self.problem.dtype))
        return _results(problem, choice.choose(problem).configuration, arrays)

    def _compiled(self, function: Callable[[Arrays], Arrays]) -> Run:
        compiled, arrays = jax.jit(function).lower(self._arrays).compile(), self._arrays
        return lambda: compiled(arrays)


def _shape(problem: Problem, name: str) -> tuple[int, ...]:
    """As in a program. A leading axis of 1 can make XLA copy a result."""
    return problem.shape(name)[problem.weight_batch == 1 :]


def _results(problem: Problem, configuration: Configuration, arrays: Arrays) -> Arrays:
    flat = {name: array.reshape(problem.shape(name)) for name, array in arrays.items()}
    found = problem.op.compose(problem, lambda own: lowering.run(problem, configuration, own), flat)
    return {name: found[name].reshape(_shape(problem, name)) for name in problem.results}


def _drawn(problem: Problem, name: str, dtype: Any, random: np.random.Generator) -> np.ndarray:
    """Sums of these have a variance near 1, where an activation bends."""
    op, shape, kind = problem.op, _shape(problem, name), name.rpartition(".")[2]
    if kind == "segment_positions":
        reach, length = op.axes[0].extent - 1, op.axes[0].out_size
        ids = np.cumsum(random.random(math.prod(shape)) < 1 / (4 * reach + 4)).reshape(-1, length)
        return np.reshape(sequence.segment_positions(jnp.asarray(ids), reach), shape)
    values: Any = random.standard_normal(
        PERIOD if kind == "saved" else min(math.prod(shape), PERIOD)
    )
    if kind == "saved":
        own = op.epilogue.nonlinearity
        values = (own.value if own.saves_output(dtype) else own.derivative)(np.float32(values))
    elif kind == "panels":
        values /= math.sqrt(shape[-2])
    elif kind == "w":
        sizes, channel_axis, *_ = op.layout(name)
        values /= math.sqrt(math.prod(sizes) / sizes[channel_axis or -1])
    return np.resize(np.asarray(values).astype(dtype), shape)


def _tolerance(problem: Problem) -> float:
    """Below the highest precision, an accelerator multiplies float32 in as few as 16 bits."""
    op = problem.op
    if problem.platform != "cpu" and problem.dtype == jnp.float32 and not op.is_depthwise:
        is_highest = set(op.precision or ()) == {lax.Precision.HIGHEST}
        return TOLERANCES["float32" if is_highest else "bfloat16"]
    return TOLERANCES[problem.dtype.name]
