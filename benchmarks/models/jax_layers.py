"""The networks' layers in plain JAX, with the arithmetic of Flax's.

Channels-first, the arrays are laid out as in PyTorch and Equinox: `(out, in, *taps)` for weights.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.models.job import INPUT_STEP, WEIGHT_STEPS, Job
from jkernels._core import activations


class Layers:
    """`take(shape, mean, deviation[, dtype])` gives the next parameter, by its usual shape."""

    def __init__(self, take: Callable[..., jax.Array], job: Job) -> None:
        self.take, self.job = take, job
        self.is_first = job.layout == "channels_first"
        self.axis = 1 if self.is_first else -1

    def conv(
        self, x: Any, outputs: int, taps: int, stride: int, padding: int, groups: int, bias: bool
    ) -> Any:
        inputs, rank = x.shape[self.axis] // groups, x.ndim - 2
        shape, deviation = (*[taps] * rank, inputs, outputs), (taps**rank * inputs) ** -0.5
        convolve = functools.partial(
            lax.conv_general_dilated,
            window_strides=[stride] * rank,
            padding=[(padding, padding)] * rank,
            dimension_numbers=self._numbers(rank),
            feature_group_count=groups,
        )
        if self.job.dtype == "int8":
            w = self.take(shape, 0, WEIGHT_STEPS, np.int8).astype(jnp.int8)
            levels = jnp.clip(jnp.round(x / INPUT_STEP), -128, 127).astype(jnp.int8)
            sums = convolve(levels, w, preferred_element_type=jnp.int32)
            y = sums.astype(x.dtype) * (INPUT_STEP * deviation / WEIGHT_STEPS)
        else:
            y = convolve(x, self.take(shape, 0, deviation).astype(x.dtype))
        return self._biased(y) if bias else y

    def upsample(self, x: Any, outputs: int) -> Any:
        inputs, numbers, twos = x.shape[self.axis], self._numbers(x.ndim - 2), (2,) * (x.ndim - 2)
        w = self.take((*twos, outputs, inputs), 0, inputs**-0.5).astype(x.dtype)
        y = lax.conv_transpose(x, w, twos, "VALID", None, numbers, transpose_kernel=True)
        return self._biased(y)

    def dense(self, x: Any, outputs: int) -> Any:
        inputs = x.shape[self.axis]
        w = self.take((inputs, outputs), 0, inputs**-0.5).astype(x.dtype)
        y = self._last(x) @ (w.T if self.is_first else w)
        return self._back(y + self.take((outputs,), 0, 0.1).astype(y.dtype))

    def batch_norm(self, x: Any) -> Any:
        mean, variance = self._row(x, 0), self._row(x, 1)
        if self.job.training:
            mean, variance = (self._along(x, m) for m in _moments(x, (0, *self._space(x))))
        return self._normalised(x, mean, variance)

    def layer_norm(self, x: Any) -> Any:
        moments = (jnp.expand_dims(moment, self.axis) for moment in _moments(x, (self.axis,)))
        return self._normalised(x, *moments)

    def scale(self, x: Any) -> Any:
        return x * self._row(x, 0.3).astype(x.dtype)

    def group_norm(self, x: Any, groups: int) -> Any:
        if self.is_first:
            moments = _moments(x.reshape(len(x), groups, -1), (-1,))
        else:
            moments = _moments(x.reshape(*x.shape[:-1], groups, -1), (*self._space(x), -1))
        repeated = (jnp.repeat(moment, x.shape[self.axis] // groups, -1) for moment in moments)
        return self._normalised(x, *(jnp.expand_dims(m, self._space(x)) for m in repeated))

    def activate(self, x: Any, name: str) -> Any:
        return activations.plain("silu" if self.job.smooth and "relu" in name else name)(x)

    def max_pool(self, x: Any, taps: int, padding: int, stride: int = 2) -> Any:
        window = self._window(x, taps, stride, padding)
        if self.job.smooth:
            return lax.reduce_window(x, 0.0, lax.add, *window) / taps ** (x.ndim - 2)
        return lax.reduce_window(x, -jnp.inf, lax.max, *window)

    def average_pool(self, x: Any) -> Any:
        return lax.reduce_window(x, 0.0, lax.add, *self._window(x, 2, 2, 0)) / 4

    def pool(self, x: Any) -> Any:
        return x.mean(self._space(x), keepdims=True)

    def concatenate(self, *parts: Any) -> Any:
        return jnp.concatenate(parts, self.axis)

    def split(self, x: Any, count: int) -> Sequence[Any]:
        return jnp.split(x, count, self.axis)

    def reflect(self, x: Any, padding: int) -> Any:
        return jnp.pad(x, self._in_space(x, (0, 0), (padding, padding)), "reflect")

    def resize(self, x: Any, method: str) -> Any:
        shape = [size * times for size, times in zip(x.shape, self._in_space(x, 1, 2), strict=True)]
        return jax.image.resize(x, shape, method)

    def add_positions(self, x: Any) -> Any:
        return x + self.take(self._last(x).shape[1:], 0, 0.1).astype(x.dtype)

    def attend(self, q: Any, k: Any, v: Any, heads: int) -> Any:
        shape = self._last(q).shape
        q, k, v = (self._last(a).reshape(len(a), -1, heads, shape[-1] // heads) for a in (q, k, v))
        scores = jnp.einsum("nqhd,nkhd->nhqk", q / math.sqrt(q.shape[-1]), k)
        return self._back(jnp.einsum("nhqk,nkhd->nqhd", jax.nn.softmax(scores), v).reshape(shape))

    def repeat(self, step: Callable[[Any], Any], x: Any, times: int) -> Any:
        return lax.scan(lambda x, _: (step(x), None), x, length=times)[0]

    def recur(self, cell: Callable[[Any, Any], Any], x: Any, steps: int, width: int) -> Any:
        state = self._back(jnp.zeros((len(x), 1, 1, width), x.dtype))
        frames = jnp.stack(self.split(x, steps))
        return lax.scan(lambda state, frame: (cell(state, frame), None), state, frames)[0]

    def logits(self, y: Any) -> Any:
        """[batch, position, class]"""
        return self._last(y).reshape(len(y), -1, y.shape[self.axis])

    def _last(self, x: Any) -> Any:
        return jnp.moveaxis(x, self.axis, -1)

    def _back(self, x: Any) -> Any:
        return jnp.moveaxis(x, -1, self.axis)

    def _space(self, x: Any) -> tuple[int, ...]:
        return tuple(range(1 + self.is_first, x.ndim - 1 + self.is_first))

    def _in_space(self, x: Any, other: Any, spatial: Any) -> list[Any]:
        """A value for each axis of x."""
        return [spatial if axis in self._space(x) else other for axis in range(x.ndim)]

    def _window(self, x: Any, taps: int, stride: int, padding: int) -> tuple[Any, Any, Any]:
        pads = self._in_space(x, (0, 0), (padding, padding))
        return self._in_space(x, 1, taps), self._in_space(x, 1, stride), pads

    def _numbers(self, rank: int) -> tuple[str, str, str]:
        space = "DHW"[-rank:]
        data, w = (f"NC{space}", f"OI{space}") if self.is_first else (f"N{space}C", f"{space}IO")
        return data, w, data

    def _along(self, x: Any, row: Any) -> Any:
        return row.reshape(-1, *[1] * (x.ndim - 2)) if self.is_first else row

    def _row(self, x: Any, mean: float) -> Any:
        """The next parameter, with a number for each of x's channels."""
        return self._along(x, self.take((x.shape[self.axis],), mean, 0.1))

    def _biased(self, y: Any) -> Any:
        return y + self._row(y, 0).astype(y.dtype)

    def _normalised(self, x: Any, mean: Any, variance: Any) -> Any:
        scale, bias = self._row(x, 1), self._row(x, 0)
        return ((x - mean) * (lax.rsqrt(variance + 1e-5) * scale) + bias).astype(x.dtype)


def _moments(x: Any, axes: tuple[int, ...]) -> tuple[Any, Any]:
    x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    mean = x.mean(axes)
    return mean, jnp.maximum(0, jnp.square(x).mean(axes) - jnp.square(mean))
