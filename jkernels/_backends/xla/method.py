"""A convolution kernel made of three functions in plain JAX, for y, dx and dw."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jkernels._backends.convolution import Problem
from jkernels._core import Arrays, Configuration, Kernel, sum_dtype


@dataclasses.dataclass(frozen=True)
class Method(Kernel):
    """Each function takes a problem, two arrays with no weight batch, and its result's `dtype`.

    It also gets `segment_positions`, if the convolution is packed.
    """

    name: str
    correlate: Callable[..., Array]  # of x and w
    input_gradient: Callable[..., Array]  # of dz and w
    weight_gradient: Callable[..., Array]  # of x and dz
    stays_narrow: bool = False  # whether on an accelerator it works in x's type, as plain JAX does

    def view(self, problem: Problem) -> Problem:
        is_free = problem.platform == "cpu" and not (problem.auto_sharded or problem.exporting)
        return problem.replace(op=problem.op.simplified(problem.groups)) if is_free else problem

    def run(self, problem: Problem, configuration: Configuration, arrays: Arrays) -> Arrays:
        op, one = problem.op, self._backward if problem.op.is_backward else self._forward
        if problem.is_empty:
            types = {n: problem.result_dtype(n) for n in problem.results if n != "dbias"}
            found = {name: jnp.zeros(problem.shape(name), dtype) for name, dtype in types.items()}
            if op.is_backward or not op.epilogue:
                return found
            return _finished(problem, found["y"].astype(sum_dtype(problem.dtype)), arrays)
        if problem.weight_batch > 1:
            return jax.vmap(functools.partial(one, problem))(**arrays)
        # With a leading axis of 1 in the epilogue, XLA's CPU backend may copy y.
        found = one(problem, **{name: array[0] for name, array in arrays.items()})
        return {name: array[None] for name, array in found.items()}

    def _forward(self, problem: Problem, x: Array, w: Array, **others: Array) -> Arrays:
        epilogue = problem.op.epilogue
        packing = {name: array for name, array in others.items() if name not in epilogue.operands}
        # A float32 bias or scale is not rounded to x's type.
        stays_narrow = self.stays_narrow and all(
            others[n].dtype == x.dtype for n in epilogue.operands
        )
        dtype = _working(problem, stays_narrow, w.dtype) if epilogue else problem.dtype
        return _finished(problem, self.correlate(problem, x, w, dtype=dtype, **packing), others)

    def _backward(self, problem: Problem, dy: Array, **others: Array) -> Arrays:
        saved, x, w = (others.pop(name, None) for name in ("saved", "x", "w"))
        nonlinearity, found = problem.op.epilogue.nonlinearity, {}
        dz = nonlinearity.times_derivative(saved, dy)
        if not nonlinearity.activation:  # A derivative of 0 or 1 leaves nothing to round.
            dz = dz.astype(dy.dtype)
        if w is not None:
            found["dx"] = self.input_gradient(problem, dz, w, dtype=dy.dtype, **others)
        if x is not None:
            found["dw"] = self.weight_gradient(problem, x, dz, dtype=sum_dtype(dy.dtype), **others)
        return found


def _finished(problem: Problem, z: Array, arrays: Arrays) -> Arrays:
    op, dtype = problem.op, problem.dtype
    if not op.epilogue:
        return {"y": z}
    return op.finish(op.epilogue, z, arrays, problem.results, dtype)


def _working(problem: Problem, stays_narrow: bool, of_weights: jnp.dtype) -> jnp.dtype:
    """On an accelerator, float32 may take several times as long as 16 bits, and more memory."""
    dtype = problem.op.widened_from or problem.dtype
    is_narrow = stays_narrow and problem.platform != "cpu" and of_weights == dtype
    return dtype if is_narrow else sum_dtype(dtype)


def by_transposition(
    name: str, bilinear: Callable[[Problem, Array, Array], Array], *, stays_narrow: bool = False
) -> Method:
    """The method whose gradients are JAX's transposes of `bilinear(problem, x, w)`."""

    def correlate(problem: Problem, x: Array, w: Array, *, dtype: jnp.dtype) -> Array:
        work = _working(problem, stays_narrow, w.dtype)
        return bilinear(problem, x.astype(work), w.astype(work)).astype(dtype)

    def input_gradient(problem: Problem, dz: Array, w: Array, *, dtype: jnp.dtype) -> Array:
        work = _working(problem, stays_narrow, w.dtype)
        x = jax.ShapeDtypeStruct(problem.shape("x")[1:], work)
        transpose = jax.linear_transpose(lambda x: bilinear(problem, x, w.astype(work)), x)
        return transpose(dz.astype(work))[0].astype(dtype)

    def weight_gradient(problem: Problem, x: Array, dz: Array, *, dtype: jnp.dtype) -> Array:
        work = _working(problem, stays_narrow, problem.op.weight_dtype)
        w = jax.ShapeDtypeStruct(problem.shape("w")[1:], work)
        transpose = jax.linear_transpose(lambda w: bilinear(problem, x.astype(work), w), w)
        return transpose(dz.astype(work))[0].astype(dtype)

    return Method(name, correlate, input_gradient, weight_gradient, stays_narrow)
