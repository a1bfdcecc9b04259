"""The causal kernel's tile, and its choice."""

from typing import NamedTuple

from jkernels._backends.tpu.device import (
    LANES,
    PACKED_SUBLANES,
    STEP_REGISTERS,
    SUBLANES,
    even_part,
)
from jkernels._core import round_up

MAX_HISTORY = 2048  # tokens. With no more, any tile fits in VMEM.


class Tile(NamedTuple):
    """A grid step's share, and the tokens in registers. Only whole sequences share a step."""

    images: int
    tokens: int
    chunk: int  # at most a row of lanes, which holds its positions


def choose(batch: int, length: int, itemsize: int) -> Tile:
    most = STEP_REGISTERS * SUBLANES * 2 // itemsize
    chunk = min(round_up(length, PACKED_SUBLANES), LANES)
    tokens = even_part(length, most, chunk)
    return Tile(even_part(batch, most // tokens if tokens >= length else 1), tokens, chunk)
