"""Launches the stencil, with the arrays, shared memory and barriers that a plan needs."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jkernels._backends.gpu import block
from jkernels._backends.gpu.stencil.kernel import FETCHED, RESULTS, SOURCES, Program
from jkernels._backends.gpu.stencil.sums import Sums
from jkernels._backends.gpu.stencil.tile import Buffer, Plan
from jkernels._core.epilogue import Nonlinearity


def launch(
    plan: Plan, epilogue: Nonlinearity, arrays: dict[str, jax.Array], interpret: Any = None
) -> dict[str, jax.Array]:
    """Runs one pass.

    `source`, `saved` and `x` have one batch axis and three spatial axes. `taps` is (weight_batch *
    taps, channels), `bias` is (weight_batch, channels), and `positions` is (images, length). All
    but `source` are optional. Returns `target` and `derivative` as far as the pass has results, and
    with `x` also `dw`: one partial sum for each block, so that the total is deterministic.
    """
    work, tile, source = plan.work, plan.tile, arrays["source"]
    arrays, margins = dict(arrays), [max(-s.source_range[0], 0) for s in plan.spans]
    if work.packed:  # The threads read these themselves, and must stay inside the array.
        w_span = plan.spans[2]
        end = w_span.tiles * w_span.targets
        end = w_span.source_range[1] + w_span.halo if work.backward else end
        spare = max(end - arrays["positions"].shape[1], 0)
        arrays["positions"] = jnp.pad(arrays["positions"], ((0, 0), (margins[2], spare)))
    if interpret and work.uses_tma:  # It wraps a negative start around; hardware reads zeros.
        padding = ((0, 0), *((margin, 0) for margin in margins), (0, 0))
        arrays |= {name: jnp.pad(arrays[name], padding) for name in SOURCES if name in arrays}

    sizes, channels = [w.out_size for w in work.axes], work.channels * plan.target.per_group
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

    def program(place: Sequence[jax.Array], gmem: block.Refs, smem: block.Refs) -> None:
        Program(plan, Sums(plan, epilogue, bool(interpret)), margins, place, gmem, smem).run()

    return block.launch(program, plan.grid, arrays, results, scratch, interpret)


def _arrivals(plan: Plan, arrays: dict[str, jax.Array]) -> tuple[int, int]:
    """The copies that TMA makes for each step, and at the start."""
    tiles = [plan.source if name in SOURCES else plan.target for name in FETCHED if name in arrays]
    copies = sum(math.prod(buffer.sizes[: plan.axes_apart]) for buffer in tiles)
    weights = ("taps" in arrays) + ("bias" in arrays)
    return copies * plan.work.uses_tma + plan.walks_chunks, weights - plan.walks_chunks
