"""Makes the steps after a layer part of its epilogue, as far as its kernel fuses them.

A rule looks at what reads a layer's result, z, and returns the layer with one more step, or None.
Nothing else may read a value that a rule passes.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp

from jkernels._core import Epilogue, sum_dtype
from jkernels._core.epilogue import Clamp
from jkernels._rewrite import constants, layer, moves
from jkernels._rewrite.fusing import activations
from jkernels._rewrite.graph import Graph, Node, Value
from jkernels._rewrite.layer import Layer, Move

_BY_CHANNEL = {"add": "bias", "sub": "bias", "mul": "scale", "div": "divisor"}


def fuse_outputs(graph: Graph) -> None:
    """For the steps that were apart from their layers until the layout changed."""
    for node in graph.in_order():
        if node in graph.nodes and (longer := of_op(graph, node)):
            longer.install(graph)


def of_op(graph: Graph, node: Node) -> Layer | None:
    """A call to an op, if its kernel can fuse more steps."""
    own = layer.of_op(node)
    if not own or not own.op.has_epilogue or extended(graph, own, None) is own:
        return None
    if (best := graph.target.best(own.problem(graph))).backend == "xla":
        return None
    longer = extended(graph, own, best.configuration.kernel.fused_steps)
    return None if longer is own else longer


def extended(graph: Graph, layer: Layer, fused_steps: Callable[[Epilogue], int] | None) -> Layer:
    """With all the steps that a kernel fuses. They may be wider, if they end in its type."""
    best = layer
    while longer := next(filter(None, (rule(graph, layer) for rule in RULES)), None):
        layer, steps = longer, longer.op.epilogue
        if fused_steps and fused_steps(steps) < len(steps.steps):
            break
        is_rounded, was_rounded = (own.result.aval.dtype == own.dtype for own in (layer, best))
        if is_rounded and (steps != best.op.epilogue or not was_rounded):
            best = layer
    return best


def _activation(graph: Graph, layer: Layer) -> Layer | None:
    """layer -> relu, gelu, ...  =>  layer"""
    found = activations.following(graph, layer.result)
    return _then(layer, *found) if found else None


def _by_channel(graph: Graph, layer: Layer) -> Layer | None:
    """layer -> + - * / a number for each channel  =>  layer"""
    node, steps = graph.sole_reader(layer.result), layer.op.epilogue.steps
    if not (found := channel_operand(layer, node)):
        return None
    (operand, own), kind = found, _BY_CHANNEL[node.name]
    is_narrow = layer.result.aval.dtype.itemsize == 2
    if kind == "bias" and steps and steps[-1].kind == "bias" and is_narrow:
        return None  # The sum with one 16-bit bias is rounded before the next is added.
    if node.name in ("sub", "div"):
        own.append((jnp.negative if node.name == "sub" else _checked,))
    return _then(layer, kind, node.outputs[0], (operand, own))


def _embedding(graph: Graph, layer: Layer) -> Layer | None:
    """layer -> + a number for each image and channel  =>  layer"""
    z, op, y = layer.result, layer.op, layer.y_shape
    other = other_operand(z, node := graph.sole_reader(z), ["add"])
    if (
        not other
        or not graph.target.takes_networks
        or not moves.is_plain(z.aval)
        or not other.shape
    ):
        return None
    own = op.layout("y")
    varies = [axis < -len(own.sizes) or axis == own.channel_axis for axis in range(-len(y), 0)]
    runs = _runs([z.shape[i] for i in layer.order], [other.shape[i] != 1 for i in layer.order])
    if runs != _runs(y, varies) or z.aval.dtype != layer.dtype:
        return None
    shape = tuple(size if is_varying else 1 for size, is_varying in zip(y, varies, strict=True))
    way: list[Move] = [(jnp.transpose, layer.order), (jnp.reshape, shape)]
    return _then(layer, "embedding", node.outputs[0], (other, way))


def _residual(graph: Graph, layer: Layer) -> Layer | None:
    """layer -> + an array like its result  =>  layer"""
    z = layer.result
    other = other_operand(z, node := graph.sole_reader(z), ["add"])
    if not other or (other.shape, other.aval.dtype) != (z.shape, layer.dtype):
        return None
    is_free = z.shape == layer.y_shape or not z.aval.sharding.mesh.explicit_axes
    if not is_free or not moves.is_in_order(z.shape, layer.order):
        return None
    return _then(layer, "residual", node.outputs[0], (other, [(jnp.reshape, layer.y_shape)]))


def _clamp(graph: Graph, layer: Layer) -> Layer | None:
    """layer -> clamp, max or min with constant bounds  =>  layer"""
    if not (found := bounds(layer.result, node := graph.sole_reader(layer.result))):
        return None
    return _then(layer, Clamp(*found, splits_ties=node.name != "clamp"), node.outputs[0])


def bounds(z: Value, node: Node | None) -> tuple[float, float] | None:
    """If the node holds z between two constants."""
    if node and node.name == "clamp" and node.inputs[1] is z:
        low, high = map(constants.number, node.inputs[::2])
    elif node and (other := other_operand(z, node, ["max", "min"])):
        bound = constants.number(other)
        low, high = (bound, math.inf) if node.name == "max" else (-math.inf, bound)
    else:
        return None
    return None if low is None or high is None or not low < high else (low, high)


def _conversion(graph: Graph, layer: Layer) -> Layer | None:
    """layer -> to its own type, or that of its sums  =>  layer"""
    node = graph.sole_reader(layer.result)
    if not node or node.name != "convert_element_type":
        return None
    (result,), op = node.outputs, layer.op
    if result.aval.dtype not in (layer.dtype, sum_dtype(layer.dtype)) or result.aval.weak_type:
        return None
    if result.aval.dtype.itemsize < layer.result.aval.dtype.itemsize:
        op = op.replace(epilogue=op.epilogue.cast_to(layer.dtype))
    return layer._replace(op=op, result=result)


def _move(graph: Graph, layer: Layer) -> Layer | None:
    """layer -> reshape or transpose -> steps  =>  layer -> reshape or transpose"""
    node = graph.sole_reader(layer.result)
    if node and node.name == "transpose":
        order = tuple(map(node.params["permutation"].index, layer.order))
    elif moves.is_reshape(node) and moves.is_in_order(layer.result.shape, layer.order):
        order = tuple(range(node.outputs[0].aval.ndim))
    else:
        return None
    return layer._replace(result=node.outputs[0], order=order)


RULES: list[Callable[[Graph, Layer], Layer | None]] = [
    _activation,
    _by_channel,
    _residual,
    _embedding,
    _clamp,
    _conversion,
    _move,
]


def channel_operand(layer: Layer, node: Node | None) -> tuple[Value, list[Move]] | None:
    """If the node is arithmetic on z with a number for each channel: that, and its way to a row."""
    z, op, y = layer.result, layer.op, layer.y_shape
    if not (operand := other_operand(z, node, _BY_CHANNEL)):
        return None
    sizes = operand.shape or (1,) * z.aval.ndim
    runs = _runs([z.shape[i] for i in layer.order], [sizes[i] != 1 for i in layer.order])
    axes = [*range(op.weight_axes), len(y) + op.layout("y").channel_axis]
    for varying in ([], axes[-1:], axes):
        if runs == _runs(y, [axis in varying for axis in range(len(y))]):
            shape = tuple(y[axis] if axis in varying else 1 for axis in axes)
            in_order = [(jnp.transpose, layer.order)] if operand.shape else []
            row = (jnp.squeeze,), (jnp.reshape, shape)  # Squeezing first keeps its sharding.
            return operand, [*in_order, *row, (jnp.broadcast_to, tuple(y[axis] for axis in axes))]
    return None


def _runs(shape: Sequence[int], varies: Sequence[bool]) -> list[tuple[int, int]]:
    """The stride and the length of each run of axes that vary. No reshape changes them."""
    runs, stride = list[tuple[int, int]](), 1
    for size, is_varying in zip(reversed(shape), reversed(varies), strict=True):
        if is_varying and size != 1:
            is_adjacent = runs and math.prod(runs[-1]) == stride
            step, length = runs.pop() if is_adjacent else (stride, 1)
            runs.append((step, length * size))
        stride *= size
    return runs


def _checked(divisor: Any) -> Any:
    jnp.divide(1, divisor)  # `checkify` must see a division by zero. XLA drops this one.
    return divisor


def _then(layer: Layer, step: Any, result: Value, operand: Any = None) -> Layer:
    """`operand` is the step's value, and the moves that make it what the op takes."""
    epilogue = layer.op.epilogue.then(step)
    layer = layer._replace(op=layer.op.replace(epilogue=epilogue), result=result)
    if not operand:
        return layer
    named = [*epilogue.operands][-1], tuple(operand[1])
    return layer._replace(operands=(*layer.operands, named), inputs=(*layer.inputs, operand[0]))


def other_operand(z: Value, node: Node | None, names: Iterable[str]) -> Value | None:
    """If the node is one of these, of z and something else, and keeps z's shape and type."""
    if not node or node.name not in names:
        return None
    others, result = [value for value in node.inputs if value is not z], node.outputs[0].aval
    if len(others) != 1 or (node.name in ("sub", "div") and node.inputs[0] is not z):
        return None
    is_alike = result.shape == z.shape and result.dtype == others[0].aval.dtype == z.aval.dtype
    return others[0] if is_alike else None
