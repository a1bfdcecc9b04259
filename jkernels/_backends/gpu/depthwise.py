"""Channels-last depthwise convolution for Hopper, in Pallas Mosaic GPU.

One kernel serves the forward pass and the backward pass, which gets dx and dw from a single read
of dy and x. A block copies a tile and its halo into shared memory, image after image. The copy
engine fills what lies outside an array with zeros and drops stores outside it, so padding and
ragged edges need no masks. A thread owns a few channels of a few adjacent columns, and keeps the
taps, and their gradients, in registers. 3x3 is bound by memory, and 7x7 by instruction issue.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jkernels._activation import Epilogue
from jkernels._backends.gpu.tile import Pass, Tile, products

Refs = dict[str, Any]
_RESULTS = ("target", "slope")


def launch(
    work: Pass, tile: Tile, epilogue: Epilogue, arrays: dict[str, jax.Array], interpret: Any = None
) -> dict[str, jax.Array]:
    """Runs one pass.

    `source` and `partner` are (sets * batch, rows, columns, channels), `taps` is
    (sets * taps, channels) and `bias` is (sets, channels); all but `source` are optional. Returns
    `target` and `slope` as far as `work.results` says, and with a partner `dw`: one partial sum
    for each block, so that there are no atomics and the total is deterministic.
    """
    source, grid = arrays["source"], work.grid(tile)
    corner = (products(work.down, tile.rows)[0], products(work.across, tile.cols)[0])
    if interpret:  # The interpreter wraps a negative start around, where hardware reads zeros.
        margins = [(max(-start, 0), 0) for start in corner]
        arrays = arrays | {"source": jnp.pad(source, ((0, 0), *margins, (0, 0)))}
        corner = (max(corner[0], 0), max(corner[1], 0))

    own = (tile.rows, tile.width, tile.channels)
    target = (source.shape[0], work.down.targets, work.across.targets, work.channels)
    results = dict.fromkeys(_RESULTS[: work.results], jax.ShapeDtypeStruct(target, source.dtype))
    if work.correlates:
        partials = (math.prod(grid[:-1]), work.taps, work.channels)
        results["dw"] = jax.ShapeDtypeStruct(partials, jnp.float32)
    smem_shapes = {
        "source": (tile.stages, *work.halo(tile), tile.channels),
        "partner": (tile.stages, *own),
        "taps": (pl.align_to(work.taps, 4), tile.channels),  # Copies move multiples of 128 bytes.
        "bias": (4, tile.channels),
        "target": own,
        "slope": own,
        "dw": (work.taps, tile.channels),
    }
    every: dict[str, Any] = arrays | results
    scratch = [plgpu.SMEM(smem_shapes[name], array.dtype) for name, array in every.items()]
    barriers = [
        plgpu.Barrier(num_arrivals=1 + work.correlates, num_barriers=tile.stages),
        plgpu.Barrier(num_arrivals=1 + ("bias" in arrays)),
    ]

    def body(*refs: Any) -> None:
        gmem = dict(zip(every, refs, strict=False))
        smem = dict(zip(every, refs[len(every) :], strict=False))
        _Block(work, tile, epilogue, corner, bool(interpret), gmem, smem, *refs[-2:]).run()

    found = plgpu.kernel(
        body,
        out_type=list(results.values()),
        scratch_types=scratch + barriers,
        grid=(math.prod(grid),),  # Only one axis of a grid may exceed 65,535.
        grid_names=("block",),
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane, unsafe_no_auto_barriers=True
        ),
        interpret=interpret,
    )(*arrays.values())
    return dict(zip(results, found, strict=True))


def _register_layout(tile: Tile) -> Any:
    """The layout of a (teams, channels) value: one vector for each thread."""
    whole, vector = (tile.teams, tile.channels), (tile.vec,)
    if tile.teams == 4:
        tiling = plgpu.Tiling((whole, vector))
        return plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)
    tiling = plgpu.Tiling((whole, (tile.teams // 4, tile.channels), vector))
    return plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)


class _Block:
    """Traces the program of one block."""

    def __init__(
        self,
        work: Pass,
        tile: Tile,
        epilogue: Epilogue,
        corner: tuple[int, int],
        interpreted: bool,
        gmem: Refs,
        smem: Refs,
        image_ready: Any,
        weights_ready: Any,
    ) -> None:
        self.work, self.tile, self.epilogue = work, tile, epilogue
        self.corner, self.interpreted, self.layout = corner, interpreted, _register_layout(tile)
        self.gmem, self.smem = gmem, smem
        self.image_ready, self.weights_ready = image_ready, weights_ready

        # Channels vary fastest, so that blocks which run together read the same stretch of memory.
        number, place, grid = lax.axis_index("block"), [], work.grid(tile)
        for axis, count in enumerate(grid):
            place.append(
                lax.rem(lax.div(number, np.int32(math.prod(grid[axis + 1 :]))), np.int32(count))
            )
        self.set, chunk, self.band, self.strip, channel_block = place
        self.partial = lax.div(number, np.int32(grid[-1]))
        self.channels = pl.ds(channel_block * tile.channels, tile.channels)
        self.first_image = self.set * work.batch + chunk * tile.images
        self.images: Any = np.int32(tile.images)
        if work.batch % tile.images:
            self.images = jnp.minimum(self.images, work.batch - chunk * tile.images)

    def run(self) -> None:
        work, tile = self.work, self.tile
        for name, first_row in (("taps", self.set * work.taps), ("bias", self.set)):
            if name in self.gmem:
                rows = pl.ds(first_row, self.smem[name].shape[0])
                _fetch(self.gmem[name].at[rows, self.channels], self.smem[name], self.weights_ready)
        for slot in range(tile.stages):
            self.fetch_image(slot, slot)
        taps, bias = [], None
        if "taps" in self.gmem:
            plgpu.barrier_wait(self.weights_ready)
            taps = [self.load_weight(self.smem["taps"].at[tap]) for tap in range(work.taps)]
            bias = self.load_weight(self.smem["bias"].at[0]) if "bias" in self.smem else None

        def one_image(image: jax.Array, dw: list[jax.Array]) -> list[jax.Array]:
            slot = lax.rem(image, np.int32(tile.stages))
            plgpu.barrier_wait(self.image_ready.at[slot])
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            dw = self.stencil(slot, taps, bias, list(dw))
            plgpu.commit_smem()  # also a barrier: every thread is done with the slot
            for name in _RESULTS[: work.results]:
                plgpu.copy_smem_to_gmem(self.smem[name], self.gmem[name].at[self.window(image)])
            if tile.images > tile.stages:
                self.fetch_image(image + tile.stages, slot)
            return dw

        zeros = [self.zero() for _ in range(work.taps * work.correlates)]
        dw = lax.fori_loop(np.int32(0), self.images, one_image, zeros)
        if work.correlates:
            for tap, sums in enumerate(dw):
                _store(self.smem["dw"].at[tap], sums.sum(0))
            plgpu.commit_smem()
            partial = self.gmem["dw"].at[self.partial, :, self.channels]
            plgpu.copy_smem_to_gmem(self.smem["dw"], partial)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def window(self, image: Any) -> tuple[Any, ...]:
        rows, width = self.tile.rows, self.tile.width
        place = pl.ds(self.band * rows, rows), pl.ds(self.strip * width, width)
        return self.first_image + image, *place, self.channels

    def fetch_image(self, image: Any, slot: Any) -> None:
        @pl.when(jnp.less(image, self.images))
        def _() -> None:
            work, tile, ready = self.work, self.tile, self.image_ready.at[slot]
            (top, left), (height, width) = self.corner, work.halo(tile)
            rows = pl.ds(self.band * work.down.advance(tile.rows) + top, height)
            cols = pl.ds(self.strip * work.across.advance(tile.width) + left, width)
            halo = self.gmem["source"].at[self.first_image + image, rows, cols, self.channels]
            _fetch(halo, self.smem["source"].at[slot], ready)
            if work.correlates:
                own = self.gmem["partner"].at[self.window(image)]
                _fetch(own, self.smem["partner"].at[slot], ready)

    def stencil(
        self, slot: jax.Array, taps: list[jax.Array], bias: jax.Array | None, dw: list[jax.Array]
    ) -> list[jax.Array]:
        """Walks down the source rows, and stores each target row as soon as it is complete."""
        work, tile = self.work, self.tile
        down, across = products(work.down, tile.rows)[1], products(work.across, tile.cols)[1]
        period, last_source = work.across.advance(tile.cols), {p.target: p.source for p in down}
        values: dict[tuple[int, int], jax.Array] = {}
        partners: dict[tuple[int, int], jax.Array] = {}
        sums: dict[tuple[int, int], Any] = {
            (row, col): bias for row in range(tile.rows) for col in range(tile.cols)
        }
        for row in down:
            for col in across:
                source, target = (row.source, col.source), (row.target, col.target)
                tap = row.tap * work.across.taps + col.tap
                if source not in values:
                    line = self.smem["source"].at[slot, row.source]
                    values[source] = self.load(self.comb(line, col.source, period))
                if taps:
                    term = lax.mul(values[source], taps[tap])
                    sums[target] = term if sums[target] is None else lax.add(sums[target], term)
                if work.correlates:
                    if target not in partners:
                        line = self.smem["partner"].at[slot, row.target]
                        partners[target] = self.load(self.comb(line, col.target, tile.cols))
                    dw[tap] = lax.add(dw[tap], lax.mul(values[source], partners[target]))
            if row.source == last_source[row.target]:
                self.finish_row(row.target, sums)
        for skipped in sorted(set(range(tile.rows)) - set(last_source)):
            self.finish_row(skipped, sums)
        return dw

    def finish_row(self, row: int, sums: dict[tuple[int, int], Any]) -> None:
        tile, epilogue, dtype = self.tile, self.epilogue, self.smem["source"].dtype
        for col in range(tile.cols):
            z = self.zero() if sums[row, col] is None else sums[row, col]
            if "target" in self.smem:
                # Rounding and bounding commute, and one instruction bounds two 16-bit values.
                y = epilogue.bend(z)
                y = epilogue.bound(y.astype(dtype) if tile.vec > 1 else y).astype(dtype)
                _store(self.comb(self.smem["target"].at[row], col, tile.cols), y)
            if "slope" in self.smem:
                slope = epilogue.slope(z).astype(dtype)
                _store(self.comb(self.smem["slope"].at[row], col, tile.cols), slope)

    def comb(self, line: Any, start: int, every: int) -> Any:
        """Columns `start`, `start + every` and so on: one for each team."""
        if self.interpreted:  # The interpreter has no reshape, and the compiler no strided slice.
            return line.at[pl.ds(start, self.tile.teams, every)]
        folded = line.reshape(line.shape[0] // every, every, self.tile.channels)
        return folded.at[pl.ds(start // every, self.tile.teams), start % every]

    def load(self, ref: Any) -> jax.Array:
        return plgpu.load(ref, layout=self.layout, optimized=False).astype(jnp.float32)

    def load_weight(self, ref: Any) -> jax.Array:
        row = plgpu.load(ref, layout=self.layout.reduce(0), optimized=False).astype(jnp.float32)
        shape = (self.tile.teams, self.tile.channels)
        return plgpu.layout_cast(lax.broadcast_in_dim(row, shape, (1,)), self.layout)

    def zero(self) -> jax.Array:
        shape = (self.tile.teams, self.tile.channels)
        return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), self.layout)


def _fetch(gmem: Any, smem: Any, barrier: Any) -> None:
    plgpu.copy_gmem_to_smem(gmem, smem, barrier, oob_mode=plgpu.OOBFillMode.ZEROS)


def _store(ref: Any, value: jax.Array) -> None:
    if hasattr(plgpu, "store"):  # JAX 0.12 refuses a plain store that has bank conflicts.
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value
