"""Padding that may crop."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jkernels._geometry import ConvSpec, Kind

Pairs = Sequence[tuple[int, int]]


def crop(spec: ConvSpec, array: jax.Array, padding: Pairs) -> tuple[jax.Array, Pairs]:
    """Applies the negative amounts, and returns the padding that is left to do.

    XLA's CPU backend reads out of bounds when one operation both crops and pads, up to JAX 0.11.2.
    """
    left = []
    for axis, (low, high) in enumerate(padding, 2 if spec.channels_first else 1):
        size = array.shape[axis]
        first = min(max(-low, 0), size)
        end = max(size + min(high, 0), first)
        array = lax.slice_in_dim(array, first, end, axis=axis)
        missing = low + size + high - (end - first)
        before = min(max(low, 0), missing)
        left.append((before, missing - before))
    return array, left


def pad(spec: ConvSpec, array: jax.Array, padding: Pairs) -> jax.Array:
    """Pads or crops the spatial axes of an x or a y."""
    array, padding = crop(spec, array, padding)
    return jnp.pad(array, ((0, 0), *spec.arrange(Kind.X, padding, (0, 0), None)))
