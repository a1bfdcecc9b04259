"""Rounds the parts of a concatenation to 8 bits before they are joined, and not after.

    concatenate -> steps with single numbers -> 8 bits  =>  the same for each part -> concatenate

A quarter as much is then copied, and a layer that makes a part may round it itself.
"""

from jkernels._ops.conv.integer import BYTES
from jkernels._rewrite import moves
from jkernels._rewrite.graph import Graph, Node, Value

_STEPS = ("add", "mul", "div", "round", "max", "min", "clamp", "convert_element_type")


def round_parts(graph: Graph) -> None:
    for node in reversed(graph.in_order()) if graph.target.takes_networks else ():
        if node.name == "concatenate" and (steps := _to_bytes(graph, node.outputs[0])):
            parts = [_through(graph, steps, node.outputs[0], part) for part in node.inputs]
            (result,) = steps[-1].outputs
            graph.replace([result], graph.copy(node, parts, [result.aval]))


def _to_bytes(graph: Graph, value: Value) -> list[Node]:
    steps = list[Node]()
    while value.aval.dtype not in BYTES:
        node = graph.sole_reader(value)
        if not node or node.name not in _STEPS or not moves.is_plain(value.aval):
            return []
        if any(other is not value and other.aval.size != 1 for other in node.inputs):
            return []
        steps.append(node)
        (value,) = node.outputs
    return steps


def _through(graph: Graph, steps: list[Node], whole: Value, part: Value) -> Value:
    for node in steps:
        inputs = [part if value is whole else value for value in node.inputs]
        (whole,) = node.outputs
        (part,) = graph.copy(node, inputs, [moves.reshaped_type(whole.aval, part.shape)])
    return part
