"""Reads a quantised layer: a convolution or a product of 8-bit integers, with int32 sums.

sums [- the same of the zero point] [-> float32 -> steps [-> the next layer's rounding]]
"""

import math
from typing import Any

import jax.numpy as jnp
from jax import lax

from jkernels._core import Axis, choice
from jkernels._ops.conv.integer import BYTES, IntegerConvolution, Quantiser
from jkernels._rewrite import constants, moves
from jkernels._rewrite.fusing import outputs
from jkernels._rewrite.graph import Graph, Node, Value
from jkernels._rewrite.layer import Layer
from jkernels._rewrite.raising import dense

MIN_PRODUCTS = 2**17  # of a matrix product. Below this, XLA gains more by fusing the neighbours.
MIN_ROWS = 8  # that repay packing the weights
_ONE_NUMBER = ((jnp.reshape, (1,)),)


def is_integer(node: Node) -> bool:
    return node.outputs[0].aval.dtype == jnp.int32


def read(graph: Graph, node: Node) -> Layer | str:
    if not graph.target.takes_networks:
        return "only the cpu kernels take integers"
    operands = [*map(_bytes, node.inputs)]
    types = [value.aval for value in (*node.inputs, *node.outputs)]
    if not all(own.aval.dtype in BYTES for own in operands) or types[2].weak_type:
        return "the kernels take only integers of 8 bits, with int32 sums"
    if not all(moves.is_plain(own) and own.size for own in types):
        return "the kernels take integers only with fixed sizes and no Explicit mesh axes"
    layer = (_of_product if node.name == "dot_general" else _of_convolution)(node, *operands)
    if isinstance(layer, str):
        return layer
    if (best := graph.target.best(problem := layer.problem(graph))).backend == "xla":
        return choice.why_not_a_kernel(problem)
    has_one_w = not layer.op.weight_axes
    layer = (has_one_w and _zero_point(graph, node, layer)) or layer
    converting = graph.sole_reader(layer.result)
    if not converting or converting.name != "convert_element_type":
        return layer
    if (z := converting.outputs[0]).aval.dtype != jnp.float32 or z.aval.weak_type:
        return layer
    layer = outputs.extended(graph, _giving(layer, z), best.configuration.kernel.fused_steps)
    return (has_one_w and _rounding(graph, layer)) or layer


def _bytes(value: Value) -> Value:
    """A program may widen them for `lax`."""
    widening = value.made_by("convert_element_type")
    is_exact = widening and value.aval.dtype in (jnp.int16, jnp.int32)
    return widening.inputs[0] if is_exact else value


def _giving(layer: Layer, result: Value, **changes: Any) -> Layer:
    dtype = result.aval.dtype
    op = layer.op.replace(result_dtype=dtype, **changes)
    return layer._replace(op=op, result=result, dtype=dtype)


def _with(layer: Layer, name: str, number: Value) -> Layer:
    return layer._replace(
        operands=(*layer.operands, (name, _ONE_NUMBER)), inputs=(*layer.inputs, number)
    )


def _of_convolution(node: Node, x: Value, w: Value) -> Layer | str:
    params, (y,) = node.params, node.outputs
    if params["batch_group_count"] > 1 or not 3 <= x.aval.ndim <= 5:
        return "the kernels take integers only with 1 to 3 spatial axes and no batch groups"
    (n, c, *of_x), (o, i, *of_w), (y_n, y_c, *of_y) = params["dimension_numbers"]
    steps = (params[key] for key in ("window_strides", "rhs_dilation", "padding", "lhs_dilation"))
    axes = tuple(
        Axis(x.shape[a], w.shape[b], int(stride), int(dilation), int(low), int(high), int(spread))
        for a, b, stride, dilation, (low, high), spread in zip(of_x, of_w, *steps, strict=True)
    )
    op = IntegerConvolution(
        axes, w.shape[i], w.shape[o] // params["feature_group_count"], w.aval.dtype
    )
    like = moves.reshaped_type(x.aval, tuple(x.shape[axis] for axis in (n, *of_x, c)))
    operands = ("x", ((jnp.transpose, (n, *of_x, c)),)), ("w", ((jnp.transpose, (*of_w, i, o)),))
    return Layer(op, like, operands, (x, w), y, (y_n, *of_y, y_c), y.aval.dtype)


