"""Checks a convolution's arrays, and derives its geometry from them."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jkernels import _options
from jkernels._geometry import Axis, ConvSpec

Shape = tuple[int, ...]

_FLOATS = tuple(map(jnp.dtype, (jnp.float32, jnp.bfloat16, jnp.float16, jnp.float64)))


def array(name: str, value: Any) -> jax.Array:
    """`value` as an array of a supported float type, or of integers."""
    try:
        found = value if isinstance(value, jax.Array) else jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array; got {type(value).__name__}") from error
    if found.dtype not in _FLOATS and found.dtype.kind not in "iub":
        raise TypeError(f"{name} must be float32, bfloat16, float16 or float64; got {found.dtype}")
    return found


def floats(x: Any, w: Any, bias: Any) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """The operands as float arrays. An integer x takes w's type."""
    x, w = array("x", x), array("w", w)
    if x.dtype not in _FLOATS:
        if w.dtype not in _FLOATS:
            raise TypeError(
                f"x or w must have a float type; got {x.dtype} and {w.dtype}. "
                "Convert with w.astype('float32')"
            )
        x = x.astype(w.dtype)

    def weight(value: jax.Array) -> jax.Array:
        if value.dtype in _FLOATS:
            return value
        return value.astype(jnp.float64 if x.dtype == jnp.float64 else jnp.float32)

    return x, weight(w), None if bias is None else weight(array("bias", bias))


def cotangent(dy: Any, shape: Shape, dtype: jnp.dtype) -> jax.Array:
    dy = array("dy", dy)
    if dy.shape != shape:
        raise ValueError(f"dy must have the output's shape, {shape}; got {dy.shape}")
    return dy.astype(dtype)


def check_bias(bias: jax.Array | None, channels: int) -> None:
    if bias is not None and bias.shape != (channels,):
        raise ValueError(
            f"bias must have shape ({channels},), one value for each output channel; "
            f"got {bias.shape}"
        )


def depthwise_spec(
    x: Shape, w: Shape, *, stride: Any, padding: Any, dilation: Any, layout: Any
) -> ConvSpec:
    first = _options.channels_first(layout)
    if not 3 <= len(x) <= 5:
        wanted = "(batch, channels, *spatial)" if first else "(batch, *spatial, channels)"
        raise ValueError(f"x must be {wanted}, with 1 to 3 spatial axes; got shape {x}")
    if misfit := _depthwise_misfit(x, w, first):
        if not _depthwise_misfit(x, w, not first):
            misfit += f". These shapes would fit layout={_layout_name(not first)!r}"
        raise ValueError(misfit)
    (sizes, channels), (kernel, _, outputs) = _split_x(x, first), _split_w(w, first)
    rank = len(sizes)
    strides = _options.per_axis("stride", stride, rank)
    dilations = _options.per_axis("dilation", dilation, rank)
    axes = list(map(Axis, sizes, kernel, strides, dilations))
    for index, (low, high) in enumerate(_options.padding(padding, axes)):
        axes[index] = axis = dataclasses.replace(axes[index], low=low, high=high)
        if axis.extent > axis.padded_size:
            raise ValueError(
                f"the kernel is larger than the padded input on spatial axis {index}: w has "
                f"{axis.taps} taps, which span {axis.extent} at dilation {axis.dilation}, but x "
                f"has size {axis.size}, or {axis.padded_size} with padding ({low}, {high}). "
                "Use more padding, such as padding='SAME', or a smaller kernel"
            )
    return ConvSpec(tuple(axes), 1, outputs // channels, first)


def _depthwise_misfit(x: Shape, w: Shape, first: bool) -> str | None:
    sizes, channels = _split_x(x, first)
    if channels == 0:
        return f"x must have at least one channel; got shape {x}"
    if len(w) == len(x):
        _, inputs, outputs = _split_w(w, first)
        if inputs == 1 and outputs % channels == 0 and all(w):
            return None
    taps = ", ".join(f"K{index + 1}" for index in range(len(sizes)))
    wanted = f"(O, 1, {taps})" if first else f"({taps}, 1, O)"
    return (
        f"w must have shape {wanted}, where O is {channels} or a multiple of it, because x of "
        f"shape {x} has {channels} channels in layout={_layout_name(first)!r}; got {w}"
    )


def _layout_name(first: bool) -> str:
    return "channels_first" if first else "channels_last"


def _split_x(x: Shape, first: bool) -> tuple[Shape, int]:
    return (x[2:], x[1]) if first else (x[1:-1], x[-1])


def _split_w(w: Shape, first: bool) -> tuple[Shape, int, int]:
    """The kernel's size, input channels for each group, and output channels."""
    return (w[2:], w[1], w[0]) if first else (w[:-2], w[-2], w[-1])
