"""A causal convolution on the vector unit, with channels on the lanes and time on the sublanes.

A step owns a block of tokens of 128 channels, and stages it as float32 beside the halo, which it
takes from the block staged before, so that no token is read twice. A tap is then a load from an
earlier row. The backward pass walks from the last block to the first, with dz's halo on the other
side, and finds dx, dw and dbias together. Memory should bound its speed up to about 8 taps.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jkernels._backends.convolution import Problem
from jkernels._backends.tpu import depthwise, launch
from jkernels._backends.tpu.causal.plan import Tile
from jkernels._backends.tpu.depthwise import BIAS, Step, Sums
from jkernels._backends.tpu.device import LANES, SUBLANES
from jkernels._core import Arrays, Names, Nonlinearity, cdiv, round_up


def run(problem: Problem, tile: Tile, arrays: Arrays, results: Names) -> Arrays:
    """`reach`, if given, is the longest lag that counts at each token."""
    (axis,), backward = problem.op.axes, problem.op.is_backward
    blocks, chunks = cdiv(axis.size, tile.tokens), tile.tokens // tile.chunk
    assert blocks == 1 or tile.images == 1

    def block(step: Any) -> Any:
        return blocks - 1 - step if backward else step

    tokens = pl.BlockSpec(
        (None, tile.images, tile.tokens, LANES), lambda s, c, n, t: (s, n, block(t), c)
    )
    specs = dict.fromkeys(("source", "saved", "x", "target", "derivative"), tokens)
    if "reach" in arrays:
        arrays = arrays | {"reach": _by_chunk(arrays["reach"], blocks * chunks, tile.chunk)}
        specs["reach"] = pl.BlockSpec(
            (None, tile.images, chunks, 1, LANES), lambda s, c, n, t: (s, n, block(t), 0, 0)
        )
    return depthwise.run(
        functools.partial(_sequence, problem, tile, "bias" in arrays),
        problem,
        arrays,
        results,
        target_shape=arrays["source"].shape,
        images=tile.images,
        tiles=(blocks,),
        specs=specs,
        scratch={"staged": (tile.tokens + round_up(axis.extent - 1, SUBLANES), LANES)},
    )


def _by_chunk(reach: Array, chunks: int, size: int) -> Array:
    """A row of lanes for each chunk. As a column it would be padded to twice the bytes of x."""
    weight_batch, batch, length = reach.shape
    reach = jnp.pad(reach, ((0, 0), (0, 0), (0, chunks * size - length)))
    reach = reach.reshape(weight_batch, batch, chunks, 1, size)
    return jnp.pad(reach, (*[(0, 0)] * 4, (0, LANES - size)))


def _sequence(problem: Problem, tile: Tile, has_bias: bool, own: Step, sums: Sums) -> Sums:
    (tiles, refs, image, weights), backward = own, problem.op.is_backward
    (axis,), (step,), staged = problem.op.axes, tiles, refs["staged"]
    halo, shape = staged.shape[0] - tile.tokens, (tile.chunk, LANES)
    start = 0 if backward else halo
    if halo:
        kept, carried = (0, tile.tokens) if backward else (tile.tokens, 0)
        staged[pl.ds(carried, halo)] = jnp.where(step == 0, 0, staged[pl.ds(kept, halo)])

    # Forward, what lies past the end reaches only outputs that lie there too.
    is_ragged = backward and axis.size % tile.tokens
    left = axis.size - (cdiv(axis.size, tile.tokens) - 1 - step) * tile.tokens
    values = launch.load_source(refs, problem.op.epilogue.nonlinearity, image)
    values = launch.keep(values, 0, stop=left) if is_ragged else values
    staged[pl.ds(start, tile.tokens)] = values
    if BIAS in sums:
        sums = sums | {BIAS: sums[BIAS] + depthwise.sum_registers(values)}

    def reads(number: Any) -> Iterator[tuple[int, Array]]:
        reach = None
        if "reach" in refs:
            reach = jnp.broadcast_to(refs["reach"][image, number], (LANES, LANES)).T[: tile.chunk]
        for tap in range(axis.taps):
            lag = (axis.taps - 1 - tap) * axis.dilation
            first = start + number * tile.chunk + (lag if backward else -lag)
            values = staged[pl.ds(first, tile.chunk)]
            # A select, unlike a product with zero, keeps a NaN from crossing into another run.
            yield tap, values if reach is None or not lag else jnp.where(reach >= lag, values, 0)

    def chunk(number: Any, sums: Sums) -> Sums:
        where, x = (image, launch.aligned(number, tile.chunk)), None
        if "x" in refs:
            x = refs["x"][where].astype(jnp.float32)
            if is_ragged:
                x = launch.keep(x, 0, stop=left - number * tile.chunk)
        total, sums = depthwise.correlate(reads(number), weights, x, sums, shape)
        if has_bias:
            total += depthwise.row(weights, BIAS, shape)
        launch.store_outputs(
            refs, Nonlinearity() if backward else problem.op.epilogue.nonlinearity, where, total
        )
        return sums

    return lax.fori_loop(0, tile.tokens // tile.chunk, chunk, sums)
