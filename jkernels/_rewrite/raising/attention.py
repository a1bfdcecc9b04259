"""Reads attention: a product, steps on its scores, a softmax, and a product with the values.

The labels, which softmax.py describes, are the axes of the first product's result.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jkernels._core import choice
from jkernels._ops.attention import Attention, ScoreStep
from jkernels._rewrite import constants, moves
from jkernels._rewrite.graph import Graph, Node, Value
from jkernels._rewrite.layer import Layer, Move
from jkernels._rewrite.raising import softmax

MAX_STEPS = 6  # as in csrc/runtime/arrays.h
_MAX_MASK_DEPTH = 12
_STEPS = ("mul", "div", "add", "select_n")


class _Labelled(NamedTuple):
    value: Value
    labels: softmax.Labels


class _Step(NamedTuple):
    kind: str
    number: float = 0
    operand: _Labelled | None = None
    is_inverted: bool = False  # whether the mask is true where the number stands


class _Roles(NamedTuple):
    """The labels that make up each axis of the op's scores."""

    batch: list[int]
    heads: list[int]
    queries: list[int]
    keys: list[int]


def read(graph: Graph, node: Node) -> Layer | str | None:
    """`node` is the first product."""
    if not graph.target.takes_networks or not _is_plain(node.outputs[0]):
        return None
    walk = _Walk(graph, node.outputs[0])
    return _layer(graph, node, walk, last) if (last := walk.to_product()) else None


def _leads_nowhere(node: Node, depth: int = 8) -> bool:
    if not depth or not node.eqn or node.eqn.effects or node.name == "dot_general":
        return False
    return all(_leads_nowhere(user, depth - 1) for value in node.outputs for user in value.users)


class _Walk:
    """Follows the scores from the first product, for as long as nothing else reads them."""

    def __init__(self, graph: Graph, scores: Value) -> None:
        self._graph, self.steps, self.keys = graph, list[_Step](), list[int]()
        self.has_bfloat16 = scores.aval.dtype == jnp.bfloat16
        self.at = _Labelled(
            scores, tuple(None if n == 1 else i for i, n in enumerate(scores.shape))
        )

    def to_product(self) -> Node | None:
        """The second one."""
        while _is_plain(self.at.value) and len(self.steps) <= MAX_STEPS:
            readers = self._readers(self.at.value)
            node = readers[0] if len(readers) == 1 else None
            if node and node.name == "dot_general":
                return node if self.keys else None
            if node and softmax.is_move(node):
                self.at = _Labelled(node.outputs[0], softmax.moved(node, self.at.labels))
            elif node and node.outputs and (steps := self._steps(node)) is not None:
                self.steps += steps
                self.at = self.at._replace(value=node.outputs[0])
            elif not self.keys and (found := softmax.of(*self.at, self._readers)):
                self.steps.append(_Step("softmax"))
                self.at, self.keys = _Labelled(found.result, found.labels), found.over
            else:
                break
        return None

    def _readers(self, value: Value) -> list[Node]:
        """Less those that lead nowhere, which `grad` leaves beside a maximum."""
        return [node for node in self._graph.readers(value) if not _leads_nowhere(node)]

    def _steps(self, node: Node) -> list[_Step] | None:
        """A sum is rounded as the user's is, since a large bias that masks may absorb the score."""
        is_narrow = node.outputs[0].aval.dtype == jnp.bfloat16
        if node.name == "convert_element_type":
            self.has_bfloat16 = True
            return [_Step("cast")] * (is_narrow and not self.keys)
        if not (step := self._step(node)):
            return None
        return [step, _Step("cast")] if is_narrow and step.kind == "bias" else [step]

    def _step(self, node: Node) -> _Step | None:
        scores, labels = self.at
        if (
            node.name not in _STEPS
            or node.inputs.count(scores) != 1
            or node.outputs[0].shape != scores.shape
        ):
            return None
        others = [value for value in node.inputs if value is not scores]
        if node.name == "select_n" and len(others) == 2 and others[0].aval.dtype == bool:
            if (fill := constants.number(others[1])) is None or math.isnan(fill):
                return None
            mask = _Labelled(others[0], labels[: others[0].aval.ndim])
            return _Step("mask", fill, mask, is_inverted=node.inputs[1] is scores)
        if self.keys or node.name not in ("add", "mul", "div") or node.params.get("out_dtype"):
            return None
        if node.name == "add":
            return _Step("bias", operand=_Labelled(others[0], labels[: others[0].aval.ndim]))
        number = constants.number(others[0])
        if not number or math.isnan(number) or (node.name == "div" and node.inputs[1] is scores):
            return None
        return _Step("scale" if node.name == "mul" else "divisor", number)


