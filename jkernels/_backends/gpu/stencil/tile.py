"""What one block of the stencil computes, and what it must fetch to do so."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from jkernels._backends.gpu.device import THREADS, Gpu
from jkernels._backends.gpu.stencil.span import Span, dilation_phases, span
from jkernels._core import Axis, cdiv


class Tile(NamedTuple):
    rows: int  # target rows of a block
    cols: int  # adjacent target columns of a thread
    channels: int  # channels of x in a block
    vec: int  # channels of a thread
    steps: int = 1  # places, in any of the images, that a block walks through
    stages: int = 1  # copies in flight
    chunk: tuple[int, ...] | None = None  # the taps along each axis that are held at one time
    phased: bool = False  # whether its rows, and its planes, lie a dilation apart

    @property
    def teams(self) -> int:
        """How many teams of threads work side by side, each on its own `cols` columns."""
        return THREADS * self.vec // self.channels


@dataclasses.dataclass(frozen=True)
class Pass:
    """One launch: a stencil from x to y, or from dy to dx."""

    axes: tuple[Axis, ...]  # planes, rows and columns
    weight_batch: int
    batch: int
    channels: int  # of x
    itemsize: int
    multiplier: int = 1
    channels_first: bool = False
    packed: bool = False
    backward: bool = False
    results: int = 1  # arrays shaped like the target that it writes
    computes_dw: bool = False  # whether it also reads x and sums dw
    has_saved: bool = False  # whether it multiplies dy by the epilogue's derivative
    sums_bias: bool = False
    scaled: bool = False  # whether a scale and a shift follow the bias
    has_residual: bool = False
    gpu: Gpu = Gpu()  # noqa: RUF009 (it is immutable)
    measured: bool = False  # whether to keep to the kind of tile that has run on a card

    @property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.axes)

    @property
    def reads_targets(self) -> bool:
        """Whether it fetches an array shaped like the target: x for dw, or a residual."""
        return self.computes_dw or self.has_residual

    @property
    def per_group(self) -> tuple[int, int]:
        """The channels that the source and the target have for each of x's."""
        return (self.multiplier, 1) if self.backward else (1, self.multiplier)

    @property
    def uses_tma(self) -> bool:
        """Whether TMA can address a tile. Otherwise the threads move it."""
        return not self.channels_first and self.channels * self.itemsize % 16 == 0

    @property
    def activation_bytes(self) -> int:
        """Of x and y."""
        sources = math.prod(axis.size for axis in self.axes) * self.per_group[0]
        targets = math.prod(axis.out_size for axis in self.axes) * self.per_group[1]
        return self.weight_batch * self.batch * self.channels * self.itemsize * (sources + targets)


class Buffer(NamedTuple):
    """A tile of an activation in shared memory, channels last."""

    sizes: tuple[int, ...]
    per_group: int
    pitch: int  # elements from one pixel to the next

    @property
    def elements(self) -> int:
        return math.prod(self.sizes) * self.pitch


