"""How threads move a tile that TMA cannot address.

Pallas has no masked loads or stores. So the part of a tile that lies inside the array is covered by
*pieces* of one static shape, the last of which move back to overlap their neighbours. A piece must
fit the smallest part that any tile has.
"""

import functools
import itertools
import math
from typing import NamedTuple

from jkernels._backends.gpu.device import THREADS
from jkernels._core import cdiv

Overlap = tuple[int, int]  # the least and the most of an axis that a tile has inside the array


class Cover(NamedTuple):
    """Of one axis."""

    threads: int
    extent: int
    pieces: int


class Pieces(NamedTuple):
    covers: tuple[Cover, ...]
    order: tuple[int, ...]
    vec: int
    accesses: int  # of each thread
    cost: float  # the accesses, weighted by how short a warp's stretches of memory are


@functools.lru_cache(maxsize=4096)
def choose(
    overlaps: tuple[Overlap, ...], order: tuple[int, ...], vec: int, itemsize: int
) -> Pieces:
    """`order` lists the tile's axes as the array has them. Only a last axis may have vectors."""

    def pieces(covers: tuple[Cover, ...]) -> Pieces:
        threads = math.prod(c.threads for c in covers)
        accesses = math.prod(c.pieces * c.extent for c in covers) // (threads * vec)
        stretch = covers[order[-1]].threads * vec * itemsize
        count = math.prod(c.pieces for c in covers)
        return Pieces(covers, order, vec, accesses, accesses * (1 + 16 / stretch) + count / 2)

    options = map(_covers, overlaps, (*[1] * (len(order) - 1), vec))
    fitting = (c for c in itertools.product(*options) if math.prod(a.threads for a in c) <= THREADS)
    return min(map(pieces, fitting), key=lambda found: found.cost)


@functools.lru_cache(maxsize=4096)
def _covers(overlap: Overlap, vec: int) -> list[Cover]:
    """For each number of threads, the extent that moves the least twice."""
    (least, most), found = overlap, []
    for threads in (2**n for n in range(8) if 2**n * vec <= least):
        extents = range(threads * vec, least + 1, threads * vec)
        extent = min(extents, key=lambda e: cdiv(most, e) * (e + threads * vec / 2))
        found.append(Cover(threads, extent, cdiv(most, extent)))
    return found
