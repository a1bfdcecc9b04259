"""Depthwise convolution as a sum of shifted slices, which XLA fuses into one loop.

To keep compile time bounded, the leading axes of a large kernel are walked by a loop.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jkernels._backends.convolution import Convolution, Problem
from jkernels._backends.xla import window
from jkernels._backends.xla.method import Method
from jkernels._backends.xla.window import Tap
from jkernels._core import Axis, cdiv, round_up, sum_dtype

UNROLLED = 64  # taps


def correlate(
    problem: Problem,
    x: Array,
    w: Array,
    *,
    dtype: jnp.dtype,
    segment_positions: Array | None = None,
) -> Array:
    op = problem.op
    reaches = functools.partial(_reaches, op, segment_positions)
    return _stencil(op, _repeat_channels(op, x), _taps_first(op, w), reaches).astype(dtype)


def input_gradient(
    problem: Problem,
    dz: Array,
    w: Array,
    *,
    dtype: jnp.dtype,
    segment_positions: Array | None = None,
) -> Array:
    """Inputs that are a stride apart are read by the same taps, so each phase is a stencil."""
    op, taps = problem.op, _taps_first(problem.op, w)
    axes, tables = zip(*map(_phases, op.axes), strict=True)
    phase, present = op.replace(axes=axes), np.ones((), bool)
    for index, table in enumerate(tables):  # to (phase, tap, phase, tap, ..., channels)
        taps = jnp.take(taps, np.maximum(table, 0), 2 * index)
        present = np.logical_and.outer(present, table >= 0)
    is_full = present.all()

    def one_phase(taps: Array, present: Array) -> Array:
        def mask(tap: Tap) -> Array | None:
            return _is_reached(phase, segment_positions, tap) if is_full else present[tap]

        return _stencil(phase, dz, taps, mask)

    # Each axis gains one for its phases, just after it.
    every_phase: Any = one_phase
    for index, dim in reversed(list(enumerate(window.spatial(op)))):
        # XLA interleaves a stack of two faster than a mapped axis, but compiles each phase apart.
        mapper = _stacked if op.channels_first and op.axes[index].stride <= 2 else jax.vmap
        every_phase = mapper(every_phase, index, dim + 1)
    dx = every_phase(taps, present)
    for dim, axis in zip(window.spatial(op), op.axes, strict=True):
        dx = lax.collapse(dx, dim, dim + 2)
        dx = lax.slice_in_dim(
            dx, axis.low % axis.stride, axis.low % axis.stride + axis.size, axis=dim
        )
    if op.out_per_group > 1:
        axis = dx.ndim + op.channel_axis
        split = (*dx.shape[:axis], problem.groups, op.out_per_group, *dx.shape[axis + 1 :])
        dx = dx.reshape(split).sum(axis + 1)
    return dx.astype(dtype)


def weight_gradient(
    problem: Problem,
    x: Array,
    dz: Array,
    *,
    dtype: jnp.dtype,
    segment_positions: Array | None = None,
) -> Array:
    op = problem.op
    x, dz = window.padded(op, _repeat_channels(op, x)), dz.astype(dtype)
    on_cpu = problem.platform == "cpu"
    outer, inner = _split_kernel(op, min(op.kernel[-1], UNROLLED) if on_cpu else UNROLLED)
    spatial = window.spatial(op)

    def read(tap: Tap, row: Array | None = None) -> Array:
        return _read(op, x, tap, _reaches(op, segment_positions, tap, row), row)

    def reduce(start: Tap) -> Sequence[Array]:
        products = [read(start + tap) * dz for tap in np.ndindex(inner)]
        # On a GPU, one reduction of them all needs shared memory for each, and sums for each image
        # make XLA store the products.
        if not on_cpu:
            return [product.sum((0, *spatial))[None] for product in products]
        zeros = [np.zeros((), dtype)] * len(products)
        return lax.reduce(products, zeros, lambda a, b: list(map(operator.add, a, b)), spatial)

    def accumulate(start: Tap) -> Sequence[Array]:
        def add_row(row: Array, sums: list[Array]) -> list[Array]:
            dz_row = lax.dynamic_slice_in_dim(dz, row, 1, axis=1)
            shifted = [read(start + tap, row) for tap in np.ndindex(inner)]
            return [total + part * dz_row for total, part in zip(sums, shifted, strict=True)]

        zeros = [jnp.zeros_like(dz[:, :1])] * math.prod(inner)
        return [total.sum(spatial) for total in lax.fori_loop(0, dz.shape[1], add_row, zeros)]

    # XLA's CPU backend vectorises a reduction only along the last axis.
    by_rows = on_cpu and not op.channels_first and dz.shape[1] <= 4096
    by_rows &= not (problem.auto_sharded and op.rank == 1)  # It would gather a sharded sequence.

    def some_taps(number: Any) -> Array:
        sums = (accumulate if by_rows else reduce)(window.unravel(number, outer))
        return jnp.stack(sums)

    count = math.prod(outer)
    sums = lax.map(some_taps, jnp.arange(count)) if count > 1 else some_taps(0)
    taps = sums.sum(-2).reshape(*op.kernel, -1)
    return jnp.moveaxis(taps, -1, 0)[:, None] if op.channels_first else taps[..., None, :]


def _stencil(
    op: Convolution, source: Array, taps: Array, mask: Callable[[Tap], Array | None]
) -> Array:
    """Correlates each channel with its taps, `(*K, channels)`, in the type of sums."""
    taps, channels = taps.astype(sum_dtype(source.dtype)), taps.shape[-1]
    sizes = [axis.out_size for axis in op.axes]
    zeros = jnp.zeros((source.shape[0], *op.arrange(sizes, channels)), taps.dtype)
    source = window.padded(op, source)
    taps = taps.reshape(*op.kernel, 1, *op.arrange([1] * op.rank, channels))
    outer, inner = _split_kernel(op, UNROLLED)

    def some_taps(number: Any) -> Array:
        start = window.unravel(number, outer)
        own = taps[start]
        terms = [
            _read(op, source, start + tap, mask(start + tap)) * own[tap]
            for tap in np.ndindex(inner)
        ]
        return sum(terms[1:], terms[0])

    if not outer:
        return some_taps(0)
    return lax.fori_loop(0, math.prod(outer), lambda number, z: z + some_taps(number), zeros)


def _read(
    op: Convolution, padded: Array, tap: Tap, mask: Array | None, row: Array | None = None
) -> Array:
    """What a tap reads, in the type of sums, and zero where the mask is false."""
    values = window.shifted(op, padded, tap, row).astype(sum_dtype(padded.dtype))
    return values if mask is None else jnp.where(mask, values, 0)


def _reaches(
    op: Convolution, positions: Array | None, tap: Tap, row: Array | None = None
) -> Array | None:
    """The outputs of a packed convolution at which this tap stays inside the sequence."""
    if positions is None:
        return None
    positions = positions if row is None else lax.dynamic_slice_in_dim(positions, row, 1, axis=1)
    (axis,) = op.axes
    return positions >= (axis.taps - 1 - tap[0]) * axis.dilation


def _is_reached(phase: Convolution, positions: Array | None, tap: Tap) -> Array | None:
    """The same for the inputs, with the taps reversed."""
    if positions is None:
        return None
    positions = window.shifted(phase, window.padded(phase, positions), tap)
    return positions >= tap[0] * phase.axes[0].dilation


def _phases(a: Axis) -> tuple[Axis, np.ndarray]:
    """The axis from dz to one phase of the input, and each phase's taps, with -1 for none."""
    if a.stride == 1:
        table, step = np.arange(a.taps)[None], a.dilation
    else:
        places = np.full(round_up(a.extent, a.stride), -1)
        places[: a.extent : a.dilation] = np.arange(a.taps)
        table, step = places.reshape(-1, a.stride).T, 1
    first, offset = divmod(a.low, a.stride)
    reach, count = (table.shape[1] - 1) * step, cdiv(offset + a.size, a.stride)
    axis = Axis(a.out_size, table.shape[1], 1, step, reach - first, count + first - a.out_size)
    return axis, table[:, ::-1]


def _stacked(function: Callable[..., Array], in_axis: int, out_axis: int) -> Callable[..., Array]:
    """`jax.vmap`, unrolled."""

    def mapped(*arrays: Array) -> Array:
        count = arrays[0].shape[in_axis]
        parts = [function(*(array.take(i, in_axis) for array in arrays)) for i in range(count)]
        return jnp.stack(parts, out_axis)

    return mapped


def _split_kernel(op: Convolution, most: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The kernel's leading axes, to loop over, and its last axes, with at most `most` taps."""
    cut = next(i for i in range(op.rank + 1) if math.prod(op.kernel[i:]) <= most)
    return op.kernel[:cut], op.kernel[cut:]


def _repeat_channels(op: Convolution, x: Array) -> Array:
    return jnp.repeat(x, op.out_per_group, op.channel_axis) if op.out_per_group > 1 else x


def _taps_first(op: Convolution, w: Array) -> Array:
    return jnp.moveaxis(w[:, 0], 0, -1) if op.channels_first else w[..., 0, :]


SLICES = Method("shifted slices", correlate, input_gradient, weight_gradient)
