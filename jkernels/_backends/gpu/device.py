"""The GPU that a program is being compiled for, and its limits."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from jkernels._core import Device

HOPPER = 9
THREADS = 128  # of a block: one warpgroup
CYCLES_PER_MICROSECOND = 1980
REGISTERS = 65536
MAX_COPY_SIDE = 256
MAX_INDEX = 2**31 - 2**10

# Blocks' partial sums of dw may take this share of the size of x and y.
MAX_PARTIALS = 1 / 5


# Major compute capabilities by name, for lowering ahead of time.
_GENERATIONS = {
    r"\bG?H(100|200|800|20)\b": HOPPER,
    r"\bG?B[123]00\b": 10,
    r"\bRTX 50[5-9]0|\bRTX PRO\b|\bGB10\b": 12,
}


class Gpu(NamedTuple):
    """What is not known is taken from an H100."""

    name: str = "an unknown GPU"
    generation: int | None = None  # the major compute capability
    multiprocessors: int = 132
    shared_bytes: int = 227 * 1024

    @classmethod
    def of(cls, device: Device) -> "Gpu":
        stated = re.match(r"\d+(?=\.)", device.compute_capability or "")
        named = (number for names, number in _GENERATIONS.items() if re.search(names, device.kind))
        generation, usual = int(stated[0]) if stated else next(named, None), cls()
        shared = device.shared_bytes or (99 * 1024 if generation == 12 else usual.shared_bytes)
        return cls(
            device.kind or usual.name, generation, device.cores or usual.multiprocessors, shared
        )


def together(ranked: Sequence[Sequence[Any]]) -> list[tuple]:
    """From the tiles of each launch, best first: the best of each, then the second best, and on."""
    return list(zip(*ranked, strict=False)) or [()]


def lacks_wgmma(device: Device) -> str | None:
    """The reason, if the GPU is known not to have Hopper's own tensor-core instructions."""
    gpu = Gpu.of(device)
    if gpu.generation in (None, HOPPER):
        return None
    return f"it uses the tensor-core instructions of Hopper, which {gpu.name} lacks"
