"""Raises each spelling of a layer to an op, with the steps after it and with its backward pass."""

from collections.abc import Callable

from jkernels._rewrite.fusing import outputs
from jkernels._rewrite.graph import Graph, Node
from jkernels._rewrite.layer import Layer
from jkernels._rewrite.raising import attention, conv, dense, norm, pool, spellings
from jkernels._rewrite.raising.backward import BackwardPass

# It gives the layer at a node, or the reason that `explain` prints, or None if there is no layer.
Reader = Callable[[Graph, Node], Layer | str | None]

READERS: dict[str, Reader] = {
    "reduce_sum": norm.read,
    "conv_general_dilated": conv.read,
    "dot_general": lambda graph, node: attention.read(graph, node) or dense.read(graph, node),
    "reduce_window_max": pool.read,
    "reduce_window_sum": pool.read,
    "jkernels": outputs.of_op,
}


def raise_ops(graph: Graph) -> None:
    spellings.split_complex(graph)
    backward = BackwardPass(graph)
    # A normalisation comes first, since the layer before it could take some of its steps.
    for node in sorted(graph.in_order(), key=lambda node: node.name != "reduce_sum"):
        reader = READERS.get(node.name)
        if not reader or node not in graph.nodes or backward.pair(reader, node):
            continue
        if isinstance(layer := reader(graph, node), Layer):
            layer.install(graph)
    if any(node.op and node.op.name == "attention" for node in graph.nodes):
        graph.drop_idle(graph.nodes)  # `grad` leaves unread nodes that would keep the scores.