def _of_product(node: Node, lhs: Value, rhs: Value) -> Layer | str:
    """rhs is the weights, unless only lhs is stored."""
    side = 0 if constants.is_stored(lhs) and not constants.is_stored(rhs) else 1
    if isinstance(layer := dense.as_pointwise(node, side), str):
        return layer
    own, (x, w) = layer.op, (lhs, rhs) if side else (rhs, lhs)
    if own.channels_first:
        return "the kernels take integers only if they sum x's last axes"
    rows = math.prod(layer.like.shape[own.weight_axes : -1])
    if rows < MIN_ROWS or rows * w.aval.size < MIN_PRODUCTS:
        return "it is small, so XLA gains more by fusing it"
    op = IntegerConvolution(
        own.axes, own.in_per_group, own.out_per_group, w.aval.dtype, weight_axes=own.weight_axes
    )
    of_x, (_, of_w) = layer.operands
    if own.weights_first:
        of_w = *of_w, (jnp.moveaxis, (own.weight_axes, own.weight_axes + 1), (-1, -2))
    like = layer.like.update(dtype=x.aval.dtype)
    return layer._replace(op=op, like=like, operands=(of_x, ("w", of_w)), inputs=(x, w))


def _zero_point(graph: Graph, node: Node, layer: Layer) -> Layer | None:
    """layer(x) - layer(one number everywhere)  =>  layer"""
    sums, x = layer.result, layer.inputs[0]
    taking = graph.sole_reader(sums)
    if not taking or taking.name != "sub" or taking.inputs[0] is not sums:
        return None
    other, side = taking.inputs[1].made_by(node.name), [*map(_bytes, node.inputs)].index(x)
    if (
        not other
        or other.params != node.params
        or other.inputs[1 - side] is not node.inputs[1 - side]
    ):
        return None
    number = other.inputs[side]
    is_alike = node.name == "dot_general" or number.shape == x.shape
    while number.aval.size > 1 and (spreading := number.made_by("broadcast_in_dim")):
        number = spreading.inputs[0]
    if not is_alike or number.aval.size > 1 or number.aval.dtype != x.aval.dtype:
        return None
    if taking.outputs[0].shape != sums.shape:
        return None
    return _with(_giving(layer, taking.outputs[0], has_zero_point=True), "zero_point", number)


def _rounding(graph: Graph, layer: Layer) -> Layer | None:
    """layer -> [/ scale] -> [+ zero point] -> round, within any bounds -> 8 bits  =>  layer"""
    z, divides = layer.result, True
    node = graph.sole_reader(z)
    for name, kinds in (("next_scale", ("div", "mul")), ("next_zero_point", ("add",))):
        if (number := outputs.other_operand(z, node, kinds)) and number.aval.size == 1:
            layer, divides = _with(layer, name, number), divides and node.name != "mul"
            node = graph.sole_reader(z := node.outputs[0])
    low, high, is_rounded = -math.inf, math.inf, False
    while node and node.name != "convert_element_type":
        if (
            node.name == "round"
            and node.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
        ):
            is_rounded = True
        elif (bounds := outputs.bounds(z, node)) and all(
            b % 1 == 0 or math.isinf(b) for b in bounds
        ):
            low, high = (min(max(own, bounds[0]), bounds[1]) for own in (low, high))
        else:
            return None
        node = graph.sole_reader(z := node.outputs[0])
    if not node or not is_rounded or (y := node.outputs[0]).aval.dtype not in BYTES:
        return None
    limits = jnp.iinfo(y.aval.dtype)
    least, most = (int(min(max(own, limits.min), limits.max)) for own in (low, high))
    return _giving(layer, y, quantiser=Quantiser(least, most, divides))
