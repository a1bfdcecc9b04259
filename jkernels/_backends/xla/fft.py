"""Large depthwise kernels as products of spectra, in float32.

Its error is relative to the whole plane, so it serves only 16-bit types. It holds the planes'
spectra, and a NaN or an infinity fills its plane with NaN. On an H200, a 31x31 kernel over 32
images of 28x28x256 in bfloat16 took 422 microseconds this way, and 6371 in `lax`.
"""

import jax.numpy as jnp
from jax import Array, lax

from jkernels._backends.convolution import Problem
from jkernels._backends.xla import method
from jkernels._core import Axis, cdiv

MIN_TAPS = 15  # a side


def suits(problem: Problem) -> bool:
    """Nothing guards its error, so only `autotune` may choose it."""
    op = problem.op
    if problem.platform != "cuda" or problem.auto_sharded:
        return False
    is_large = op.rank == 2 and op.out_per_group == 1 and min(op.kernel) >= MIN_TAPS
    return is_large and problem.dtype.itemsize == 2 and all(a.is_plain for a in op.axes)


def _convolve(problem: Problem, x: Array, w: Array) -> Array:
    op, dtype = problem.op, x.dtype
    if not op.channels_first:
        x, w = jnp.moveaxis(x, -1, 1), jnp.moveaxis(w, -1, 0)
    w = w.reshape(-1, *op.kernel)[:, ::-1, ::-1]
    periods = [_period(axis) for axis in op.axes]
    x, w = (jnp.fft.rfft2(array.astype(jnp.float32), periods) for array in (x, w))
    y = jnp.fft.irfft2(x * w, periods)
    for number, axis in enumerate(op.axes, 2):
        first = axis.taps - 1 - axis.low
        y = lax.slice_in_dim(y, first, first + axis.out_size, axis=number)
    return (y if op.channels_first else jnp.moveaxis(y, 1, -1)).astype(dtype)


def _period(axis: Axis) -> int:
    """A quick length at which no output wraps around onto the data."""
    least = max(axis.size + max(axis.low, axis.high), axis.taps)
    return min(factor << (cdiv(least, factor) - 1).bit_length() for factor in (2, 6, 10))


FFT = method.by_transposition("FFT", _convolve)
