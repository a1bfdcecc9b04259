"""How an op's arrays are divided among devices.

The weight batch, the batch and whole groups of channels may be divided, and each follows the first
operand. Every other axis stays whole on each device.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import PartitionSpec

from jkernels._core.op import Names, Op


def axes(array: Any) -> tuple:
    """The Explicit mesh axes of each dimension of an array or a type."""
    own = jax.typeof(array) if isinstance(array, jax.Array) else array
    return (*own.sharding.spec, *[None] * own.ndim)[: own.ndim]


def partition(op: Op, name: str, like_name: str, like: Any) -> PartitionSpec:
    """The Explicit mesh axes of the array `name`, given the type of one like x or y."""
    weights, batch = op.leading(like_name, axes(like))
    channels = axes(like)[op.layout(like_name).channel_axis or 0]
    parts = math.prod(like.sharding.mesh.shape[axis] for axis in jax.tree.leaves(channels))
    if op.groups(like_name, like.shape) % parts:
        channels = None
    sizes, channel_axis, batched, *_ = op.layout(name)
    own = [channels if axis == channel_axis else None for axis in range(-len(sizes), 0)]
    return PartitionSpec(*weights, *(batch if batched else ()), *own)


def align(op: Op, names: Names, arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Makes the operands vary over the same manual axes, and shards them to match the first."""
    types = [jax.typeof(array) for array in arrays]
    mesh = next((t.sharding.mesh for t in types if not t.sharding.mesh.empty), None)
    if mesh is None:
        return list(arrays)
    varying = frozenset().union(*(t.manual_axis_type.varying for t in types))
    aligned = []
    for name, array, own in zip(names, arrays, types, strict=True):
        array = _vary(array, varying, mesh)
        if mesh.explicit_axes:
            wanted = jax.NamedSharding(mesh, partition(op, name, names[0], types[0]))
            if own.sharding != wanted:
                array = jax.reshard(array, wanted)
        aligned.append(array)
    return aligned


def broadcast(array: jax.Array, like: Any) -> jax.Array:
    """Broadcasts to the shape and the sharding of the type `like`."""
    sharding = like.sharding if like.sharding.mesh.explicit_axes else None
    return lax.broadcast_in_dim(array, like.shape, range(like.ndim), out_sharding=sharding)


def zeros(like: Any) -> jax.Array:
    """Of the type `like`."""
    found = broadcast(lax.full((1,) * like.ndim, 0, like.dtype), like)
    return _vary(found, like.manual_axis_type.varying, like.sharding.mesh)


def match(array: jax.Array, other: jax.Array) -> jax.Array:
    """Gives `array` the sharding of `other`, and makes it vary over the same manual axes."""
    own, wanted = jax.typeof(array), jax.typeof(other)
    array = _vary(array, wanted.manual_axis_type.varying, wanted.sharding.mesh)
    if wanted.sharding.mesh.explicit_axes and own.sharding != wanted.sharding:
        return jax.reshard(array, wanted.sharding)
    return array


def resharded(array: jax.Array, *wanted: Any) -> jax.Array:
    """The array with these Explicit axes on its leading dimensions, and none on the rest."""
    mesh = jax.typeof(array).sharding.mesh
    sharding = jax.NamedSharding(mesh, PartitionSpec(*wanted)) if mesh.explicit_axes else None
    return array if sharding is None else jax.reshard(array, sharding)


def _vary(array: jax.Array, varying: frozenset, mesh: Any) -> jax.Array:
    missing = varying - jax.typeof(array).manual_axis_type.varying
    ordered = tuple(axis for axis in mesh.axis_names if axis in missing)
    return lax.pcast(array, ordered, to="varying") if missing else array


def is_auto(like: Any, devices: int) -> bool:
    """Whether XLA's partitioner, which cannot look inside a kernel, may divide this array."""
    mesh = like.sharding.mesh
    return devices > math.prod(mesh.shape[a] for a in (*mesh.explicit_axes, *mesh.manual_axes))


def local_shape(op: Op, name: str, like: Any) -> tuple[int, ...]:
    """The shape of an x or a y on one device."""
    if not like.sharding.mesh.explicit_axes:
        return like.shape
    mesh, own = like.sharding.mesh, partition(op, name, name, like)
    parts = [math.prod(mesh.shape[a] for a in jax.tree.leaves(axis)) for axis in own]
    return tuple(size // part for size, part in zip(like.shape, parts, strict=True))


def on_each_device(
    function: Callable[..., list[jax.Array]], op: Op, operands: Names, results: Names, like: Any
) -> Callable[..., list[jax.Array]]:
    """Runs `function` on each shard of the Explicit axes, and completes the sums over the batch."""
    mesh = like.sharding.mesh
    if not mesh.explicit_axes:
        return function
    specs = {name: partition(op, name, operands[0], like) for name in operands + results}
    batch_axes = tuple(jax.tree.leaves(op.leading(operands[0], tuple(specs[operands[0]]))[1]))

    def shard(*arrays: jax.Array) -> list[jax.Array]:
        found = dict(zip(results, function(*arrays), strict=True))
        partial = {name: array for name, array in found.items() if not op.layout(name).batched}
        found |= lax.psum(partial, batch_axes)
        return list(found.values())

    return jax.shard_map(
        shard,
        mesh=mesh,
        axis_names=set(mesh.explicit_axes),
        in_specs=tuple(specs[name] for name in operands),
        out_specs=[specs[name] for name in results],
        check_vma=False,
    )
