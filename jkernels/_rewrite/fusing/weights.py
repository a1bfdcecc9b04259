"""Spares each call the work on its weights: transposing, casting, and packing known ones."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from jkernels._core import sum_dtype
from jkernels._ops.conv.op import Convolution
from jkernels._ops.conv.passes import Forward
from jkernels._rewrite import constants, layer, moves
from jkernels._rewrite.graph import Graph, Node, Value, constant


def read_weights_as_stored(graph: Graph) -> None:
    """w -> transpose -> layer  =>  w -> a layer that takes its weights in that order"""
    for node in [*graph.nodes] if graph.target.takes_networks else ():
        op = node.op
        if not isinstance(op, Convolution) or op.channels_first or node not in graph.nodes:
            continue
        operands, results = node.operands, node.params["results"]
        if "w" not in operands or "tw" in operands:
            continue
        first, last = (op.weight_axes, op.weight_axes + 1), (-1, -2)
        there, back = ((first, last), (last, first))[:: 1 if op.weights_first else -1]
        if not (found := _stored(operands["w"], there)):
            continue
        (operands["w"],) = graph.splice(node, jnp.reshape, *found)
        op = op.replace(weights_first=not op.weights_first)
        new = dict(zip(results, layer.bind(graph, node, op, results, operands), strict=True))
        if "dw" in new:  # XLA cancels this with the transposition that follows it.
            (new["dw"],) = graph.splice(node, jnp.moveaxis, new["dw"], *back)
        graph.replace(node.outputs, [*new.values()])


def multiply_as_stored(graph: Graph) -> None:
    """x @ w.T  =>  a product that sums w's last axis; and for one row of x, w @ that row

    These are the products that are left to XLA, which would transpose w at each call.
    """
    for node in [*graph.nodes] if graph.target.takes_networks else ():
        if node.name != "dot_general" or node not in graph.nodes:
            continue
        (x, w), (y,), params = node.inputs, node.outputs, node.params
        (of_x, of_w), batch = params["dimension_numbers"]
        is_plain = all(moves.is_plain_float(value.aval) for value in (x, w, y))
        if any(batch) or w.aval.ndim != 2 or len(of_w) != 1 or not is_plain or params["precision"]:
            continue
        if transposing := of_w[0] == 0 and w.made_by("transpose"):
            (w,), of_w = transposing.inputs, transposing.params["permutation"][:1]
        if of_w[0] == 1 and x.aval.size == w.shape[1] and x.aval.dtype == w.aval.dtype:
            inputs, numbers = [w, *graph.splice(node, jnp.ravel, x)], (((1,), (0,)), batch)
            flat = moves.reshaped_type(y.aval, w.shape[:1])
            found = graph.copy(node, inputs, [flat], dimension_numbers=numbers)
            graph.replace([y], graph.splice(node, jnp.reshape, *found, y.shape))
        elif transposing:
            numbers = (of_x, of_w), batch
            graph.replace([y], graph.copy(node, [x, w], [y.aval], dimension_numbers=numbers))


def _stored(w: Value, axes: tuple) -> tuple[Value, tuple[int, ...]] | None:
    """What w was transposed from, if moving these axes undoes that; and the shape then."""
    nodes, source = [], w
    while (node := source.producer) and (node.name == "transpose" or moves.is_reshape(node)):
        nodes.append(node)
        source = node.inputs[0]
    if all(map(moves.is_reshape, nodes)) or not moves.is_plain_float(source.aval):
        return None
    view = array = np.empty(source.shape, bool)  # NumPy's strides follow the moves.
    for node in reversed(nodes):
        view = view.transpose(node.params.get("permutation", range(view.ndim)))
        view = view.reshape(node.outputs[0].shape)
    view = np.moveaxis(view, *axes)
    return (source, view.shape) if view.flags.c_contiguous and view.base is array else None


def pack_weights(graph: Graph) -> None:
    """constant w -> layer  =>  the kernel's panels -> layer"""
    for node in [*graph.nodes] if graph.target.is_staged else ():
        if node.op and node in graph.nodes:
            op, operands = _packed(graph, node) or (node.op, node.operands)
            rows = (name for name in op.epilogue.operands if not op.layout(name).batched)
            operands |= {name: folded(graph, operands[name]) for name in rows}
            if operands != node.operands:
                found = layer.bind(graph, node, op, node.params["results"], operands)
                graph.replace(node.outputs, found)


def _packed(graph: Graph, node: Node) -> tuple[Forward, dict[str, Value]] | None:
    op, operands, target = node.op, node.operands, graph.target
    if not isinstance(op, Forward) or not {"x", "w"} <= {*operands} or not target.takes_networks:
        return None
    if op.weight_axes or not constants.is_known(w := operands.pop("w")):
        return None
    problem = target.problem(op, "x", operands["x"].aval).replace(has_constant_weights=True)
    configuration = target.best(problem).configuration
    if not (panel := configuration.kernel.panel(problem, configuration)):
        return None
    is_paired = configuration.kernel.pairs_weights(problem, configuration)
    pack = functools.partial(op.packed_weights, panel=panel, is_paired=is_paired)
    if graph.target.has_steady_state:
        panels = _derived(graph, w, pack)
    else:
        panels = constant(constants.shared(pack(constants.array(w))))
    op = op.replace(panel=panel, is_paired=is_paired, weights_first=False)
    return op, operands | {"panels": panels}


def round_weights_as_packed(graph: Graph) -> None:
    """float32 w -> cast to bfloat16 -> layer  =>  w -> a layer that rounds its weights"""
    for node in [*graph.nodes] if graph.target.takes_networks else ():
        op = node.op
        if not isinstance(op, Forward) or op.is_w_first or node not in graph.nodes:
            continue
        if "w" not in node.operands:
            continue
        *_, w = chain = moves.reshaped_from(node.operands["w"])
        if not all(map(graph.sole_reader, chain)) or not (
            cast := w.made_by("convert_element_type")
        ):
            continue
        (wide,) = cast.inputs
        if (wide.aval.dtype, w.aval.dtype) != (jnp.float32, jnp.bfloat16):
            continue
        if moves.is_plain_float(wide.aval) and not constants.is_known(wide):
            (own,) = graph.splice(node, jnp.reshape, wide, node.operands["w"].shape)
            op, operands = op.replace(rounds_weights=True), node.operands | {"w": own}
            graph.replace(
                node.outputs, layer.bind(graph, node, op, node.params["results"], operands)
            )


def folded(graph: Graph, row: Value) -> Value:
    """In the type of sums. `checkify` must see where a number that is not finite came from."""
    if not row.producer or not constants.is_known(row):
        return row
    widen = functools.partial(np.array, dtype=sum_dtype(row.aval.dtype), order="C")
    if graph.target.has_steady_state:
        return _derived(graph, row, widen)
    array = widen(constants.array(row))
    return constant(array) if np.isfinite(array).all() else row


def _derived(graph: Graph, source: Value, convert: Callable[[np.ndarray], np.ndarray]) -> Value:
    like = convert(np.zeros(source.shape, source.aval.dtype))
    return graph.add_input(like, constants.Derived(source, convert))
