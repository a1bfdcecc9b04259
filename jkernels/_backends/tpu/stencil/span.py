"""One axis of a stencil: which sources a tile of targets needs, and where they lie in VMEM."""

import dataclasses
import functools
from typing import Any

import numpy as np

from jkernels._backends.tpu.device import PACKED_SUBLANES, SUBLANES
from jkernels._core import Axis, cdiv, round_up


@dataclasses.dataclass(frozen=True)
class Span:
    """Target `unit * input_dilation + phase` reads the sources `unit * stride + offset`.

    The targets of one phase use the same taps, so no product is spent on inserted zeros.

    A tile's *window* of sources may reach into the padding, but its *block* is moved to lie inside
    the array. The kernel stages the block between margins of zeros, and finds the window there.
    """

    axis: Axis
    on_sublanes: bool
    units: int  # of a tile

    @property
    def all_units(self) -> int:
        return cdiv(self.axis.out_size, self.axis.input_dilation)

    @property
    def tiles(self) -> int:
        return cdiv(self.all_units, self.units)

    @property
    def target_block(self) -> int:
        return self.units * self.axis.input_dilation

    def offsets(self, phase: int) -> dict[int, int]:
        """By tap."""
        a = self.axis
        reads = {tap: divmod(a.position(phase, tap), a.input_dilation) for tap in range(a.taps)}
        return {tap: offset for tap, (offset, rest) in reads.items() if not rest}

    @functools.cached_property
    def _reach(self) -> tuple[int, int]:
        offsets = [
            o for phase in range(self.axis.input_dilation) for o in self.offsets(phase).values()
        ]
        return min(offsets), max(offsets)

    @property
    def _window(self) -> int:
        return (self.units - 1) * self.axis.stride + self._reach[1] - self._reach[0] + 1

    @property
    def alignment(self) -> int:
        """Of a block's start. A copy moves whole registers."""
        return PACKED_SUBLANES if self.on_sublanes else 1

    @functools.cached_property
    def block(self) -> int:
        size = round_up(self._window + self.alignment - 1, self.alignment)
        return size if size < self.axis.size else self._whole_registers(self.axis.size)

    @property
    def is_whole(self) -> bool:
        return self.block >= self.axis.size

    @property
    def overhang(self) -> int:
        """How far the last block may pass the end of the array."""
        return self.block - self.axis.size if self.is_whole else -self.axis.size % self.alignment

    def start(self, tile: Any, xp: Any = np) -> Any:
        """Of a tile's block."""
        if self.is_whole:
            return 0
        last = self.axis.size + self.overhang - self.block
        return (
            xp.clip(tile * self.units * self.axis.stride + self._reach[0], 0, last)
            & -self.alignment
        )

    def origin(self, tile: Any, xp: Any = np) -> Any:
        """Where offset 0 of a tile's first unit is staged."""
        return self.margin + tile * self.units * self.axis.stride - self.start(tile, xp)

    @property
    def margin(self) -> int:
        """The zeros before the staged block."""
        return self._whole_registers(max(-self._reach[0], 0))

    @functools.cached_property
    def staged(self) -> int:
        end = int(self.origin(self.tiles - 1)) + self._reach[0] + self._window
        return self._whole_registers(max(self.margin + self.block, end))

    @property
    def covers_sources(self) -> bool:
        """Whether each source is in some block. Outputs that read only padding may not be."""
        starts = np.atleast_1d(self.start(np.arange(self.tiles)))
        has_gaps = (np.diff(starts) > self.block).any()
        return starts[0] == 0 and starts[-1] + self.block >= self.axis.size and not has_gaps

    def _whole_registers(self, size: int) -> int:
        return round_up(size, SUBLANES) if self.on_sublanes else size
