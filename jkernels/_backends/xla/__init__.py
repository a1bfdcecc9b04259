"""The `xla` backend: every convolution on every platform, in ordinary JAX operations.

A method is a module with `correlate`, `input_gradient` and `weight_gradient` for one set of
weights. This file chooses the method, and adds the sets, the bias and the epilogue.
"""

import functools
import math
from collections.abc import Callable
from types import ModuleType

import jax
import jax.numpy as jnp

from jkernels._activation import sum_dtype
from jkernels._backends.problem import Array, Gradients, Outputs, Problem
from jkernels._backends.xla import convolution, slices
from jkernels._geometry import Kind


def refusal(problem: Problem) -> str | None:
    return None


def reservation(problem: Problem) -> str | None:
    return None


def summary(problem: Problem) -> str:
    return _method(problem).SUMMARY


def forward(
    problem: Problem, x: Array, w: Array, bias: Array | None, *, with_slope: bool
) -> Outputs:
    spec, epilogue = problem.spec, problem.epilogue
    is_final = bias is None and epilogue.is_identity
    dtype = problem.dtype if is_final else sum_dtype(problem.dtype)
    if 0 in problem.shape(Kind.X):
        z = jnp.zeros(problem.shape(Kind.Y), dtype)
    else:
        z = _for_each_set(_method(problem).correlate, problem, x, w, dtype)
    if bias is not None:
        row = spec.arrange(Kind.Y, [1] * spec.rank, bias.shape[-1], None)
        z += bias.astype(dtype).reshape(problem.sets, 1, *row)
    slope = epilogue.slope(z).astype(problem.dtype) if with_slope else None
    return epilogue.value(z).astype(problem.dtype), slope


def backward(
    problem: Problem,
    dy: Array,
    gate: Array | None,
    x: Array | None,
    w: Array | None,
    *,
    with_bias: bool,
) -> Gradients:
    method, dz = _method(problem), problem.epilogue.gated(gate, dy)
    dbias = bias_gradient(problem, dz) if with_bias else None
    if 0 in problem.shape(Kind.X):
        dx, dw = (jnp.zeros(problem.shape(kind), dz.dtype) for kind in (Kind.X, Kind.W))
        return dx.astype(problem.dtype), dw, dbias
    if not problem.epilogue.curve:  # A gate of zeros and ones leaves nothing to round.
        dz = dz.astype(problem.dtype)
    return (
        None if w is None else _for_each_set(method.input_gradient, problem, dz, w, problem.dtype),
        None
        if x is None
        else _for_each_set(_weight_gradient(problem), problem, x, dz, sum_dtype(x.dtype)),
        dbias,
    )


def bias_gradient(problem: Problem, dz: Array) -> Array:
    channels = dz.ndim + problem.spec.channel_axis
    return dz.sum([axis for axis in range(1, dz.ndim) if axis != channels])


def _method(problem: Problem) -> ModuleType:
    spec = problem.spec
    if problem.platform == "cpu":
        return slices
    slow_in_cudnn = spec.rank == 1 or any(axis.extent != axis.taps for axis in spec.axes)
    if problem.platform == "cuda" and slow_in_cudnn and math.prod(spec.kernel) <= slices.UNROLLED:
        return slices
    return convolution


def _weight_gradient(problem: Problem) -> Callable[..., Array]:
    # JAX 0.11.2's partitioner doubles a grouped convolution's own weight gradient on some meshes.
    return (slices if problem.auto_sharded else _method(problem)).weight_gradient


def _for_each_set(
    function: Callable[..., Array], problem: Problem, a: Array, b: Array, dtype: jnp.dtype
) -> Array:
    one = functools.partial(function, problem, dtype=dtype)
    return one(a[0], b[0])[None] if problem.sets == 1 else jax.vmap(one)(a, b)
