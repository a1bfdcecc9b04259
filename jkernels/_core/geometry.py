"""One spatial axis of a sliding window, and the arithmetic of tiles."""

import dataclasses
import functools
from typing import Any


def cdiv(size: Any, part: int) -> Any:
    return -(-size // part)


def round_up(size: int, multiple: int) -> int:
    return cdiv(size, multiple) * multiple


@dataclasses.dataclass(frozen=True)
class Axis:
    """Tap k of output o reads input `position(o, k) / input_dilation`, where that is an integer.

    Only the axis from dy to dx, which `transposed` gives, has input dilation and flipped taps.
    """

    size: int
    taps: int
    stride: int = 1
    dilation: int = 1
    low: int = 0
    high: int = 0
    input_dilation: int = 1
    flipped: bool = False

    @property
    def extent(self) -> int:
        """The distance that the dilated kernel covers."""
        return (self.taps - 1) * self.dilation + 1

    @property
    def padded_size(self) -> int:
        return self.low + (self.size - 1) * self.input_dilation + 1 + self.high

    @functools.cached_property
    def out_size(self) -> int:
        return (self.padded_size - self.extent) // self.stride + 1

    @property
    def is_plain(self) -> bool:
        """Whether there is no stride, dilation or cropping, and no window is all padding."""
        is_near = 0 <= self.low < self.taps and 0 <= self.high < self.taps
        return self.stride == self.dilation == 1 and is_near

    @property
    def tap_step(self) -> int:
        return -self.dilation if self.flipped else self.dilation

    def position(self, output: int, tap: int) -> int:
        own = self.taps - 1 - tap if self.flipped else tap
        return output * self.stride + own * self.dilation - self.low

    @functools.cached_property
    def transposed(self) -> "Axis":
        """The axis of the input gradient, from dy to dx."""
        low = self.extent - 1 - self.low
        high = self.size + self.low - 1 - (self.out_size - 1) * self.stride
        return Axis(self.out_size, self.taps, 1, self.dilation, low, high, self.stride, True)
