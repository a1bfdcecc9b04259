"""Each op as someone would write it in plain JAX. It shares no code with the kernels."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jkernels._core import activations

Array = jax.Array


def conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    stride: Any = 1,
    padding: Any = "VALID",
    dilation: Any = 1,
    groups: int = 1,
    layout: str = "channels_last",
    precision: Any = None,
    input_dilation: Any = 1,
    **epilogue: Any,
) -> Array:
    first, rank = layout == "channels_first", x.ndim - 2
    strides, dilations, input_dilations = (
        _each(value, rank) for value in (stride, dilation, input_dilation)
    )
    pads = _pads(padding, _space(x, first), _extents(w, first, dilations), strides)
    if min(map(min, pads)) < 0:  # Some releases of XLA read out of bounds when asked to crop.
        config = [(*pad, step - 1) for pad, step in zip(pads, input_dilations, strict=True)]
        config.insert(0 if first else rank, (0, 0, 0))
        x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *config])
        pads, input_dilations = [(0, 0)] * rank, [1] * rank
    space = "DHW"[-rank:]
    data, filters = (f"NC{space}", f"OI{space}") if first else (f"N{space}C", f"{space}IO")
    z = lax.conv_general_dilated(
        x,
        w,
        strides,
        pads,
        input_dilations,
        dilations,
        (data, filters, data),
        groups,
        precision=precision,
    )
    return _finish(z, bias, first, **epilogue)


def depthwise_conv(x: Array, w: Array, bias: Array | None = None, **options: Any) -> Array:
    channels = x.shape[1 if options.get("layout") == "channels_first" else -1]
    return conv(x, w, bias, groups=channels, **options | {"precision": "highest"})


def pointwise_conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    layout: str = "channels_last",
    precision: Any = None,
    **epilogue: Any,
) -> Array:
    if layout == "channels_first":
        z = jnp.einsum("oc,nc...->no...", w.reshape(w.shape[:2]), x, precision=precision)
    else:
        z = jnp.matmul(x, w.reshape(w.shape[-2:]), precision=precision)
    return _finish(z, bias, layout == "channels_first", **epilogue)


def conv_transpose(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    output_padding: Any = 0,
    stride: Any = 1,
    padding: Any = "VALID",
    **options: Any,
) -> Array:
    first, rank = options.get("layout") == "channels_first", x.ndim - 2
    strides, groups = _each(stride, rank), options.get("groups", 1)
    extents = _extents(w, first, _each(options.get("dilation", 1), rank))
    sizes = np.multiply(_space(x, first), strides).tolist()
    pads = []
    for (low, high), extent, step, extra in zip(
        _pads(padding, sizes, extents, strides),
        extents,
        strides,
        _each(output_padding, rank),
        strict=True,
    ):
        is_same = str(padding).upper().startswith("SAME")
        pads.append((extent - 1 - low, step - 1 + low if is_same else extent - 1 - high + extra))
    # Reverse the taps, and exchange the inputs and outputs of each group.
    w = jnp.moveaxis(w, (0, 1), (-1, -2)) if first else w
    w = jnp.flip(w, range(rank)).reshape(*w.shape[:-1], groups, -1).swapaxes(-1, -3)
    w = w.reshape(*w.shape[:-2], -1)
    w = jnp.moveaxis(w, (-1, -2), (0, 1)) if first else w
    return conv(x, w, bias, padding=pads, input_dilation=strides, **options)


def causal_conv1d(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    dilation: Any = 1,
    activation: str | None = None,
    segment_ids: Array | None = None,
    state: Array | None = None,
    return_state: bool = False,
    layout: str = "channels_last",
) -> Any:
    def last(array: Array) -> Array:
        return array.swapaxes(1, 2) if layout == "channels_first" else array

    x, w = last(x), w.reshape(len(w), -1)
    w, (step,) = w.T if layout == "channels_first" else w, _each(dilation, 1)
    (batch, length, channels), history = x.shape, (len(w) - 1) * step
    past = jnp.zeros((batch, history, channels), x.dtype) if state is None else last(state)
    inputs = jnp.concatenate([past, x], 1)
    windows = [slice(k * step, k * step + length) for k in range(len(w))]
    shifted, recent = [inputs[:, window] for window in windows], inputs[:, length:]
    if segment_ids is not None:
        runs = jnp.cumsum(segment_ids[:, 1:] != segment_ids[:, :-1], 1)
        runs = jnp.pad(runs, ((0, 0), (history + 1, 0)))[..., None]
        shifted = [jnp.where(runs[:, i] == runs[:, history:], inputs[:, i], 0) for i in windows]
        recent = jnp.where(runs[:, length:] == runs[:, -1:], recent, 0)
    if w.shape[1] > channels:
        shifted = [part.repeat(w.shape[1] // channels, -1) for part in shifted]
    y = last(_finish(add(*map(operator.mul, shifted, w)), bias, False, activation))
    return (y, last(recent)) if return_state else y


def add(*arrays: Array) -> Array:
    return functools.reduce(operator.add, arrays)


def add_cyclic(a: Array, b: Array) -> Array:
    return a + jnp.resize(b, a.shape)


def multiply(a: Array, b: Array) -> Array:
    return a * b


def _finish(
    z: Array, bias: Array | None, first: bool, activation: str | None = None, clamp: Any = None
) -> Array:
    if bias is not None:
        z += bias.reshape(-1, *[1] * (z.ndim - 2) * first)
    z = activations.plain(activation)(z) if activation else z
    return jnp.clip(z, *clamp) if clamp else z


def _each(value: Any, rank: int) -> list[int]:
    return np.broadcast_to(value, rank).tolist()


def _space(x: Array, first: bool) -> tuple[int, ...]:
    return x.shape[2:] if first else x.shape[1:-1]


def _extents(w: Array, first: bool, dilations: list[int]) -> list[int]:
    kernel = w.shape[2:] if first else w.shape[:-2]
    return [(taps - 1) * step + 1 for taps, step in zip(kernel, dilations, strict=True)]


def _pads(
    padding: Any, sizes: Any, extents: list[int], strides: list[int]
) -> list[tuple[int, int]]:
    if str(padding).upper() == "CAUSAL":
        return [(extent - 1, 0) for extent in extents]
    if isinstance(padding, str):
        return list(lax.padtype_to_pads(sizes, extents, strides, padding.upper()))
    items = list(padding) if np.iterable(padding) else [padding]
    items = [items] if len(sizes) == 1 and len(items) == 2 else items
    pairs = [_each(item, 2) for item in items] * (len(sizes) // len(items))
    return [(low, high) for low, high in pairs]
