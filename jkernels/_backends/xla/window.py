"""The part of an array that a kernel, or one of its taps, meets."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jkernels._geometry import ConvSpec, Kind

Tap = tuple[Any, ...]  # an index for each spatial axis, traced or not


def spatial(spec: ConvSpec) -> tuple[int, ...]:
    first = 2 if spec.channels_first else 1
    return tuple(range(first, first + spec.rank))


def crop(spec: ConvSpec, array: jax.Array) -> tuple[jax.Array, list[tuple[int, int]]]:
    """Applies the negative amounts, and returns the padding that is left to do.

    XLA's CPU backend reads out of bounds when one operation both crops and pads, up to JAX 0.11.2.
    """
    left = []
    for dim, axis in zip(spatial(spec), spec.axes, strict=True):
        low, size, high = axis.low, axis.size, axis.high
        first = min(max(-low, 0), size)
        end = max(size + min(high, 0), first)
        array = lax.slice_in_dim(array, first, end, axis=dim)
        missing = low + size + high - (end - first)
        before = min(max(low, 0), missing)
        left.append((before, missing - before))
    return array, left


def padded(spec: ConvSpec, array: jax.Array) -> jax.Array:
    array, padding = crop(spec, array)
    return jnp.pad(array, ((0, 0), *spec.arrange(Kind.X, padding, (0, 0), None)))


def shifted(spec: ConvSpec, padded: jax.Array, tap: Tap, row: jax.Array | None = None) -> jax.Array:
    """What one tap meets, at every output or at one row of them."""
    for dim, axis, k in zip(spatial(spec), spec.axes, tap, strict=True):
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
