"""What the stencil and the causal kernel share: a lane owns a channel, and needs no other.

The *weights* are a row of channels for each tap, and a last one for the bias. The *sums* are their
gradients. A step keeps one register for each sum, and adds it to a block that stays in VMEM until
all of its channels' steps are done, so the order of the additions is fixed.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jkernels._backends.convolution import Problem
from jkernels._backends.tpu import launch
from jkernels._backends.tpu.device import LANES, SUBLANES
from jkernels._backends.tpu.launch import Refs
from jkernels._core import cdiv

Sums = dict[int, Array]  # by row
BIAS = -1


class Step(NamedTuple):
    """One image of a grid step's blocks."""

    tiles: tuple[Any, ...]
    refs: Refs
    image: Any
    weights: Any


def run(
    body: Callable[[Step, Sums], Sums],
    problem: Problem,
    arrays: Mapping[str, Array],
    results: tuple[str, ...],
    *,
    target_shape: tuple[int, ...],
    images: int,
    tiles: tuple[int, ...],
    specs: Mapping[str, pl.BlockSpec],
    scratch: Mapping[str, tuple[int, ...]],
    prepare: Callable[[Refs], None] | None = None,
) -> dict[str, Array]:
    """The grid is weight batch, channels, blocks of `images`, `tiles`. `prepare` fills scratch."""
    weight_batch, batch, *_, channels = target_shape
    grid = (weight_batch, cdiv(channels, LANES), cdiv(batch, images), *tiles)
    taps = math.prod(problem.op.kernel)
    summed = [*range(taps)] * ("dw" in results) + [BIAS] * ("dbias" in results)

    def kernel(refs: Refs) -> None:
        is_first = launch.is_first_step(grid)
        if prepare:
            pl.when(is_first)(lambda: prepare(refs))
        weights = refs["weights"][...] if "weights" in refs else None
        count = jnp.minimum(images, batch - pl.program_id(2) * images) if batch % images else images
        zeros = dict.fromkeys(summed, jnp.zeros((SUBLANES, LANES), jnp.float32))
        place = tuple(pl.program_id(3 + axis) if n > 1 else 0 for axis, n in enumerate(tiles))
        sums = lax.fori_loop(
            0, count, lambda i, sums: body(Step(place, refs, i, weights), sums), zeros
        )
        if summed:
            own = jnp.stack([sums[row] for row in summed]).sum(1, keepdims=True)
            refs["sums"][...] = jnp.where(is_first, 0, refs["sums"][...]) + own

    def rows(count: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, count, 1, LANES), lambda s, c, *_: (s, 0, 0, c))

    inputs, specs = dict(arrays), dict(specs)
    if parts := [inputs.pop(name) for name in ("w", "bias") if name in inputs]:
        parts = [part.astype(jnp.float32).reshape(weight_batch, -1, 1, channels) for part in parts]
        inputs["weights"] = jnp.concatenate(parts, 1)
        specs["weights"] = rows(inputs["weights"].shape[1])
    like = jax.ShapeDtypeStruct(target_shape, problem.dtype)
    outputs = {name: like for name in results if name not in ("dw", "dbias")}
    if summed:
        outputs["sums"] = jax.ShapeDtypeStruct(
            (weight_batch, len(summed), 1, channels), jnp.float32
        )
        specs["sums"] = rows(len(summed))

    found = launch.call(kernel, problem.op.label(problem), grid, specs, inputs, outputs, scratch)
    if summed:
        sums = found.pop("sums")
        places = {"dw": slice(taps), "dbias": slice(BIAS, None)}
        found |= {name: sums[:, places[name]] for name in places if name in results}
    return found


def correlate(
    reads: Iterable[tuple[int, Array]],
    weights: Array | None,
    x: Array | None,
    sums: Sums,
    shape: tuple[int, ...],
) -> tuple[Array, Sums]:
    """Given what each tap reads, its sum by the weights, and the sums with x's products added."""
    total, sums = None, dict(sums)
    for tap, values in reads:
        if weights is not None:
            term = values * row(weights, tap, shape)
            total = term if total is None else total + term
        if x is not None:
            sums[tap] += sum_registers(values * x)
    return jnp.zeros(shape, jnp.float32) if total is None else total, sums


def row(weights: Array, index: int, shape: tuple[int, ...]) -> Array:
    return jnp.broadcast_to(lax.index_in_dim(weights, index, keepdims=False), shape)


def sum_registers(values: Array) -> Array:
    """Adds up whole registers, which needs no movement across sublanes."""
    return values.reshape(-1, SUBLANES, LANES).sum(0)
