"""Reads resizing, and padding with an array's own pixels, as a resampling.

Padding, `repeat` and nearest resizing only move pixels, which offsets.py follows. Any other
resizing multiplies each axis by a matrix that is mostly zeros.
"""

import math
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np

from jkernels._ops.resample import Resample, Sampling
from jkernels._rewrite import moves, nested, tables
from jkernels._rewrite.graph import Graph, Node, Value
from jkernels._rewrite.layer import Layer, Order
from jkernels._rewrite.raising import offsets

MAX_TAPS = 64  # in a row of a matrix, on average. With more, a dense product is as fast.
_ON_THE_WAY = (
    "reshape",
    "broadcast_in_dim",
    "transpose",
    "concatenate",
    "convert_element_type",
    "pad",
)


def of_moves(graph: Graph, node: Node) -> Layer | None:
    """`node` is an early one. XLA fuses moves well, unless they gather or a layer follows."""
    x = node.inputs[0]
    if not graph.target.takes_networks or not _is_image(x) or not _may_grow(node):
        return None
    followed = offsets.spread(graph, x)
    for y in reversed(followed):
        is_read = any(not {*reader.outputs} & followed.keys() for reader in graph.readers(y))
        if (
            not is_read
            or y.aval.size <= x.aval.size
            or not (found := offsets.indices(x, followed[y]))
        ):
            continue
        nodes = graph.between([x], [y])
        if node in nodes and (_leads_to_a_layer(y) or any(own.name == "gather" for own in nodes)):
            axes = dict(enumerate(map(Sampling.taking, x.shape, found)))
            axes = {axis: own for axis, own in axes.items() if not own.is_identity}
            return _layer(graph, x, axes, y, tuple(range(x.aval.ndim)), is_dense=False)
    return None


def of_products(graph: Graph, node: Node) -> Layer | None:
    """`node` is the first product."""
    sides = (x for x in node.inputs if graph.target.takes_networks and _is_image(x))
    if not (x := next((own for own in sides if _product(graph, node, own)), None)):
        return None
    y, axes = x, dict[int, Sampling]()
    labels = [*range(x.aval.ndim)]  # for each of y's axes, that of x
    if transposing := x.made_by("transpose"):  # as in a gradient
        (x,), labels = transposing.inputs, [*transposing.params["permutation"]]
    while node:
        if node.name == "transpose":
            labels = [labels[axis] for axis in node.params["permutation"]]
        elif (found := _product(graph, node, y)) and labels[found[0]] not in axes:
            label = labels.pop(found[0])
            axes[label] = found[1]
            labels.insert(len(labels) if node.inputs[0] is y else 0, label)
        else:
            break
        node = graph.sole_reader(y := node.outputs[0])
    return _layer(graph, x, axes, y, tuple(np.argsort(labels).tolist()), is_dense=True)


def _is_image(x: Value) -> bool:
    return moves.is_plain_float(x.aval) and not x.aval.weak_type and x.aval.ndim > 1


def _may_grow(node: Node) -> bool:
    """A quick test, which most broadcasts and concatenations fail."""
    if node.name == "broadcast_in_dim":
        return any(user.name in offsets.MOVES for user in node.outputs[0].users)
    return node.name != "concatenate" or node.inputs.count(node.inputs[0]) > 1


def _leads_to_a_layer(value: Value, depth: int = 4) -> bool:
    onward = (user.outputs[0] for user in value.users if depth and user.name in _ON_THE_WAY)
    is_read = any(user.name in nested.LAYERS and user.name != "dot_general" for user in value.users)
    return is_read or any(_leads_to_a_layer(own, depth - 1) for own in onward)


def _product(graph: Graph, node: Node, x: Value) -> tuple[int, Sampling] | None:
    """If the node multiplies one axis of x by a sparse formula: that axis and that matrix."""
    if node.name != "dot_general" or not isinstance(node.params["precision"], tuple | None):
        return None
    side, (summed, batch) = node.inputs.index(x), node.params["dimension_numbers"]
    other, dtypes = node.inputs[1 - side], {v.aval.dtype for v in (*node.inputs, *node.outputs)}
    if any(batch) or len(summed[0]) != 1 or other.aval.ndim != 2 or len(dtypes) > 1:
        return None
    is_plain = moves.is_plain_float(other.aval) and x.aval.dtype.itemsize <= 4
    if not is_plain or (matrix := tables.of(graph, other, is_formula=True)) is None:
        return None
    matrix = matrix if summed[1 - side][0] else matrix.T
    outputs, inputs = np.nonzero(matrix)
    if not np.isfinite(matrix).all() or len(outputs) > MAX_TAPS * min(matrix.shape):
        return None
    out_size, size = matrix.shape
    return summed[side][0], Sampling.of(size, out_size, outputs, inputs, matrix[outputs, inputs])


def _layer(
    graph: Graph, x: Value, axes: Mapping[int, Sampling], y: Value, order: Order, is_dense: bool
) -> Layer | None:
    """If its last axis is resampled, it is channels-first."""
    first, is_first = min(axes), x.aval.ndim - 1 in axes
    spatial = range(first, x.aval.ndim - (not is_first))
    if len(spatial) > 3:
        return None
    own = tuple(axes.get(axis) or Sampling.taking(x.shape[axis]) for axis in spatial)
    dense = tuple(sorted(axis - first for axis in axes if is_dense))
    op = Resample(own, is_first, dense, checks_nan=is_dense)
    image = op.own_shape("x", (1, *x.shape)[first if is_first else -1])
    shape = x.aval.size // math.prod(image), *image
    operands = (("x", ((jnp.reshape, shape),)),)
    layer = Layer(op, moves.reshaped_type(x.aval, shape), operands, (x,), y, order, y.aval.dtype)
    return None if graph.target.best(layer.problem(graph)).backend == "xla" else layer
