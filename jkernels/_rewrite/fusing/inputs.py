"""Has a layer read its x from the arrays that x is made of, so that x is never stored.

    [shuffle] -> [slice] -> [resampling] -> concatenate -> steps -> layer  =>  layer
    ... -> steps -> resampling -> layer                                    =>  layer

A value is passed only if that makes it needless: all that reads it must be such a layer.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jkernels._core import Axis, Epilogue
from jkernels._core.source import STEP_PREFIX
from jkernels._ops.conv.passes import Forward
from jkernels._ops.resample import Resample, Sampling
from jkernels._ops.source import Concatenation, Part, Shuffle
from jkernels._rewrite import layer, moves, nested
from jkernels._rewrite.fusing import outputs, shuffles, sinking, weights
from jkernels._rewrite.graph import Graph, Node, Value
from jkernels._rewrite.layer import Layer

MAX_PARTS = 64
_MAX_STEP_NODES = 24


class _Piece(NamedTuple):
    """As a `Part`, of a value."""

    value: Value
    channels: range
    shuffle: Shuffle | None = None
    axes: tuple[Sampling, ...] = ()


class _Reading(NamedTuple):
    """x = resample(steps(start))"""

    start: Value
    steps: Layer | None = None
    axes: tuple[Sampling, ...] = ()


def fuse_inputs(graph: Graph) -> None:
    nodes = graph.in_order() if graph.target.takes_networks else []
    readers = [node for node in nodes if _can_read(graph, node)]
    steps = {x: _with_steps(graph, x, node) for node in readers for x in [node.operands["x"]]}
    needless = _needless(graph, nodes, {*readers}, steps)
    for node in (own for own in reversed(readers) if own in graph.nodes):
        x = node.operands["x"]
        reading = steps[x] if (own := steps[x].steps) and own.result in needless else _Reading(x)
        pieces = _Pieces(needless.__contains__, () if reading.axes else _pixels(node))
        _fuse(graph, node, reading, pieces.of(reading.start))
    _flatten_concatenations(graph)


def _can_read(graph: Graph, node: Node) -> bool:
    x = node.operands.get("x") if node.op and node.op.name != "tangent" else None
    if not x or node.inputs.count(x) > 1 or not x.producer or not moves.is_plain_float(x.aval):
        return False
    if node.op.channels_last() or node.op.layout("x").channel_axis != -1:
        return False
    name, results = node.params["operands"][0], node.params["results"]
    problem = graph.target.problem(node.op, name, node.inputs[0].aval, results)
    kernel = graph.target.best(problem).configuration.kernel
    return kernel.takes_source and kernel.view(problem).shape("x") == problem.shape("x")


def _pixels(node: Node) -> tuple[int, ...]:
    """The spatial sizes of x, if the op knows them."""
    return node.op.layout("x").sizes[:-1] if node.op.name == "convolution" else ()


def _with_steps(graph: Graph, x: Value, node: Node) -> _Reading:
    """With as many steps as there are. A normalisation reads x too often to repeat them."""
    if node.op.name != "convolution":
        return _Reading(x)
    end, axes = _unreshaped(x), tuple[Sampling, ...]()
    if own := _copying(end, _pixels(node)):
        end, axes = _unreshaped(end.made_by("jkernels").inputs[0]), own
    for start in reversed([*_before(end)]):
        between = {*graph.between([start], [end])} if len(start.users) > 1 else start.users
        graph.hidden = {user for user in start.users if user not in between}
        like = moves.reshaped_type(start.aval, (1, start.aval.size // x.shape[-1], x.shape[-1]))
        op = Forward((Axis(like.shape[1], 1),), x.shape[-1], x.shape[-1])
        order = tuple(range(start.aval.ndim))
        empty = Layer(op, like, (("x", ()),), (start,), start, order, x.aval.dtype)
        found, graph.hidden = outputs.extended(graph, empty, _fused_steps), ()
        if (
            _unreshaped(found.result) is end
            and found.op.epilogue
            and moves.is_in_order(found.result.shape, found.order)
        ):
            return _Reading(start, found, axes)
    return _Reading(x)


def _fused_steps(steps: Epilogue) -> int:
    count = len(steps.by_channel())
    return count + steps.split(count)[1].matching(("activation", "clamp"))


def _before(end: Value) -> Iterator[Value]:
    """The values of its type that it is an elementwise function of, the nearest first."""
    pending, met = [end], {end}
    for value in pending:
        node = value.producer
        if not node or len(met) > _MAX_STEP_NODES:
            continue
        is_reshape = moves.is_reshape(node) and node.inputs[0].shape[-1:] == end.shape[-1:]
        if is_reshape or node.name in sinking.ELEMENTWISE or nested.custom_jvp(node.eqn):
            earlier = [
                v
                for v in dict.fromkeys(node.inputs)
                if v not in met and v.aval.size == end.aval.size
            ]
            met.update(earlier)
            pending += earlier
            yield from (
                v for v in earlier if v.aval.dtype == end.aval.dtype and not v.aval.weak_type
            )


def _unreshaped(value: Value) -> Value:
    """What it was before any reshapes that keep its channels."""
    while (node := value.producer) and moves.is_reshape(node):
        if node.inputs[0].shape[-1:] != value.shape[-1:]:
            break
        value = node.inputs[0]
    return value


def _copying(value: Value, pixels: tuple[int, ...]) -> tuple[Sampling, ...]:
    """If a resampling made it by copying, to these sizes: one axis for each of them."""
    op = value.producer and value.producer.op
    if not isinstance(op, Resample) or not op.is_copy or op.channels_first:
        return ()
    axes = *map(Sampling.taking, pixels[: max(len(pixels) - len(op.axes), 0)]), *op.axes
    return axes if tuple(axis.out_size for axis in axes) == pixels else ()


def _needless(
    graph: Graph, nodes: list[Node], readers: set[Node], readings: dict[Value, _Reading]
) -> set[Value]:
    """The values that only the readers need, as their x or on the way to it."""
    steps = [own.steps for own in readings.values() if own.steps]
    ends = {node: own.result for own in steps for node in graph.between(own.inputs, [own.result])}
    found = set[Value]()

    def passes_on(node: Node, value: Value) -> bool:
        if node in readers:
            return node.operands["x"] is value
        if node in ends:
            return ends[node] in found
        if node.name == "concatenate" and node.params["dimension"] == value.aval.ndim - 1:
            return node.outputs[0] in found or bool(value.made_by("concatenate"))
        is_move = node.name in ("slice", "split", "transpose") or moves.is_reshape(node)
        is_copy = isinstance(node.op, Resample) and node.op.is_copy
        return (is_move or is_copy) and found.issuperset(node.outputs)

    for node in reversed(nodes):
        found.update(v for v in node.outputs if all(passes_on(user, v) for user in v.users))
    return found


class _Pieces(NamedTuple):
    is_needless: Callable[[Value], bool]
    pixels: tuple[int, ...]  # x's spatial sizes; or none, if the pieces must keep their pixels

    def of(self, value: Value) -> list[_Piece]:
        found = self._through(value) if value.producer and self.is_needless(value) else []
        return found if 0 < len(found) <= MAX_PARTS else [_Piece(value, range(value.shape[-1]))]

    def _through(self, value: Value) -> list[_Piece]:
        node: Any = value.producer
        if self.pixels and (shuffled := shuffles.of(value, self.pixels)):
            return [_Piece(shuffled[0], range(value.shape[-1]), shuffled[1])]
        if moves.is_reshape(node) and node.inputs[0].shape[-1:] == value.shape[-1:]:
            return self.of(node.inputs[0])
        if node.name == "concatenate" and node.params["dimension"] == value.aval.ndim - 1:
            return _joined(
                [piece for own in node.inputs if own.shape[-1] for piece in self.of(own)]
            )
        if channels := _channels(node, value):
            return _cut(self.of(node.inputs[0]), channels)
        if axes := _copying(value, self.pixels):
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


def _cut(pieces: list[_Piece], channels: range) -> list[_Piece]:
    found, first = [], 0
    for piece in pieces:
        own = piece.channels[max(channels.start - first, 0) : max(channels.stop - first, 0)]
        found += [piece._replace(channels=own)] if own else []
        first += len(piece.channels)
    return found


def _joined(pieces: list[_Piece]) -> list[_Piece]:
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


def _fuse(graph: Graph, node: Node, reading: _Reading, pieces: list[_Piece]) -> None:
    op, operands = node.op, node.operands
    x = operands.pop("x")
    is_whole = [piece[1:] for piece in pieces] == [(range(x.shape[-1]), None, ())]
    if is_whole and pieces[0].value.aval.size == x.aval.size and not reading.steps:
        return
    leading, parts = sum(op.leading("x", x.shape), ()), []
    for index, (value, channels, shuffle, axes) in enumerate(pieces):
        axes = axes or reading.axes
        sizes = [axis.size for axis in axes] or x.shape[len(leading) : -1]
        sizes = value.shape[-1 - len(sizes) : -1] if shuffle else sizes
        parts.append(Part((*sizes, value.shape[-1]), channels, shuffle, axes))
        (operands[f"part{index}"],) = graph.splice(
            node, jnp.reshape, value, (*leading, *parts[-1].shape)
        )
    if steps := reading.steps:
        for (name, way), value in zip(steps.operands[1:], steps.inputs[1:], strict=True):
            (row,) = graph.splice(node, _row, way, leading[: op.weight_axes], value)
            operands[STEP_PREFIX + name] = (
                weights.folded(graph, row) if graph.target.is_staged else row
            )
    epilogue = Epilogue(steps.op.epilogue.steps if steps else ())
    op = op.replace(source=Concatenation((*parts,), epilogue, op.groups("x", x.shape)))
    graph.replace(node.outputs, layer.bind(graph, node, op, node.params["results"], operands))


def _row(way: tuple[layer.Move, ...], weight_batch: tuple[int, ...], array: jax.Array) -> jax.Array:
    return lax.broadcast(layer.moved(array, way), weight_batch)


def _flatten_concatenations(graph: Graph) -> None:
    """concatenate(concatenate(a, b), c)  =>  concatenate(a, b, c), if the first has no other use"""
    for node in reversed(graph.in_order()):
        if node.name == "concatenate" and node in graph.nodes:
            inputs = _operands(graph, node)
            if inputs != node.inputs:
                graph.replace(node.outputs, graph.copy(node, inputs, [node.outputs[0].aval]))


def _operands(graph: Graph, node: Node) -> list[Value]:
    found = []
    for value in node.inputs:
        inner = graph.sole_reader(value) and value.made_by("concatenate")
        is_along = inner and inner.params["dimension"] == node.params["dimension"]
        found += _operands(graph, inner) if is_along else [value]
    return found
