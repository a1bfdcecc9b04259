"""Recognises the activations of `jax.nn` in a graph, by matching it with their own traces.

A custom derivative is compared too, since a name can be copied. So a `relu` with a straight-through
gradient is not `relu`, and neither is `jnp.maximum(z, 0)`, whose derivative at 0 is 1/2.
"""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from jkernels._core import activations
from jkernels._core.epilogue import Activation, Clamp, named_activation
from jkernels._rewrite import constants, matching, nested
from jkernels._rewrite.graph import Graph, Node, Value


class _Pattern(NamedTuple):
    step: Activation | Clamp
    graph: Graph
    rules: list[Any]  # the derivatives of its calls to a `custom_jvp`


def following(graph: Graph, z: Value) -> tuple[Activation | Clamp, Value] | None:
    """The activation that is the only use of z, and its result."""
    names = {node.name for node in graph.readers(z)}
    factors = (value for node in graph.readers(z) if node.name == "mul" for value in node.inputs)
    for alpha in dict.fromkeys([None, *map(constants.number, factors)]):
        for step, pattern, rules in _patterns(z.aval.dtype, alpha):
            if "copy" not in names and names != {node.name for node in pattern.inputs[0].users}:
                continue
            for result in matching.Match(pattern, [z])[pattern.results[0]]:
                nodes = graph.between([z], [result])
                if _is_private(graph, z, nodes) and all(_obeys(node, rules) for node in nodes):
                    return step, result
    return None


@functools.lru_cache(maxsize=256)
def _patterns(dtype: np.dtype, alpha: float | None) -> list[_Pattern]:
    """The activations that have no parameter; or those that have, with this one."""
    found = []
    for name in activations.NAMES:
        step, plain = named_activation(name), activations.plain(name)
        if (getattr(step, "alpha", None) is None) != (alpha is None):
            continue
        function = plain if alpha is None else lambda z, plain=plain: plain(z, alpha)
        graph = Graph(jax.make_jaxpr(function)(jax.ShapeDtypeStruct((1,), dtype)).jaxpr)
        rules = [nested.derivative(node.eqn) for node in graph.nodes if nested.custom_jvp(node.eqn)]
        found.append(_Pattern(step if alpha is None else Activation(name, alpha), graph, rules))
    return found


def _is_private(graph: Graph, z: Value, nodes: list[Node]) -> bool:
    inner = [value for node in nodes[:-1] for value in node.outputs]
    varying = (value for value in (z, *inner) if constants.number(value) is None)
    return all(reader in nodes for value in varying for reader in graph.readers(value))


def _obeys(node: Node, rules: list[Any]) -> bool:
    if not nested.custom_jvp(node.eqn):
        return True
    derivative = nested.derivative(node.eqn)
    return any(matching.are_same(rule, derivative) for rule in rules)
