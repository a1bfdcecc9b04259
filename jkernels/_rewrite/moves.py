"""Operations that only move numbers about."""

from collections.abc import Iterable
from typing import Any

import jax

from jkernels._ops.operands import FLOATS
from jkernels._rewrite.graph import Graph, Node, Value


def is_plain(aval: Any) -> bool:
    """Whether it is an array that can be reshaped freely."""
    if not isinstance(aval, jax.core.ShapedArray) or aval.sharding.mesh.explicit_axes:
        return False
    return not any(map(jax.export.is_symbolic_dim, aval.shape))


def is_plain_float(aval: Any) -> bool:
    return is_plain(aval) and aval.dtype in FLOATS and aval.size > 0


def reshaped_type(aval: Any, shape: tuple[int, ...]) -> Any:
    """Of a plain array."""
    return aval.update(shape=shape, sharding=aval.sharding.update(spec=jax.P()))


def is_in_order(shape: tuple[int, ...], order: Iterable[int]) -> bool:
    """Whether transposing so would leave every element where it is."""
    moved = [axis for axis in order if shape[axis] != 1]
    return moved == sorted(moved)


def is_reshape(node: Node | None) -> bool:
    """Whether its result has its input's elements, in the same order."""
    if not node or node.name not in ("reshape", "squeeze", "transpose", "broadcast_in_dim"):
        return False
    before, after, params = node.inputs[0].aval, node.outputs[0].aval, node.params
    if node.name == "broadcast_in_dim":
        axes = list(params["broadcast_dimensions"])
        return before.size == after.size and axes == sorted(axes)
    order = params.get("dimensions" if node.name == "reshape" else "permutation")
    return is_in_order(before.shape, order or ())


def reshaped_from(value: Value) -> list[Value]:
    """The value, the one that it is a reshape of, and so on."""
    chain = [value]
    while (producer := chain[-1].producer) and is_reshape(producer):
        chain.append(producer.inputs[0])
    return chain


def cancel_reshapes(graph: Graph) -> None:
    """x -> reshapes -> x's own shape  =>  x

    Layers then meet, and can form a block. A loop keeps one copy of what passes between them.
    """
    for node in graph.in_order():
        if node in graph.nodes and is_reshape(node):
            result, *sources = reshaped_from(node.outputs[0])
            if same := [source for source in sources if source.aval == result.aval]:
                graph.replace([result], same[-1:])
