"""Weights as the stencil's blocks read them, and their gradients from the blocks' partial sums."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jkernels._backends.gpu.stencil import overlap
from jkernels._backends.gpu.stencil.span import whole_taps
from jkernels._backends.gpu.stencil.tile import Plan


def _columns(plan: Plan) -> np.ndarray:
    """For each of x's channels, where the blocks keep its weights."""
    channels = np.arange(plan.work.channels)
    if plan.work.uses_tma:
        return channels
    firsts = overlap.Share.of(plan).first(np.arange(plan.grid[-1]))
    blocks = np.searchsorted(firsts, channels, "right") - 1
    return blocks * plan.tile.channels + channels - firsts[blocks]


def pack(plan: Plan, array: Array, dtype: jnp.dtype) -> Array:
    """Taps or a bias, in rows that TMA can address."""
    work, columns = plan.work, _columns(plan)
    weights = array.astype(dtype if array.dtype == dtype else jnp.float32)
    if work.channels_first:
        weights = jnp.moveaxis(weights, 1, -1)
    weights = weights.reshape(-1, work.channels, work.multiplier)
    width = plan.grid[-1] * plan.tile.channels
    if not work.uses_tma and width > work.channels:
        weights = weights[:, np.searchsorted(columns[:-1], np.arange(width))]
    return weights.reshape(len(weights), -1)


def unpack(plan: Plan, partials: Array) -> dict[str, Array]:
    """dw, and dbias if it was summed."""
    work, spans, columns = plan.work, plan.spans, _columns(plan)
    chunks = [s.chunks for s in spans]
    sums = partials.reshape(*plan.grid[:2], *chunks, partials.shape[1], -1, work.multiplier).sum(1)
    sums = sums[..., : work.channels, :] if columns[-1] < work.channels else sums[..., columns, :]
    sums = sums.reshape(*sums.shape[:5], -1)
    dw = sums[..., : plan.taps, :].reshape(work.weight_batch, *chunks, *(s.taps for s in spans), -1)
    dw = dw.transpose(0, 1, 4, 2, 5, 3, 6, 7)  # each axis's chunk, then its tap
    dw = dw.reshape(work.weight_batch, *(s.chunks * s.taps for s in spans), -1)
    dw = dw[:, *(slice(axis.taps) for axis in work.axes)]
    dw = jnp.moveaxis(dw, -1, 1) if work.channels_first else dw
    found = {"dw": dw}
    if work.sums_bias:
        found["dbias"] = sums[:, *(whole_taps(s.axis)[0] // s.taps for s in spans), -1]
    return found
