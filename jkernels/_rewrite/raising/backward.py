"""Replaces a layer together with its backward pass, in a program that `grad` has already made.

There, a layer's inner values are also read for its derivative, so nothing would fuse. The layer is
therefore read with those readers hidden. JAX differentiates its nodes once more, and if the program
computes just the same from some dy, both passes become those of the op. The names of scopes only
suggest where to look: what is replaced has been matched node by node.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from jax.extend.core import Literal
from jax.interpreters import ad

from jkernels._rewrite import nested
from jkernels._rewrite.graph import Graph, Node, Value
from jkernels._rewrite.layer import Layer, apply
from jkernels._rewrite.matching import Match

_MAX_STEPS = 4  # from dy to a node that also reads the forward pass
_UNDOING_MOVES = ("split", "slice", "reshape", "scatter-add")


class _End(NamedTuple):
    """A value that is the gradient of one of a layer's inputs, or its sum with other terms."""

    of: Value
    value: Value
    others: list[Value]


class BackwardPass:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._patterns = graph, dict[Any, Graph]()
        self._backward = {node for node in graph.nodes if node.is_backward}
        self._hidden = set(self._backward)  # with what is computed for that alone
        self._hide(graph.in_order() if self._backward else [])

    def pair(self, read: Callable[[Graph, Node], Any], node: Node) -> bool:
        """Replaces the layer at a node and its backward pass, if the program has both."""
        graph = self._graph
        if not self._backward or node in self._hidden or node.outputs[0].aval.dtype.kind == "i":
            return False
        graph.hidden = self._hidden
        layer, graph.hidden = read(graph, node), ()
        if not isinstance(layer, Layer) or not {*layer.inputs}.isdisjoint(layer.outputs):
            return False  # The op would not pass on the gradient of a statistic that a step reads.
        moving = [v for v in dict.fromkeys(layer.inputs) if not isinstance(v.atom, Literal)]
        nodes = graph.between(moving, [layer.result])
        read_too = (v for own in nodes for v in own.inputs if not v.producer)
        inputs = [v for v in dict.fromkeys([*moving, *read_too]) if not isinstance(v.atom, Literal)]
        inner = _following(layer.inputs[0], nodes) - {*layer.outputs}

        def ends_from(dy: Value) -> list[_End]:
            pattern, match = self._match(layer, nodes, inputs, len(moving), dy)
            ends = [*_ends(pattern, match, moving, layer.result.producer)]
            kept = {*layer.outputs, *(end.value for end in ends)}
            return ends if ends and _is_private(inner, kept, match.nodes | {*nodes}) else []

        # Weights that many layers share lead to all of their cotangents, so they are tried last.
        guesses = (
            self._cotangents(own, layer.result.aval)
            for own in ([*inner, layer.inputs[0]], moving[1:])
        )
        for guess in itertools.chain(guesses, [self._moved_back(layer)]):
            found = ((dy, ends_from(dy)) for dy in guess)
            dy, ends = max(found, key=lambda pair: len(pair[1]), default=(layer.result, []))
            if ends:
                self._replace(layer, dy, ends)
                return True
        return False

    def _hide(self, nodes: list[Node]) -> None:
        for node in reversed(nodes):
            readers = {user for value in node.outputs for user in value.users}
            if readers and readers <= self._hidden and node.name not in nested.LAYERS:
                self._hidden.add(node)

    def _cotangents(self, values: list[Value], like: Any) -> list[Value]:
        """Guesses at dy, the earliest first: what the backward pass combines with these values."""
        pending, met = list(values), set[Node]()
        while pending:
            for node in (pending.pop().users.keys() & self._hidden) - met:
                met.add(node)
                pending += [] if node in self._backward else node.outputs
        found, latest = dict[Value, None](), met & self._backward
        for _ in range(_MAX_STEPS):
            nodes = sorted(latest, key=lambda node: node.place)
            sources = [value for node in nodes for value in node.inputs if value not in found]
            found |= dict.fromkeys(sources)
            earlier = {value.producer for value in sources} & self._backward
            latest = {node for node in earlier if node and node.name not in nested.LAYERS}
        alike = (v for v in found if isinstance(v.aval, jax.core.ShapedArray))
        alike = (v for v in alike if (v.shape, v.aval.dtype) == (like.shape, like.dtype))
        return sorted(alike, key=lambda value: value.producer.place if value.producer else ())

    def _moved_back(self, layer: Layer) -> list[Value]:
        """A resampling's dy meets nothing of the forward pass. Any that is moved so will serve."""
        nodes = self._backward if layer.op.name == "resampling" else ()
        firsts = sorted(
            (own for own in nodes if own.name in _UNDOING_MOVES), key=lambda own: own.place
        )
        given = (value for node in firsts if node in self._graph.nodes for value in node.inputs)
        return [*dict.fromkeys(value for value in given if value.aval == layer.result.aval)]

    def _match(
        self, layer: Layer, nodes: list[Node], inputs: list[Value], count: int, dy: Value
    ) -> tuple[Graph, Match]:
        """With JAX's own program for y and the gradients of the first `count` inputs."""
        types = [value.aval for value in (*inputs, layer.result)]
        key = layer.static, count, *types
        if pattern := self._patterns.get(key):  # An earlier layer's serves, if it too gives y.
            match = Match(pattern, [*inputs, dy])
            if layer.result in match[pattern.results[0]]:
                return pattern, match
        part = self._graph.part(nodes, inputs, layer.result)

        def both_passes(*arrays: jax.Array) -> Any:
            def forward(*moving: jax.Array) -> jax.Array:
                return jax.core.eval_jaxpr(part, [], *moving, *arrays[count:-1])[0]

            y, pull_back = jax.vjp(forward, *arrays[:count])
            return y, *pull_back(arrays[-1])

        pattern = self._patterns[key] = Graph(
            nested.trace(nodes[-1].eqn, both_passes, *types).jaxpr
        )
        return pattern, Match(pattern, [*inputs, dy])

    def _replace(self, layer: Layer, dy: Value, ends: list[_End]) -> None:
        graph, moving = self._graph, [*dict.fromkeys(end.of for end in ends)]
        inputs = [*dict.fromkeys([*moving, *layer.inputs])]
        places, before = tuple(map(inputs.index, layer.inputs)), len(graph.nodes)
        given = layer.static, places, len(moving), dy, *inputs
        found = graph.splice(layer.result.producer, _both_passes, *given)
        new, gradients = found[: len(layer.outputs)], found[len(layer.outputs) :]
        for of, value, others in ends:
            terms = gradients[moving.index(of)], *others
            new += graph.splice(value.made_by("add_any"), _total, *terms) if others else terms
        added = [*itertools.islice(reversed(graph.nodes), len(graph.nodes) - before)][::-1]
        graph.replace([*layer.outputs, *(end.value for end in ends)], new)
        self._backward.update(node for node in added if node.is_backward)
        self._hidden.update(node for node in added if node.is_backward)
        self._hide(added)


