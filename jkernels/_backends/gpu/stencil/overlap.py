"""How much of a stencil's tiles lies inside the arrays, where threads must move them."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from jkernels._backends.gpu import pieces
from jkernels._backends.gpu.pieces import Overlap, Pieces
from jkernels._backends.gpu.stencil.span import Span
from jkernels._backends.gpu.stencil.tile import Plan
from jkernels._core import cdiv


class Share(NamedTuple):
    """The channels, divided evenly among the blocks, in units that keep vectors aligned."""

    unit: int
    each: int
    larger: int  # how many blocks, the first ones, have one more unit

    @classmethod
    def of(cls, plan: Plan) -> "Share":
        work = plan.work
        unit = 1 if work.channels_first else math.gcd(work.channels, 16 // work.itemsize)
        return cls(unit, *divmod(work.channels // unit, plan.grid[-1]))

    def first(self, block: Any) -> Any:
        return self.unit * (self.each * block + block.clip(max=self.larger))


def source_pieces(plan: Plan) -> Pieces:
    return _pieces(plan, [of_sources(s) for s in plan.spans], plan.source.per_group)


def target_pieces(plan: Plan) -> Pieces:
    return _pieces(plan, [of_targets(s) for s in plan.spans], plan.target.per_group)


def of_targets(s: Span) -> Overlap:
    most = min(s.targets, cdiv(s.axis.out_size, s.gap))
    return 1 if s.gap > 1 else s.axis.out_size - (s.tiles - 1) * s.targets, most


@functools.lru_cache(maxsize=4096)
def of_sources(s: Span) -> Overlap:
    if s.gap > 1:
        return 1, min(s.reach, cdiv(s.axis.size, s.gap))
    # From tile to tile the overlap rises, holds and falls. These tiles have its extremes.
    advance, origins = s.teams * s.period, s.first_source(0, 0, np.arange(s.chunks))
    edges = np.array([[1 - s.reach], [0], [s.axis.size - 1]])
    bands = np.clip((edges - origins) // advance + np.arange(2)[:, None, None], 0, s.tiles - 1)
    starts = origins + bands * advance
    overlaps = np.minimum(starts + s.reach, s.axis.size) - np.maximum(starts, 0)
    overlaps = overlaps[overlaps > 0]
    return (int(overlaps.min()), int(overlaps.max())) if overlaps.size else (1, 1)


def _pieces(plan: Plan, spatial: list[Overlap], per_group: int) -> Pieces:
    work, share = plan.work, Share.of(plan)
    units = (share.each, share.each + (share.larger > 0))
    channels = tuple(n * share.unit * per_group for n in units)
    vec = 1 if work.channels_first else math.gcd(share.unit * per_group, 16 // work.itemsize)
    overlaps = ((1, spatial[0][1]), *spatial[1:], channels)
    order = (3, 0, 1, 2) if work.channels_first else (0, 1, 2, 3)
    return pieces.choose(overlaps, order, vec, work.itemsize)
