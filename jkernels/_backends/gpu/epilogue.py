"""The activation and the clamp on a thread's registers.

An exact division takes more instructions than a whole 4-tap convolution, so sigmoids use the
special-function unit alone. Its two instructions are good to about 2 ulps each.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jkernels._core import Nonlinearity
from jkernels._core.activations import GELU_CUBIC, GELU_LINEAR

_LOG2_E = math.log2(math.e)


def outputs(
    finish: Nonlinearity, z: jax.Array, dtype: jnp.dtype, *, with_derivative: bool, paired: bool
) -> list[jax.Array]:
    """y, and on request the derivative. `paired` says that a thread holds adjacent pairs."""
    if finish.activation and finish.activation.name in ("sigmoid", "silu", "gelu"):
        y, derivative = _by_sigmoid(finish.activation.name, z, with_derivative)
        derivative = None if derivative is None else finish.clamp.mask(y, derivative)
    else:
        y, derivative = finish.activate(z), finish.derivative(z) if with_derivative else None
    # Rounding and clamping commute, and one instruction clamps two 16-bit values.
    y = finish.clamp.value(y.astype(dtype) if paired else y)
    return [array.astype(dtype) for array in (y, derivative) if array is not None]


def _by_sigmoid(
    name: str, z: jax.Array, with_derivative: bool
) -> tuple[jax.Array, jax.Array | None]:
    """SiLU and GELU are z * sigmoid(u), for a polynomial u of z."""
    is_gelu = name == "gelu"
    rate = -2 * _LOG2_E * GELU_CUBIC * (z * z) - 2 * _LOG2_E * GELU_LINEAR if is_gelu else -_LOG2_E
    odds = lax.exp2(z * rate)
    root = lax.rsqrt(1 + odds)
    sigmoid = root * root
    y = sigmoid if name == "sigmoid" else z * sigmoid
    if not with_derivative:
        return y, None
    # One form of 1 - sigmoid cancels for a large z, and the other overflows for a small one.
    growth = y * jnp.where(z > 0, odds * sigmoid, 1 - sigmoid)
    if is_gelu:
        growth *= 6 * GELU_CUBIC * (z * z) + 2 * GELU_LINEAR
    return y, growth if name == "sigmoid" else sigmoid + growth
