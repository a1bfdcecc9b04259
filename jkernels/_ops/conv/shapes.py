"""Derives a convolution's geometry from the shapes of x and w, or says why they do not fit."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from jkernels._core import Axis
from jkernels._ops import options
from jkernels._ops.conv.passes import Forward

Shape = tuple[int, ...]


class Filter(NamedTuple):
    kernel: Shape
    in_per_group: int
    out_per_group: int


# A rule takes w's shape, x's spatial rank and channels, and the layout. It returns the filter, or
# a description of the shapes that would fit.
Rule = Callable[[Shape, int, int, bool], Filter | str]


def depthwise(w: Shape, rank: int, channels: int, first: bool) -> Filter | str:
    if (parts := _split(w, rank, first)) and parts[1] == 1 and parts[2] % channels == 0:
        return Filter(parts[0], 1, parts[2] // channels)
    return f"{_pattern(rank, first, 1, 'O')}, where O is {channels} or a multiple of it"


def causal(w: Shape, rank: int, channels: int, first: bool) -> Filter | str:
    if len(w) == 2 and all(w) and w[not first] == channels:
        return Filter((w[first],), 1, 1)
    found = depthwise(w, rank, channels, first)
    short = f"({channels}, K)" if first else f"(K, {channels})"
    return f"{short}, or {found}" if isinstance(found, str) else found


def pointwise(w: Shape, rank: int, channels: int, first: bool) -> Filter | str:
    ones = (1,) * rank
    parts = _split(w if len(w) != 2 else w + ones if first else ones + w, rank, first)
    if parts and parts[:2] == (ones, channels):
        return Filter(ones, channels, parts[2])
    short, taps = f"O, {channels}" if first else f"{channels}, O", ", ".join("1" * rank)
    return f"({short}) or ({short}, {taps})" if first else f"({short}) or ({taps}, {short})"


def grouped(groups: int) -> Rule:
    def rule(w: Shape, rank: int, channels: int, first: bool) -> Filter | str:
        parts = _split(w, rank, first)
        if parts and parts[1] * groups == channels and parts[2] % groups == 0:
            return Filter(parts[0], parts[1], parts[2] // groups)
        wanted = _pattern(rank, first, channels // groups, "O")
        wanted += f", where O is a multiple of groups={groups}" if groups > 1 else ""
        if parts and channels % parts[1] == 0 and parts[2] % (channels // parts[1]) == 0:
            wanted += f" (or pass groups={channels // parts[1]})"
        return wanted

    return rule


def transposed(groups: int) -> Rule:
    def rule(w: Shape, rank: int, channels: int, first: bool) -> Filter | str:
        if (parts := _split(w, rank, first)) and parts[2] == channels and channels % groups == 0:
            return Filter(parts[0], parts[1], channels // groups)
        return _pattern(rank, first, "output channels / groups", channels)

    return rule


def match(x: Shape, w: Shape, layout: Any, rule: Rule, groups: int = 1) -> Forward:
    """The convolution of x with w, as yet with no stride, padding or dilation."""
    first = options.channels_first(layout)
    if not 3 <= len(x) <= 5:
        wanted = "(batch, channels, *spatial)" if first else "(batch, *spatial, channels)"
        raise ValueError(f"x must be {wanted}, with 1 to 3 spatial axes; got shape {x}")
    sizes, channels, other = (x[2:], x[1], x[-1]) if first else (x[1:-1], x[-1], x[1])
    if channels == 0:
        raise ValueError(f"x must have at least one channel; got shape {x}")
    found = rule(w, len(sizes), channels, first)
    if isinstance(found, Filter):
        return Forward(tuple(map(Axis, sizes, found.kernel)), *found[1:], first)
    names = ("channels_last", "channels_first")
    message = (
        f"w must have shape {found}, because x of shape {x} has {channels} channels in "
        f"layout={names[first]!r}; got {w}"
    )
    if channels % groups:
        message = (
            f"groups must divide the {channels} channels that x of shape {x} has in "
            f"layout={names[first]!r}; got {groups}"
        )
    if other and isinstance(rule(w, len(sizes), other, not first), Filter):
        message += f". These shapes would fit layout={names[not first]!r}"
    raise ValueError(message)


def slide(op: Forward, stride: Any, padding: Any, dilation: Any) -> Forward:
    """Adds the options that say how the kernel moves over the input."""
    axes = _strided(op, stride, dilation)
    for index, (low, high) in enumerate(options.padding(padding, axes)):
        axes[index] = axis = dataclasses.replace(axes[index], low=low, high=high)
        if axis.out_size < min(axis.size, 1):  # An empty input may have an empty output.
            raise ValueError(
                f"the kernel is larger than the padded input on spatial axis {index}: w has "
                f"{axis.taps} taps, which span {axis.extent} at dilation {axis.dilation}, but x "
                f"has size {axis.size}, or {axis.padded_size} with padding ({low}, {high}). "
                "Use more padding, such as padding='SAME', or a smaller kernel"
            )
    return op.replace(axes=tuple(axes))


def slide_transposed(
    op: Forward, stride: Any, padding: Any, dilation: Any, output_padding: Any
) -> Forward:
    """The convolution whose *output* has the sizes that `op` has as its input."""
    axes = _strided(op, stride, dilation)
    extras = options.per_axis("output_padding", output_padding, op.rank, least=0)
    if options.is_same(padding) and any(extras):
        raise ValueError(
            f"output_padding must be 0 with padding={padding!r}, which gives size * stride; "
            f"got {output_padding!r}"
        )
    full = [dataclasses.replace(axis, size=axis.size * axis.stride) for axis in axes]
    for index, (low, high) in enumerate(options.padding(padding, full)):
        axis, extra = axes[index], extras[index]
        if extra >= max(axis.stride, axis.dilation):
            raise ValueError(
                f"output_padding must be less than the stride or the dilation; got {extra} with "
                f"stride {axis.stride} and dilation {axis.dilation} on spatial axis {index}"
            )
        reach = (axis.size - 1) * axis.stride + axis.extent
        size = full[index].size if options.is_same(padding) else reach - low - high + extra
        if size < min(axis.size, 1):
            raise ValueError(
                f"padding ({low}, {high}) leaves no output on spatial axis {index}, where x has "
                f"size {axis.size} and the unpadded output would have size {reach + extra}"
            )
        axes[index] = dataclasses.replace(axis, size=size, low=low, high=reach - low - size)
    return op.replace(axes=tuple(axes))


def _strided(op: Forward, stride: Any, dilation: Any) -> list[Axis]:
    strides = options.per_axis("stride", stride, op.rank)
    dilations = options.per_axis("dilation", dilation, op.rank)
    return list(map(Axis, [axis.size for axis in op.axes], op.kernel, strides, dilations))


def _split(w: Shape, rank: int, first: bool) -> tuple[Shape, int, int] | None:
    """The kernel's size, the input channels of each group, and the output channels."""
    if len(w) != rank + 2 or not all(w):
        return None
    return (w[2:], w[1], w[0]) if first else (w[:-2], w[-2], w[-1])


def _pattern(rank: int, first: bool, inputs: object, outputs: object) -> str:
    taps = ", ".join(f"K{index + 1}" for index in range(rank))
    return f"({outputs}, {inputs}, {taps})" if first else f"({taps}, {inputs}, {outputs})"
