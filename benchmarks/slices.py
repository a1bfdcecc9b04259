"""A peer: depthwise convolution as a sum of shifted slices, in plain JAX."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jkernels._core import activations


def depthwise_conv(
    x: jax.Array,
    w: jax.Array,
    bias: jax.Array | None = None,
    *,
    stride: int,
    padding: list[tuple[int, int]],
    dilation: int,
    layout: str,
    activation: str | None = None,
) -> jax.Array:
    first = layout == "channels_first"
    axes = range(1 + first, x.ndim - 1 + first)
    w = jnp.moveaxis(w, (0, 1), (-1, -2)) if first else w
    x = jnp.pad(x, [padding[axes.index(a)] if a in axes else (0, 0) for a in range(x.ndim)])

    def along_channels(row: jax.Array) -> jax.Array:
        return jnp.expand_dims(row.ravel(), (0, *axes)).astype(jnp.float32)

    z: Any = 0 if bias is None else along_channels(bias)
    for tap in np.ndindex(w.shape[:-2]):
        met = x
        for axis, k, taps in zip(axes, tap, w.shape, strict=False):
            end = x.shape[axis] - (taps - 1 - k) * dilation
            met = lax.slice_in_dim(met, k * dilation, end, stride, axis)
        z += met * along_channels(w[tap])
    return (activations.plain(activation)(z) if activation else z).astype(x.dtype)
