"""The steps that follow a convolution's sums, with their derivatives."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

# ("scale", "divisor", "bias" or "residual", an array that broadcasts against z),
# ("clamp", (low, high)), or (an activation's name, its parameter or None).
Steps = Sequence[tuple[str, Any]]


def steps_of(activation: str | None, clamp: Any) -> Steps:
    named = [(activation.lower(), None)] if activation else []
    return named if clamp is None else [*named, ("clamp", clamp)]


def forward(z: Array, steps: Steps) -> Array:
    for kind, operand in steps:
        z, _ = _step(z, kind, operand)
    return z


def backward(dy: Array, z: Array, steps: Steps) -> tuple[Array, list[Array]]:
    """The gradient of z, and that of each operand that is an array, still in the shape of z."""
    if not steps:
        return dy, []
    (kind, operand), *later = steps
    y, derivative = _step(z, kind, operand)
    dy, others = backward(dy, y, later)
    if kind == "divisor":
        return dy * derivative, [-dy * y * derivative, *others]
    if kind in ("scale", "bias", "residual"):
        return dy * derivative, [dy * z if kind == "scale" else dy, *others]
    return np.where(derivative == 0, 0, dy) * derivative, others


def _step(z: Array, kind: str, operand: Any) -> tuple[Array, Array]:
    """The value, and the derivative in z."""
    if kind == "divisor":
        operand = np.asarray(operand, np.float64)
        return z / operand, 1 / operand
    if kind in ("scale", "bias", "residual"):
        operand = np.asarray(operand, np.float64)
        return (z * operand, operand) if kind == "scale" else (z + operand, np.ones_like(z))
    if kind != "clamp":
        return _activate(z, kind, operand)
    (low, high), derivative = operand, np.ones_like(z)
    if low is not None:
        z, derivative = np.maximum(z, float(low)), np.where(z > float(low), derivative, 0)
    if high is not None:
        z, derivative = np.minimum(z, float(high)), np.where(z < float(high), derivative, 0)
    return z, derivative


def _activate(z: Array, name: str, alpha: float | None) -> tuple[Array, Array]:
    if name == "relu":
        return np.maximum(z, 0), np.where(z > 0, 1.0, 0.0)
    if name == "relu6":
        return np.clip(z, 0, 6), np.where((z > 0) & (z < 6), 1.0, 0.0)
    if name == "leaky_relu":
        derivative = np.where(z >= 0, 1, 0.01 if alpha is None else alpha)
        return z * derivative, derivative
    if name in ("sigmoid", "silu", "swish"):
        with np.errstate(invalid="ignore"):
            sigmoid = np.exp(-np.logaddexp(0, -z))
        if name == "sigmoid":
            return sigmoid, sigmoid * (1 - sigmoid)
        return z * sigmoid, sigmoid * (1 + z * (1 - sigmoid))
    if name == "gelu":
        scale = np.sqrt(2 / np.pi)
        tanh = np.tanh(scale * (z + 0.044715 * z**3))
        inner_derivative = scale * (1 + 3 * 0.044715 * z**2)
        return z * (1 + tanh) / 2, (1 + tanh) / 2 + z * (1 - tanh**2) * inner_derivative / 2
    if name == "gelu_exact":
        below = np.vectorize(math.erfc, otypes=[float])(-z / np.sqrt(2)) / 2
        return z * below, below + z * np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi)
    if name == "tanh":
        return np.tanh(z), 1 - np.tanh(z) ** 2
    if name == "hard_swish":
        ramp = np.clip(z + 3, 0, 6) / 6
        return z * ramp, ramp + z * np.where(np.abs(z) < 3, 1 / 6, 0)
    raise ValueError(f"unknown activation {name!r}")
