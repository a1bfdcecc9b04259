"""Reads a `dot_general` as a pointwise layer: `Dense`, `Linear`, or an `einsum` like them.

Either operand may be the weights. The batch axes that `vmap` of those makes are a weight batch.
"""

import math
from typing import Any

import jax.numpy as jnp

from jkernels._core import Axis, choice
from jkernels._ops.conv.passes import Forward
from jkernels._rewrite import constants, moves
from jkernels._rewrite.fusing import outputs
from jkernels._rewrite.graph import Graph, Node
from jkernels._rewrite.layer import Layer

MIN_PRODUCTS = 2**19  # Below this, XLA gains more by fusing the neighbours.
MIN_SIZE = 8  # of the inputs, the outputs, and the rows for which weights are packed at each call
MIN_ROWS_TO_TRANSPOSE = 256  # weights that are in neither order


def read(graph: Graph, node: Node) -> Layer | str:
    types = [value.aval for value in (*node.inputs, *node.outputs)]
    if not graph.target.takes_networks:
        return "only the cpu kernels take matrix products"
    if not all(moves.is_plain_float(t) and t.dtype == types[0].dtype for t in types):
        return "the kernels take floats of one type, with fixed sizes and no Explicit mesh axes"
    if not isinstance(node.params["precision"], tuple | None) or types[2].weak_type:
        return "its precision names an algorithm, or its result is weakly typed"
    (summed, _), (batch, _) = node.params["dimension_numbers"]
    if types[2].size * math.prod(types[0].shape[axis] for axis in summed) < MIN_PRODUCTS:
        return "it is small, so XLA gains more by fusing it"
    sides = [side for side in (1, 0) if constants.is_stored(node.inputs[side])]
    if not sides and (batch or types[1].ndim != 2 or [*summed] != [types[0].ndim - 1]):
        return "both operands are computed, and it is no part of an attention that a kernel takes"
    sides.sort(key=lambda side: not constants.is_known(node.inputs[side]))
    found = [_with_weights(graph, node, side) for side in sides or [1]]
    layers = [layer for layer in found if isinstance(layer, Layer)]
    return max(layers, key=lambda layer: len(layer.operands)) if layers else found[0]


def _with_weights(graph: Graph, node: Node, side: int) -> Layer | str:
    if isinstance(layer := as_pointwise(node, side), str):
        return layer
    problem = layer.problem(graph)
    if (best := graph.target.best(problem)).backend == "xla":
        return choice.why_not_a_kernel(problem)
    layer = outputs.extended(graph, layer, best.configuration.kernel.fused_steps)
    if problem.has_constant_weights and problem.weight_batch == 1:
        return layer
    if node.is_backward:
        return "it is the gradient of a product that XLA runs"
    if not layer.op.epilogue:
        return "with no step to fuse, XLA is as fast unless the weights are constants"
    rows = math.prod(problem.shape("x")[1:]) // layer.op.in_per_group
    (_, order), _ = dict(layer.operands)["w"]
    is_in_order = moves.is_in_order(layer.inputs[1].shape, order)
    if rows < (MIN_SIZE if is_in_order else MIN_ROWS_TO_TRANSPOSE):
        return "for so few rows, XLA is as fast unless the weights are constants"
    return layer


def as_pointwise(node: Node, side: int) -> Layer | str:
    """`side` is that of the weights. x is [weight batch, before, summed, after]."""
    x, w, (y,) = node.inputs[1 - side], node.inputs[side], node.outputs
    summed, batch = node.params["dimension_numbers"]
    pairs = sorted(zip(summed[1 - side], summed[side], strict=True))
    of_x, of_w = [axis for axis, _ in pairs], [axis for _, axis in pairs]
    count, first = len(batch[0]), min(of_x, default=0)
    if [*batch[1 - side]] != [*range(count)] or of_x != [*range(first, first + len(of_x))]:
        return "the axes that it sums, or those that it maps, lie apart"
    free = [axis for axis in range(w.aval.ndim) if axis not in (*batch[side], *of_w)]
    inputs, columns = (math.prod(w.shape[axis] for axis in axes) for axes in (of_w, free))
    if min(inputs, columns) < MIN_SIZE:
        return f"it has under {MIN_SIZE} inputs or outputs"

    before, after = x.shape[count:first], x.shape[first + len(of_x) :]
    is_first = math.prod(after) > 1
    pixels = (after if is_first else before[1:] or before)[-3:] or (1,)
    if is_first and len(after) > 3:
        pixels = (math.prod(after),)
    in_out, out_in = (*batch[side], *of_w, *free), (*batch[side], *free, *of_w)
    is_out_in = moves.is_in_order(w.shape, out_in)
    options: Any = {"channels_first": is_first, "weights_first": is_out_in and not is_first}
    options |= {"weight_axes": count, "weight_dtype": w.aval.dtype, "may_round": True}
    op = Forward(tuple(Axis(size, 1) for size in pixels), inputs, columns, **options)
    op = op.replace(precision=node.params["precision"], checks_nan=True)

    images = x.aval.size // math.prod((*x.shape[:count], *op.own_shape("x", 1)))
    shape = *x.shape[:count], images, *op.own_shape("x", 1)
    like = moves.reshaped_type(x.aval, shape)
    order = out_in if op.is_w_first else in_out
    of_weights = (jnp.transpose, order), (jnp.reshape, op.shape("w", "x", shape))
    operands = ("x", ((jnp.reshape, shape),)), ("w", of_weights)

    # The result has the batch axes, then the other axes of lhs, and then those of rhs.
    rest = [*range(count, y.aval.ndim)]
    cut = len(rest) - len(free) if side else len(free)
    of_rows, of_columns = (rest[:cut], rest[cut:]) if side else (rest[cut:], rest[:cut])
    in_y = *range(count), *of_rows[: len(before)], *of_columns, *of_rows[len(before) :]
    return Layer(op, like, operands, (x, w), y, in_y, y.aval.dtype)
