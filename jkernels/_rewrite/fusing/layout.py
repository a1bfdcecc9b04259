"""Runs a channels-first network channels-last.

    layer -> steps -> layer  =>  transpose -> layer -> steps -> layer -> transpose

The channel axis is followed from each channels-first op, and from each transposition that makes an
array channels-first, as far as sinking.py can take it. What is connected so is a *region*. It is
moved as a whole, if that is expected to save more than the transpositions at its edges take.
"""

import collections
import math
from typing import Any

import jax.numpy as jnp

from jkernels._core import choice
from jkernels._core.op import Problem
from jkernels._rewrite import moves
from jkernels._rewrite.fusing import sinking
from jkernels._rewrite.fusing.sinking import Moved
from jkernels._rewrite.graph import Graph, Node, Value

# In nanoseconds for each element: XLA's transposition, and an op that has no kernel.
TRANSPOSING, WITHOUT_KERNEL = 0.45, 2.0
# Channels-last layers also form blocks, and fuse more, which their own costs do not show. This is
# the share that they gain from each neighbour, and the most neighbours that count.
NEIGHBOUR_GAIN, MAX_NEIGHBOURS = 0.05, 5

Plans = dict[Node, Moved]


def to_channels_last(graph: Graph) -> None:
    if not graph.target.takes_networks:
        return
    plans = _useful(channel_axes(graph)[1])
    chosen = {node for region in _regions(plans) if _gain(graph, region) > 0 for node in region}
    moved: dict[tuple[Value, int], Value] = {}

    def as_last(node: Node, value: Value, axis: int | None) -> Value:
        if axis is not None and (value, axis) not in moved:
            (moved[value, axis],) = graph.splice(node, jnp.moveaxis, value, axis, -1)
        return value if axis is None else moved[value, axis]

    def as_before(node: Node, value: Value, axis: int | None) -> Value:
        """The graph drops it again, if only moved nodes read it."""
        if axis is not None:
            (before,) = graph.splice(node, jnp.moveaxis, value, -1, axis)
            moved[before, axis] = value
        return value if axis is None else before

    for node, plan in plans.items():
        if node in chosen:
            inputs = [as_last(node, *pair) for pair in zip(node.inputs, plan.inputs, strict=True)]
            pairs = zip(node.outputs, plan.outputs, strict=True)
            axes = [axis if value.users else None for value, axis in pairs]
            found = zip(plan.build(graph, inputs), axes, strict=True)
            graph.replace(node.outputs, [as_before(node, *pair) for pair in found])


def channel_axes(graph: Graph) -> tuple[dict[Value, int], Plans]:
    """The values whose channels are not last, and how to move the nodes that make or read them."""
    axes, plans = dict[Value, int](), Plans()
    for node in graph.in_order():
        if not (plan := _plan(node, axes)):
            continue
        if all(moves.is_plain(value.aval) for value in (*node.inputs, *node.outputs)):
            inputs, outputs = (
                _not_last(node.inputs, plan.inputs),
                _not_last(node.outputs, plan.outputs),
            )
            plans[node] = plan._replace(inputs=inputs, outputs=outputs)
            axes |= {v: i for v, i in zip(node.outputs, outputs, strict=True) if i is not None}
    return axes, plans


def _plan(node: Node, axes: dict[Value, int]) -> Moved | None:
    if node.op:
        return sinking.of_op(node) if node.op.implementation in (None, "cpu") else None
    if followed := [value for value in node.inputs if value in axes]:
        largest = max(followed, key=lambda value: value.aval.size)
        return None if node.eqn.effects else sinking.through(node, largest, axes[largest])
    if moved_from_last(node) is None:
        return None
    return sinking.through(node, node.inputs[0], node.inputs[0].aval.ndim - 1)


def moved_from_last(node: Node | None) -> int | None:
    """If it is a transposition that only moves the last axis: to where."""
    if not node or node.name != "transpose" or not moves.is_plain(node.outputs[0].aval):
        return None
    order = node.params["permutation"]
    axis = order.index(len(order) - 1)
    return axis if sinking.last(order, axis) == tuple(range(len(order))) else None


def _not_last(values: list[Value], axes: Any) -> list[int | None]:
    return [None if i == v.aval.ndim - 1 else i for v, i in zip(values, axes, strict=True)]


