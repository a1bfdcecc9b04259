"""Moves tiles between an array and shared memory.

TMA does so in the background, fills what lies outside the array with zeros, and drops
stores outside it. It needs rows that are aligned to 16 bytes and cannot transpose, so other tiles
are moved by the threads.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from jkernels._backends.gpu import block
from jkernels._backends.gpu.device import THREADS
from jkernels._backends.gpu.pieces import Pieces

_LOADS_IN_FLIGHT = 32  # of each thread


class Window(NamedTuple):
    """Along one axis, the `size` indices of an array that a tile holds."""

    start: Any
    size: Any
    gap: int = 1


def tma_copies(
    gmem: Any, smem: Any, windows: Sequence[Window], apart: int
) -> Iterator[tuple[Any, Any]]:
    """The pairs of boxes that make up a tile: one for each index of the first `apart` axes."""
    for index in np.ndindex(*smem.shape[:apart]):
        outer = [pl.ds(w.start + i * w.gap, 1) for i, w in zip(index, windows, strict=False)]
        inner = map(pl.ds, [w.start for w in windows[apart:]], smem.shape[apart:])
        yield gmem.at[*outer, *inner], smem.at[tuple(pl.ds(i, 1) for i in index)] if index else smem


def clear(smem: Any, interpreted: bool) -> None:
    size = math.prod(smem.shape)
    if interpreted:  # It has no reshape.
        smem[...] = jnp.zeros(smem.shape, smem.dtype)
        return
    vec = math.gcd(size, 16 // smem.dtype.itemsize, 2 ** int(math.log2(size // THREADS)))
    flat, layout, row = (
        smem.reshape(size),
        block.layout([THREADS], vec, aligned=False),
        THREADS * vec,
    )
    for start, length in ((0, size // row * row), (size - row, row))[: 1 + (size % row > 0)]:
        block.store(flat.at[pl.ds(start, length)], block.zeros([length], layout, smem.dtype))


def by_threads(
    gmem: Any, smem: Any, windows: Sequence[Window], pieces: Pieces, *, inward: bool
) -> None:
    """Moves the part of a tile that lies inside the array."""
    order, axes = pieces.order, tuple(range(len(windows)))
    limits = [gmem.shape[order.index(axis)] for axis in axes]
    inside = [_inside(window, limit) for window, limit in zip(windows, limits, strict=True)]
    layout = block.layout(
        [pieces.covers[axis].threads for axis in order], pieces.vec, aligned=False
    )

    def slices(axis: int) -> Iterator[tuple[Any, Any]]:
        window, (first, end), cover = windows[axis], inside[axis], pieces.covers[axis]
        for piece in range(cover.pieces):
            at = jnp.minimum(first + piece * cover.extent, end - cover.extent)
            yield pl.ds(window.start + at * window.gap, cover.extent), pl.ds(at, cover.extent)

    def pair(index: Sequence[tuple[Any, Any]]) -> tuple[Any, Any]:
        outer, inner = gmem.at[tuple(index[a][0] for a in order)], smem.at[*(i[1] for i in index)]
        inner = inner.transpose(order) if order != axes else inner
        return (outer, inner) if inward else (inner, outer)

    @pl.when(block.every([first < end for first, end in inside]))
    def _() -> None:
        pairs = list(map(pair, itertools.product(*map(slices, axes))))
        together = max(_LOADS_IN_FLIGHT * len(pairs) // pieces.accesses, 1)
        for start in range(0, len(pairs), together):
            batch = pairs[start : start + together]
            values = [block.load(origin, layout) for origin, _ in batch]
            for (_, destination), value in zip(batch, values, strict=True):
                block.store(destination, value)


def _inside(window: Window, limit: int) -> tuple[jax.Array, jax.Array]:
    """The range of a window's indices that lie inside the array."""

    def before(edge: int) -> jax.Array:
        distance = jnp.maximum(edge - window.start + window.gap - 1, np.int32(0))
        return jnp.minimum(lax.div(distance, np.int32(window.gap)), window.size)

    return before(0), before(limit)
