"""A pointwise layer's three matrix products, and the tiles that they are cut into.

Axes are named by a letter: p for pixels, c for input channels and o for output channels.
"""

import dataclasses
import functools
import itertools
import math
from typing import NamedTuple

import jax.numpy as jnp

from jkernels._backends.gpu.device import MAX_PARTIALS, THREADS, Gpu
from jkernels._core import cdiv

PANEL = 64  # 16-bit elements in the 128-byte rows that the tensor cores read

# For each multiprocessor and cycle, from the data sheet and the stencil's measurements.
MULTIPLY_ADDS = 4096
CACHE_BYTES = 42
STEP_CYCLES = 600  # a guess at what a block waits in a step, which its neighbours can fill


class Factor(NamedTuple):
    axes: str  # rows and columns, as stored
    terms: int  # how many 16-bit matrices add up to it
    has_saved: bool = False


@dataclasses.dataclass(frozen=True)
class Product:
    """`result = left @ right`, for each image. `left` has the result's rows."""

    left: Factor
    right: Factor
    result: str
    weight_batch: int
    images: int
    pixels: int
    inputs: int
    outputs: int
    dtype: jnp.dtype  # of the activations
    term_dtype: jnp.dtype
    gpu: Gpu
    results: int = 1
    sums_bias: bool = False  # whether it also sums the columns of `right`

    @property
    def factors(self) -> dict[str, Factor]:
        return {"left": self.left, "right": self.right}

    @property
    def summed(self) -> str:
        return next(axis for axis in "pco" if axis not in self.result)

    @property
    def pairs(self) -> list[tuple[int, ...]]:
        """The terms that are multiplied, the smallest product first. The rest are negligible."""
        terms = self.left.terms, self.right.terms
        pairs = (pair for pair in itertools.product(*map(range, terms)) if sum(pair) < max(terms))
        return sorted(pairs, key=sum, reverse=True)

    @property
    def rounds_each_step(self) -> bool:
        """The tensor cores truncate their sums, a bias that would show in full float32."""
        return self.dtype == jnp.float32 and max(self.left.terms, self.right.terms) == 3

    @property
    def result_dtype(self) -> jnp.dtype:
        return jnp.dtype(jnp.float32) if self.summed == "p" else self.dtype

    def size(self, axis: str) -> int:
        return {"p": self.pixels, "c": self.inputs, "o": self.outputs}[axis]

    def is_converted(self, factor: Factor) -> bool:
        """Whether threads must rewrite its tiles before the tensor cores can read them."""
        rows, columns = map(self.size, factor.axes)
        is_ragged = rows % 8 > 0 or columns % PANEL > 0
        is_summed = self.sums_bias and factor == self.right
        needs_work = factor.has_saved or is_summed or self.dtype != self.term_dtype
        return "p" in factor.axes and (is_ragged or needs_work)


class Tile(NamedTuple):
    rows: int
    columns: int
    splits: int = 1  # blocks that divide the pixels among them
    stages: int = 2
    resident: bool = False  # whether a block fetches its weights only once


@dataclasses.dataclass(frozen=True)
class Plan:
    product: Product
    tile: Tile

    def extent(self, axis: str) -> int:
        return dict(zip(self.product.result, self.tile[:2], strict=True)).get(axis, PANEL)

    def shape(self, factor: Factor) -> tuple[int, ...]:
        return tuple(map(self.extent, factor.axes))

    def tiles(self, axis: str) -> int:
        return cdiv(self.product.size(axis), self.extent(axis))

    @property
    def places(self) -> int:
        """Tiles of pixels for one index of the weight batch."""
        return self.product.images * self.tiles("p")

    @property
    def channel_axes(self) -> str:
        return self.product.result.replace("p", "")

    @property
    def grid(self) -> tuple[int, ...]:
        return self.product.weight_batch, self.tile.splits, *map(self.tiles, self.channel_axes)

    def is_resident(self, factor: Factor) -> bool:
        return self.tile.resident and "p" not in factor.axes

    def slots(self, factor: Factor) -> int:
        return self.tiles(self.product.summed) if self.is_resident(factor) else self.tile.stages

    def fetched_bytes(self, factor: Factor) -> int:
        """Of one slot."""
        product, elements = self.product, math.prod(self.shape(factor))
        if product.is_converted(factor):
            return elements * product.dtype.itemsize * (1 + factor.has_saved)
        return elements * 2 * factor.terms

    @property
    def result_bytes(self) -> int:
        return math.prod(self.tile[:2]) * self.product.result_dtype.itemsize * self.product.results

    @property
    def shared_bytes(self) -> int:
        total = self.result_bytes + 8 * 1024  # barriers, alignment and a reduction's scratch
        for factor in self.product.factors.values():
            converted = math.prod(self.shape(factor)) * 2 * factor.terms
            total += self.slots(factor) * self.fetched_bytes(factor)
            total += converted * self.product.is_converted(factor)
        return total

    @property
    def resident_blocks(self) -> int:
        return min(
            self.product.gpu.shared_bytes // self.shared_bytes,
            4 if math.prod(self.tile[:2]) <= 8192 else 2,
        )


@functools.lru_cache(maxsize=1024)
def ranked(product: Product) -> list[Tile]:
    most = THREADS * (64 if product.rounds_each_step else 128)  # sums in registers
    options = itertools.product((64, 128), (64, 128, 192, 256), (1,), (3, 2, 1), (True, False))
    plans = [Plan(product, Tile(*option)) for option in options if math.prod(option[:2]) <= most]
    fitting = [plan for plan in plans if plan.shared_bytes <= product.gpu.shared_bytes]
    return [plan.tile for plan in sorted(map(_filling_the_card, fitting), key=_cycles)]


def _filling_the_card(plan: Plan) -> Plan:
    """With as many splits as are resident at once, unless dw's partial sums are too large."""
    product = plan.product
    splits = product.gpu.multiprocessors * plan.resident_blocks // math.prod(plan.grid)
    if product.summed == "p":
        pixel = (product.inputs + product.outputs) * product.dtype.itemsize
        partial = 4 * (product.inputs + 1) * product.outputs
        splits = min(splits, int(MAX_PARTIALS * product.images * product.pixels * pixel / partial))
    return Plan(product, plan.tile._replace(splits=min(max(splits, 1), plan.places)))


def _cycles(plan: Plan) -> float:
    """Of the busiest multiprocessor, by counting. No timing has checked it."""
    product, tile = plan.product, plan.tile
    blocks, places = (
        cdiv(math.prod(plan.grid), product.gpu.multiprocessors),
        cdiv(plan.places, tile.splits),
    )
    steps, sent = (
        (places, 1) if product.summed == "p" else (places * plan.tiles(product.summed), places)
    )
    moved = sent * plan.result_bytes + sum(
        plan.fetched_bytes(factor) * (plan.slots(factor) if plan.is_resident(factor) else steps)
        for factor in product.factors.values()
    )
    arithmetic = steps * len(product.pairs) * tile.rows * tile.columns * PANEL / MULTIPLY_ADDS
    waiting = steps * STEP_CYCLES * (1 + 2 / tile.stages) + sent * tile.rows * tile.columns / 8
    together = min(plan.resident_blocks, blocks)
    return blocks * math.hypot(moved / CACHE_BYTES, (arithmetic + waiting) / together, arithmetic)
