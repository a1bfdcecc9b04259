"""The GPU that a program is being compiled for, and Hopper's limits."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import backend

HOPPER = 9
THREADS = 128  # of a block: one warpgroup
MULTIPROCESSORS = 132
CYCLES_PER_MICROSECOND = 1980
SHARED_BYTES = 227 * 1024
REGISTERS = 65536
MAX_COPY_SIDE = 256
MAX_INDEX = 2**31 - 2**10

# Blocks' partial sums of dw may take this share of the size of x and y.
MAX_PARTIALS = 1 / 5


class Gpu(NamedTuple):
    name: str
    generation: int | None  # the major compute capability, where it is known


def target() -> Gpu:
    abstract, real = jax.sharding.get_abstract_mesh().abstract_device, backend.get_default_device()
    name = real.device_kind if abstract is None else abstract.device_kind
    if name == real.device_kind and hasattr(real, "compute_capability"):
        return Gpu(name, int(real.compute_capability.split(".")[0]))
    # Lowering ahead of time, with no such card at hand.
    if re.search(r"\bG?H(100|200|800|20)\b", name):
        return Gpu(name, HOPPER)
    return Gpu(name if name.startswith("NVIDIA") else "an unknown GPU", None)


def together(ranked: Sequence[Sequence[Any]]) -> list[tuple]:
    """From the tiles of each launch, best first: the best of each, then the second best, and on."""
    return list(zip(*ranked, strict=False)) or [()]


def lacks_wgmma() -> str | None:
    """The reason, if the GPU is known not to have Hopper's own tensor-core instructions."""
    gpu = target()
    if gpu.generation in (None, HOPPER):
        return None
    return f"it uses the tensor-core instructions of Hopper, which {gpu.name} lacks"
