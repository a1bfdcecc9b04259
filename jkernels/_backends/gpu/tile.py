"""What one block of the depthwise kernel computes, and what it must fetch to do so."""

import dataclasses
import functools
import math
from typing import NamedTuple

from jkernels._geometry import Axis

THREADS = 128


@dataclasses.dataclass(frozen=True)
class Tile:
    rows: int  # target rows of a block
    cols: int  # adjacent target columns of a thread
    channels: int  # channels of a block
    vec: int  # channels of a thread
    images: int = 1  # images that a block walks through
    stages: int = 1  # copies in flight

    @property
    def teams(self) -> int:
        """How many teams of threads work side by side, each on its own `cols` columns."""
        return THREADS * self.vec // self.channels

    @property
    def width(self) -> int:
        return self.teams * self.cols


class Product(NamedTuple):
    source: int
    target: int
    tap: int


@dataclasses.dataclass(frozen=True)
class Walk:
    """Tap k of target t reads source `(t * stride + k * step - pad) / spread`, if that is whole."""

    sources: int
    targets: int
    taps: int
    stride: int
    spread: int
    step: int
    pad: int

    @classmethod
    def forward(cls, a: Axis) -> "Walk":
        return cls(a.size, a.out_size, a.taps, a.stride, 1, a.dilation, a.low)

    @classmethod
    def backward(cls, a: Axis) -> "Walk":
        return cls(a.out_size, a.size, a.taps, 1, a.stride, -a.dilation, -a.low)

    def advance(self, targets: int) -> int:
        """The sources from one run of `targets` to the next. `spread` must divide `targets`."""
        return targets * self.stride // self.spread


@functools.lru_cache(maxsize=1024)
def products(walk: Walk, targets: int) -> tuple[int, tuple[Product, ...]]:
    """The first source of a run of targets, and the run's products, counted from that source."""
    found = sorted(
        Product(at // walk.spread, target, tap)
        for target in range(targets)
        for tap in range(walk.taps)
        if (at := target * walk.stride + tap * walk.step - walk.pad) % walk.spread == 0
    )
    first = found[0].source
    return first, tuple(p._replace(source=p.source - first) for p in found)


@dataclasses.dataclass(frozen=True)
class Pass:
    """One launch: a stencil from x to y, or from dy to dx."""

    down: Walk
    across: Walk
    sets: int
    batch: int
    channels: int
    itemsize: int
    results: int = 1  # arrays shaped like the target that it writes
    correlates: bool = False  # whether it also reads x and sums dw

    @property
    def taps(self) -> int:
        return self.down.taps * self.across.taps

    def halo(self, tile: Tile) -> tuple[int, int]:
        """The rows and columns of the source that a block fetches."""
        rows = products(self.down, tile.rows)[1][-1].source + 1
        period = self.across.advance(tile.cols)
        cols = period * (tile.teams + products(self.across, tile.cols)[1][-1].source // period)
        # A copy moves a multiple of 128 bytes, and a pixel may have only 64.
        return rows, cols + (period if rows * cols % 2 else 0)

    def grid(self, tile: Tile) -> tuple[int, ...]:
        """Blocks along sets, batch, rows, columns and channels."""
        sizes = (self.sets, self.batch, self.down.targets, self.across.targets, self.channels)
        steps = (1, tile.images, tile.rows, tile.width, tile.channels)
        return tuple(-(-size // step) for size, step in zip(sizes, steps, strict=True))

    def shared_bytes(self, tile: Tile) -> int:
        own = tile.rows * tile.width
        pixels = tile.stages * (math.prod(self.halo(tile)) + own * self.correlates)
        data = (pixels + own * self.results) * self.itemsize
        weights = 4 * (self.taps + 8 + self.taps * self.correlates)
        return (data + weights) * tile.channels + 4096  # barriers and the reduction's scratch
