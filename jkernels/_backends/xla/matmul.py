"""Matrix products: one for a pointwise convolution, and one a tap for any other."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jkernels._backends.convolution import Problem
from jkernels._backends.xla import method, window
from jkernels._core import sum_dtype


def _pointwise(problem: Problem, x: Array, w: Array, tap: window.Tap = ()) -> Array:
    op = problem.op
    options: dict[str, Any] = {"precision": op.lax_precision}
    x = window.shifted(op, window.padded(op, x), tap or (0,) * op.rank)
    x, inputs, outputs = _by_group(problem, x), op.in_per_group, op.out_per_group
    if op.channels_first and problem.groups == x.shape[-1] == 1:
        y = jnp.einsum("ni,oi->no", x.reshape(-1, inputs), w.reshape(outputs, inputs), **options)
    elif op.channels_first:
        # Repeating w for each image spares a transposition of the result.
        w = jnp.broadcast_to(w.reshape(-1, outputs, inputs), (*x.shape[:2], outputs, inputs))
        y = jnp.einsum("ngoi,ngip->ngop", w, x, **options)
    elif problem.groups == 1:
        y = jnp.dot(x.reshape(-1, inputs), w.reshape(inputs, outputs), **options)
    else:
        y = jnp.einsum("npgi,igo->npgo", x, w.reshape(inputs, -1, outputs), **options)
    return y.reshape(problem.shape("y")[1:])


def _tap_by_tap(problem: Problem, x: Array, w: Array) -> Array:
    op, wide = problem.op, sum_dtype(x.dtype)
    source, w, every = x.astype(wide), w.astype(wide), slice(None)
    terms = [
        _pointwise(problem, source, w[op.arrange(tap, every, every)], tap=tap)
        for tap in np.ndindex(op.kernel)
    ]
    return sum(terms[1:], terms[0]).astype(x.dtype)


def weight_gradient(problem: Problem, x: Array, dz: Array, *, dtype: jnp.dtype) -> Array:
    op = problem.op
    x, dz = window.padded(op, x.astype(dtype)), _by_group(problem, dz.astype(dtype))
    formula = "ngip,ngop->goi" if op.channels_first else "npgi,npgo->igo"

    def one_tap(number: Array) -> Array:
        inputs = _by_group(problem, window.shifted(op, x, window.unravel(number, op.kernel)))
        return jnp.einsum(formula, inputs, dz, precision=op.lax_precision)

    taps = lax.map(one_tap, jnp.arange(math.prod(op.kernel)))
    taps = jnp.moveaxis(taps, 0, -1) if op.channels_first else taps
    return taps.reshape(problem.shape("w")[1:])


def _by_group(problem: Problem, array: Array) -> Array:
    """Flattens the spatial axes, and splits the channels into (group, channel in it)."""
    op = problem.op
    pixels = math.prod(axis.out_size for axis in op.axes)
    channels = (problem.groups, array.shape[op.channel_axis] // problem.groups)
    return array.reshape(
        array.shape[0], *((*channels, pixels) if op.channels_first else (pixels, *channels))
    )


MATMUL = method.by_transposition("matmul", _pointwise, stays_narrow=True)
BY_TAP = dataclasses.replace(
    method.by_transposition("a matmul for each tap", _tap_by_tap), weight_gradient=weight_gradient
)
