"""Large depthwise kernels on Hopper's tensor cores, in Pallas Mosaic GPU.

Correlating a row with one row of taps is a product with a Toeplitz matrix. A block owns one
channel, and builds each kernel row's matrix in shared memory once. It then takes eight planes at a
time, with their rows interleaved, and for each slab of the target adds up one product for each
kernel row that reads more than padding. Shared memory limits the products' speed, and channels
last, moving the planes costs more than they do.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jkernels._backends.gpu import block, epilogue, transport
from jkernels._backends.gpu.toeplitz.plan import IMAGES, PANEL, ROWS, Plan
from jkernels._backends.gpu.transport import Window
from jkernels._core import Arrays, Nonlinearity, cdiv

_FETCHED = ("source", "saved")
_RESULTS = ("target", "derivative")
_LINES = ROWS * IMAGES


def launch(
    plan: Plan, finish: Nonlinearity, arrays: Arrays, results: int, interpret: Any
) -> Arrays:
    """Returns `target`, and `derivative` if there are two results.

    `source` and the optional `saved` have one batch axis. Line n of a matrix is the 16 columns of
    `taps`, (weight_batch * channels, matrices, pitch + 16), from `pitch - 1 - n`. The optional
    `bias` is flat.
    """
    source, plane = arrays["source"], (plan.h_axis.out_size, plan.w_axis.out_size)
    shape = (plan.channels, *plane) if plan.channels_first else (*plane, plan.channels)
    like = jax.ShapeDtypeStruct((len(source), *shape), source.dtype)
    wanted, dtype = dict.fromkeys(_RESULTS[:results], like), source.dtype
    # Eight spare columns keep a slab's rows on different banks.
    widths = {name: plan.panels * PANEL for name in _FETCHED if name in arrays}
    widths |= dict.fromkeys(wanted, plan.width)
    scratch = {name: plgpu.SMEM((ROWS, IMAGES, n + 8), dtype) for name, n in widths.items()}
    scratch["lines"] = plgpu.SMEM((plan.matrices, PANEL, PANEL), dtype)
    for name, rows in (
        ("matrices", [(plan.h_axis.taps + 1) * plan.pitch]),
        ("planes", [plan.panels, plan.plane_rows * IMAGES]),
    ):
        scratch[name] = block.for_tensor_cores((*rows, PANEL), dtype, PANEL)
    return _Block.launch(plan, finish, arrays, wanted, scratch, interpret)


class _Block(block.Program):
    def run(self) -> None:
        plan, splits, planes = self.plan, self.plan.grid[1], self.smem["planes"]
        self.weight_index, self.split, self.channel = self.index
        self.filter = self.weight_index * plan.channels + self.channel
        self.panel_layout = block.layout((_LINES, 2), PANEL // 2)
        block.repeat(plan.pitch // PANEL, self.build_matrices)
        zeros = block.zeros((_LINES, PANEL), self.panel_layout, planes.dtype)
        for panel in range(plan.panels):
            for first in (0, planes.shape[1] - _LINES):
                block.store(planes.at[panel, pl.ds(first, _LINES)], zeros)

        def one_group(number: jax.Array) -> None:
            first = (self.split + number * splits) * IMAGES
            images = Window(
                self.weight_index * plan.batch + first, jnp.minimum(plan.batch - first, IMAGES)
            )
            block.repeat(cdiv(plan.h_axis.size, ROWS), lambda slab: self.fetch(images, slab))
            block.repeat(
                cdiv(plan.h_axis.out_size, ROWS), lambda slab: self.correlate(images, slab)
            )

        block.repeat(lax.div(plan.groups + splits - 1 - self.split, np.int32(splits)), one_group)

    def build_matrices(self, part: jax.Array) -> None:
        """Sixteen lines of every matrix. Only unswizzled memory can be written line by line."""
        plan, lines, layout = self.plan, self.smem["lines"], block.layout((8, PANEL), 1)
        starts = [plan.pitch - 1 - part * PANEL - line for line in range(PANEL)]
        values = [
            block.load(self.gmem["taps"].at[self.filter, :, pl.ds(s, PANEL)], layout)
            for s in starts
        ]
        for line, value in enumerate(values):
            block.store(lines.at[:, line], value)
        plgpu.commit_smem()

        def one_matrix(row: jax.Array) -> None:
            square = block.load(lines.at[row], block.layout((PANEL, PANEL // 2), 2))
            first = (row * (plan.pitch // PANEL) + part) * PANEL
            block.store(self.smem["matrices"].at[pl.ds(first, PANEL)], square)

        block.repeat(plan.h_axis.taps + 1, one_matrix)
        plgpu.commit_smem()

    def fetch(self, images: Window, slab: jax.Array) -> None:
        names = [name for name in _FETCHED if name in self.gmem]
        for name in names:
            transport.clear(self.smem[name], self.interpreted)
        plgpu.commit_smem()
        for name in names:
            self.move(name, images, slab)
        plgpu.commit_smem()
        for panel in range(self.plan.panels):
            value, *saved = (self.load_panel(self.smem[name], panel) for name in names)
            value = (
                self.epilogue.times_derivative(saved[0], value).astype(value.dtype)
                if saved
                else value
            )
            block.store(self.smem["planes"].at[panel, pl.ds((slab + 1) * _LINES, _LINES)], value)
        plgpu.commit_smem()

    def correlate(self, images: Window, slab: jax.Array) -> None:
        plan, top = self.plan, slab * ROWS - self.plan.h_axis.low
        first, end = (
            jnp.maximum(1 - ROWS - top, 0),
            jnp.minimum(plan.h_axis.size - top, plan.h_axis.taps),
        )

        def products(sums: Any) -> jax.Array:
            def one_kernel_row(number: jax.Array) -> None:
                row = first + number
                for panel in range(plan.panels):
                    lines = pl.ds((top + row + ROWS) * IMAGES, _LINES)
                    matrix = pl.ds(
                        (row * (plan.pitch // PANEL) + plan.panels - 1 - panel) * PANEL, plan.width
                    )
                    transposed = self.smem["matrices"].at[matrix].transpose((1, 0))
                    plgpu.wgmma(sums, self.smem["planes"].at[panel, lines], transposed)

            block.repeat(end - first, one_kernel_row)
            return sums[...]

        z = pl.run_scoped(products, plgpu.ACC((_LINES, plan.width), jnp.float32))
        if "bias" in self.gmem:
            z += self.gmem["bias"][self.filter].astype(jnp.float32)
        names = [name for name in _RESULTS if name in self.gmem]
        finish = Nonlinearity() if "saved" in self.gmem else self.epilogue
        found = epilogue.outputs(
            finish, z, self.smem["target"].dtype, with_derivative=len(names) > 1, paired=True
        )
        for name, value in zip(names, found, strict=True):
            self.store_slab(self.smem[name], value)
        plgpu.commit_smem()
        for name in names:
            self.move(name, images, slab)
        plgpu.commit_smem()

    def move(self, name: str, images: Window, slab: jax.Array) -> None:
        gmem = self.gmem[name]
        planes = (
            gmem.at[:, self.channel] if self.plan.channels_first else gmem.at[..., self.channel]
        )
        windows = Window(slab * ROWS, ROWS), images, Window(0, planes.shape[2])
        pieces = self.plan.slab_pieces(*planes.shape[1:])
        transport.by_threads(planes, self.smem[name], windows, pieces, inward=name in _FETCHED)

    # The interpreter can reshape only values, and the compiler here only memory.
    def load_panel(self, slab: Any, panel: int) -> jax.Array:
        columns = pl.ds(panel * PANEL, PANEL)
        if self.interpreted:
            return slab[..., columns].reshape(_LINES, PANEL)
        return block.load(slab.reshape(_LINES, slab.shape[2]).at[:, columns], self.panel_layout)

    def store_slab(self, slab: Any, value: jax.Array) -> None:
        columns = pl.ds(0, self.plan.width)
        if self.interpreted:
            slab[..., columns] = value.reshape(ROWS, IMAGES, -1)
        else:
            block.store(slab.reshape(_LINES, slab.shape[2]).at[:, columns], value)
