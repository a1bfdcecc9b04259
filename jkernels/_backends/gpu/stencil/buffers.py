"""Launches the stencil, with the arrays, shared memory and barriers that a plan needs."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jkernels._backends.gpu import block
from jkernels._backends.gpu.stencil import weights
from jkernels._backends.gpu.stencil.kernel import FETCHED, RESULTS, SOURCES, Block
from jkernels._backends.gpu.stencil.tile import Buffer, Plan
from jkernels._core import Arrays, Nonlinearity


def launch(plan: Plan, epilogue: Nonlinearity, given: Arrays, interpret: Any) -> Arrays:
    """Runs one pass, and returns what it finds of `target`, `derivative`, `dw` and `dbias`.

    The blocks each write a partial sum of dw, so that the total is deterministic.
    """
    assert plan.copies_are_right
    work, tile, margins = plan.work, plan.tile, plan.margins
    images, sizes = work.weight_batch * work.batch, [axis.out_size for axis in work.axes]

    def in_3d(name: str, sizes: list[int]) -> jax.Array:
        return given[name].reshape(images, *((-1, *sizes) if work.channels_first else (*sizes, -1)))

    source = in_3d("dy" if work.backward else "x", [axis.size for axis in work.axes])
    arrays = {"source": source}
    if work.has_saved:
        arrays["saved"] = given["saved"].reshape(source.shape)
    if work.results:
        arrays["taps"] = weights.pack(plan, given["w"], source.dtype)
    if "bias" in given:
        arrays["bias"] = weights.pack(plan, given["bias"], source.dtype)
    if work.computes_dw:
        arrays["x"] = in_3d("x", sizes)
    if work.has_residual:
        arrays["residual"] = in_3d("residual", sizes).astype(source.dtype)
    if work.packed:  # The threads read these themselves, and must stay inside the array.
        w_span = plan.spans[2]
        end = w_span.tiles * w_span.targets
        end = w_span.source_range[1] + w_span.halo if work.backward else end
        positions = given["segment_positions"].reshape(images, -1)
        spare = max(end - positions.shape[1], 0)
        arrays["positions"] = jnp.pad(positions, ((0, 0), (margins[2], spare)))
    if interpret and work.uses_tma:  # It wraps a negative start around; hardware reads zeros.
        padding = ((0, 0), *((margin, 0) for margin in margins), (0, 0))
        arrays |= {name: jnp.pad(arrays[name], padding) for name in SOURCES if name in arrays}

    channels = work.channels * plan.target.per_group
    shape = (channels, *sizes) if work.channels_first else (*sizes, channels)
    like = jax.ShapeDtypeStruct((len(source), *shape), source.dtype)
    results = dict.fromkeys(RESULTS[: work.results], like)
    width, sums = tile.channels * work.multiplier, plan.taps + work.sums_bias
    if work.computes_dw:
        partials = (math.prod(plan.grid[:-1]), sums, plan.grid[-1] * width)
        results["dw"] = jax.ShapeDtypeStruct(partials, jnp.float32)

    def pixels(buffer: Buffer) -> tuple[int, ...]:
        return *buffer.sizes, buffer.pitch

    shapes = {
        **dict.fromkeys(SOURCES, (tile.stages, *pixels(plan.source))),
        "x": (tile.stages, *pixels(plan.target)),
        "residual": (plan.residual_slots, *pixels(plan.target)),
        **dict.fromkeys(RESULTS, pixels(plan.target)),
        # Copies move multiples of 128 bytes.
        "taps": (tile.stages if plan.walks_chunks else 1, pl.align_to(plan.taps, 4), width),
        "bias": (4, width),
        "dw": (sums, width),
    }
    every: dict[str, Any] = arrays | results
    scratch: block.Refs = {
        name: plgpu.SMEM(shapes[name], every[name].dtype) for name in every if name in shapes
    }
    for_step, once = _arrivals(plan, arrays)
    if for_step:
        scratch["step_ready"] = plgpu.Barrier(num_arrivals=for_step, num_barriers=tile.stages)
    if once:
        scratch["weights_ready"] = plgpu.Barrier(num_arrivals=once)
    found = Block.launch(plan, epilogue, arrays, results, scratch, interpret)
    return found | weights.unpack(plan, found["dw"]) if work.computes_dw else found


def _arrivals(plan: Plan, arrays: dict[str, jax.Array]) -> tuple[int, int]:
    """The copies that TMA makes for each step, and at the start."""

    def copies(name: str) -> int:
        tile = plan.source if name in SOURCES else plan.target
        return (name in arrays and plan.work.uses_tma) * math.prod(tile.sizes[: plan.axes_apart])

    taps, tiles = "taps" in arrays, sum(map(copies, FETCHED))
    if plan.walks_chunks:
        return tiles - copies("residual") + taps, copies("residual") + ("bias" in arrays)
    return tiles, taps + ("bias" in arrays)
