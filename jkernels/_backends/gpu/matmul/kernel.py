"""A matrix product on Hopper's tensor cores, in Pallas Mosaic GPU.

A block keeps a tile of the result in registers, and applies the epilogue there. It steps through
tiles of pixels with the next ones in flight, and keeps its weights if they fit. A tile that is
ragged, wider than 16 bits or multiplied by a derivative passes through the threads on its way to
the tensor cores. Most pointwise layers are bound by memory.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jkernels._backends.gpu import block, epilogue
from jkernels._backends.gpu.device import THREADS
from jkernels._backends.gpu.matmul import terms
from jkernels._backends.gpu.matmul.plan import PANEL, Factor, Plan
from jkernels._core import Arrays, Nonlinearity

_RESULTS = ("result", "derivative")

Place = dict[str, Any]  # the number of a tile along each axis, and the "image"


def launch(plan: Plan, finish: Nonlinearity, arrays: Arrays, interpret: Any) -> Arrays:
    """Runs one product.

    `left` and `right` are (weight_batch * images, rows, columns), as is `saved`. Weights are
    instead (weight_batch * terms, rows, columns), in whole panels, and a `bias` is (weight_batch,
    whole tiles). Returns `result` and `derivative` as far as the product has results. A sum over
    pixels returns one partial sum for each split of the pixels, so that the total is deterministic,
    and likewise `dbias`. Their rows may be padded.
    """
    product, tile = plan.product, plan.tile
    count = product.weight_batch * (tile.splits if product.summed == "p" else product.images)
    rows, columns = map(product.size, product.result)
    like = jax.ShapeDtypeStruct((count, rows, pl.align_to(columns, 4)), product.result_dtype)
    results = dict.fromkeys(_RESULTS[: product.results], like)
    panel = 128 // like.dtype.itemsize
    panels = (tile.columns // panel, tile.rows, panel)
    scratch: block.Refs = {n: block.swizzled(panels, like.dtype) for n in results}
    if product.sums_bias:
        results["dbias"] = jax.ShapeDtypeStruct(
            (count, plan.tiles("o") * tile.columns), jnp.float32
        )

    for_step = once = 0
    for name, factor in product.factors.items():
        shape, slots = plan.shape(factor), plan.slots(factor)
        if product.is_converted(factor):
            fetched = [name, *["saved"] * factor.has_saved]
            scratch |= {n: plgpu.SMEM((slots, *shape), product.dtype) for n in fetched}
            copies, slots = len(fetched), 1
        else:
            copies = factor.terms
        scratch[f"{name}_terms"] = block.for_tensor_cores(
            (slots, factor.terms, *shape), product.term_dtype, PANEL
        )
        if plan.is_resident(factor):
            once = copies * slots
        else:
            for_step += copies
    scratch["step_ready"] = plgpu.Barrier(num_arrivals=for_step, num_barriers=tile.stages)
    if once:
        scratch["weights_ready"] = plgpu.Barrier(num_arrivals=once)
    return _Block.launch(plan, finish, arrays, results, scratch, interpret)


class _Block(block.Program):
    """A *step* multiplies one K slice, a panel wide. Steps are numbered through all tiles."""

    def run(self) -> None:
        plan, product = self.plan, self.plan.product
        self.product, self.tile = product, plan.tile
        self.weight_index, self.split, *channels = self.index
        self.channels = dict(zip(plan.channel_axes, channels, strict=True))
        splits = plan.tile.splits
        self.places = lax.div(plan.places + splits - 1 - self.split, np.int32(splits))
        self.panels = 1 if plan.product.summed == "p" else plan.tiles(plan.product.summed)
        # Mosaic sums at most four floats a thread across warps.
        vec = 4 if plan.product.sums_bias else 16 // plan.product.dtype.itemsize
        self.strip_rows = THREADS * vec // PANEL
        self.strip_layout = block.layout((self.strip_rows, PANEL // vec), vec)
        for name, factor in product.factors.items():
            for panel in range(self.panels * self.plan.is_resident(factor)):
                self.fetch(name, factor, self.place(panel), panel, self.smem["weights_ready"])
        for step in range(self.tile.stages):
            self.request(step, step)
        if "weights_ready" in self.smem:
            plgpu.barrier_wait(self.smem["weights_ready"])

        def one_place(number: jax.Array) -> None:
            first = number * self.panels
            self.finish(self.sum(first, np.int32(self.panels), None)[0], self.place(first))

        if product.summed != "p":
            block.repeat(self.places, one_place)
        else:
            shape = self.strip_rows, self.tile.columns
            partial = self.weight_index * splits + self.split
            dbias = block.zeros(shape, self.strip_layout) if product.sums_bias else None
            dw, dbias = self.sum(np.int32(0), self.places, dbias)
            self.finish(dw, self.channels | {"image": partial})
            if product.sums_bias:
                columns = self.gmem["dbias"].at[partial, self.window("o", self.channels)]
                pl.when(self.channels["c"] == 0)(lambda: block.store(columns, dbias.sum(0)))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def sum(self, first: Any, count: Any, dbias: Any) -> tuple[jax.Array, Any]:
        def on_tensor_cores(first: Any, count: Any, dbias: Any) -> tuple[jax.Array, Any]:
            def scoped(sums: Any) -> tuple[jax.Array, Any]:
                step = functools.partial(self.step, sums)
                found = lax.fori_loop(np.int32(0), count, lambda i, d: step(first + i, d), dbias)
                return sums[...], found

            return pl.run_scoped(scoped, plgpu.ACC(self.tile[:2], jnp.float32))

        def add_step(i: jax.Array, carry: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
            part, dbias = on_tensor_cores(first + i, np.int32(1), carry[1])
            return carry[0] + part, dbias

        if not self.product.rounds_each_step:
            return on_tensor_cores(first, count, dbias)
        zeros = block.zeros(self.tile[:2], plgpu.Layout.WGMMA)
        return lax.fori_loop(np.int32(0), count, add_step, (zeros, dbias))

    def step(self, sums: Any, step: jax.Array, dbias: Any) -> Any:
        product, slot = self.product, block.unravel(step, (0, self.tile.stages))[1]
        plgpu.barrier_wait(self.smem["step_ready"].at[slot])
        operands = []
        for name, factor in product.factors.items():
            own = self.place(step)[product.summed] if self.plan.is_resident(factor) else slot
            if product.is_converted(factor):
                own, strips = 0, self.convert(name, factor, slot)
                if product.sums_bias and name == "right":
                    dbias = sum((strip.astype(jnp.float32) for strip in strips), dbias)
            refs = [self.smem[f"{name}_terms"].at[own, term] for term in range(factor.terms)]
            is_flipped = (factor.axes[0] == product.summed) == (name == "left")
            operands.append([r.transpose((1, 0)) if is_flipped else r for r in refs])
        if any(map(product.is_converted, product.factors.values())):
            plgpu.commit_smem()
        for left, right in product.pairs:
            plgpu.wgmma(sums, operands[0][left], operands[1][right])
        plgpu.wgmma_wait(0)
        plgpu.commit_smem()  # as a barrier: every warp is done with the slot
        self.request(step + self.tile.stages, slot)
        return dbias

    def convert(self, name: str, factor: Factor, slot: jax.Array) -> list[jax.Array]:
        """Rewrites a fetched tile as its terms, strip by strip. Returns the strips of dz."""
        strips = []
        for first in range(0, self.plan.shape(factor)[0], self.strip_rows):
            rows = pl.ds(first, self.strip_rows)
            strip = block.load(self.smem[name].at[slot, rows], self.strip_layout)
            if factor.has_saved:
                saved = block.load(self.smem["saved"].at[slot, rows], self.strip_layout)
                strip = self.epilogue.times_derivative(saved, strip)
            for term, value in enumerate(terms.split(strip, factor.terms, self.product.term_dtype)):
                block.store(self.smem[f"{name}_terms"].at[0, term, rows], value)
            strips.append(strip)
        return strips

    def finish(self, sums: jax.Array, place: Place) -> None:
        product, layout, names = self.product, plgpu.Layout.WGMMA, _RESULTS[: self.product.results]
        panels, *shape = self.smem["result"].shape
        rows, columns = (self.window(axis, place) for axis in product.result)
        windows = [(rows, pl.ds(columns.start + i * shape[1], shape[1])) for i in range(panels)]
        finish = self.epilogue if product.summed == "c" else Nonlinearity()
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        for panel, window in enumerate(windows):
            z = sums[:, panel * shape[1] : (panel + 1) * shape[1]]
            if "bias" in self.gmem:
                axis = product.result.index("o")
                bias = block.load(
                    self.gmem["bias"].at[self.weight_index, window[axis]], layout.reduce(1 - axis)
                )
                z += block.broadcast(bias.astype(jnp.float32), axis, shape, layout)
            found = epilogue.outputs(
                finish, z, product.result_dtype, with_derivative=len(names) > 1, paired=True
            )
            for name, value in zip(names, found, strict=True):
                block.store(self.smem[name].at[panel], value)
        plgpu.commit_smem()
        for name in names:
            for panel, window in enumerate(windows):
                plgpu.copy_smem_to_gmem(
                    self.smem[name].at[panel], self.gmem[name].at[place["image"], *window]
                )

    def place(self, step: Any) -> Place:
        """Blocks take turns at the tiles of pixels."""
        number, panel = block.unravel(step, (0, self.panels))
        image, pixels = block.unravel(
            self.split + number * self.tile.splits, (0, self.plan.tiles("p"))
        )
        own = {"image": self.weight_index * self.product.images + image, "p": pixels}
        return {self.product.summed: panel} | own | self.channels

    def window(self, axis: str, place: Place) -> Any:
        return pl.ds(place[axis] * self.plan.extent(axis), self.plan.extent(axis))

    def request(self, step: Any, slot: Any) -> None:
        @pl.when(step < self.places * self.panels)
        def _() -> None:
            for name, factor in self.product.factors.items():
                if not self.plan.is_resident(factor):
                    self.fetch(
                        name, factor, self.place(step), slot, self.smem["step_ready"].at[slot]
                    )

    def fetch(self, name: str, factor: Factor, place: Place, slot: Any, barrier: Any) -> None:
        window = [self.window(axis, place) for axis in factor.axes]
        if self.product.is_converted(factor):
            for own in [name, *["saved"] * factor.has_saved]:
                block.fetch(
                    self.gmem[own].at[place["image"], *window], self.smem[own].at[slot], barrier
                )
            return
        for term in range(factor.terms):
            matrix = (
                place["image"] if "p" in factor.axes else self.weight_index * factor.terms + term
            )
            smem = self.smem[f"{name}_terms"].at[slot, term]
            block.fetch(self.gmem[name].at[matrix, *window], smem, barrier)
