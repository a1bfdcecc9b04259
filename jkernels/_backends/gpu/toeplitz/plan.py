"""The sizes of the Toeplitz kernel's buffers, and an estimate of its time."""

import dataclasses
import math

from jkernels._backends.gpu import pieces
from jkernels._backends.gpu.device import CYCLES_PER_MICROSECOND, Gpu
from jkernels._core import Axis, cdiv, round_up

IMAGES = 8  # in a group. A shift by one row then moves by whole tiles of the tensor cores.
ROWS = 8  # of a slab, whose rows of all a group's images are the 64 rows of one product
PANEL = 16  # source columns in one product


@dataclasses.dataclass(frozen=True)
class Plan:
    """A correlation with stride 1: from x to y, or with the taps reversed from dy to dx."""

    h_axis: Axis
    w_axis: Axis
    weight_batch: int
    batch: int
    channels: int
    channels_first: bool
    gpu: Gpu

    @property
    def panels(self) -> int:
        return cdiv(self.w_axis.size, PANEL)

    @property
    def width(self) -> int:
        """Of the target, in registers."""
        return round_up(self.w_axis.out_size, PANEL)

    @property
    def base(self) -> int:
        """The line of a matrix where the first panel's product starts. The next starts 16 lower."""
        return PANEL * (self.panels - 1)

    @property
    def pitch(self) -> int:
        """The lines from one kernel row's matrix to the next. They overlap where both are zero."""
        w_axis, lines = self.w_axis, self.base + self.width
        apart = max(self.base + w_axis.low + PANEL, self.width - w_axis.low + w_axis.taps - 1)
        return round_up(min(max(apart, lines // 2), lines), PANEL)

    @property
    def matrices(self) -> int:
        """One for each kernel row, and at least one of zeros for the last to overlap."""
        return round_up(self.h_axis.taps + 1, 8)

    @property
    def plane_rows(self) -> int:
        """The source's, between two slabs of zeros."""
        return round_up(self.h_axis.size, ROWS) + 2 * ROWS

    @property
    def groups(self) -> int:
        return cdiv(self.batch, IMAGES)

    @property
    def shared_bytes(self) -> int:
        matrices = ((self.h_axis.taps + 1) * self.pitch + self.matrices * PANEL) * PANEL
        planes = self.plane_rows * IMAGES * self.panels * PANEL
        slabs = 3 * ROWS * IMAGES * (max(self.panels * PANEL, self.width) + 8)
        return 2 * (matrices + planes + slabs) + 8 * 1024

    @property
    def resident_blocks(self) -> int:
        return min(self.gpu.shared_bytes // self.shared_bytes, 4)

    @property
    def grid(self) -> tuple[int, int, int]:
        """Blocks along the weight batch, the groups of images, and the channels."""
        splits = (
            self.gpu.multiprocessors * self.resident_blocks // (self.weight_batch * self.channels)
        )
        return self.weight_batch, min(max(splits, 1), self.groups), self.channels

    def slab_pieces(self, rows: int, columns: int) -> pieces.Pieces:
        """For a slab of (rows, images, columns), from or to planes of this size."""
        ragged = [
            ((n - 1) % most + 1, min(n, most)) for n, most in ((rows, ROWS), (self.batch, IMAGES))
        ]
        return pieces.choose((*ragged, (columns, columns)), (1, 0, 2), 1, 2)

    @property
    def microseconds(self) -> float:
        """By counting. No timing has checked it."""
        h_axis, w_axis, slabs = self.h_axis, self.w_axis, cdiv(self.h_axis.out_size, ROWS)
        # A product reads both its factors from shared memory, at 128 bytes a cycle.
        products = slabs * min(h_axis.taps, h_axis.size) * self.panels * (64 + self.width) / 4
        # Channels last, each element is a transaction of its own. A store counts as two.
        each = 0.1 if self.channels_first else 1
        moves = each * IMAGES * (h_axis.size * w_axis.size + 2 * h_axis.out_size * w_axis.out_size)
        waits = 3000 * slabs / self.resident_blocks
        group, start = products + moves + waits, 2 * self.pitch * self.matrices + 2000
        blocks = cdiv(math.prod(self.grid), self.gpu.multiprocessors)
        return blocks * (start + group * cdiv(self.groups, self.grid[1])) / CYCLES_PER_MICROSECOND