def _is_plain(value: Value) -> bool:
    return (
        moves.is_plain_float(value.aval)
        and value.aval.dtype in (jnp.float32, jnp.bfloat16)
        and not value.aval.weak_type
    )


def _sides(product: Node) -> list[tuple[Value, list[int], list[int], list[int]]]:
    """Each operand, with its batch axes, its free ones and its summed ones."""
    found = []
    for value, summed, batch in zip(
        product.inputs, *product.params["dimension_numbers"], strict=True
    ):
        free = [axis for axis in range(value.aval.ndim) if axis not in (*summed, *batch)]
        found.append((value, [*batch], free, [*summed]))
    return found


def _layer(graph: Graph, first: Node, walk: _Walk, last: Node) -> Layer | str | None:
    arrays = *first.inputs, *last.inputs, *last.outputs
    if not all(map(_is_plain, arrays)) or len({value.aval.dtype for value in arrays}) > 1:
        return None
    # In bfloat16, the op rounds its weights. In float32 it rounds nothing.
    is_narrow = arrays[0].aval.dtype == jnp.bfloat16
    if walk.has_bfloat16 and not is_narrow:
        return None
    for precision in (node.params["precision"] for node in (first, last)):
        is_as_op = is_narrow and precision == lax.DotAlgorithmPreset.BF16_BF16_F32
        if not is_as_op and not isinstance(precision, tuple | None):
            return None
    if not (found := _of_first(first, walk.keys)):
        return None
    roles, q, k = found
    if not (found_last := _of_last(last, walk.at, roles)):
        return None
    v, order = found_last

    def size(labels: list[int]) -> int:
        return math.prod(first.outputs[0].shape[label] for label in labels)

    batch, heads, queries, keys = map(size, roles)
    operands: dict[str, tuple[Value, tuple[Move, ...]]] = {}
    for name, (value, axes), length in (("x", q, queries), ("k", k, keys), ("v", v, keys)):
        operands[name] = value, ((jnp.transpose, axes), (jnp.reshape, (batch, length, -1)))
    steps = []
    for index, step in enumerate(walk.steps):
        has_axes: Sequence[bool] = ()
        if step.operand:
            has_axes, move = _arranging(step, roles, first.outputs[0].shape)
            operands[f"operand{index}"] = step.operand.value, (move,)
        steps.append(ScoreStep(step.kind, step.number, *has_axes))

    widths = (value.aval.size // (batch * heads * keys) for value, _ in (k, v))
    op = Attention(queries, keys, next(widths), next(widths), tuple(steps), checks_nan=True)
    like = moves.reshaped_type(q[0].aval, (batch, queries, heads * op.width))
    named = tuple((name, own) for name, (_, own) in operands.items())
    inputs, (y,) = tuple(value for value, _ in operands.values()), last.outputs
    layer = Layer(op, like, named, inputs, y, order, y.aval.dtype)
    problem = layer.problem(graph)
    return (
        choice.why_not_a_kernel(problem) if graph.target.best(problem).backend == "xla" else layer
    )


def _of_first(product: Node, keys: list[int]) -> tuple[_Roles, Any, Any] | None:
    """The roles; and the queries and the keys, each with its axes in the op's order."""
    shape, sides = product.outputs[0].shape, _sides(product)
    count, middle = len(sides[0][1]), len(sides[0][1]) + len(sides[0][2])
    free = [[*range(count, middle)], [*range(middle, len(shape))]]
    if [label for label in free[0] if shape[label] != 1] == keys:
        sides.reverse()
        free.reverse()
    if [label for label in free[1] if shape[label] != 1] != keys:
        return None
    # The heads are the last batch axis of the queries, unless it is their only one and first.
    of_batch = sides[0][1]
    batch = sorted((i for i in range(count) if shape[i] != 1), key=of_batch.__getitem__)
    has_heads = len(batch) > 1 or (batch and of_batch[batch[0]] > 0)
    heads = [batch.pop()] if has_heads else []
    roles = _Roles(batch, heads, [label for label in free[0] if shape[label] != 1], keys)

    def ordered(value: Value, mapped: list[int], own: list[int], summed: list[int]) -> tuple:
        others = [axis for label, axis in enumerate(mapped) if label not in heads]
        units = [axis for axis in others if value.shape[axis] == 1]
        leading = *units, *(mapped[label] for label in batch)
        return value, (*leading, *own, *(mapped[label] for label in heads), *summed)

    return roles, ordered(*sides[0]), ordered(*sides[1])


def _of_last(product: Node, weights: _Labelled, roles: _Roles) -> tuple[Any, tuple] | None:
    """The values with their axes in the op's order, and that order for the product's result."""
    sides = _sides(product)
    place = product.inputs.index(weights.value)
    (_, mapped, free, summed), (v, v_mapped, v_free, v_summed) = sides[place], sides[1 - place]

    def labels(axes: list[int]) -> list[int | None]:
        return [weights.labels[axis] for axis in axes]

    wanted = [*roles.batch, *roles.heads], roles.queries, roles.keys
    found = ({*labels(axes)} - {None} for axes in (mapped, free, summed))
    if v is weights.value or [*found] != [*map(set, wanted)]:
        return None

    def in_order(named: dict[int, int | None], length: list[int], widths: list[int]) -> tuple:
        axes = {label: axis for axis, label in named.items()}
        units = [axis for axis, label in named.items() if label is None]
        return *units, *(axes[label] for label in (*roles.batch, *length, *roles.heads)), *widths

    of_v = dict(zip([*v_mapped, *v_summed], labels([*mapped, *summed]), strict=True))
    # The result has the batch axes, then the free ones of lhs, and then those of rhs.
    count, ndim = len(mapped), product.outputs[0].aval.ndim
    start = count + place * len(v_free)
    of_y = dict(
        zip(
            [*range(count), *range(start, start + len(free))], labels([*mapped, *free]), strict=True
        )
    )
    widths = [axis for axis in range(ndim) if axis not in of_y]
    return (v, in_order(of_v, roles.keys, v_free)), in_order(of_y, roles.queries, widths)


def _arranging(step: _Step, roles: _Roles, shape: tuple[int, ...]) -> tuple[list[bool], Move]:
    """Whether a bias or a mask has each axis of the scores but the last, and how it gets them."""
    operand: Any = step.operand
    value, labels = operand
    axes = (
        _varying(value) if step.kind == "mask" else {i for i, n in enumerate(value.shape) if n != 1}
    )
    has_axes = [any(labels[axis] in role for axis in axes) for role in roles[:3]]
    kept = [role if has else [] for role, has in zip(roles, (*has_axes, True), strict=True)]
    order = [label for role in kept for label in role]
    places = tuple(
        order.index(labels[axis]) if axis in axes else None for axis in range(len(labels))
    )
    sizes = [math.prod(shape[label] for label in role) for role in kept][not has_axes[0] :]
    full = tuple(shape[label] for label in order)
    return has_axes, (_arranged, places, full, tuple(sizes), step.is_inverted)


def _arranged(a: Array, places: tuple, full: tuple, sizes: tuple, is_inverted: bool) -> Array:
    """`places` has, for each axis, its place in `full`, or None if its first element serves."""
    a = a[tuple(0 if place is None else slice(None) for place in places)]
    kept = [place for place in places if place is not None]
    a = a.transpose(sorted(range(a.ndim), key=kept.__getitem__))
    a = lax.broadcast_in_dim(a, full, sorted(kept)).reshape(sizes)
    return ~a if is_inverted else a if a.dtype == bool else a.astype(jnp.float32)


def _varying(mask: Value, depth: int = _MAX_MASK_DEPTH) -> set[int]:
    """The axes along which it may vary. Libraries broadcast a mask to the shape of the scores."""
    axes = {axis for axis, size in enumerate(mask.shape) if size != 1}
    node = mask.made_by("broadcast_in_dim", "transpose", "and", "or", "not", "copy")
    if not node or not depth:
        return axes
    found = set[int]().union(*(_varying(source, depth - 1) for source in node.inputs))
    if node.name == "transpose":
        return {node.params["permutation"].index(axis) for axis in found}
    if node.name == "broadcast_in_dim":
        return {int(node.params["broadcast_dimensions"][axis]) for axis in found}
    return found