@dataclasses.dataclass(frozen=True)
class Plan:
    """A pass, cut into tiles.

    A *place* is a tile of one image. With all its taps in one chunk, a block walks through several
    places. With more chunks, it either sums one place over the chunks, or one chunk of dw over
    several places.
    """

    work: Pass
    tile: Tile

    @functools.cached_property
    def spans(self) -> tuple[Span, ...]:
        axes, tile = self.work.axes, self.tile
        chunk = tile.chunk or [axis.taps for axis in axes]
        runs, teams = (axes[0].input_dilation, tile.rows, tile.cols), (1, 1, tile.teams)
        gaps = (*(dilation_phases(axis) if tile.phased else 1 for axis in axes[:2]), 1)
        return tuple(map(span, axes, runs, teams, chunk, gaps))

    @property
    def taps(self) -> int:
        """Of one chunk."""
        return math.prod(s.taps for s in self.spans)

    @property
    def chunks(self) -> int:
        return math.prod(s.chunks for s in self.spans)

    @property
    def walks_chunks(self) -> bool:
        return self.chunks > 1 and not self.work.computes_dw

    @property
    def residual_slots(self) -> int:
        return 1 if self.walks_chunks else self.tile.stages

    @property
    def places(self) -> int:
        return self.work.batch * math.prod(s.tiles for s in self.spans)

    @functools.cached_property
    def grid(self) -> tuple[int, ...]:
        """Blocks along the weight batch, the places, chunks and channels.

        Channels vary fastest, so that blocks which run together read adjacent memory.
        """
        steps, chunks = (1, 1) if self.walks_chunks else (self.tile.steps, self.chunks)
        splits = cdiv(self.places, steps)
        return self.work.weight_batch, splits, chunks, cdiv(self.work.channels, self.tile.channels)

    @functools.cached_property
    def source(self) -> Buffer:
        planes, rows, cols = (s.halo for s in self.spans)
        # A copy moves a multiple of 128 bytes, and a pixel may have only 64.
        by_row = self.spans[1].gap > 1
        if self.tile.channels * self.work.itemsize < 128 and cols * (1 if by_row else rows) % 2:
            cols += self.spans[2].period
        return self._buffer((planes, rows, cols), self.work.per_group[0])

    @functools.cached_property
    def target(self) -> Buffer:
        return self._buffer(tuple(s.targets for s in self.spans), self.work.per_group[1])

    @property
    def margins(self) -> list[int]:
        """How far each axis reaches before the source's start."""
        return [max(-s.source_range[0], 0) for s in self.spans]

    @property
    def coverage(self) -> float:
        """The targets of all the tiles, over those of the array."""
        spatial = math.prod(s.tiles * s.targets / s.axis.out_size for s in self.spans)
        return spatial * self.grid[-1] * self.tile.channels / self.work.channels

    @property
    def axes_apart(self) -> int:
        """A copy cannot skip rows, so along this many leading axes each index takes its own."""
        return max((axis + 1 for axis, s in enumerate(self.spans) if s.gap > 1), default=0)

    @property
    def copies_are_right(self) -> bool:
        """Whether Mosaic compiles each copy of a tile as meant. The interpreter cannot tell."""
        return not self.work.uses_tma or not (self._overruns or self._loses_an_index)

    def _box(self, sizes: Sequence[int]) -> list[int]:
        """What one copy moves of a tile."""
        return [*[1] * self.axes_apart, *sizes[self.axes_apart :]]

    @property
    def _loses_an_index(self) -> bool:
        """Whether a copy that lies outside an array would read or write its only plane instead.

        Mosaic drops the index of an axis on which both the array and the box have size 1.
        """
        sources = [(s.axis.size, s.source_range == (0, 0)) for s in self.spans]
        targets = [(s.axis.out_size, True) for s in self.spans]
        return any(
            size == side == 1 and not (starts_inside and whole == 1)
            for axes, tile in ((sources, self.source.sizes), (targets, self.target.sizes))
            for (size, starts_inside), side, whole in zip(axes, self._box(tile), tile, strict=True)
        )

    @property
    def _overruns(self) -> bool:
        """Whether a ragged tile would be stored over its neighbours.

        Mosaic stores a box that is contiguous with a plain copy, which knows nothing of
        the array's edges.
        """
        work, per_group = self.work, self.target.per_group
        sizes = [*(w.out_size for w in work.axes), work.channels * per_group]
        box = self._box([*self.target.sizes, self.tile.channels * per_group])
        is_contiguous = all(
            n == 1 or math.prod(box[a + 1 :]) == math.prod(sizes[a + 1 :])
            for a, n in enumerate(box)
        )
        return work.results > 0 and is_contiguous and self.coverage > 1

    @property
    def shared_bytes(self) -> int:
        work, tile = self.work, self.tile
        source, target = (b.elements * work.itemsize for b in (self.source, self.target))
        row = 4 * tile.channels * work.multiplier  # of weights, in float32 at most
        buffers = [
            *[tile.stages * source] * (1 + work.has_saved),
            *[tile.stages * target, (self.taps + 1) * row] * work.computes_dw,
            *[target] * work.results,
            *[self.residual_slots * target] * work.has_residual,
            (self.taps + 3) * row * (tile.stages if self.walks_chunks else 1),
            4 * row,
        ]
        # Each is aligned. The rest is for barriers, and a reduction's scratch.
        return 1024 * (sum(cdiv(size, 1024) for size in buffers) + 3)

    def _buffer(self, sizes: tuple[int, ...], per_group: int) -> Buffer:
        # Threads that hold adjacent pixels miss each other's banks if the pitch in words is odd.
        spare = 4 // self.work.itemsize if self.work.channels_first else 0
        return Buffer(sizes, per_group, (self.tile.channels + spare) * per_group)
