"""Convolutions, as one product for each tap."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jkernels.reference import _epilogue
from jkernels.reference._epilogue import Array

Gradients = tuple[Array, Array, Array | None]


def conv(x: ArrayLike, w: ArrayLike, bias: ArrayLike | None = None, **options: Any) -> Array:
    """`clamp(activation(bias + x correlated with w))`. The shapes imply the groups."""
    return _Conv(x, w, bias, transposed=False, **options).forward()


def conv_backward(
    dy: ArrayLike, x: ArrayLike, w: ArrayLike, bias: ArrayLike | None = None, **options: Any
) -> Gradients:
    """`(dx, dw, dbias)` for the cotangent `dy`. `dbias` is `None` without a bias."""
    return _Conv(x, w, bias, transposed=False, **options).backward(dy)


def conv_transpose(
    x: ArrayLike, w: ArrayLike, bias: ArrayLike | None = None, **options: Any
) -> Array:
    """`clamp(activation(bias + the input gradient of conv for the cotangent x))`."""
    return _Conv(x, w, bias, transposed=True, **options).forward()


def conv_transpose_backward(
    dy: ArrayLike, x: ArrayLike, w: ArrayLike, bias: ArrayLike | None = None, **options: Any
) -> Gradients:
    """`(dx, dw, dbias)` for the cotangent `dy`. `dbias` is `None` without a bias."""
    return _Conv(x, w, bias, transposed=True, **options).backward(dy)


class _Conv:
    """One convolution, held channels-last with the channels split into (group, channel in it)."""

    def __init__(
        self,
        x: ArrayLike,
        w: ArrayLike,
        bias: ArrayLike | None,
        *,
        transposed: bool,
        stride: Any = 1,
        padding: Any = "VALID",
        dilation: Any = 1,
        output_padding: Any = 0,
        groups: int = 1,
        layout: str = "channels_last",
        activation: str | None = None,
        clamp: Any = None,
        precision: Any = None,
        implementation: str | None = None,
    ) -> None:
        self.first = {"channels_last": False, "channels_first": True}[layout.lower()]
        self.transposed, self.w_shape = transposed, np.shape(w)
        x, w = self.to_last(x), np.asarray(w, np.float64)
        if self.first:
            w = np.moveaxis(w, (0, 1), (-1, -2))
        w = np.expand_dims(w, tuple(range(x.ndim - w.ndim)))  # A pointwise w may be a matrix.
        self.groups = groups if transposed else x.shape[-1] // w.shape[-2]
        self.x, self.w, self.kernel = _split(x, self.groups), _split(w, self.groups), w.shape[:-2]
        self.bias = None if bias is None else np.asarray(bias, np.float64)
        self.steps = _epilogue.steps_of(activation, clamp)

        sizes = np.array(x.shape[1:-1])
        self.stride = np.broadcast_to(np.asarray(stride, int), len(sizes))
        self.dilation = np.broadcast_to(np.asarray(dilation, int), len(sizes))
        extent = (np.array(self.kernel) - 1) * self.dilation + 1
        self.sizes = sizes * self.stride if transposed else sizes
        self.low, high = _padding(padding, self.sizes, extent, self.stride)
        self.out_sizes = (
            sizes if transposed else (sizes + self.low + high - extent) // self.stride + 1
        )
        if transposed and not str(padding).upper().startswith("SAME"):
            self.sizes = (sizes - 1) * self.stride + extent - self.low - high + output_padding

    def to_last(self, array: ArrayLike) -> Array:
        return np.moveaxis(np.asarray(array, np.float64), 1 if self.first else -1, -1)

    def from_last(self, array: Array) -> Array:
        return np.moveaxis(array, -1, 1 if self.first else -1)

    def taps(self) -> Iterator[tuple[tuple[int, ...], tuple[slice, ...], tuple[slice, ...]]]:
        """Each tap, the outputs at which it reads the input, and the inputs that it reads there."""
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

    def product(self, formula: str, a: Array, b: Array) -> Array:
        formula = formula.replace("*", "npqr"[: len(self.kernel) + 1])
        return np.einsum(formula, a, b, optimize=self.w.shape[-3] > 1)

    def gather(self, x: Array) -> Array:
        z = np.zeros((len(x), *self.out_sizes, *self.w.shape[-2:]))
        for tap, outputs, inputs in self.taps():
            z[outputs] += self.product("*gi,igo->*go", x[inputs], self.w[tap])
        return _merge(z)

    def scatter(self, z: Array) -> Array:
        x = np.zeros((len(z), *self.sizes, self.groups, self.w.shape[-3]))
        for tap, outputs, inputs in self.taps():
            x[inputs] += self.product("*go,igo->*gi", z[outputs], self.w[tap])
        return _merge(x)

    def weight_gradient(self, x: Array, z: Array) -> Array:
        dw = np.zeros_like(self.w)
        for tap, outputs, inputs in self.taps():
            dw[tap] = self.product("*gi,*go->igo", x[inputs], z[outputs])
        dw = np.moveaxis(_merge(dw), (-1, -2), (0, 1)) if self.first else _merge(dw)
        return dw.reshape(self.w_shape)

    def sums(self) -> Array:
        z = self.scatter(self.x) if self.transposed else self.gather(self.x)
        return z if self.bias is None else z + self.bias

    def forward(self) -> Array:
        return self.from_last(_epilogue.forward(self.sums(), self.steps))

    def backward(self, dy: ArrayLike) -> Gradients:
        dz = self.to_last(dy)
        if self.steps:
            dz, _ = _epilogue.backward(dz, self.sums(), self.steps)
        dbias = None if self.bias is None else dz.sum(tuple(range(dz.ndim - 1)))
        dz = _split(dz, self.groups)
        if self.transposed:
            return self.from_last(self.gather(dz)), self.weight_gradient(dz, self.x), dbias
        return self.from_last(self.scatter(dz)), self.weight_gradient(self.x, dz), dbias


def _split(array: Array, groups: int) -> Array:
    return array.reshape(*array.shape[:-1], groups, array.shape[-1] // groups)


def _merge(array: Array) -> Array:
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
