"""Activations and the clamp, with their derivatives."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]


def cotangent(dy: Array, z: Array, activation: str | None, clamp: Any) -> Array:
    """The cotangent of z."""
    _, slope = epilogue(z, activation, clamp)
    return np.where(slope == 0, 0, dy) * slope


def epilogue(z: Array, activation: str | None, clamp: Any) -> tuple[Array, Array]:
    """The value and the derivative of the activation followed by the clamp."""
    y, slope = _activate(z, activation.lower()) if activation else (z, np.ones_like(z))
    low, high = (None, None) if clamp is None else clamp
    if low is not None:
        y, slope = np.maximum(y, float(low)), np.where(y > float(low), slope, 0)
    if high is not None:
        y, slope = np.minimum(y, float(high)), np.where(y < float(high), slope, 0)
    return y, slope


def _activate(z: Array, name: str) -> tuple[Array, Array]:
    if name == "relu":
        return np.maximum(z, 0), np.where(z > 0, 1.0, 0.0)
    if name == "relu6":
        return np.clip(z, 0, 6), np.where((z > 0) & (z < 6), 1.0, 0.0)
    if name in ("silu", "swish"):
        with np.errstate(invalid="ignore"):
            sigmoid = np.exp(-np.logaddexp(0, -z))
        return z * sigmoid, sigmoid * (1 + z * (1 - sigmoid))
    if name == "gelu":
        scale = np.sqrt(2 / np.pi)
        tanh = np.tanh(scale * (z + 0.044715 * z**3))
        inner_slope = scale * (1 + 3 * 0.044715 * z**2)
        return z * (1 + tanh) / 2, (1 + tanh) / 2 + z * (1 - tanh**2) * inner_slope / 2
    if name == "hard_swish":
        ramp = np.clip(z + 3, 0, 6) / 6
        return z * ramp, ramp + z * np.where(np.abs(z) < 3, 1 / 6, 0)
    raise ValueError(f"unknown activation {name!r}")
