"""The matrix product's tile, and its choice."""

from typing import NamedTuple

from jkernels._backends.tpu.device import (
    LANES,
    PACKED_SUBLANES,
    RAISED_VMEM_BYTES,
    STEP_REGISTERS,
    SUBLANES,
    VMEM_BYTES,
    even_part,
)
from jkernels._core import cdiv, round_up

_CHUNKS = (512, 256, 128)  # Fewer pixels would not repay loading weights into the matrix unit.


class Tile(NamedTuple):
    pixels: int
    channels: int  # of the target
    chunk: int  # the pixels of one product


class Product(NamedTuple):
    """One pass. A block holds all the source's channels, so no sum over them leaves a step."""

    pixels: int
    sources: int
    targets: int
    backward: bool
    itemsize: int
    is_wide: bool  # whether it multiplies in float32

    def vmem_bytes(self, tile: Tile) -> int:
        """With a saved array, and every gradient. Each block has two buffers."""
        sources, weights = round_up(self.sources, LANES), 4 if self.is_wide else 2
        row = (1 + self.backward) * sources + 2 * tile.channels
        matrix = sources * tile.channels
        blocks = tile.pixels * row * self.itemsize + matrix * (weights + 4 * self.backward)
        # A chunk outgrows the registers, and float32 factors are split into three terms.
        values = tile.chunk * (sources + tile.channels) + matrix * (self.backward or self.is_wide)
        return 2 * blocks + values * (16 if self.is_wide else 6)


def choose(product: Product) -> Tile | None:
    """The widest tile that fits, since each block of channels reads the whole source again."""
    widths = {even_part(product.targets, most, LANES) for most in range(LANES, 2049, LANES)}
    for channels in sorted(widths, reverse=True):
        row = round_up(product.sources, LANES) + channels
        wanted = 4 * STEP_REGISTERS * SUBLANES * LANES // (row * product.itemsize)
        for most in _CHUNKS:
            if most > _CHUNKS[-1] and 2 * most > wanted:
                continue  # A chunk is unrolled, so its size sets the time to compile.
            multiple = LANES if product.pixels > LANES else PACKED_SUBLANES
            chunk = even_part(product.pixels, most, multiple)
            for share in (wanted, wanted // 2, chunk):
                pixels = chunk * even_part(cdiv(product.pixels, chunk), share // chunk)
                if product.vmem_bytes(tile := Tile(pixels, channels, chunk)) <= VMEM_BYTES:
                    return tile
    chunk = even_part(product.pixels, _CHUNKS[-1], PACKED_SUBLANES)
    least = Tile(chunk, LANES, chunk)
    return least if product.vmem_bytes(least) <= RAISED_VMEM_BYTES else None
