"""Has a layer read its x from the arrays that x is made of, so that x is never stored.

    [shuffle] -> [slice] -> [resampling] -> concatenate -> steps -> layer  =>  layer
    ... -> steps -> resampling -> layer                                    =>  layer

A value is passed only if that makes it needless: all that reads it must be such a layer.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jkernels._core import Epilogue
from jkernels._core.source import STEP_PREFIX
from jkernels._ops.resample import Resample
from jkernels._ops.source import Concatenation, Part
from jkernels._rewrite import layer, moves
from jkernels._rewrite.fusing import weights
from jkernels._rewrite.fusing.pieces import Piece, Pieces
from jkernels._rewrite.fusing.prologue import Reading, with_steps
from jkernels._rewrite.graph import Graph, Node, Value


def fuse_inputs(graph: Graph) -> None:
    nodes = graph.in_order() if graph.target.takes_networks else []
    readers = [node for node in nodes if _can_read(graph, node)]
    readings = {node: _reading(graph, node) for node in readers}
    needless = _needless(graph, nodes, readings)
    for node, reading in reversed(readings.items()):
        if node not in graph.nodes:
            continue
        if reading.steps and reading.steps.result not in needless:
            reading = Reading(node.operands["x"])
        pieces = Pieces(needless.__contains__, () if reading.axes else _pixels(node))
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


def _reading(graph: Graph, node: Node) -> Reading:
    """A normalisation reads x too often to repeat any steps."""
    x = node.operands["x"]
    return with_steps(graph, x, _pixels(node)) if node.op.name == "convolution" else Reading(x)


def _needless(graph: Graph, nodes: list[Node], readings: dict[Node, Reading]) -> set[Value]:
    """The values that only the readers need, as their x or on the way to it."""
    steps = [own.steps for own in readings.values() if own.steps]
    ends = {node: own.result for own in steps for node in graph.between(own.inputs, [own.result])}
    found = set[Value]()

    def passes_on(node: Node, value: Value) -> bool:
        if node in readings:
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


def _fuse(graph: Graph, node: Node, reading: Reading, pieces: list[Piece]) -> None:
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
