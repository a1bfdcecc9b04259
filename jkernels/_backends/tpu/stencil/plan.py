"""The stencil's tile, and its choice. The estimate is a count, which no timing has checked."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

from jkernels._backends.tpu.device import (
    LANES,
    PACKED_SUBLANES,
    STEP_REGISTERS,
    SUBLANES,
    VMEM_BYTES,
    even_part,
)
from jkernels._backends.tpu.stencil.span import Span
from jkernels._core import Axis, cdiv, round_up

_CHUNK_REGISTERS = 16  # of 64, beside as many of shifted sources and of x
_MAX_STAGED_REGISTERS = 1024  # Staging is unrolled, so this bounds the time to compile.
_STEP_CYCLES, _CHUNK_CYCLES, _MOVE_CYCLES = 500, 20, 4


class Tile(NamedTuple):
    """A grid step's share, and the chunk of it that is in registers, in a `Span`'s units."""

    images: int
    rows: int
    cols: int
    chunk_rows: int
    chunk_cols: int


@dataclasses.dataclass(frozen=True)
class Plan:
    axes: tuple[Axis, Axis]
    backward: bool
    itemsize: int
    tile: Tile

    @functools.cached_property
    def spans(self) -> tuple[Span, Span]:
        rows, cols = self.axes
        return (
            Span(rows, False, self.tile.rows),
            Span(cols, True, self.tile.cols),
        )

    @property
    def registers(self) -> tuple[int, int]:
        """Of one image's source block and target block, as float32."""
        rows, cols = self.spans
        return (
            rows.block * cols.block // SUBLANES,
            rows.target_block * cols.target_block // SUBLANES,
        )

    @property
    def vmem_bytes(self) -> int:
        """With a saved array, and every gradient. Each block has two buffers."""
        rows, cols = self.spans
        source = rows.block * round_up(cols.block, PACKED_SUBLANES)
        target = rows.target_block * round_up(cols.target_block, PACKED_SUBLANES)
        blocks = self.tile.images * ((1 + self.backward) * source + 2 * target)
        return LANES * (2 * self.itemsize * blocks + 4 * rows.staged * cols.staged)

    @property
    def cycles(self) -> float:
        """For one image and register of channels. A cycle is four vector operations."""
        (rows, cols), (source, target), tile = self.spans, self.registers, self.tile
        units, taps = tile.rows * tile.cols, rows.axis.taps * cols.axis.taps
        products = units // SUBLANES * taps * (1 + self.backward)
        chunks = units // (tile.chunk_rows * tile.chunk_cols)
        step = _STEP_CYCLES + _CHUNK_CYCLES * chunks + _MOVE_CYCLES * (source + target)
        return rows.tiles * cols.tiles * (step + products / 2)


@functools.lru_cache(maxsize=256)
def choose(axes: tuple[Axis, Axis], backward: bool, itemsize: int, batch: int) -> Plan | None:
    plans = (Plan(axes, backward, itemsize, tile) for tile in _tiles(axes))
    fitting = [
        plan
        for plan in plans
        if plan.registers[0] <= _MAX_STAGED_REGISTERS and plan.vmem_bytes <= VMEM_BYTES
    ]
    if not fitting:
        return None
    best = min(fitting, key=lambda plan: plan.cycles)
    if not all(span.is_whole for span in best.spans):
        return best
    most = min(STEP_REGISTERS // max(best.registers), VMEM_BYTES // best.vmem_bytes)
    return dataclasses.replace(best, tile=best.tile._replace(images=even_part(batch, most)))


def _tiles(axes: tuple[Axis, Axis]) -> Iterator[Tile]:
    rows, cols = (Span(axis, False, 1) for axis in axes)
    registers = max(_CHUNK_REGISTERS // cols.axis.input_dilation // rows.axis.input_dilation, 1)
    if (
        rows.axis.input_dilation * cols.axis.input_dilation > 1
    ):  # Only one phase is in registers at a time.
        registers *= 2
    for width in _parts(cols.all_units, PACKED_SUBLANES):
        if width >= cols.all_units:
            width = round_up(cols.all_units, SUBLANES)
        for height in _parts(rows.all_units, 1):
            # Tall chunks are the best, as the rows that one tap loads serve the taps below it.
            tall = even_part(height, registers)
            multiple = SUBLANES if width >= cols.all_units else PACKED_SUBLANES
            wide = even_part(width, registers // tall * SUBLANES, multiple)
            yield Tile(1, round_up(height, tall), round_up(width, wide), tall, wide)


def _parts(size: int, multiple: int) -> list[int]:
    """Sizes that divide an axis evenly, in steps of about a quarter."""
    found, count = set(), 1
    while multiple not in found:
        found.add(round_up(cdiv(size, count), multiple))
        count += max(count // 4, 1)
    return sorted((part for part in found if part <= 16 * STEP_REGISTERS), reverse=True)
