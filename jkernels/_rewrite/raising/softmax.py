"""Follows an array's axes through moves, and finds a softmax over some of them.

Libraries transpose scores between the steps, and give them axes of size 1. So each value on the
way has *labels*: for each of its axes, that of the original array, or None if its size is 1.
"""

import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

from jkernels._rewrite import constants, moves, nested
from jkernels._rewrite.graph import Graph, Node, Value

Labels = tuple[int | None, ...]
Readers = Callable[[Value], Iterable[Node]]


class Softmax(NamedTuple):
    result: Value
    labels: Labels
    over: list[int]  # the labels that it sums


class _Form(NamedTuple):
    formula: Hashable  # a name, or a primitive's name and its arguments
    labels: Labels


def is_move(node: Node) -> bool:
    """Whether it transposes, or adds or drops axes of size 1."""
    if not moves.is_reshape(node):
        return node.name in ("transpose", "copy")
    before, after = ([n for n in v.shape if n != 1] for v in (node.inputs[0], node.outputs[0]))
    return before == after


def moved(node: Node, labels: Labels) -> Labels:
    if node.name == "transpose":
        return tuple(labels[axis] for axis in node.params["permutation"])
    kept = (label for label in labels if label is not None)
    return tuple(None if size == 1 else next(kept) for size in node.outputs[0].shape)


def of(scores: Value, labels: Labels, readers: Readers) -> Softmax | None:
    """exp(s - max(s)) / sum(exp(s - max(s))), if nothing else reads s or what lies between."""
    forms = _spread({scores: _Form("s", labels)}, readers, is_in_rule=False)
    ends = [value for value, form in forms.items() if _summed(form.formula)]
    inner = (node for value in forms.keys() - ends for node in readers(value))
    if len(ends) != 1 or not all(node.outputs and node.outputs[0] in forms for node in inner):
        return None
    formula, labels = forms[ends[0]]
    return Softmax(ends[0], labels, sorted(_summed(formula)))


def _summed(formula: Any) -> frozenset[int]:
    """The labels over which it is the softmax of s; none if it is not that."""
    match formula:
        case ("div", power, ("reduce_sum", same, over)) if power == same:
            if power == ("exp", ("sub", "s", ("reduce_max", "s", over))):
                return over
    return frozenset()


def _spread(forms: dict[Value, _Form], readers: Readers, is_in_rule: bool) -> dict[Value, _Form]:
    """With the forms of all that follows. Outside a derivative's rule, a softmax ends it."""
    pending = [*forms]
    for value in pending:
        for node in readers(value) if is_in_rule or not _summed(forms[value].formula) else ():
            if (
                len(node.outputs) == 1
                and node.outputs[0] not in forms
                and (form := _form(node, forms, is_in_rule))
            ):
                forms[node.outputs[0]] = form
                pending += node.outputs
    return forms


def _form(node: Node, forms: dict[Value, _Form], is_in_rule: bool) -> _Form | None:
    given = [forms[value] for value in node.inputs if value in forms]
    formula, labels = given[0]
    if node.name == "convert_element_type":
        return _converted(node, given[0])
    if node.outputs[0].aval.dtype != node.inputs[0].aval.dtype or node.params.get("accuracy"):
        return None
    if (
        isinstance(formula, tuple) and formula[0] == "reduce_max"
    ):  # The shift has no gradient anyway.
        is_bound = node.name == "max" and -math.inf in map(constants.number, node.inputs)
        if (is_bound or node.name == "stop_gradient") and len(labels) == node.outputs[0].aval.ndim:
            return (
                given[0]
                if node.outputs[0].shape in (v.shape for v in node.inputs if v in forms)
                else None
            )
    if len(given) < len(node.inputs):
        return None
    if is_move(node):
        return _Form(formula, moved(node, labels))
    if node.name in ("reduce_max", "reduce_sum"):
        kept = tuple(label for axis, label in enumerate(labels) if axis not in node.params["axes"])
        return _Form((node.name, formula, frozenset(labels).difference(kept, [None])), kept)
    if node.name in ("exp", "sub", "mul", "div"):
        return _elementwise(node.name, given)
    return (
        _of_custom_jvp(node, given[0], is_in_rule)
        if len(given) == 1 and nested.custom_jvp(node.eqn)
        else None
    )


def _converted(node: Node, given: _Form) -> _Form | None:
    """`jnp.sum` adds up bfloat16 in float32."""
    match node.inputs[0].aval.dtype.name, node.outputs[0].aval.dtype.name, given.formula:
        case "bfloat16", "float32", formula if formula != "s":
            return given._replace(formula=("widened", formula))
        case "float32", "bfloat16", ("reduce_sum", ("widened", terms), over):
            return given._replace(formula=("reduce_sum", terms, over))
    return None


def _elementwise(name: str, given: list[_Form]) -> _Form | None:
    """The operands' axes must line up with those of the larger one."""
    labels = min((form.labels for form in given), key=lambda own: own.count(None) - len(own))
    for form in given:
        pairs = zip(form.labels, labels, strict=False)
        if len(form.labels) != len(labels) or any(own not in (None, label) for own, label in pairs):
            return None
    formulas = [form.formula for form in given]
    return _Form((name, frozenset(formulas)) if name == "mul" else (name, *formulas), labels)


def _of_custom_jvp(node: Node, given: _Form, is_in_rule: bool) -> _Form | None:
    """Only a softmax with its true derivative, y * (t - sum(y * t)), as `jax.nn.softmax` is."""
    (y,) = _results(nested.custom_jvp(node.eqn), [given])
    if not y or not (over := _summed(y.formula)):
        return None
    if is_in_rule:  # The rule calls the function again.
        return y
    if not (rule := nested.derivative(node.eqn)):
        return None
    mean = "reduce_sum", ("mul", frozenset([y.formula, "t"])), over
    tangent = _Form(("mul", frozenset([y.formula, ("sub", "t", mean)])), y.labels)
    return y if _results(rule, [given, _Form("t", given.labels)]) == [y, tangent] else None


def _results(jaxpr: object, given: list[_Form]) -> list[_Form | None]:
    graph = Graph(getattr(jaxpr, "jaxpr", jaxpr))
    forms = _spread(dict(zip(graph.inputs, given, strict=True)), graph.readers, is_in_rule=True)
    return [forms.get(value) for value in graph.results]
