"""What every kernel shares: the call, with buffers by name, and the epilogue."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import ManualAxisType

from jkernels._core import Nonlinearity

Refs = Mapping[str, Any]

# Every grid is the weight batch, blocks of channels, and then axes that one core takes in order.
_PARALLEL = 2


def call(
    kernel: Callable[[Refs], None],
    name: str,
    grid: tuple[int, ...],
    specs: Mapping[str, pl.BlockSpec],
    inputs: Mapping[str, Array],
    outputs: Mapping[str, jax.ShapeDtypeStruct],
    scratch: Mapping[str, tuple[int, ...]],
    vmem_limit: int | None = None,
) -> dict[str, Array]:
    """Runs `kernel` over the grid. Pallas copies the next blocks while it works on these."""
    order: Any = ("parallel",) * _PARALLEL + ("arbitrary",) * (len(grid) - _PARALLEL)
    found = pl.pallas_call(
        lambda *refs: kernel(dict(zip([*inputs, *outputs, *scratch], refs, strict=True))),
        name=name,
        grid=grid,
        in_specs=[specs[name] for name in inputs],
        out_specs=[specs[name] for name in outputs],
        # Inside shard_map Pallas insists on this, though the primitive has settled what varies.
        out_shape=[t.update(manual_axis_type=ManualAxisType()) for t in outputs.values()],
        scratch_shapes=[pltpu.VMEM(shape, jnp.float32) for shape in scratch.values()],
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=order, vmem_limit_bytes=vmem_limit
        ),
    )(*inputs.values())
    return dict(zip(outputs, found, strict=True))


def is_first_step(grid: Sequence[int]) -> Array:
    """Whether this step is the first for its weights."""
    starts = (pl.program_id(axis) == 0 for axis in range(_PARALLEL, len(grid)))
    return functools.reduce(operator.and_, starts)


def aligned(index: Any, size: int) -> Any:
    """Part number `index` of an axis, with the promise that lets Mosaic move whole registers."""
    return pl.ds(pl.multiple_of(index * size, size), size)


def keep(values: Array, axis: int, start: Any = None, stop: Any = None) -> Array:
    """Zeros outside a range. A block that overhangs its array holds anything there, even NaN."""
    index = lax.broadcasted_iota(jnp.int32, values.shape, axis)
    return jnp.where(index >= start if stop is None else index < stop, values, 0)


def load_source(refs: Refs, epilogue: Nonlinearity, where: Any) -> Array:
    """x, or dy times the epilogue's derivative, in float32."""
    values = refs["source"][where].astype(jnp.float32)
    if "saved" not in refs:
        return values
    saved = refs["saved"][where].astype(jnp.float32)  # v5e cannot compare bfloat16.
    if epilogue.saves_output(refs["saved"].dtype):
        return epilogue.times_derivative(saved, values)
    return jnp.where(saved == 0, 0, values) * saved


def store_outputs(refs: Refs, epilogue: Nonlinearity, where: Any, z: Array) -> None:
    """Writes y, and the derivative if it is wanted."""
    for name, function in (("target", epilogue.value), ("derivative", epilogue.derivative)):
        if name in refs:
            refs[name][where] = function(z).astype(refs[name].dtype)
