"""Explicit mesh axes across which a convolution's sums reach: time, and the channels of one group.

Each device runs a smaller convolution inside `shard_map`, and JAX differentiates the exchange.
Axes that need none, the batch and whole groups, are left to the primitive.
"""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jkernels._core import cdiv, sharding
from jkernels._ops.conv import layer, sequence
from jkernels._ops.conv.passes import Forward

Array = jax.Array


def convolve(op: Forward, x: Array, w: Array, bias: Array | None = None, **others: Array) -> Array:
    """`others` are the operands of the epilogue's other steps."""
    explicit = jax.typeof(x).sharding.mesh.explicit_axes + jax.typeof(w).sharding.mesh.explicit_axes
    is_divided = explicit and op.is_causal and not op.transposed and _time_axes(op, x)
    is_dense = explicit and op.groups("y" if op.transposed else "x", x.shape) == 1
    if not is_divided and not (is_dense and any(_channel_axes(op, x, w))):
        return layer.convolve(op, x, w, bias=bias, **others)
    if others:  # The exchanges below take only a bias.
        arrays = {"x": x, "w": w, **others} | ({} if bias is None else {"bias": bias})
        return op.in_part(op.epilogue.matching(("bias",)), ("y",), convolve, arrays)["y"]
    if is_divided:
        return causal(op, x, w, bias, None, None)[0]
    return _dense(op, x, w.reshape(op.own_shape("w", 1)), bias)


def causal(
    op: Forward, x: Array, w: Array, bias: Array | None, state: Array | None, ids: Array | None
) -> tuple[Array, Array]:
    """y and the new state. Along a sharded sequence, a device's state is its neighbour's tail."""
    time, reach = sequence.time_axis(op), sequence.history(op)
    along = _time_axes(op, x)
    if not along:
        positions = None if ids is None else sequence.segment_positions(_by_row(ids), reach)
        return sequence.y_and_state(op, x, w, bias, state, positions)

    def shard(x: Array, w: Array, bias: Any, state: Any, ids: Any) -> tuple[Array, Array]:
        shape = [reach if axis == time else size for axis, size in enumerate(x.shape)]
        first = jnp.zeros(shape, x.dtype) if state is None else state.astype(x.dtype)
        halo, positions = _halo(x, first, time, along), None
        if ids is not None:
            # A state belongs to the first run, so the tokens of earlier runs are cleared.
            earlier = _halo(ids, jnp.repeat(ids[:, :1], reach, 1), 1, along)
            position = sequence.segment_positions(jnp.concatenate([earlier, ids[:, :1]], 1), reach)[
                :, reach:
            ]
            is_kept = jnp.arange(reach)[None, ::-1] < position
            halo = jnp.where(jnp.expand_dims(is_kept, 3 - time), halo, 0)
            positions = sequence.segment_positions(ids, reach)
        # Varying once, before their two uses, the weights' gradients are reduced once.
        w, bias = jax.tree.map(lambda array: sharding.match(array, x), (w, bias))
        y, recent = sequence.y_and_state(op, x, w, bias, halo, positions)
        is_last = lax.axis_index(along) == lax.axis_size(along) - 1
        recent = lax.psum(jnp.where(is_last, recent, 0), along)
        return y, recent if state is None else recent.astype(state.dtype)

    like = jax.typeof(x)
    w = w.reshape(op.own_shape("w", op.groups("x", x.shape)))
    whole, *weights = (sharding.partition(op, name, "x", like) for name in ("x", "w", "bias"))
    batch, *rest = whole
    divided = jax.P(batch, *op.arrange([along], rest[op.channel_axis]))
    specs = (divided, *weights, whole, jax.P(batch, along))
    return _on_shards(shard, like, (x, w, bias, state, ids), specs, (divided, whole))


def _by_row(ids: Array) -> Array:
    return sharding.resharded(ids, sharding.axes(ids)[0])


def _time_axes(op: Forward, x: Array) -> Any:
    return sharding.axes(x)[sequence.time_axis(op)]


def _halo(tokens: Array, first: Array, axis: int, along: Any) -> Array:
    """What precedes this device's tokens, in the shape of `first`, which precedes them all."""
    reach, count = first.shape[axis], lax.axis_size(along)
    halo, recent = sharding.match(first, tokens), sequence.last(tokens, reach, axis)
    # ppermute numbers the devices in the mesh's order of axes, which may not be the sequence's.
    names, mesh = jax.tree.leaves(along), jax.typeof(tokens).sharding.mesh
    ordered = tuple(name for name in mesh.axis_names if name in names)
    grid = np.arange(count).reshape([mesh.shape[name] for name in ordered])
    chain = grid.transpose([*map(ordered.index, names)]).ravel().tolist()
    # A halo that is longer than a shard takes several hops.
    for _ in range(min(cdiv(reach, max(tokens.shape[axis], 1)), count - 1)):
        sent = sequence.last(lax.concatenate([halo, recent], axis), reach, axis)
        received = lax.ppermute(sent, ordered, list(itertools.pairwise(chain)))
        halo = jnp.where(lax.axis_index(along) == 0, first, received)
    return halo


def _channel_axes(op: Forward, x: Array, w: Array) -> tuple[Any, Any]:
    """The mesh axes that divide a dense layer's inputs, as in x, and its outputs, as in w."""
    batch, summed, of_w = sharding.axes(x)[0], sharding.axes(x)[op.channel_axis], sharding.axes(w)
    inputs, outputs = (of_w[1], of_w[0]) if op.channels_first else of_w[-2:]
    free = inputs if op.transposed else outputs
    is_taken = set(jax.tree.leaves(free)) & set(jax.tree.leaves((batch, summed)))
    return summed, None if is_taken else free


def _dense(op: Forward, x: Array, w: Array, bias: Array | None) -> Array:
    batch, (summed, free) = sharding.axes(x)[0], _channel_axes(op, x, w)

    def total(part: Forward, **arrays: Array) -> Array:
        return lax.psum(layer.convolve(part, **arrays), summed)

    def shard(x: Array, w: Array, bias: Array | None) -> Array:
        inner, outer = (w.shape[1], w.shape[0]) if op.channels_first else w.shape[-2:]
        own = op.replace(in_per_group=inner, out_per_group=outer)
        arrays = {"x": x, "w": w} | ({} if bias is None else {"bias": bias})
        return (
            own.in_part(0, ("y",), total, arrays)["y"] if summed else layer.convolve(own, **arrays)
        )

    def activations(channels: Any) -> jax.P:
        return jax.P(batch, *op.arrange([None] * op.rank, channels))

    weights = jax.P(*op.arrange([None] * op.rank, *(free, summed)[:: -1 if op.transposed else 1]))
    like = jax.typeof(x if summed or batch else w)
    specs = activations(summed), weights, jax.P(free)
    return _on_shards(shard, like, (x, w, bias), specs, activations(free))


def _on_shards(
    function: Callable[..., Any], like: Any, arrays: tuple, specs: tuple, results: Any
) -> Any:
    mesh = like.sharding.mesh
    placed = [
        None if array is None else jax.reshard(array, jax.NamedSharding(mesh, spec))
        for array, spec in zip(arrays, specs, strict=True)
    ]
    axes = set(mesh.explicit_axes)
    return jax.shard_map(function, mesh=mesh, axis_names=axes, in_specs=specs, out_specs=results)(
        *placed
    )
