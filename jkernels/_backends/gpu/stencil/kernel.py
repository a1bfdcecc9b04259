"""The program of one block of the depthwise stencil, in Pallas Mosaic GPU.

One kernel serves the forward pass and the backward pass, which gets dx, dw and dbias from a single
read of dy, the saved array and x. At each step a block brings a tile and its halo into shared
memory, adds up the products, and sends the result back. A kernel too large for the registers is
taken in chunks, less those that only read padding. 3x3 is bound by memory, and 7x7 and up by
instruction issue.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jkernels._backends.gpu import block, transport
from jkernels._backends.gpu.stencil import overlap
from jkernels._backends.gpu.stencil.span import Span
from jkernels._backends.gpu.stencil.sums import Sums, Targets
from jkernels._backends.gpu.transport import Window

SOURCES = ("source", "saved")
FETCHED = (*SOURCES, "x", "residual")
RESULTS = ("target", "derivative")


class _Step(NamedTuple):
    image: jax.Array
    tiles: list[tuple[jax.Array, jax.Array]]  # along each axis, the band and the phase
    chunk: Sequence[Any]


class Block(block.Program):
    def run(self) -> None:
        plan, gmem = self.plan, self.gmem
        self.work, self.tile, self.margins = plan.work, plan.tile, plan.margins
        self.sums = Sums(plan, self.epilogue, self.interpreted)
        self.weight_index, self.split, self.chunk, self.channel_block = self.index
        self.results = [name for name in RESULTS if name in gmem]
        width = plan.tile.channels * plan.work.multiplier
        self.weight_columns = pl.ds(self.channel_block * width, width)
        if "bias" in self.gmem:
            row = self.weight_index * 3 if self.work.scaled else self.weight_index
            self.fetch_weights("bias", row, self.smem["bias"], self.smem["weights_ready"])
        if self.plan.walks_chunks:
            self.walk_chunks()
        else:
            self.walk_places()
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def walk_places(self) -> None:
        """Blocks take turns at the places, so that neighbours find each other's halo in cache."""
        plan, work, splits = self.plan, self.work, self.plan.grid[1]
        chunk = block.unravel(self.chunk, [s.chunks for s in plan.spans])
        count = lax.div(plan.places + splits - 1 - self.split, np.int32(splits))
        if self.results:
            taps_smem = self.smem["taps"].at[0]
            self.fetch_weights(
                "taps", self.weight_index * work.taps, taps_smem, self.smem["weights_ready"]
            )

        def step_at(number: Any) -> _Step:
            images, rest = divmod(splits, plan.places // work.batch)
            if rest:
                return self.step(self.split + number * splits, chunk)
            first = self.step(self.split, chunk)  # Only the image changes, which saves divisions.
            return first._replace(image=first.image + number * images)

        self.prime(count, step_at)
        bias = self.bias()
        taps = self.sums.weights(taps_smem, plan.taps) if self.results else []

        def one_place(step: _Step, slot: jax.Array, dw: list[jax.Array]) -> list[jax.Array]:
            positions, targets, dw = self.receive(step, slot), self.sums.start(bias), list(dw)
            store = functools.partial(self.store, targets, self.tiles(slot).get("residual"))
            self.sums.add(self.tiles(slot), chunk, positions, taps, targets, dw, store)
            return dw

        rows = (plan.taps + work.sums_bias) * work.multiplier * work.computes_dw
        dw = self.loop(count, step_at, one_place, [self.sums.zero() for _ in range(rows)])
        if work.computes_dw:
            self.sums.store_weights(self.smem["dw"], dw)
            plgpu.commit_smem()
            partial = (self.weight_index * splits + self.split) * plan.chunks + self.chunk
            plgpu.copy_smem_to_gmem(
                self.smem["dw"], self.gmem["dw"].at[partial, :, self.weight_columns]
            )

    def walk_chunks(self) -> None:
        spans, place = self.plan.spans, self.step(self.split, ())
        live = [_live_chunks(s, *tile) for s, tile in zip(spans, place.tiles, strict=True)]
        counts = [jnp.maximum(end - first, 0) for first, end in live]

        def step_at(number: Any) -> _Step:
            radices = [
                1 if s.chunks == 1 else jnp.maximum(n, 1)
                for s, n in zip(spans, counts, strict=True)
            ]
            index = block.unravel(number, radices)
            return place._replace(chunk=[i + r[0] for i, r in zip(index, live, strict=True)])

        def one_chunk(step: _Step, slot: jax.Array, targets: Targets) -> Targets:
            positions, targets = self.receive(step, slot), dict(targets)
            taps = self.sums.weights(self.smem["taps"].at[slot], self.plan.taps)
            self.sums.add(
                self.tiles(slot), step.chunk, positions, taps, targets, [], lambda *_: None
            )
            return targets

        residual = self.smem["residual"].at[0] if self.work.has_residual else None
        if residual is not None and self.work.uses_tma:
            for origin, destination in self.boxes("residual", residual, place):
                block.fetch(origin, destination, self.smem["weights_ready"])
        elif residual is not None:
            transport.clear(residual, self.interpreted)
            plgpu.commit_smem()
            self.by_threads("residual", residual, place)
            plgpu.commit_smem()
        self.prime(math.prod(counts), step_at)
        bias = [self.sums.zero() if value is None else value for value in self.bias()]
        targets = self.loop(math.prod(counts), step_at, one_chunk, self.sums.start(bias))
        self.store(targets, residual)
        plgpu.commit_smem()
        self.send(place)

    def step(self, place: jax.Array, chunk: Sequence[Any]) -> _Step:
        counts = [n for s in self.plan.spans for n in (s.tiles // s.phases, s.phases)]
        image, *at = block.unravel(place, [self.work.batch, *counts])
        tiles = list(zip(at[::2], at[1::2], strict=True))
        return _Step(self.weight_index * self.work.batch + image, tiles, chunk)

    def bias(self) -> list[Any]:
        """Waits for what is fetched once."""
        if "weights_ready" in self.smem:
            plgpu.barrier_wait(self.smem["weights_ready"])
        if "bias" in self.smem:
            rows = self.sums.weights(self.smem["bias"], 1 + 2 * self.work.scaled)
            self.sums.affine = rows[self.work.multiplier :]
            return rows[: self.work.multiplier]
        return [None] * self.plan.target.per_group

    def prime(self, count: Any, step_at: Callable[[Any], _Step]) -> None:
        for slot in range(self.tile.stages):
            self.request(slot, slot, count, step_at)

    def loop(
        self, count: Any, step_at: Callable[[Any], _Step], compute: Callable[..., Any], carry: Any
    ) -> Any:
        """Runs `compute(step, slot, carry)` for each step, with the next ones in flight."""
        plan, stages = self.plan, self.tile.stages

        def one_step(number: jax.Array, carry: Any) -> Any:
            step, slot = step_at(number), lax.rem(number, np.int32(stages))
            work = functools.partial(compute, step, slot)
            live = self.is_live(step)
            carry = lax.cond(block.every(live), work, lambda c: c, carry) if live else work(carry)
            plgpu.commit_smem()  # also a barrier: every thread is done with the slot
            if not plan.walks_chunks:
                self.send(step)
            if plan.walks_chunks or self.tile.steps > stages:
                self.request(number + stages, slot, count, step_at)
            return carry

        return lax.fori_loop(np.int32(0), count, one_step, carry)

    def is_live(self, step: _Step) -> list[jax.Array]:
        """The conditions for a block's one chunk to read more than padding at this place."""
        conditions = []
        for s, tile, chunk in zip(self.plan.spans, step.tiles, step.chunk, strict=True):
            if s.chunks > 1 and not self.plan.walks_chunks:
                first, end = _live_chunks(s, *tile)
                conditions += [first <= chunk, chunk < end]
        return conditions

    def request(self, number: Any, slot: Any, count: Any, step_at: Callable[[Any], _Step]) -> None:
        """Starts the TMA copies for a step, if there is such a step."""
        if "step_ready" not in self.smem:
            return
        step, ready = step_at(number), self.smem["step_ready"].at[slot]

        @pl.when(block.every([jnp.less(number, count), *self.is_live(step)]))
        def _() -> None:
            if self.plan.walks_chunks:
                row = self.weight_index
                for s, chunk in zip(self.plan.spans, step.chunk, strict=True):
                    row = row * s.axis.taps + chunk * s.taps
                self.fetch_weights("taps", row, self.smem["taps"].at[slot], ready)
            for name, smem in self.tiles(slot).items() if self.work.uses_tma else ():
                for origin, destination in self.boxes(name, smem, step):
                    block.fetch(origin, destination, ready)

    def receive(self, step: _Step, slot: jax.Array) -> dict[int, jax.Array]:
        """Makes a step's tiles readable, and the results' tiles writable. Returns its positions."""
        positions = {}
        if self.work.packed:
            w_span, name = self.plan.spans[2], "source" if self.work.backward else "target"
            first = self.starts(name, step)[2] + self.margins[2]
            length = w_span.halo if self.work.backward else w_span.targets
            positions = self.sums.positions(
                self.gmem["positions"].at[step.image, pl.ds(first, length)]
            )
        if not self.work.uses_tma:
            for smem in self.tiles(0).values():
                transport.clear(smem, self.interpreted)
            plgpu.commit_smem()
            for name, smem in self.tiles(0).items():
                self.by_threads(name, smem, step)
            plgpu.commit_smem()
        if "step_ready" in self.smem:
            plgpu.barrier_wait(self.smem["step_ready"].at[slot])
        if self.work.uses_tma and self.results and not self.plan.walks_chunks:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        return positions

    def store(self, targets: Targets, residual: Any, *line: int) -> None:
        if self.results:
            self.sums.store([self.smem[name] for name in self.results], targets, residual, *line)

    def send(self, step: _Step) -> None:
        for name in self.results:
            if self.work.uses_tma:
                for destination, origin in self.boxes(name, self.smem[name], step):
                    plgpu.copy_smem_to_gmem(origin, destination)
            else:
                self.by_threads(name, self.smem[name], step)

    def boxes(self, name: str, smem: Any, step: _Step) -> Iterator[tuple[Any, Any]]:
        gmem, windows = self.gmem[name].at[step.image], self.windows(name, step)
        return transport.tma_copies(gmem, smem, windows, self.plan.axes_apart)

    def by_threads(self, name: str, smem: Any, step: _Step) -> None:
        transport.by_threads(
            self.gmem[name].at[step.image],
            smem,
            self.windows(name, step),
            (overlap.source_pieces if name in SOURCES else overlap.target_pieces)(self.plan),
            inward=name in FETCHED,
        )

    def tiles(self, slot: Any) -> block.Refs:
        """Those of a step. A block that walks through chunks fetches its residual only once."""
        slot = slot if self.tile.stages > 1 else 0
        names = SOURCES if self.plan.walks_chunks else FETCHED
        return {name: self.smem[name].at[slot] for name in names if name in self.smem}

    def starts(self, name: str, step: _Step) -> list[Any]:
        axes = zip(self.plan.spans, step.tiles, step.chunk or (0, 0, 0), strict=True)
        if name in SOURCES:
            return [s.first_source(*tile, chunk) for s, tile, chunk in axes]
        return [s.first_target(*tile) for s, tile, _ in axes]

    def windows(self, name: str, step: _Step) -> list[Window]:
        plan, is_source = self.plan, name in SOURCES
        is_padded = is_source and self.interpreted and self.work.uses_tma
        found = [
            Window(start + margin * is_padded, s.reach if is_source else s.targets, s.gap)
            for s, start, margin in zip(
                plan.spans, self.starts(name, step), self.margins, strict=True
            )
        ]
        first, size = self.channel_block * self.tile.channels, self.tile.channels
        if not self.work.uses_tma:
            share = overlap.Share.of(plan)
            first = share.first(self.channel_block)
            size = share.first(self.channel_block + 1) - first
        per_group = (plan.source if is_source else plan.target).per_group
        return [*found, Window(first * per_group, size * per_group)]

    def fetch_weights(self, name: str, row: Any, smem: Any, barrier: Any) -> None:
        rows = pl.ds(row, smem.shape[0])
        block.fetch(self.gmem[name].at[rows, self.weight_columns], smem, barrier)


def _live_chunks(s: Span, band: jax.Array, phase: jax.Array) -> tuple[Any, Any]:
    """The range of chunks whose sources, for this tile, are not all padding."""
    if s.chunks == 1:
        return np.int32(0), np.int32(1)
    start, length, shift = s.first_source(band, phase, 0), (s.reach - 1) * s.gap + 1, abs(s.shift)
    if s.shift < 0:
        start = s.axis.size - start - length
    first, end = (
        lax.div(jnp.maximum(edge - start + shift - 1, 0), np.int32(shift))
        for edge in (1 - length, s.axis.size)
    )
    return first, jnp.minimum(end, s.chunks)
