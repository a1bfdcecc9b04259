"""Moves the transpositions and reshapes at the edges of a `scan`'s body out of the loop.

    scan(transpose -> layers -> transpose)  =>  transpose -> scan(layers) -> transpose
    scan(reshape an input -> layer)         =>  reshape -> scan(layer)

The first keeps channels-last the carry, and what a forward loop stacks for its backward one.
Without the second, training would stack a copy of the input at each step.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

from jkernels._rewrite import moves, nested
from jkernels._rewrite.fusing import layout, sinking
from jkernels._rewrite.graph import Graph, Node, Value


class _Form(NamedTuple):
    """Of an array of the body, as the loop is to hold it."""

    shape: tuple[int, ...]
    axis: int | None = None  # that is moved to the end, if it is not merely reshaped

    def of(self, array: Any, inner: tuple[int, ...]) -> Any:
        if self.axis is not None:
            return jnp.moveaxis(array, self.axis - len(inner), -1)
        return array.reshape(*array.shape[: array.ndim - len(inner)], *self.shape)

    def undone(self, array: Any, inner: tuple[int, ...]) -> Any:
        if self.axis is not None:
            return jnp.moveaxis(array, -1, self.axis - len(self.shape))
        return array.reshape(inner)


def hoist_moves(graph: Graph, rewritten: Callable[[Any], Any]) -> None:
    for node in graph.in_order() if graph.target.takes_networks else ():
        if node.name == "scan" and node in graph.nodes and not node.eqn.effects:
            for _ in range(2):  # Once the carry is moved, so may be what is made of it.
                body = rewritten(node.params["jaxpr"])
                inputs, results = _forms(node, Graph(body.jaxpr))
                if not inputs and not results:
                    break
                node = _hoist(graph, node, body, inputs, results, rewritten)


def _forms(node: Node, body: Graph) -> tuple[dict[int, _Form], dict[int, _Form]]:
    """By their places among the inputs, and among the results."""

    def unstacked(outer: list[Value], inner: list[Value]) -> list[int]:
        pairs = enumerate(zip(outer, inner, strict=True))
        return [place for place, (a, b) in pairs if a.shape == b.shape]

    # The carry comes after the constants, and before what is stacked.
    carried = unstacked(node.outputs, body.results)
    carry = dict(zip(unstacked(node.inputs, body.inputs)[::-1], carried[::-1], strict=False))
    ops, inputs = [own for own in body.nodes if own.op], dict[int, _Form]()
    for operand in (value for op in ops for value in op.inputs if moves.is_plain(value.aval)):
        source = moves.reshaped_from(operand)[-1]
        if source in body.inputs and len(source.users) == 1 and source.shape != operand.shape:
            inputs[body.inputs.index(source)] = _Form(operand.shape)
    inputs = {place: form for place, form in inputs.items() if place not in carry}

    is_last = all(getattr(own.op, "x_first", False) or not own.op.channels_last() for own in ops)
    axes = layout.channel_axes(body)[0] if ops and is_last else {}
    results = {}
    for place, value in enumerate(body.results):
        is_kept = place in carried or {user.name for user in node.outputs[place].users} == {"scan"}
        if is_kept and layout.moved_elements(value, axes.get(value)):
            results[place] = _Form(sinking.last(value.shape, axes[value]), axes[value])
    inputs |= {place: results[result] for place, result in carry.items() if result in results}
    for place, (outer, inner) in enumerate(zip(node.inputs, body.inputs, strict=True)):
        if ops and outer.shape != inner.shape and (axis := layout.moved_from_last(outer.producer)):
            inputs[place] = _Form(sinking.last(inner.shape, axis - 1), axis - 1)
    return inputs, results


def _hoist(
    graph: Graph,
    node: Node,
    body: Any,
    inputs: dict[int, _Form],
    results: dict[int, _Form],
    rewritten: Callable[[Any], Any],
) -> Any:
    """Returns the new loop. Its body undoes the moves, and rewriting that cancels each pair."""

    def new_body(*arrays: Any) -> list[Any]:
        given = list(arrays)
        for place, form in inputs.items():
            given[place] = form.undone(given[place], body.in_avals[place].shape)
        found = jaxpr_as_fun(body)(*given)
        return [results[i].of(a, a.shape) if i in results else a for i, a in enumerate(found)]

    outer, inner, types = list(node.inputs), list(body.in_avals), [v.aval for v in node.outputs]
    for place, form in inputs.items():
        (outer[place],) = graph.splice(node, _Form.of, form, outer[place], inner[place].shape)
        inner[place] = moves.reshaped_type(inner[place], form.shape)
    for place, form in results.items():
        steps = types[place].shape[: -len(form.shape)]
        types[place] = moves.reshaped_type(types[place], (*steps, *form.shape))
    jaxpr = rewritten(nested.trace(node.eqn, new_body, *inner))
    found = list(graph.copy(node, outer, types, jaxpr=jaxpr))
    loop = found[0].producer
    for place, form in results.items():
        (found[place],) = graph.splice(node, _Form.undone, form, found[place], ())
    graph.replace(node.outputs, found)
    return loop
