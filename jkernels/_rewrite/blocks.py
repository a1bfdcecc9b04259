"""Joins calls into blocks, where a kernel runs several layers faster than one by one."""

import functools
import itertools
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn

from jkernels._core import Names, choice, lowering, primitive
from jkernels._ops.block import Block
from jkernels._ops.conv.passes import Forward
from jkernels._rewrite import replacement, spellings
from jkernels._rewrite.graph import Graph
from jkernels._rewrite.replacement import Call, Form


class Joined(NamedTuple):
    calls: Sequence[Call]
    gate: tuple[int, Any, Any] | None = None  # the product's equation, x and the gate
    sums: int | None = None  # the equation that finds them

    @property
    def op(self) -> Block:
        layers = [call.layer for call in self.calls]
        ops, groups = zip(*((own.op, own.groups) for own in layers), strict=True)
        casts = any(call.tail.has_cast for call in self.calls[:-1])
        return Block(ops, groups, bool(self.gate), casts, checks_nan=ops[0].checks_nan)

    @property
    def results(self) -> Names:
        return ("y",) if self.sums is None else ("y", "sums")

    def is_faster(self, platform: str) -> bool:
        x = self.calls[0].operands["x"].aval
        like = self.calls[0].layer.like(x)
        problem = lowering.describe(
            self.op, "x", like, self.results, platform, x.sharding.mesh.size
        )
        return choice.choose(problem).backend != "xla"

    def replacements(self) -> dict[int, JaxprEqn | None]:
        (first, *rest), last = self.calls, self.calls[-1].tail
        graph, inputs = last.graph, [*first.inputs, *(a for call in rest for a in call.inputs[1:])]
        results, absorbed = [last.z], []
        if self.gate:
            absorbed, inputs = [self.gate[0]], [self.gate[1], *inputs[1:], self.gate[2]]
        if self.sums is not None:
            absorbed, results = [self.sums], [last.z, *graph.eqns[self.sums].outvars]
        forms = tuple(call.form for call in self.calls)
        function = functools.partial(jkernels_block, self.op, self.results, forms)
        eqn = replacement.equation(function, inputs, graph.eqns[first.tail.indices[0]], results)
        return dict.fromkeys(absorbed) | {last.indices[-1]: eqn}


def joined(calls: list[Call], platform: str, claimed: Container[int]) -> Iterator[Joined | Call]:
    """Each call once, in a block or on its own. The earliest and then the longest block wins."""
    by_start = {i: c for c in calls if _can_join(c) for i in (*c.earlier, c.tail.indices[0])}
    done: set[int] = set()
    for call in calls:
        if id(call) in done:
            continue
        options = _options(call, by_start, claimed) if platform == "cpu" and _can_join(call) else ()
        found = next((own for own in options if own.is_faster(platform)), None)
        done.update(map(id, found.calls if found else ()))
        yield found or call


def _can_join(call: Call) -> bool:
    layer, x = call.layer, next(iter(call.operands.values()))
    if (
        not isinstance(layer.op, Forward)
        or layer.names[-1] != "y"
        or not spellings.is_plain(x.aval)
    ):
        return False
    is_in_order = all(own == tuple(range(len(own))) for own in layer.orders[::2])
    has_one_batch_axis = layer.reshapes or x.aval.ndim == layer.op.rank + 2
    is_alike = x.aval.dtype == call.tail.first.dtype and (
        not layer.orders or x.aval.dtype == layer.op.weight_dtype
    )
    return (
        is_in_order and has_one_batch_axis and is_alike and layer.op.implementation in (None, "cpu")
    )


def _options(call: Call, by_start: dict[int, Call], claimed: Container[int]) -> Iterator[Joined]:
    graph, chain = call.tail.graph, [call]
    if gate := _gate(graph, call, claimed):
        yield Joined(chain, gate)
    while len(chain) < 3 and len(readers := graph.readers[(tail := chain[-1].tail).z]) == 1:
        later = by_start.get(min(readers))
        if not later or later.operands["x"] is not tail.z or tail.z.aval.shape != tail.first.shape:
            break
        if later.layer.op.rank != call.layer.op.rank or sum(a is tail.z for a in later.inputs) > 1:
            break
        chain = [*chain, later]
    for count in range(len(chain), 1, -1):
        if (sums := _sums(graph, chain[count - 1], claimed)) is not None:
            yield Joined(chain[:count], sums=sums)
        yield Joined(chain[:count])


def _gate(graph: Graph, call: Call, claimed: Container[int]) -> tuple[int, Any, Any] | None:
    x = call.operands["x"]
    writer = graph.writer(x)
    if not writer or writer.primitive.name != "mul" or x.aval.ndim != call.layer.op.rank + 2:
        return None
    source, gate = sorted(list[Any](writer.invars), key=lambda atom: -atom.aval.size)
    shape, index = x.aval.shape, graph.written_at[x]
    is_gate = gate.aval.shape == (shape[0], *[1] * (len(shape) - 2), shape[-1]) != shape
    is_private = (
        graph.readers[x] == {call.tail.indices[0]} and sum(a is x for a in call.inputs) == 1
    )
    is_alike = source.aval.shape == shape and source.aval.dtype == gate.aval.dtype == x.aval.dtype
    return (
        (index, source, gate)
        if is_gate and is_private and is_alike and index not in claimed
        else None
    )


def _sums(graph: Graph, call: Call, claimed: Container[int]) -> int | None:
    z = call.tail.z
    for index in sorted(graph.readers[z]) if z.aval.shape == call.tail.first.shape else ():
        eqn = graph.at(index)
        is_sum = eqn and eqn.primitive.name == "reduce_sum" and index not in claimed
        if eqn and is_sum and sorted(eqn.params["axes"]) == [*range(1, z.aval.ndim - 1)]:
            return index
    return None


@functools.partial(jax.jit, static_argnums=range(3))
def jkernels_block(op: Block, results: Names, forms: tuple[Form, ...], x: Any, *inputs: Any) -> Any:
    left, arrays = iter(inputs), dict[str, Any]()
    for index, form in enumerate(forms):
        count = len(form.names) + len(form.steps) - 1
        own = form.arrays([None if index else x, *itertools.islice(left, count)])
        arrays |= {name if name == "x" else f"{index}.{name}": array for name, array in own.items()}
    if op.is_gated:
        arrays["gate"] = next(left).reshape(len(x), -1)
    found = primitive.bind(op, results, **{"x": arrays.pop("x")} | arrays)
    return [forms[-1].result(found["y"]), *(found[name] for name in results[1:])]
