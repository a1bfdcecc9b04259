"""Traces a call to a jaxpr, and evaluates a rewritten one, with the effects of an ordinary call."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state, jaxpr_as_fun, take_current_trace

from jkernels._rewrite import heap


def call(thunk: Callable[[], Any], rewritten: Callable[[Any], Any], roots: list[Any]) -> Any:
    """`thunk()`. Its inputs are constants of the trace, so none needs to be an array.

    `roots` lead to the objects that it may change. If it raises, those that it gave a tracer get
    their earlier contents back.
    """
    # Flax lets only the trace that made a module change it. The mark of that trace is exchanged
    # for the mark of this one, and back.
    outer = get_opaque_trace_state()
    before = [(o, own, heap.slots(o)) for o, own in heap.search(roots, _is_mark(outer))]
    result: list[Any] = []
    holders: list[Any] = []
    # Holes take the tracers' places until the arrays are known, so that none outlives its trace.
    holes: dict[int, object] = {}  # by the tracer's id
    sets: list[set] = []

    def traced() -> list[Any]:
        inner = get_opaque_trace_state()
        with take_current_trace() as trace:
            is_inner = _is_mark(inner)

        def is_own(value: Any) -> bool:
            return issubclass(type(value), jax.core.Tracer) and value._trace is trace

        tracers: dict[int, Any] = {}
        for owner in (owner for owner, marks, _ in before if marks):
            heap.exchange(owner, lambda value: inner if _is_mark(outer)(value) else value)
        try:
            result.append(thunk())
        finally:
            for owner, found in heap.search([result, roots], lambda v: is_own(v) or is_inner(v)):
                if issubclass(type(owner), set):
                    sets.append(owner)
                if any(map(is_inner, found)):
                    heap.exchange(owner, lambda value: outer if is_inner(value) else value)
                if own := {id(value): value for value in found if is_own(value)}:
                    holders.append(owner)
                    tracers |= own
        for owner, found in heap.search(result, is_own):
            if not all(heap.can_write(owner, value) for value in found):
                raise TypeError(
                    f"the accelerated function returned arrays inside a {type(owner).__name__}, "
                    "which cannot be filled in. Return them in a list, a dict or a plain object"
                )
        holes.update((key, object()) for key in tracers)
        _exchange(holders, tracers.values(), holes.values())
        return [*tracers.values()]

    try:
        values = jaxpr_as_fun(rewritten(jax.make_jaxpr(traced)()))()
    except BaseException:
        harmed = set(map(id, holders))
        for owner, _, slots in before:
            if id(owner) in harmed:
                heap.restore(owner, slots)
        raise
    # A constant comes out as a scalar or a NumPy array of a private type.
    arrays = [v if isinstance(v, jax.Array) else jnp.asarray(v) for v in values]
    _exchange(holders, holes.values(), arrays)
    # An array cannot be hashed, so a set holds its id. That is how Keras knows a layer's losses.
    ids = dict(zip(holes, map(id, arrays), strict=True))
    for owner in sets:
        stale = set.intersection(owner, ids)
        set.difference_update(owner, stale)
        set.update(owner, map(ids.get, stale))
    return result[0]


def _exchange(owners: list[Any], old: Iterable[Any], new: Iterable[Any]) -> None:
    pairs = dict(zip(map(id, old), new, strict=True))
    for owner in owners:
        heap.exchange(owner, lambda value: pairs.get(id(value), value))


def _is_mark(mark: Any) -> Callable[[Any], bool]:
    return lambda value: type(value) is type(mark) and value == mark
