"""The part of an array that a kernel, or one of its taps, reads."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jkernels._backends.convolution import Convolution

Tap = tuple[Any, ...]  # an index for each spatial axis, traced or not


def spatial(op: Convolution) -> tuple[int, ...]:
    first = 2 if op.channels_first else 1
    return tuple(range(first, first + op.rank))


def padded(op: Convolution, array: jax.Array) -> jax.Array:
    array, padding = op.crop(array)
    return jnp.pad(array, ((0, 0), *op.arrange(padding, (0, 0))))


def shifted(
    op: Convolution, padded: jax.Array, tap: Tap, row: jax.Array | None = None
) -> jax.Array:
    """What one tap reads, at every output or at one row of them."""
    for dim, axis, k in zip(spatial(op), op.axes, tap, strict=True):
        start, span = k * axis.dilation, (axis.out_size - 1) * axis.stride + 1
        if row is not None:
            start, span, row = start + row * axis.stride, 1, None
        if not isinstance(start, int):
            padded = lax.dynamic_slice_in_dim(
                padded, start, span, dim, allow_negative_indices=False
            )
            start = 0
        padded = lax.slice_in_dim(padded, start, start + span, axis.stride, dim)
    return padded


def unravel(number: Any, sizes: tuple[int, ...]) -> Tap:
    return tuple(number // math.prod(sizes[i + 1 :]) % size for i, size in enumerate(sizes))
