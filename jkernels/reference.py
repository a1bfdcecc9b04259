"""Every op and gradient in plain float64 NumPy, sharing no code with the kernels.

The functions take the arguments of their namesakes in `jkernels`, and return float64 arrays. They
are written to be read, not to be fast, and do not check their arguments.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

__all__ = ["depthwise_conv", "depthwise_conv_backward"]

_Array = NDArray[np.float64]
_Gradients = tuple[_Array, _Array, _Array | None]


def depthwise_conv(
    x: ArrayLike, w: ArrayLike, bias: ArrayLike | None = None, **options: Any
) -> _Array:
    """`clamp(activation(bias + x correlated with w))`, each channel on its own."""
    return _Conv(x, w, bias, **options).forward()


def depthwise_conv_backward(
    dy: ArrayLike, x: ArrayLike, w: ArrayLike, bias: ArrayLike | None = None, **options: Any
) -> _Gradients:
    """`(dx, dw, dbias)` for the cotangent `dy`. `dbias` is `None` without a bias."""
    return _Conv(x, w, bias, **options).backward(dy)


class _Conv:
    """One convolution, held channels-last with the channels split into (group, member)."""

    def __init__(
        self,
        x: ArrayLike,
        w: ArrayLike,
        bias: ArrayLike | None,
        *,
        stride: Any = 1,
        padding: Any = "VALID",
        dilation: Any = 1,
        layout: str = "channels_last",
        activation: str | None = None,
        clamp: Any = None,
        implementation: str | None = None,
    ) -> None:
        self.first = {"channels_last": False, "channels_first": True}[layout.lower()]
        x, w = self.to_last(x), np.asarray(w, np.float64)
        if self.first:
            w = np.moveaxis(w, (0, 1), (-1, -2))
        groups, self.sizes, self.kernel = x.shape[-1] // w.shape[-2], x.shape[1:-1], w.shape[:-2]
        self.x, self.w = _split(x, groups), _split(w, groups)
        self.bias = None if bias is None else np.asarray(bias, np.float64)
        self.activation, self.clamp = activation, clamp
        self.stride = np.broadcast_to(np.asarray(stride, int), len(self.sizes))
        self.dilation = np.broadcast_to(np.asarray(dilation, int), len(self.sizes))
        extent = (np.array(self.kernel) - 1) * self.dilation + 1
        self.low, high = _padding(padding, np.array(self.sizes), extent, self.stride)
        self.out_sizes = (self.sizes + self.low + high - extent) // self.stride + 1

    def to_last(self, array: ArrayLike) -> _Array:
        return np.moveaxis(np.asarray(array, np.float64), 1 if self.first else -1, -1)

    def from_last(self, array: _Array) -> _Array:
        return np.moveaxis(array, -1, 1 if self.first else -1)

    def taps(self) -> Iterator[tuple[tuple[int, ...], tuple[slice, ...], tuple[slice, ...]]]:
        """Each tap, the outputs at which it meets the input, and the inputs that it meets there."""
        for tap in np.ndindex(*self.kernel):
            outputs, inputs = [slice(None)], [slice(None)]
            for axis, k in enumerate(tap):
                step = self.stride[axis]
                reads = np.arange(self.out_sizes[axis]) * step
                reads += k * self.dilation[axis] - self.low[axis]
                (real,) = np.nonzero((reads >= 0) & (reads < self.sizes[axis]))
                if real.size == 0:
                    break
                outputs.append(slice(real[0], real[-1] + 1))
                inputs.append(slice(reads[real[0]], reads[real[-1]] + 1, step))
            else:
                yield tap, tuple(outputs), tuple(inputs)

    def sums(self) -> _Array:
        z = np.zeros((len(self.x), *self.out_sizes, *self.w.shape[-2:]))
        for tap, outputs, inputs in self.taps():
            z[outputs] += np.einsum("...gi,igo->...go", self.x[inputs], self.w[tap])
        return _merge(z) if self.bias is None else _merge(z) + self.bias

    def forward(self) -> _Array:
        return self.from_last(_epilogue(self.sums(), self.activation, self.clamp)[0])

    def backward(self, dy: ArrayLike) -> _Gradients:
        dz = self.to_last(dy)
        if self.activation is not None or self.clamp is not None:
            _, slope = _epilogue(self.sums(), self.activation, self.clamp)
            dz = np.where(slope == 0, 0, dz) * slope
        dbias = None if self.bias is None else dz.sum(tuple(range(dz.ndim - 1)))
        dz, dx, dw = _split(dz, self.x.shape[-2]), np.zeros_like(self.x), np.zeros_like(self.w)
        pixel = "npqr"[: dz.ndim - 2]
        for tap, outputs, inputs in self.taps():
            dx[inputs] += np.einsum("...go,igo->...gi", dz[outputs], self.w[tap])
            dw[tap] = np.einsum(f"{pixel}gi,{pixel}go->igo", self.x[inputs], dz[outputs])
        dw = np.moveaxis(_merge(dw), (-1, -2), (0, 1)) if self.first else _merge(dw)
        return self.from_last(_merge(dx)), dw, dbias


def _split(array: _Array, groups: int) -> _Array:
    return array.reshape(*array.shape[:-1], groups, array.shape[-1] // groups)


def _merge(array: _Array) -> _Array:
    return array.reshape(*array.shape[:-2], array.shape[-2] * array.shape[-1])


def _padding(padding: Any, sizes: NDArray, extent: NDArray, stride: NDArray) -> tuple[Any, Any]:
    """The low amounts and the high amounts."""
    if isinstance(padding, str):
        total = np.maximum((sizes - 1) // stride * stride + extent - sizes, 0)
        return {
            "VALID": (0 * sizes, 0 * sizes),
            "SAME": (total // 2, total - total // 2),
            "SAME_LOWER": (total - total // 2, total // 2),
            "CAUSAL": (extent - 1, 0 * sizes),
        }[padding.upper()]
    items = list(padding) if np.iterable(padding) else [padding]
    if len(sizes) == 1 and len(items) == 2:
        items = [items]
    pairs = np.broadcast_to([np.broadcast_to(item, 2) for item in items], (len(sizes), 2))
    return pairs[:, 0].astype(int), pairs[:, 1].astype(int)


def _epilogue(z: _Array, activation: str | None, clamp: Any) -> tuple[_Array, _Array]:
    """The value and the derivative of the activation followed by the clamp."""
    y, slope = _activate(z, activation.lower()) if activation else (z, np.ones_like(z))
    low, high = (None, None) if clamp is None else clamp
    if low is not None:
        y, slope = np.maximum(y, float(low)), np.where(y > float(low), slope, 0)
    if high is not None:
        y, slope = np.minimum(y, float(high)), np.where(y < float(high), slope, 0)
    return y, slope


def _activate(z: _Array, name: str) -> tuple[_Array, _Array]:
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
