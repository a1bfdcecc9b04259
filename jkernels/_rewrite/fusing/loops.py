"""Keeps a `scan`'s carry channels-last, where its body would transpose it at each step.

scan(transpose -> layers -> transpose)  =>  transpose -> scan(layers) -> transpose
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

from jkernels._rewrite import nested
from jkernels._rewrite.fusing import layout, sinking
from jkernels._rewrite.graph import Graph, Node


def carry_channels_last(graph: Graph, rewritten: Callable[[Any], Any]) -> None:
    for node in [*graph.nodes] if graph.target.takes_networks else ():
        if node.name == "scan" and node in graph.nodes and not node.eqn.effects:
            body = rewritten(node.params["jaxpr"])
            if axes := _carried_axes(node, Graph(body.jaxpr)):
                _move(graph, node, body, axes, rewritten)


def _carried_axes(node: Node, body: Graph) -> dict[tuple[int, int], int]:
    """The channel axes, by each array's place among the inputs and among the results."""
    ops = [own.op for own in body.nodes if own.op]
    if not ops or any(op.channels_last() for op in ops):
        return {}

    def unstacked(outer: list, inner: list) -> list[int]:
        pairs = enumerate(zip(outer, inner, strict=True))
        return [place for place, (a, b) in pairs if a.shape == b.shape]

    # The carry comes after the constants, and before what is stacked.
    results, axes = unstacked(node.outputs, body.results), layout.channel_axes(body)[0]
    inputs = unstacked(node.inputs, body.inputs)[-len(results) :]
    places = zip(inputs, results, strict=False)
    return {pair: axes[result] for pair in places if (result := body.results[pair[1]]) in axes}


def _move(graph: Graph, node: Node, body: Any, axes: dict, rewritten: Callable[[Any], Any]) -> None:
    def moved_body(*arrays: Any) -> list[Any]:
        given = list(arrays)
        for (place, _), axis in axes.items():
            given[place] = jnp.moveaxis(given[place], -1, axis)
        results = jaxpr_as_fun(body)(*given)
        for (_, place), axis in axes.items():
            results[place] = jnp.moveaxis(results[place], axis, -1)
        return results

    inputs, given, types = list(node.inputs), list(body.in_avals), [v.aval for v in node.outputs]
    for (first, second), axis in axes.items():
        (inputs[first],) = graph.splice(node, jnp.moveaxis, inputs[first], axis, -1)
        given[first] = given[first].update(shape=sinking.last(given[first].shape, axis))
        types[second] = types[second].update(shape=given[first].shape)
    moved = rewritten(nested.trace(node.eqn, moved_body, *given))
    results = list(graph.copy(node, inputs, types, jaxpr=moved))
    for (_, place), axis in axes.items():
        (results[place],) = graph.splice(node, jnp.moveaxis, results[place], -1, axis)
    graph.replace(node.outputs, results)