def _reads_moved(plans: Plans, node: Node, value: Value, axis: int | None) -> bool:
    """Whether a node would read the value with just this axis moved."""
    pairs = zip(node.inputs, plans[node].inputs, strict=True) if node in plans else ()
    return axis is not None and {own for given, own in pairs if given is value} == {axis}


def _useful(plans: Plans) -> Plans:
    """Without the steps that lead to no op, reduction or transposition that would be cancelled."""
    kept = Plans()
    for node, plan in reversed(plans.items()):
        is_end = plan.is_cancelled and plan.inputs != [None]
        pairs = zip(node.outputs, plan.outputs, strict=True)
        leads_on = any(_reads_moved(kept, user, *pair) for pair in pairs for user in pair[0].users)
        is_unread = not any(value.users and value.aval.size for value in node.outputs)
        if node.op or node.name in sinking.REDUCTIONS or is_end or leads_on or is_unread:
            kept[node] = plan
    return dict(reversed(kept.items()))


def _regions(plans: Plans) -> list[Plans]:
    neighbours: dict[Node, list[Node]] = {node: [] for node in plans}
    for node, plan in plans.items():
        for value, axis in zip(node.outputs, plan.outputs, strict=True):
            for user in (own for own in value.users if _reads_moved(plans, own, value, axis)):
                neighbours[node].append(user)
                neighbours[user].append(node)
    regions = []
    while neighbours:
        region, pending = Plans(), [next(iter(neighbours))]
        while pending:
            region[node] = plans[node := pending.pop()]
            pending += neighbours.pop(node, ())
        regions.append(region)
    return regions


def _gain(graph: Graph, region: Plans) -> float:
    """In nanoseconds."""
    problems = [graph.target.problem(*_as_called(node)) for node in region if node.op]
    if any(choice.is_tuned(problem, graph.target.tuning) for problem in problems):
        return -math.inf  # The tuning's choice is for the layer as it is.
    layers = max(collections.Counter("y" in own.results for own in problems).values(), default=1)
    before = sum(map(_nanoseconds, problems))
    after = sum(_nanoseconds(own.replace(op=own.op.channels_last())) for own in problems)
    gain = before - after / (1 + NEIGHBOUR_GAIN * min(layers - 1, MAX_NEIGHBOURS))
    saved = _elements_saved(region)
    is_lone = layers == 1 and all(own.op.name == "convolution" for own in problems)
    if is_lone and (saved < 0 or not any(plan.is_cancelled for plan in region.values())):
        gain = min(gain, 0)  # Its kernels transpose in cache, and the estimates err by more.
    return gain + TRANSPOSING * saved


def _as_called(node: Node) -> tuple:
    return node.op, node.params["operands"][0], node.inputs[0].aval, node.params["results"]


def _elements_saved(region: Plans) -> int:
    """Those of the transpositions that are cancelled, less those of the ones at the edges."""
    made, edges, saved = set(), set(), 0
    for node, plan in region.items():
        for value, axis in zip(node.outputs, plan.outputs, strict=True):
            made.add((value, axis))
            if not all(_reads_moved(region, user, value, axis) for user in value.users):
                edges.add((value, axis))
        saved += node.outputs[0].aval.size * (plan.is_cancelled and not moves.is_reshape(node))
    for node, plan in region.items():
        edges |= set(zip(node.inputs, plan.inputs, strict=True)) - made
    return saved - sum(moved_elements(*edge) for edge in edges)


def moved_elements(value: Value, axis: int | None) -> int:
    """XLA folds a transposition into a broadcast."""
    is_broadcast = value.made_by("broadcast_in_dim") and not moves.is_reshape(value.producer)
    order = sinking.last(range(value.aval.ndim), axis)
    return 0 if is_broadcast or moves.is_in_order(value.shape, order) else value.aval.size


def _nanoseconds(problem: Problem) -> float:
    able = (own for own in choice.candidates(problem) if own.backend != "xla" and own.configuration)
    if not (best := next(able, None)):
        return WITHOUT_KERNEL * math.prod(problem.shape("x"))
    kernel = best.configuration.kernel
    return kernel.nanoseconds(kernel.share(problem)[0])
