"""A causal convolution on one device: its state, and the positions of packed tokens."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jkernels._core import sharding
from jkernels._ops.conv import layer
from jkernels._ops.conv.passes import Forward

Array = jax.Array


def time_axis(op: Forward) -> int:
    return 2 if op.channels_first else 1


def history(op: Forward) -> int:
    return op.axes[0].extent - 1


def y_and_state(
    op: Forward,
    x: Array,
    w: Array,
    bias: Array | None,
    state: Array | None,
    positions: Array | None,
) -> tuple[Array, Array]:
    time, reach = time_axis(op), history(op)
    channel, length = 3 - time, x.shape[time]
    positions = None if positions is None else jnp.expand_dims(positions, channel)

    def convolve(inputs: Array, low: int) -> Array:
        axis = dataclasses.replace(op.axes[0], size=inputs.shape[time], low=low)
        own = (
            None if positions is None else lax.slice_in_dim(positions, 0, axis.out_size, axis=time)
        )
        return layer.convolve(op.replace(axes=(axis,)), inputs, w, bias=bias, segment_positions=own)

    def after_state(tokens: Array) -> Array:
        assert state is not None
        return lax.concatenate([sharding.match(state.astype(x.dtype), x), tokens], time)

    if state is None or reach == 0:
        y = convolve(x, reach)
    elif length > 16 * reach:
        # Joining the state to a long x would copy it. Redo only the outputs that read the state.
        y = convolve(x, reach)
        first = convolve(after_state(lax.slice_in_dim(x, 0, reach, axis=time)), 0)
        y = lax.dynamic_update_slice_in_dim(y, first, 0, time)
    else:
        x = after_state(x)
        y = convolve(x, 0)

    recent = last(x, reach, time)
    missing = reach - recent.shape[time]
    recent = jnp.pad(recent, [(missing * (axis == time), 0) for axis in range(3)])
    if positions is not None and length:
        lags = jnp.expand_dims(jnp.arange(reach)[::-1], (0, channel))
        recent = jnp.where(lags <= last(positions, 1, time), recent, 0)
    return y, recent if state is None else recent.astype(state.dtype)


def last(array: Array, count: int, axis: int) -> Array:
    return lax.slice_in_dim(array, max(array.shape[axis] - count, 0), None, axis=axis)


def segment_positions(ids: Array, reach: int) -> Array:
    """How many earlier inputs share each token's run, up to `reach`.

    The first run reaches back into the state. Looking no further than `reach`, in steps that
    double, lets XLA's partitioner exchange a halo where a cumulative maximum would gather.
    """

    def delayed(array: Array, steps: int, fill: int) -> Array:
        return lax.pad(array, jnp.array(fill, array.dtype), [(0, 0, 0), (steps, 0, 0)])[:, :-steps]

    is_start = (ids != delayed(ids, 1, 0)) & (jnp.arange(ids.shape[1])[None] > 0)
    found = jnp.where(is_start, jnp.int32(0), jnp.int32(reach))
    for level in range(max(reach - 1, 0).bit_length()):
        found = jnp.minimum(found, delayed(found, 2**level, reach) + 2**level)
    return found
