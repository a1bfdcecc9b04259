"""Replaces a layer together with its backward pass, in a program that `grad` has already made.

There, a layer's inner values are also read for its derivative, so nothing would fuse. The layer is
therefore found in a view without those readers. JAX differentiates its equations once more, and if
the program computes just the same from some dy, both passes become those of the op. The names of
scopes only suggest where to look: what is replaced has been matched equation by equation.
"""

import collections
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, Var

from jkernels._rewrite import raising, replacement
from jkernels._rewrite.graph import Graph, Replacements, jit_body
from jkernels._rewrite.numbering import Numbering
from jkernels._rewrite.replacement import Call

_MAX_STEPS = 4  # from dy to an equation that also reads the forward pass


class _Place(NamedTuple):
    """The value that is a gradient, or is its sum with other terms."""

    var: Any
    others: list[Any]


class Gradients:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._spare = graph, set[int]()  # equations that go if nothing reads them
        self._ends: set[int] = set()  # those whose gradients now come from an op
        scopes = (str(eqn.source_info.name_stack) for eqn in graph.eqns)
        self._backward = {index for index, own in enumerate(scopes) if "transpose(" in own}
        self._hidden = set(self._backward)
        for index in reversed(range(max(self._backward, default=0))):
            eqn = graph.eqns[index]
            readers = {reader for var in eqn.outvars for reader in graph.readers[var]}
            if readers and readers <= self._hidden and not raising.is_layer(eqn):
                self._hidden.add(index)

    @functools.cached_property
    def forward(self) -> Graph:
        """The graph without the backward pass, or what is computed for that alone."""
        return self._graph.without(self._hidden)

    def may_have(self, index: int) -> bool:
        return bool(self._backward) and index not in self._hidden

    def replacements(self, call: Call, claimed: Replacements) -> dict[int, JaxprEqn | None]:
        """For the call and its backward pass, or none."""
        graph, own = self._graph, sorted(call.earlier + call.tail.indices)
        written = {var for index in own for var in graph.eqns[index].outvars}
        read = [a for i in own for a in graph.eqns[i].invars if isinstance(a, Var)]
        inputs = [var for var in dict.fromkeys(read) if var not in written]
        moving = [var for var in inputs if any(var is atom for atom in call.inputs)]
        if any(isinstance(o.atom, Var) and o.atom in written for o in call.tail.operands):
            return {}  # A step reads a statistic, whose gradient the op would not pass on.
        kept = {call.tail.z, *(call.moments.outvars if call.moments else ())}
        pattern = None
        for dy in self._cotangents([*(written - kept), *moving], call.tail.z.aval):
            pattern = pattern or _pulled_back(graph, own, inputs, moving, call.tail.z)
            places, alike = self._match(pattern, inputs, moving, dy)
            ends = {graph.written_at[place.var] for place in places.values()}
            if min(ends, default=0) <= max(own[-1], graph.written_at.get(dy, 0)):
                continue
            # One equation may find several gradients, and all of its results go with it.
            beside = {var for index in ends for var in graph.eqns[index].outvars}
            beside -= {place.var for place in places.values()}
            passed = self._reached((written - kept) | beside, kept, ends, alike | {*own})
            if passed is not None and not any(i in claimed for i in ends - self._spare):
                spare = (passed | alike | {*own}) - claimed.keys()
                found = _both_passes(call, dy, places)
                self._spare, self._ends = (self._spare | spare) - found.keys(), self._ends | ends
                return {index: graph.eqns[index] for index in spare} | found
        return {}

    def pruned(self, replaced: dict[int, JaxprEqn | None]) -> dict[int, JaxprEqn | None]:
        """Without the equations that the replacements have left unread."""
        graph, replaced = self._graph, dict(replaced)
        live = {atom for atom in graph.results if isinstance(atom, Var)}
        for index in reversed(range(len(graph.eqns) if self._spare else 0)):
            eqn = replaced.get(index, graph.eqns[index])
            if eqn and index in self._spare and live.isdisjoint(eqn.outvars):
                replaced[index] = None
            elif eqn:
                live.update(atom for atom in eqn.invars if isinstance(atom, Var))
        return replaced

    @functools.cached_property
    def _numbers(self) -> tuple[Numbering, Mapping[int, list[int]]]:
        """With the hidden equations that write each number."""
        numbers, writers = Numbering(), collections.defaultdict(list)
        numbers.follow(self._graph.eqns)
        for index in sorted(self._hidden):
            for var in self._graph.eqns[index].outvars:
                writers[numbers[var]].append(index)
        return numbers, dict(writers)

    def _cotangents(self, values: list[Any], like: Any) -> Iterator[Any]:
        """Guesses at dy, the earliest first: what the backward pass combines with these values."""
        graph, pending, met = self._graph, list(values), set[int]()
        while pending:
            for index in (graph.readers[pending.pop()] & self._hidden) - met:
                met.add(index)
                pending += [] if index in self._backward else graph.eqns[index].outvars
        found, latest = set[Any](), met & self._backward
        for _ in range(_MAX_STEPS):
            atoms = {a for i in latest for a in graph.eqns[i].invars if isinstance(a, Var)} - found
            found |= atoms
            latest = {graph.written_at.get(a, -1) for a in atoms} & self._backward
            latest = {i for i in latest if not raising.is_layer(graph.eqns[i])}
        alike = (
            a
            for a in found
            if getattr(a.aval, "shape", None) == like.shape and a.aval.dtype == like.dtype
        )
        yield from sorted(alike, key=lambda atom: graph.written_at.get(atom, -1))

    def _match(
        self, pattern: Any, inputs: list[Any], moving: list[Any], dy: Any
    ) -> tuple[dict[Any, _Place], set[int]]:
        """Where each gradient is, the earliest first; and the equations that match."""
        (numbers, writers), (jaxpr, own) = self._numbers, pattern
        for var, atom in zip(jaxpr.invars, [*inputs, dy], strict=True):
            numbers[var] = numbers[atom]
        numbers.follow(own.eqns)
        gradients = zip(moving, (numbers[atom] for atom in own.results), strict=True)
        places = {var: self._place(n) for var, n in gradients if n != numbers[dy]}
        varying, alike = {*jaxpr.invars}, set[int]()
        for eqn in own.eqns:
            if any(isinstance(atom, Var) and atom in varying for atom in eqn.invars):
                varying.update(eqn.outvars)
                alike.update(i for var in eqn.outvars for i in writers.get(numbers[var], ()))
        # Two biases may share a gradient. Each value is replaced only once.
        found = {place.var: (var, place) for var, place in places.items() if place}
        return dict(
            found[var] for var in sorted(found, key=self._graph.written_at.__getitem__)
        ), alike

    def _place(self, number: int) -> _Place | None:
        graph, (numbers, writers) = self._graph, self._numbers
        if number in writers:
            free = (
                v for i in writers[number] if i not in self._ends for v in graph.eqns[i].outvars
            )
            return next((_Place(var, []) for var in free if numbers[var] == number), None)
        # Its terms may have been added one by one to the gradients from an input's other uses.
        wanted = numbers.terms(number)
        if not all(term in writers for term in wanted):
            return None
        last = graph.eqns[max(writers[term][0] for term in wanted)]
        var = next(var for var in last.outvars if numbers[var] in wanted)
        while not wanted <= numbers.terms(numbers[var]):
            sums = [i for i in graph.readers[var] if _is_sum(graph.at(i))]
            if len(sums) != 1:
                return None
            var = graph.eqns[sums[0]].outvars[0]

        def others(atom: Any) -> list[Any]:
            if (own := numbers.terms(numbers[atom])) <= wanted:
                wanted.subtract(own)
                return []
            if not own & wanted:
                return [atom]
            return [a for term in graph.eqns[graph.written_at[atom]].invars for a in others(term)]

        return _Place(var, others(var))

    def _reached(
        self, inner: set[Any], kept: set[Any], ends: set[int], matched: set[int]
    ) -> set[int] | None:
        """The equations from the inner values up to the results; None if others read those too."""
        graph, pending, found = self._graph, list(inner), set[int]()
        while pending:
            for index in graph.readers[pending.pop()] - ends - found:
                if index not in matched and not _is_sum(graph.at(index)):
                    return None
                found.add(index)
                pending += [var for var in graph.eqns[index].outvars if var not in kept]
        return found


