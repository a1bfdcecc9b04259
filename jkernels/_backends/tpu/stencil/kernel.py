"""A depthwise stencil on the vector unit, with channels on the lanes and columns on the sublanes.

A step owns a tile of 128 channels, and stages its sources once, halo and all, as float32 between
margins of zeros. In that form a load may start at any column and skip columns, so a tap costs no
shuffle and no mask. A chunk of targets stays in registers through all the taps, and each column of
taps shares its loads. The backward pass is the same stencil from dz to dx, and multiplies each
shifted dz by x too, for dw. Memory should bound 3x3 kernels, and the vector unit larger ones.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from jkernels._backends.convolution import Problem
from jkernels._backends.tpu import depthwise, launch
from jkernels._backends.tpu.depthwise import BIAS, Step, Sums
from jkernels._backends.tpu.device import LANES
from jkernels._backends.tpu.launch import Refs
from jkernels._backends.tpu.stencil.plan import Plan
from jkernels._core import Arrays, Names, Nonlinearity


def run(problem: Problem, plan: Plan, arrays: Arrays, results: Names) -> Arrays:
    """Images are `(weight_batch, batch, rows, columns, channels)`."""
    (rows, cols), tile = plan.spans, plan.tile
    weight_batch, batch, _, _, channels = arrays["source"].shape
    target = pl.BlockSpec(
        (None, tile.images, rows.target_block, cols.target_block, LANES),
        lambda s, c, n, i, j: (s, n, i, j, c),
    )
    specs = dict.fromkeys(("target", "derivative", "x"), target)
    specs |= dict.fromkeys(("source", "saved"), _source_spec(plan, channels))
    scratch: dict[str, tuple[int, ...]] = {"staged": (rows.staged, cols.staged, LANES)}
    if rows.axis.input_dilation * cols.axis.input_dilation > 1:
        chunk = (
            tile.chunk_rows * rows.axis.input_dilation,
            tile.chunk_cols * cols.axis.input_dilation,
            LANES,
        )
        scratch |= {"x_phases": chunk, "target_phases": chunk}

    def clear(refs: Refs) -> None:
        @pl.loop(0, rows.staged)
        def _(row: Any) -> None:
            refs["staged"][row] = jnp.zeros((cols.staged, LANES), jnp.float32)

    return depthwise.run(
        functools.partial(_image, plan, problem.op.epilogue.nonlinearity, "bias" in arrays),
        problem,
        arrays,
        results,
        target_shape=(weight_batch, batch, rows.axis.out_size, cols.axis.out_size, channels),
        images=tile.images,
        tiles=(rows.tiles, cols.tiles),
        specs=specs,
        scratch=scratch,
        prepare=clear,
    )


def _source_spec(plan: Plan, channels: int) -> pl.BlockSpec:
    rows, cols = plan.spans
    if rows.is_whole and cols.is_whole:
        shape = (None, plan.tile.images, rows.block, cols.block, LANES)
        return pl.BlockSpec(shape, lambda s, c, n, i, j: (s, n, 0, 0, c))
    assert plan.tile.images == 1

    def corner(s: Any, c: Any, n: Any, i: Any, j: Any) -> tuple:
        col = 0 if cols.is_whole else pl.multiple_of(cols.start(j, jnp), cols.alignment)
        return s, n, rows.start(i, jnp), col, c * LANES

    # Blocks overlap, so they are placed by element.
    sizes = ((1, 0), (rows.block, 0), (cols.block, cols.overhang), (LANES, -channels % LANES))
    return pl.BlockSpec((None, *(pl.Element(size, (0, over)) for size, over in sizes)), corner)


def _image(plan: Plan, epilogue: Nonlinearity, has_bias: bool, step: Step, sums: Sums) -> Sums:
    tiles, refs, image, weights = step
    (rows, cols), tile = plan.spans, plan.tile
    sums = _stage(plan, epilogue, step, sums)
    origin = [span.origin(index, jnp) for span, index in zip(plan.spans, tiles, strict=True)]
    shape = (tile.chunk_rows, tile.chunk_cols, LANES)
    height, width = (
        tile.chunk_rows * rows.axis.input_dilation,
        tile.chunk_cols * cols.axis.input_dilation,
    )
    across = tile.cols // tile.chunk_cols

    def chunk(number: Any, sums: Sums) -> Sums:
        i, j = lax.div(number, across), lax.rem(number, across)
        where = (image, pl.ds(i * height, height), launch.aligned(j, width))
        row = origin[0] + i * tile.chunk_rows * rows.axis.stride
        col = origin[1] + j * tile.chunk_cols * cols.axis.stride
        reads = functools.partial(_reads, plan, refs["staged"], row, col)
        x = None
        if "x" in refs:
            x = refs["x"][where].astype(jnp.float32)
            for axis, (span, done) in enumerate(((rows, i * height), (cols, j * width))):
                if span.axis.out_size % span.target_block:
                    left = span.axis.out_size - tiles[axis] * span.target_block - done
                    x = launch.keep(x, axis, stop=left)

        if "target_phases" not in refs:
            total, sums = depthwise.correlate(reads(0, 0), weights, x, sums, shape)
        else:
            # Only float32 can be loaded and stored with a stride, so the phases part in scratch.
            if x is not None:
                refs["x_phases"][...] = x
            for p, q in np.ndindex(rows.axis.input_dilation, cols.axis.input_dilation):
                phase = (
                    pl.ds(p, shape[0], rows.axis.input_dilation),
                    pl.ds(q, shape[1], cols.axis.input_dilation),
                )
                own = None if x is None else refs["x_phases"][phase]
                total, sums = depthwise.correlate(reads(p, q), weights, own, sums, shape)
                if "target" in refs:
                    refs["target_phases"][phase] = total
            if "target" in refs:
                total = refs["target_phases"][...]
        if has_bias:
            total += depthwise.row(weights, BIAS, shape)
        launch.store_outputs(refs, Nonlinearity() if plan.backward else epilogue, where, total)
        return sums

    return lax.fori_loop(0, tile.rows // tile.chunk_rows * across, chunk, sums)


def _stage(plan: Plan, epilogue: Nonlinearity, step: Step, sums: Sums) -> Sums:
    """Puts the sources between the margins, and adds up those that no earlier tile held."""
    (rows, cols), (tiles, refs, image, _) = plan.spans, step
    values = launch.load_source(refs, epilogue, image)
    if cols.overhang:
        values = launch.keep(values, 1, stop=cols.axis.size - cols.start(tiles[1], jnp))
    refs["staged"][pl.ds(rows.margin, rows.block), pl.ds(cols.margin, cols.block)] = values
    if BIAS not in sums:
        return sums
    for axis, (span, index) in enumerate(zip(plan.spans, tiles, strict=True)):
        if span.tiles > 1:
            seen = span.start(index - 1, jnp) + span.block - span.start(index, jnp)
            values = launch.keep(values, axis, start=jnp.where(index == 0, 0, seen))
    return sums | {BIAS: sums[BIAS] + depthwise.sum_registers(values)}


def _reads(
    plan: Plan, staged: Any, row: Any, col: Any, row_phase: int, col_phase: int
) -> Iterator[tuple[int, Array]]:
    """Each tap of a phase, with the sources that it reads."""
    (rows, cols), tile = plan.spans, plan.tile
    runs = _runs(rows.offsets(row_phase), rows.axis.stride, tile.chunk_rows)
    for col_tap, col_offset in cols.offsets(col_phase).items():
        for first, places in runs:
            count = tile.chunk_rows + max(places.values())
            values = staged[
                pl.ds(row + first, count, rows.axis.stride),
                pl.ds(col + col_offset, tile.chunk_cols, cols.axis.stride),
            ]
            for row_tap, place in places.items():
                yield row_tap * cols.axis.taps + col_tap, values[place : place + tile.chunk_rows]


def _runs(offsets: dict[int, int], step: int, height: int) -> list[tuple[int, dict[int, int]]]:
    """Groups taps whose rows overlap or touch: the first offset, and each tap's place after it."""
    runs: list[tuple[int, dict[int, int]]] = []
    for tap, offset in sorted(offsets.items(), key=lambda item: (item[1] % step, item[1])):
        if runs:
            first, places = runs[-1]
            place, rest = divmod(offset - first, step)
            if not rest and place <= max(places.values()) + height:
                places[tap] = place
                continue
        runs.append((offset, {tap: 0}))
    return runs
