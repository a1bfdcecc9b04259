"""What the kernels share of Pallas: launching blocks, and how their threads hold values."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jkernels._core import Arrays, Nonlinearity

Refs = dict[str, Any]

# Their annotations make them look abstract.
_SWIZZLE: Any = plgpu.SwizzleTransform
_TILING: Any = plgpu.TilingTransform


@dataclasses.dataclass
class Program(abc.ABC):
    """Traces one block. Nothing places barriers for it; it may use `plgpu.commit_smem()` as one."""

    plan: Any
    epilogue: Nonlinearity
    interpreted: bool
    index: Sequence[jax.Array]  # in the grid
    gmem: Refs
    smem: Refs

    @abc.abstractmethod
    def run(self) -> None: ...

    @classmethod
    def launch(
        cls, plan: Any, epilogue: Any, operands: Refs, results: Refs, scratch: Refs, interpret: Any
    ) -> Arrays:
        """Runs a block for each index of `plan.grid`. The results are given by their types."""

        def body(*refs: Any, **smem: Any) -> None:
            gmem = dict(zip([*operands, *results], refs, strict=True))
            index = unravel(lax.axis_index("block"), plan.grid)
            cls(plan, epilogue, bool(interpret), index, gmem, smem).run()

        found = plgpu.kernel(
            body,
            out_type=list(results.values()),
            scratch_types=scratch,
            grid=(math.prod(plan.grid),),  # Only one axis of a grid may exceed 65,535.
            grid_names=("block",),
            compiler_params=plgpu.CompilerParams(
                lowering_semantics=plgpu.LoweringSemantics.Lane,
                unsafe_no_auto_barriers=True,
                approx_math=True,
            ),
            interpret=interpret,
        )(*operands.values())
        return dict(zip(results, found, strict=True))


def repeat(count: Any, body: Callable[[jax.Array], None]) -> None:
    lax.fori_loop(np.int32(0), jnp.int32(count), lambda number, _: body(number), None)


def unravel(number: Any, counts: Sequence[Any]) -> list[jax.Array]:
    """Row-major indices. Unlike `//` and `%`, this spends nothing on negative numbers."""
    number, indices = jnp.asarray(number, jnp.int32), []
    for count in reversed(counts[1:]):
        count = np.int32(count) if isinstance(count, int) else count
        indices.append(lax.rem(number, count))
        number = lax.div(number, count)
    return [number, *reversed(indices)]


def every(conditions: Sequence[jax.Array]) -> jax.Array:
    return functools.reduce(jnp.logical_and, conditions)


def layout(threads: Sequence[int], vec: int, *, aligned: bool = True) -> Any:
    """So many threads along each axis, in row-major order, each with `vec` adjacent elements.

    Where that makes under 128 threads, the others hold copies. Mosaic moves 32-bit vectors with
    ldmatrix and stmatrix wherever the lanes allow, and those fault on a row that is not `aligned`
    to 16 bytes. A last lane axis that splits nothing rules them out.
    """
    lanes = [max(min(n, 32 // math.prod(threads[a + 1 :])), 1) for a, n in enumerate(threads)]
    tiles = [(*threads[:-1], threads[-1] * vec)]
    # Mosaic wants a tiling without leading ones, and without a tile that divides nothing.
    warp = (*lanes[:-1], lanes[-1] * vec)
    warp = warp[next((a for a, n in enumerate(warp) if n > 1), -1) :]
    if warp != tiles[0][-len(warp) :]:
        tiles.append(warp)
    if lanes[-1] > 1:
        tiles.append((vec,))

    def dims(counts: list[int], end: int, total: int) -> tuple[Any, ...]:
        spare = total // math.prod(counts)
        used = [end - len(counts) + a for a, n in enumerate(counts) if n > 1]
        return *[plgpu.Replicated(spare)] * (spare > 1), *used

    end = -(lanes[-1] > 1)
    warps = [n // each for n, each in zip(threads, lanes, strict=True)]
    warp_dims = dims(warps, end - len(warp) * (warp != tiles[0][-len(warp) :]), 4)
    lane_dims = *dims(lanes, end, 32), *[plgpu.Replicated(1)] * (not aligned)
    return plgpu.Layout.TILED(plgpu.Tiling(tuple(tiles)), warp_dims, lane_dims, -1)


def swizzled(shape: tuple[int, ...], dtype: Any) -> Any:
    """Shared memory with rows of 128 bytes, in which a column lies on all the banks."""
    return plgpu.SMEM(shape, dtype, transforms=(_SWIZZLE(128),))


def for_tensor_cores(shape: tuple[int, ...], dtype: Any, panel: int) -> Any:
    """Shared memory for 16-bit factors, in panels of so many columns."""
    return plgpu.SMEM(shape, dtype, transforms=(_TILING((8, panel)), _SWIZZLE(2 * panel)))


def strided_view(ref: Any, *slices: tuple[int, int, int], interpreted: bool) -> Any:
    """A view with `(start, count, step)` along each axis. A step divides its axis."""
    if interpreted:  # The interpreter has no reshape, and the compiler no strided slice.
        return ref.at[tuple(pl.ds(*own) for own in slices)]
    shape: list[int] = []
    index: list[Any] = []
    for size, (start, count, step) in zip(ref.shape, slices, strict=True):
        shape += [size // step, step][: 1 + (step > 1)]
        index += [pl.ds(start // step, count), start % step][: 1 + (step > 1)]
    return (ref if len(shape) == len(slices) else ref.reshape(*shape)).at[tuple(index)]


def load(ref: Any, layout: Any) -> jax.Array:
    return plgpu.load(ref, layout=layout, optimized=False)


def store(ref: Any, value: jax.Array) -> None:
    if hasattr(plgpu, "store"):  # JAX 0.12 refuses a plain store that has bank conflicts.
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value


def zeros(shape: Sequence[int], layout: Any, dtype: Any = jnp.float32) -> jax.Array:
    return plgpu.layout_cast(jnp.zeros(shape, dtype), layout)


def broadcast(value: jax.Array, axis: int, shape: Sequence[int], layout: Any) -> jax.Array:
    """Broadcasts a vector that lies along `axis` of a matrix."""
    return plgpu.layout_cast(lax.broadcast_in_dim(value, shape, (axis,)), layout)


def fetch(gmem: Any, smem: Any, barrier: Any) -> None:
    """Starts a TMA copy, which reads zeros outside the array."""
    plgpu.copy_gmem_to_smem(gmem, smem, barrier, oob_mode=plgpu.OOBFillMode.ZEROS)
