"""Finds the steps before a layer. They are read as the epilogue of a layer that does nothing."""

from collections.abc import Iterator
from typing import NamedTuple

from jkernels._core import Axis, Epilogue
from jkernels._ops.conv.passes import Forward
from jkernels._ops.resample import Sampling
from jkernels._rewrite import moves, nested
from jkernels._rewrite.fusing import outputs, sinking
from jkernels._rewrite.fusing.pieces import copying
from jkernels._rewrite.graph import Graph, Value
from jkernels._rewrite.layer import Layer

_MAX_STEP_NODES = 24


class Reading(NamedTuple):
    """x = resample(steps(start))"""

    start: Value
    steps: Layer | None = None
    axes: tuple[Sampling, ...] = ()


def with_steps(graph: Graph, x: Value, pixels: tuple[int, ...]) -> Reading:
    """With as many steps as there are. `pixels` are x's spatial sizes."""
    end, axes = _unreshaped(x), tuple[Sampling, ...]()
    if own := copying(end, pixels):
        end, axes = _unreshaped(end.made_by("jkernels").inputs[0]), own
    for start in reversed([*_before(end)]):
        between = {*graph.between([start], [end])} if len(start.users) > 1 else start.users
        graph.hidden = {user for user in start.users if user not in between}
        like = moves.reshaped_type(start.aval, (1, start.aval.size // x.shape[-1], x.shape[-1]))
        op = Forward((Axis(like.shape[1], 1),), x.shape[-1], x.shape[-1])
        order = tuple(range(start.aval.ndim))
        empty = Layer(op, like, (("x", ()),), (start,), start, order, x.aval.dtype)
        found, graph.hidden = outputs.extended(graph, empty, _fused_steps), ()
        is_in_order = moves.is_in_order(found.result.shape, found.order)
        if _unreshaped(found.result) is end and found.op.epilogue and is_in_order:
            return Reading(start, found, axes)
    return Reading(x)


def _fused_steps(steps: Epilogue) -> int:
    count = len(steps.by_channel())
    return count + steps.split(count)[1].matching(("activation", "clamp"))


def _before(end: Value) -> Iterator[Value]:
    """The values of its type that it is an elementwise function of, the nearest first."""
    pending, met = [end], {end}
    for value in pending:
        node = value.producer
        if not node or len(met) > _MAX_STEP_NODES:
            continue
        is_reshape = moves.is_reshape(node) and node.inputs[0].shape[-1:] == end.shape[-1:]
        if is_reshape or node.name in sinking.ELEMENTWISE or nested.custom_jvp(node.eqn):
            earlier = [
                v
                for v in dict.fromkeys(node.inputs)
                if v not in met and v.aval.size == end.aval.size
            ]
            met.update(earlier)
            pending += earlier
            yield from (
                v for v in earlier if v.aval.dtype == end.aval.dtype and not v.aval.weak_type
            )


def _unreshaped(value: Value) -> Value:
    """What it was before any reshapes that keep its channels."""
    while (node := value.producer) and moves.is_reshape(node):
        if node.inputs[0].shape[-1:] != value.shape[-1:]:
            break
        value = node.inputs[0]
    return value
