"""Finds the pieces that a value's channels are made of: slices, shuffles and copies of others."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jkernels._ops.resample import Resample, Sampling
from jkernels._ops.source import Shuffle
from jkernels._rewrite import moves
from jkernels._rewrite.fusing import shuffles
from jkernels._rewrite.graph import Node, Value

MAX_PARTS = 64


class Piece(NamedTuple):
    """As a `Part`, of a value."""

    value: Value
    channels: range
    shuffle: Shuffle | None = None
    axes: tuple[Sampling, ...] = ()


class Pieces(NamedTuple):
    is_needless: Callable[[Value], bool]
    pixels: tuple[int, ...]  # x's spatial sizes; or none, if the pieces must keep their pixels

    def of(self, value: Value) -> list[Piece]:
        found = self._through(value) if value.producer and self.is_needless(value) else []
        return found if 0 < len(found) <= MAX_PARTS else [Piece(value, range(value.shape[-1]))]

    def _through(self, value: Value) -> list[Piece]:
        node: Any = value.producer
        if self.pixels and (shuffled := shuffles.of(value, self.pixels)):
            return [Piece(shuffled[0], range(value.shape[-1]), shuffled[1])]
        if moves.is_reshape(node) and node.inputs[0].shape[-1:] == value.shape[-1:]:
            return self.of(node.inputs[0])
        if node.name == "concatenate" and node.params["dimension"] == value.aval.ndim - 1:
            return _joined(
                [piece for own in node.inputs if own.shape[-1] for piece in self.of(own)]
            )
        if channels := _channels(node, value):
            return _cut(self.of(node.inputs[0]), channels)
        if axes := copying(value, self.pixels):
            return [p._replace(axes=axes) for p in self._replace(pixels=()).of(node.inputs[0])]
        return []


def _channels(node: Node, value: Value) -> range | None:
    """If the node only takes some channels, to make this value: which."""
    if node.name not in ("slice", "split") or node.inputs[0].shape[:-1] != value.shape[:-1]:
        return None
    if node.name == "split":
        first = sum(own.shape[-1] for own in node.outputs[: node.outputs.index(value)])
        first *= node.params["axis"] == value.aval.ndim - 1
    else:
        first = node.params["start_indices"][-1]
    is_strided = max(node.params.get("strides") or [1]) > 1
    return None if is_strided else range(first, first + value.shape[-1])


def _cut(pieces: list[Piece], channels: range) -> list[Piece]:
    found, first = [], 0
    for piece in pieces:
        own = piece.channels[max(channels.start - first, 0) : max(channels.stop - first, 0)]
        found += [piece._replace(channels=own)] if own else []
        first += len(piece.channels)
    return found


def _joined(pieces: list[Piece]) -> list[Piece]:
    """Adjacent channels of one value are one piece."""
    found = pieces[:1]
    for piece in pieces[1:]:
        last = found[-1]
        is_next = piece.channels.start == last.channels.stop
        if is_next and piece._replace(channels=last.channels) == last:
            found[-1] = last._replace(channels=range(last.channels.start, piece.channels.stop))
        else:
            found.append(piece)
    return found


def copying(value: Value, pixels: tuple[int, ...]) -> tuple[Sampling, ...]:
    """If a resampling made it by copying, to these sizes: one axis for each of them."""
    op = value.producer and value.producer.op
    if not isinstance(op, Resample) or not op.is_copy or op.channels_first:
        return ()
    axes = *map(Sampling.taking, pixels[: max(len(pixels) - len(op.axes), 0)]), *op.axes
    return axes if tuple(axis.out_size for axis in axes) == pixels else ()
