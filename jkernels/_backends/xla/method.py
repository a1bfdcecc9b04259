"""A way of computing the three sums of a convolution, for one set of weights."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jkernels._activation import sum_dtype
from jkernels._backends.problem import Array, Problem
from jkernels._geometry import Kind


class Method(NamedTuple):
    """Each function takes a problem, two arrays and the `dtype` of its result."""

    summary: str
    correlate: Callable[..., Array]  # of x and w
    input_gradient: Callable[..., Array]  # of dz and w
    weight_gradient: Callable[..., Array]  # of x and dz


def precision(problem: Problem) -> Any:
    return lax.Precision.HIGHEST if problem.spec.is_depthwise else problem.precision


def working_dtype(problem: Problem, first: jnp.dtype, *others: jnp.dtype) -> jnp.dtype:
    """An accelerator's 16-bit products sum in float32, and serve where nothing else is wider."""
    is_narrow = problem.platform != "cpu" and all(other == first for other in others)
    return first if is_narrow else sum_dtype(first)


def by_transposition(summary: str, bilinear: Callable[[Problem, Array, Array], Array]) -> Method:
    """The method whose gradients are JAX's transposes of `bilinear(problem, x, w)`."""

    def correlate(problem: Problem, x: Array, w: Array, *, dtype: jnp.dtype) -> Array:
        work = working_dtype(problem, dtype, x.dtype, w.dtype)
        return bilinear(problem, x.astype(work), w.astype(work)).astype(dtype)

    def input_gradient(problem: Problem, dz: Array, w: Array, *, dtype: jnp.dtype) -> Array:
        work = working_dtype(problem, dtype, dz.dtype, w.dtype)
        x = jax.ShapeDtypeStruct(problem.shape(Kind.X)[1:], work)
        transpose = jax.linear_transpose(lambda x: bilinear(problem, x, w.astype(work)), x)
        return transpose(dz.astype(work))[0].astype(dtype)

    def weight_gradient(problem: Problem, x: Array, dz: Array, *, dtype: jnp.dtype) -> Array:
        work = working_dtype(problem, x.dtype, dz.dtype, problem.weight_dtype)
        w = jax.ShapeDtypeStruct(problem.shape(Kind.W)[1:], work)
        transpose = jax.linear_transpose(lambda w: bilinear(problem, x.astype(work), w), w)
        return transpose(dz.astype(work))[0].astype(dtype)

    return Method(summary, correlate, input_gradient, weight_gradient)
