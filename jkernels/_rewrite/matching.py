"""Finds where a graph computes what a pattern does. A pattern is the graph of a traced function.

Values are the same if the same operations make them from the same inputs and numbers. A sum of
cotangents is the same in whatever order its terms were added.
"""

from collections.abc import Sequence
from typing import Any

from jkernels._rewrite import constants, nested
from jkernels._rewrite.graph import Graph, Node, Value

_COMMUTATIVE = ("add", "mul", "max", "min", "and")


class Match:
    """`match[value]` lists the graph's values that are the same as one of the pattern's.

    A pattern of elementwise operations may have been traced for inputs of another shape.
    """

    def __init__(self, pattern: Graph, inputs: Sequence[Value]) -> None:
        pairs = list(zip(pattern.inputs, inputs, strict=True))
        self._found = {own: _with_copies([given]) for own, given in pairs}
        self._shapes = {own.shape: given.shape for own, given in pairs}
        for node in pattern.nodes:
            result = node.outputs[0]
            if node.name == "copy":
                self._found[result] = self[node.inputs[0]]
            elif node.name == "add_any":
                total, others = self.sum_with(result) or (None, None)
                self._found[result] = [total] if total and not others else []
            elif sources := [self[value] for value in node.inputs if self[value]]:
                rarest = min(sources, key=lambda values: sum(len(v.users) for v in values))
                users = dict.fromkeys(user for value in rarest for user in value.users)
                alike = [user for user in users if self._is_alike(node, user)]
                for place, value in enumerate(node.outputs):
                    self._found[value] = _with_copies([user.outputs[place] for user in alike])

    def __getitem__(self, value: Value) -> list[Value]:
        return self._found.get(value, [])

    @property
    def nodes(self) -> set[Node | None]:
        return {value.producer for values in self._found.values() for value in values}

    def sum_with(self, total: Value) -> tuple[Value, list[Value]] | None:
        """The first sum that has all the terms of one of the pattern's, and its other terms."""
        wanted = [self[term] for term in _terms(total)]
        pending = [user for value in wanted[0] for user in value.users if user.name == "add_any"]
        for node in pending if all(wanted) else ():
            others = _terms(result := node.outputs[0])
            for values in wanted:
                if not (term := next((own for own in others if own in values), None)):
                    break
                others.remove(term)
            else:
                return result, others
            pending += result.users if _is_partial_sum(result) else ()
        return None

    def _is_alike(self, own: Node, node: Node) -> bool:
        if own.name != node.name or node.eqn.effects or len(own.inputs) != len(node.inputs):
            return False
        types = [(self._shapes.get(v.shape, v.shape), v.aval.dtype) for v in own.outputs]
        if types != [(value.shape, value.aval.dtype) for value in node.outputs]:
            return False
        orders = [node.inputs, node.inputs[::-1]] if own.name in _COMMUTATIVE else [node.inputs]
        if not any(all(map(self._is_same, own.inputs, inputs)) for inputs in orders):
            return False
        if body := nested.custom_jvp(own.eqn):  # Only its value is compared.
            return are_same(body, nested.custom_jvp(node.eqn))
        return own.params == node.params

    def _is_same(self, own: Value, value: Value) -> bool:
        if value in self[own]:
            return True
        number = constants.number(own)
        return number is not None and repr(number) == repr(constants.number(value))  # NaN is NaN.


def are_same(pattern: Any, jaxpr: Any) -> bool:
    """Whether two jaxprs of elementwise operations give the same results."""
    if not jaxpr or jaxpr.effects or len(pattern.outvars) != len(jaxpr.outvars):
        return False
    own, graph = Graph(pattern), Graph(jaxpr)
    if len(own.inputs) != len(graph.inputs):
        return False
    match = Match(own, graph.inputs)
    return all(b in match[a] for a, b in zip(own.results, graph.results, strict=True))


def _with_copies(values: list[Value]) -> list[Value]:
    return values + [user.outputs[0] for v in values for user in v.users if user.name == "copy"]


def _is_partial_sum(value: Value) -> bool:
    return bool(value.made_by("add_any")) and [user.name for user in value.users] == ["add_any"]


def _terms(total: Value) -> list[Value]:
    node = total.made_by("add_any")
    pending, terms = node.inputs[::-1] if node else [total], []
    while pending:
        if _is_partial_sum(value := pending.pop()):
            pending += value.made_by("add_any").inputs[::-1]
        else:
            terms.append(value)
    return terms