def _following(x: Value, nodes: list[Node]) -> set[Value]:
    found = {x}
    for node in nodes:
        found.update(() if found.isdisjoint(node.inputs) else node.outputs)
    return found - {x}


def _ends(pattern: Graph, match: Match, moving: list[Value], last: Node) -> Iterator[_End]:
    """Those after the layer's last node. A gradient that two biases share is replaced once."""
    taken = set[Value]()
    for of, gradient in zip(moving, pattern.results[1:], strict=True):
        found = [(value, list[Value]()) for value in match[gradient]]
        if not found and gradient.made_by("add_any"):  # The input's other uses add their terms too.
            found = [*filter(None, [match.sum_with(gradient)])]
        for value, others in found if gradient.producer else ():
            if value not in taken and value.producer and value.producer.place > last.place:
                taken.add(value)
                yield _End(of, value, others)


def _is_private(inner: set[Value], kept: set[Value], matched: set[Node | None]) -> bool:
    """Whether the inner values lead only to those that are kept, so that they can go."""
    pending, met = list(inner), set[Node]()
    while pending:
        for node in pending.pop().users.keys() - met:
            if node not in matched and node.name != "add_any":
                return False
            met.add(node)
            pending += [value for value in node.outputs if value not in kept]
    return True


def _both_passes(layer: Layer, places: tuple, count: int, dy: jax.Array, *arrays: Any) -> list:
    def forward(*moving: jax.Array) -> Any:
        given = *moving, *arrays[count:]
        y, *statistics = apply(layer, *(given[place] for place in places))
        return y, statistics

    y, pull_back, statistics = jax.vjp(forward, *arrays[:count], has_aux=True)
    return [y, *statistics, *pull_back(dy)]


def _total(*terms: jax.Array) -> jax.Array:
    return functools.reduce(ad.add_jaxvals, terms)
