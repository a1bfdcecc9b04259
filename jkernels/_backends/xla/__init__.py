"""The `xla` backend: every convolution on every platform, in ordinary JAX operations.

This file chooses a method, and adds the sets of weights, the bias and the epilogue to it.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jkernels._activation import sum_dtype
from jkernels._backends.problem import Array, Gradients, Outputs, Problem
from jkernels._backends.xla import convolution, products, slices
from jkernels._backends.xla.method import Method
from jkernels._geometry import Kind


def refusal(problem: Problem) -> str | None:
    return None


def reservation(problem: Problem) -> str | None:
    return None


def summary(problem: Problem) -> str:
    return _method(problem).summary


def forward(
    problem: Problem, x: Array, w: Array, bias: Array | None, *, with_slope: bool
) -> Outputs:
    spec, epilogue = problem.spec, problem.epilogue
    is_final = bias is None and epilogue.is_identity
    dtype = problem.dtype if is_final else sum_dtype(problem.dtype)
    if problem.is_empty:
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
    wide = sum_dtype(problem.dtype)
    dbias = _bias_gradient(problem, dz) if with_bias else None
    if problem.is_empty:
        zeros = jnp.zeros(problem.shape(Kind.X), dy.dtype), jnp.zeros(problem.shape(Kind.W), wide)
        return *zeros, dbias
    if not problem.epilogue.curve:  # A gate of zeros and ones leaves nothing to round.
        dz = dz.astype(problem.dtype)
    dx = None if w is None else _for_each_set(method.input_gradient, problem, dz, w, problem.dtype)
    dw = None if x is None else _for_each_set(method.weight_gradient, problem, x, dz, wide)
    return dx, dw, dbias


def _bias_gradient(problem: Problem, dz: Array) -> Array:
    channels = dz.ndim + problem.spec.channel_axis
    return dz.sum([axis for axis in range(1, dz.ndim) if axis != channels])


def _method(problem: Problem) -> Method:
    spec, on_cpu = problem.spec, problem.platform == "cpu"
    is_dense = problem.groups == 1 and spec.in_per_group * spec.out_per_group > 1
    if spec.packed:
        return slices.METHOD
    if spec.is_depthwise and not is_dense:
        slow_in_cudnn = spec.rank == 1 or any(axis.extent != axis.taps for axis in spec.axes)
        is_small = math.prod(spec.kernel) <= slices.UNROLLED
        if on_cpu or (problem.platform == "cuda" and slow_in_cudnn and is_small):
            return slices.METHOD
    elif spec.is_pointwise and (on_cpu or (is_dense and not spec.channels_first)):
        return products.METHOD
    # A grouped convolution's own weight gradient is hundreds of times too slow on a CPU, and
    # JAX 0.11.2's partitioner doubles it on some meshes.
    if problem.groups > 1 and (on_cpu or problem.auto_sharded):
        other = slices if spec.is_depthwise else products
        return convolution.METHOD._replace(weight_gradient=other.weight_gradient)
    return convolution.METHOD


def _for_each_set(
    function: Callable[..., Array], problem: Problem, a: Array, b: Array, dtype: jnp.dtype
) -> Array:
    def one(a: Array, b: Array, ages: Array | None) -> Array:
        return function(problem.replace(ages=ages), a, b, dtype=dtype)

    if problem.sets == 1:
        return one(*jax.tree.map(lambda array: array[0], (a, b, problem.ages)))[None]
    return jax.vmap(one)(a, b, problem.ages)
