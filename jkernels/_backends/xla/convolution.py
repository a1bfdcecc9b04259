"""XLA's own convolution, and its transposes."""

import jax
import jax.numpy as jnp
from jax import lax

from jkernels._activation import sum_dtype
from jkernels._backends.problem import Array, Problem
from jkernels._backends.xla import window
from jkernels._geometry import Kind

SUMMARY = "lax.conv_general_dilated"


def correlate(problem: Problem, x: Array, w: Array, *, dtype: jnp.dtype) -> Array:
    work = _working_dtype(dtype, x.dtype, w.dtype)
    return _convolve(problem, x.astype(work), w.astype(work)).astype(dtype)


def input_gradient(problem: Problem, dz: Array, w: Array, *, dtype: jnp.dtype) -> Array:
    work = _working_dtype(dtype, dz.dtype, w.dtype)
    x = jax.ShapeDtypeStruct(problem.shape(Kind.X)[1:], work)
    transpose = jax.linear_transpose(lambda x: _convolve(problem, x, w.astype(work)), x)
    return transpose(dz.astype(work))[0].astype(dtype)


def weight_gradient(problem: Problem, x: Array, dz: Array, *, dtype: jnp.dtype) -> Array:
    work = _working_dtype(x.dtype, dz.dtype, problem.weight_dtype)
    w = jax.ShapeDtypeStruct(problem.shape(Kind.W)[1:], work)
    transpose = jax.linear_transpose(lambda w: _convolve(problem, x.astype(work), w), w)
    return transpose(dz.astype(work))[0].astype(dtype)


def _working_dtype(first: jnp.dtype, *others: jnp.dtype) -> jnp.dtype:
    """A 16-bit convolution sums in float32, and serves where no operand or result is wider."""
    return first if all(other == first for other in others) else sum_dtype(first)


def _convolve(problem: Problem, x: Array, w: Array) -> Array:
    spec = problem.spec
    x, padding = window.crop(spec, x, [(axis.low, axis.high) for axis in spec.axes])
    space = "DHW"[-spec.rank :]
    data = "N" + "".join(spec.arrange(Kind.X, space, "C", None))
    return lax.conv_general_dilated(
        x,
        w,
        window_strides=[axis.stride for axis in spec.axes],
        padding=padding,
        rhs_dilation=[axis.dilation for axis in spec.axes],
        dimension_numbers=(data, "".join(spec.arrange(Kind.W, space, "O", "I")), data),
        feature_group_count=problem.groups,
        precision=lax.Precision.HIGHEST,
    )