def _pulled_back(
    graph: Graph, indices: list[int], inputs: list[Any], moving: list[Any], y: Any
) -> tuple[Any, Graph]:
    """JAX's own program from the inputs and dy to the gradients of those that are `moving`."""
    part = graph.part(indices, inputs, y)

    def gradients(*arrays: jax.Array) -> Any:
        given = dict(zip(inputs, arrays, strict=False))

        def function(*own: jax.Array) -> jax.Array:
            values = given | dict(zip(moving, own, strict=True))
            return jax.core.eval_jaxpr(part, [], *values.values())[0]

        return jax.vjp(function, *(given[var] for var in moving))[1](arrays[-1])

    with graph.eqns[indices[0]].ctx.manager:
        jaxpr = jax.make_jaxpr(gradients)(*(var.aval for var in (*inputs, y))).jaxpr
    return jaxpr, Graph(jaxpr, jit_body)


def _is_sum(eqn: JaxprEqn | None) -> bool:
    return bool(eqn and eqn.primitive.name == "add_any")


def _both_passes(call: Call, dy: Any, places: dict[Any, _Place]) -> dict[int, JaxprEqn | None]:
    graph, form, trees = call.tail.graph, call.form, []
    atoms = [*dict.fromkeys([*places, *(a for a in call.inputs if isinstance(a, Var))])]
    inputs = [*atoms, *(atom for atom in call.inputs if not isinstance(atom, Var))]
    order = [next(i for i, own in enumerate(inputs) if own is atom) for atom in call.inputs]

    @jax.jit
    def jkernels_saving(*arrays: jax.Array) -> Any:
        def layer(*moving: jax.Array) -> jax.Array:
            given = *moving, *arrays[len(moving) :]
            return replacement.jkernels_layer(form, *(given[i] for i in order))

        y, pull_back = jax.vjp(layer, *arrays[: len(places)])
        trees.append(jax.tree.structure(pull_back))
        return y, pull_back

    (first_result, earliest), *later = places.values()
    start = graph.written_at[first_result]

    @jax.jit
    def jkernels_gradients(dy: jax.Array, *arrays: jax.Array) -> Any:
        own, *rest = jax.tree.unflatten(trees[0], arrays[len(earliest) :])(dy)
        return sum(arrays[: len(earliest)], own), rest

    first, results = graph.eqns[call.tail.indices[0]], [first_result]
    forward, (_, *saved) = replacement.traced(jkernels_saving, inputs, first, [call.tail.z])
    found: dict[int, JaxprEqn | None] = {call.tail.indices[-1]: forward}
    if call.moments:
        found |= {graph.written_at[var]: None for var in call.moments.outvars[:-1]}
        found[call.earlier[0]] = call.moments
    for result, others in later:
        index = graph.written_at[result]
        eqn = graph.eqns[index]
        results.append(Var(result.aval) if others else result)
        terms = [results[-1], *others]
        found[index] = replacement.equation(_total, terms, eqn, [result]) if others else None
    given = [dy, *earliest, *saved]
    found[start] = replacement.equation(jkernels_gradients, given, graph.eqns[start], results)
    return found


@jax.jit
def _total(*terms: jax.Array) -> jax.Array:
    return sum(terms[1:], terms[0])
