"""Joins layers into blocks, where a kernel runs several faster than one by one.

layer -> layer [-> layer] [-> its sum over the pixels]  =>  block
x * a gate for each image and channel -> layer          =>  block
"""

from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp

from jkernels._core import choice
from jkernels._ops.block import Block
from jkernels._ops.conv.passes import Forward
from jkernels._rewrite import layer, moves
from jkernels._rewrite.graph import Graph, Node, Value

_MAX_LAYERS = 3


class _Option(NamedTuple):
    layers: list[Node]
    x: Value
    gate: Value | None = None
    sums: Value | None = None


def form_blocks(graph: Graph) -> None:
    """The earliest and then the longest block wins."""
    for node in graph.in_order() if graph.target.takes_networks else ():
        for option in _options(graph, node) if node in graph.nodes and _can_join(node) else ():
            if _join(graph, option):
                break


def _can_join(node: Node) -> bool:
    if not isinstance(op := node.op, Forward) or not layer.of_op(node) or op.x_first:
        return False
    x = node.operands["x"].aval
    return moves.is_plain_float(x) and x.ndim == op.rank + 2 and op.implementation in (None, "cpu")


def _options(graph: Graph, node: Node) -> Iterator[_Option]:
    chain, x = [node], node.operands["x"]
    if _is_only_x_of(graph, x, node) and (product := x.made_by("mul")):
        source, gate = sorted(product.inputs, key=lambda value: -value.aval.size)
        is_gate = gate.shape == (x.shape[0], *[1] * node.op.rank, x.shape[-1]) != x.shape
        if is_gate and source.aval == x.aval and gate.aval.dtype == x.aval.dtype:
            yield _Option(chain, source, gate)
    while len(chain) < _MAX_LAYERS and (later := graph.sole_reader(y := chain[-1].outputs[0])):
        if (
            not (_can_join(later) and _is_only_x_of(graph, y, later))
            or later.op.rank != node.op.rank
        ):
            break
        chain = [*chain, later]
    for count in range(len(chain), 1, -1):
        for user in chain[count - 1].outputs[0].users:
            if user.name == "reduce_sum" and sorted(user.params["axes"]) == _pixels(node):
                yield _Option(chain[:count], x, sums=user.outputs[0])
        yield _Option(chain[:count], x)


def _pixels(node: Node) -> list[int]:
    return [*range(1, 1 + node.op.rank)]


def _is_only_x_of(graph: Graph, value: Value, node: Node) -> bool:
    uses = [name for name, operand in node.operands.items() if operand is value]
    return graph.sole_reader(value) is node and uses == ["x"]


def _join(graph: Graph, option: _Option) -> bool:
    nodes, x, gate, sums = option
    ops, last = tuple(node.op for node in nodes), nodes[-1]
    groups = tuple(node.op.groups("x", node.operands["x"].shape) for node in nodes)
    casts = any(op.epilogue.has_cast for op in ops[:-1])
    op = Block(ops, groups, bool(gate), casts, checks_nan=ops[0].checks_nan)
    results = ("y", "sums") if sums else ("y",)
    if choice.choose(graph.target.problem(op, "x", x.aval, results)).backend == "xla":
        return False
    operands = {"x": x}
    for index, node in enumerate(nodes):
        operands |= {f"{index}.{name}": own for name, own in node.operands.items() if name != "x"}
    if gate:
        (operands["gate"],) = graph.splice(last, jnp.reshape, gate, (x.shape[0], -1))
    found = layer.bind(graph, last, op, results, operands)
    graph.replace([*last.outputs, *([sums] if sums else [])], found)
    return True
