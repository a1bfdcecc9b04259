"""Prepares the weights, scales and biases that are constants, so that no call has to."""

import jax
import numpy as np

from jkernels._core import sum_dtype
from jkernels._ops.conv.passes import Forward
from jkernels._rewrite import constants, layer
from jkernels._rewrite.graph import Graph, Node, Value


def pack_weights(graph: Graph) -> None:
    """constant w -> layer  =>  the kernel's panels -> layer"""
    for node in [*graph.nodes] if graph.target.is_staged else ():
        if node.op and node in graph.nodes:
            op, operands = _packed(graph, node) or (node.op, node.operands)
            rows = (name for name, kind in op.epilogue.operands.items() if kind != "residual")
            operands |= {name: _folded(operands[name]) for name in rows}
            if operands != node.operands:
                found = layer.bind(graph, node, op, node.params["results"], operands)
                graph.replace(node.outputs, found)


def _packed(graph: Graph, node: Node) -> tuple[Forward, dict[str, Value]] | None:
    op, operands, target = node.op, node.operands, graph.target
    if not isinstance(op, Forward) or "w" not in operands or not target.takes_networks:
        return None
    if op.weight_axes or (w := constants.array(operands.pop("w"))) is None:
        return None
    problem = target.problem(op, "x", operands["x"].aval).replace(has_constant_weights=True)
    configuration = target.best(problem).configuration
    if not (panel := configuration.kernel.panel(problem, configuration)):
        return None
    op, panels = op.prepared(w, panel)
    return op, operands | {"panels": _constant(panels)}


def _folded(row: Value) -> Value:
    """In the type of sums. `checkify` must see where a number that is not finite came from."""
    if not row.producer or (array := constants.array(row)) is None:
        return row
    array = array.astype(sum_dtype(array.dtype))
    return _constant(array) if np.isfinite(array).all() else row


def _constant(array: np.ndarray) -> Value:
    return Value(jax.core.ShapedArray(array.shape, array.dtype), known=array)
