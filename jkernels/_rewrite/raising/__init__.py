"""Raises each spelling of a layer to an op, with the steps after it and with its backward pass."""

from collections.abc import Callable

from jkernels._rewrite.fusing import outputs
from jkernels._rewrite.graph import Graph, Node
from jkernels._rewrite.layer import Layer
from jkernels._rewrite.raising import (
    attention,
    conv,
    dense,
    integer,
    norm,
    offsets,
    pool,
    resample,
    rounding,
    spellings,
)
from jkernels._rewrite.raising.backward import BackwardPass

# It gives the layer at a node, or the reason that `explain` prints, or None if there is no layer.
Reader = Callable[[Graph, Node], Layer | str | None]


def _convolution(graph: Graph, node: Node) -> Layer | str:
    return (integer if integer.is_integer(node) else conv).read(graph, node)


def _product(graph: Graph, node: Node) -> Layer | str | None:
    if integer.is_integer(node):
        return integer.read(graph, node)
    return (
        resample.of_products(graph, node) or attention.read(graph, node) or dense.read(graph, node)
    )


READERS: dict[str, Reader] = {
    "reduce_sum": norm.read,
    "conv_general_dilated": _convolution,
    "dot_general": _product,
    "reduce_window_max": pool.read,
    "reduce_window_sum": pool.read,
    "jkernels": outputs.of_op,
    **dict.fromkeys(offsets.FIRST_MOVES, resample.of_moves),
}
# The layer before a normalisation could take some of its steps, so that comes first. Moves come
# last, since their backward pass is found from that of the layer which reads them.
_TURNS = {"reduce_sum": -1} | dict.fromkeys(offsets.FIRST_MOVES, 1)


def raise_ops(graph: Graph) -> None:
    spellings.split_complex(graph)
    rounding.round_parts(graph)
    graph.drop_idle(node for node in graph.nodes if node.name == "slice")  # as `jnp.pad` leaves
    backward = BackwardPass(graph)
    for node in sorted(graph.in_order(), key=lambda node: _TURNS.get(node.name, 0)):
        reader = READERS.get(node.name)
        if not reader or node not in graph.nodes or backward.pair(reader, node):
            continue
        if isinstance(layer := reader(graph, node), Layer):
            layer.install(graph)
    if any(node.op and node.op.name == "attention" for node in graph.nodes):
        graph.drop_idle(graph.nodes)  # `grad` leaves unread nodes that would keep the scores.
