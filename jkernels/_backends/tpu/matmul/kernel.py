"""A pointwise convolution on the matrix unit, with pixels as rows.

A step owns a block of pixels and of the target's channels. Its weights stay in VMEM while the
pixels stream past, and the epilogue runs on the float32 product. The backward pass finds dz once,
and multiplies it both by w, for dx, and by x, for a block of dw that stays in VMEM and is summed
in the order of the pixels. Memory should bound its speed up to a few hundred channels.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jkernels._backends.convolution import Problem
from jkernels._backends.tpu import launch
from jkernels._backends.tpu.device import RAISED_VMEM_LIMIT, VMEM_BYTES
from jkernels._backends.tpu.launch import Refs
from jkernels._backends.tpu.matmul.plan import Product, Tile
from jkernels._core import Arrays, Names, Nonlinearity, cdiv


def run(problem: Problem, product: Product, tile: Tile, arrays: Arrays, results: Names) -> Arrays:
    """Every array is a matrix for each index of the weight batch."""
    pixels, sources, targets = product.pixels, product.sources, product.targets
    grid = (problem.weight_batch, cdiv(targets, tile.channels), cdiv(pixels, tile.pixels))
    source = pl.BlockSpec((None, tile.pixels, sources), lambda s, c, p: (s, p, 0))
    target = pl.BlockSpec((None, tile.pixels, tile.channels), lambda s, c, p: (s, p, c))
    weights = pl.BlockSpec((None, sources, tile.channels), lambda s, c, p: (s, 0, c))
    if product.backward:
        weights = pl.BlockSpec((None, tile.channels, sources), lambda s, c, p: (s, c, 0))
    specs = {
        **dict.fromkeys(("source", "saved"), source),
        **dict.fromkeys(("target", "derivative", "x"), target),
        **dict.fromkeys(("w", "dw"), weights),
        "bias": pl.BlockSpec((None, 1, tile.channels), lambda s, c, p: (s, 0, c)),
        # Each block of channels finds the whole of dbias, so that no two cores write one block.
        "dbias": pl.BlockSpec((None, None, 1, sources), lambda s, c, p: (s, c, 0, 0)),
    }
    types = {
        **dict.fromkeys(("target", "derivative"), ((pixels, targets), problem.dtype)),
        "dw": ((targets, sources), jnp.dtype(jnp.float32)),
        "dbias": ((grid[1], 1, sources), jnp.dtype(jnp.float32)),
    }
    outputs = {
        n: jax.ShapeDtypeStruct((problem.weight_batch, *types[n][0]), types[n][1]) for n in results
    }
    casts = {"w": _factor_dtype(product), "bias": jnp.float32}
    inputs = {name: array.astype(casts.get(name, array.dtype)) for name, array in arrays.items()}

    def kernel(refs: Refs) -> None:
        @pl.when(launch.is_first_step(grid))
        def _() -> None:
            for name in ("dw", "dbias"):
                if name in refs:
                    refs[name][...] = jnp.zeros(refs[name].shape, jnp.float32)

        left = pixels - pl.program_id(2) * tile.pixels
        chunks = lax.div(jnp.minimum(left, tile.pixels) + tile.chunk - 1, tile.chunk)

        @pl.loop(0, chunks)
        def _(number: Any) -> None:
            rows = launch.aligned(number, tile.chunk)
            if product.backward:
                stop = left - number * tile.chunk if pixels % tile.chunk else None
                _backward(product, problem.op.epilogue.nonlinearity, refs, rows, stop)
            else:
                z = _dot(product, refs["source"][rows], refs["w"][...], (1, 0))
                z = z + refs["bias"][...] if "bias" in refs else z
                launch.store_outputs(refs, problem.op.epilogue.nonlinearity, rows, z)

    limit = RAISED_VMEM_LIMIT if product.vmem_bytes(tile) > VMEM_BYTES else None
    found = launch.call(kernel, problem.op.label(problem), grid, specs, inputs, outputs, {}, limit)
    return {name: array[:, 0] if name == "dbias" else array for name, array in found.items()}


def _backward(product: Product, epilogue: Nonlinearity, refs: Refs, rows: Any, stop: Any) -> None:
    def real(values: Array) -> Array:
        return values if stop is None else launch.keep(values.astype(jnp.float32), 0, stop=stop)

    dz = real(launch.load_source(refs, epilogue, rows))
    if "target" in refs:
        launch.store_outputs(refs, Nonlinearity(), rows, _dot(product, dz, refs["w"][...], (1, 1)))
    if "dw" in refs:
        refs["dw"][...] += _dot(product, real(refs["x"][rows]), dz, (0, 0))
    if "dbias" in refs:
        refs["dbias"][...] += dz.sum(0, keepdims=True)


def _factor_dtype(product: Product) -> Any:
    return jnp.float32 if product.is_wide else jnp.bfloat16


def _dot(product: Product, left: Array, right: Array, summed: tuple[int, int]) -> Array:
    return lax.dot_general(
        left.astype(_factor_dtype(product)),
        right.astype(_factor_dtype(product)),
        ((summed[:1], summed[1:]), ((), ())),
        precision=lax.Precision.HIGHEST if product.is_wide else lax.Precision.DEFAULT,
        preferred_element_type=jnp.float32,
    )
