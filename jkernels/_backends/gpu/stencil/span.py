"""One spatial axis of a stencil: which sources its targets read, and how tiles cut it up."""

import dataclasses
import functools
from typing import Any, NamedTuple

from jkernels._core import Axis, cdiv, round_up


class Product(NamedTuple):
    source: int
    target: int
    tap: int


def dilation_phases(a: Axis) -> int:
    """Into how many undilated convolutions the dilation splits this axis."""
    splits = a.stride == a.input_dilation == 1 and min(a.size, a.out_size, a.taps) > 1
    return a.dilation if splits else 1


def whole_taps(a: Axis) -> list[int]:
    """From dy to dx, the taps through which every source reaches a target."""
    room = a.out_size - (a.size - 1) * a.input_dilation
    return [k for k in range(a.taps) if 0 <= -a.position(0, k) < room]


@dataclasses.dataclass(frozen=True)
class Span:
    """A tile has `teams` runs of `run` targets, `gap` apart. A chunk has `taps` of the taps.

    The input dilation divides `run`, and `taps * dilation` too if there are several chunks. `gap`
    is 1 or the number of the dilation's phases.
    """

    axis: Axis
    run: int
    teams: int
    taps: int
    gap: int

    @property
    def targets(self) -> int:
        return self.run * self.teams

    @property
    def live_run(self) -> int:
        """The targets of a run that lie inside the array, and enough for one product."""
        return min(self.run, max(cdiv(self.axis.out_size, self.gap), self.axis.input_dilation))

    @property
    def phases(self) -> int:
        """Those that have a target."""
        return min(self.gap, self.axis.out_size)

    @functools.cached_property
    def tiles(self) -> int:
        """Numbered with the phase varying fastest."""
        return self.phases * cdiv(self.axis.out_size, self.gap * self.targets)

    @functools.cached_property
    def chunks(self) -> int:
        return cdiv(self.axis.taps, self.taps)

    @functools.cached_property
    def period(self) -> int:
        """The sources from one team to the next."""
        return self.run * self.axis.stride // self.axis.input_dilation

    @property
    def shift(self) -> int:
        """The sources from one chunk to the next."""
        return self.taps * self.axis.tap_step // self.axis.input_dilation

    def first_target(self, band: Any, phase: Any) -> Any:
        return band * (self.targets * self.gap) + phase

    def first_source(self, band: Any, phase: Any, chunk: Any) -> Any:
        advance = self.teams * self.period * self.gap
        return band * advance + phase + chunk * self.shift + self._absolute[0].source

    @functools.cached_property
    def source_range(self) -> tuple[int, int]:
        """The least and the greatest first source of any tile and chunk."""
        last = self.tiles // self.phases - 1, self.phases - 1
        ends = [
            self.first_source(*tile, c) for tile in ((0, 0), last) for c in (0, self.chunks - 1)
        ]
        return min(ends), max(ends)

    @functools.cached_property
    def products(self) -> tuple[Product, ...]:
        """Those of one run and one chunk, by source. Sources and targets count in gaps."""
        first = self._absolute[0].source
        return tuple(p._replace(source=(p.source - first) // self.gap) for p in self._absolute)

    @functools.cached_property
    def loads(self) -> int:
        return len({product.source for product in self.products})

    @functools.cached_property
    def reach(self) -> int:
        """The sources from a tile's first to its last."""
        return (self.teams - 1) * self.period + self.products[-1].source + 1

    @functools.cached_property
    def halo(self) -> int:
        """The reach, rounded up to what can be fetched and divided among the teams."""
        if self.teams > 1:
            return round_up(self.reach, self.period)
        # A box of two keeps the index. See Plan.copies_are_right.
        is_padded = self.axis.size == 1 and self.source_range != (0, 0)
        return max(self.reach, 1 + is_padded)

    @functools.cached_property
    def _absolute(self) -> list[Product]:
        """The first run's products, less those that only read padding in every other run too."""
        axis, found = self.axis, []
        for target in range(self.live_run):
            for tap in range(self.taps):
                at = axis.position(target * self.gap, tap)
                if at % axis.input_dilation == 0:
                    found.append(Product(at // axis.input_dilation, target, tap))
        runs = self.tiles // self.phases * self.teams
        furthest = (runs - 1) * self.period * self.gap + self.phases - 1
        needed = [p for p in found if self.chunks > 1 or -furthest <= p.source < axis.size]
        return sorted(needed or found[:1])


span = functools.lru_cache(maxsize=4096)(Span)
