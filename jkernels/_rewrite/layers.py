"""Raises each layer of a graph, gives it its tail, prepares its weights, and joins blocks."""

import dataclasses
from typing import Any

from jax.extend.core import JaxprEqn

from jkernels._core.primitive import op_p
from jkernels._rewrite import (
    batch_norm,
    blocks,
    constants,
    fusion,
    norms,
    raising,
    replacement,
    spellings,
)
from jkernels._rewrite.graph import Graph
from jkernels._rewrite.raising import Raised
from jkernels._rewrite.replacement import Call


@dataclasses.dataclass
class Layers:
    graph: Graph
    platform: str
    implementation: str | None
    prepares: bool  # whether the result is compiled once, with its constants
    replaced: dict[int, JaxprEqn | None] = dataclasses.field(default_factory=dict)

    def replacements(self) -> dict[int, JaxprEqn | None]:
        calls = []
        for find in (self._normalisation, self._layer):
            for index in range(len(self.graph.eqns)):
                if index not in self.replaced and (call := find(index)):
                    calls.append(call)
        # A call takes its last equation's place, where all of its operands are known.
        for own in blocks.joined(calls, self.platform, self.replaced):
            if isinstance(own, Call):
                self.replaced[own.tail.indices[-1]] = replacement.of_call(own)
            else:
                self.replaced |= own.replacements()
        return self.replaced

    def _claim(self, call: Call) -> Call:
        self.replaced |= dict.fromkeys(call.earlier + call.tail.indices)
        return call._replace(tail=constants.folded(call.tail)) if self.prepares else call

    def _normalisation(self, index: int) -> Call | None:
        if not (found := norms.starting_at(self.graph, index, self.replaced)):
            return None
        raised = raising.between(found.layer, found.x.aval, self.platform, self.implementation)
        if not isinstance(raised, Raised) or not raised.configuration:
            return None
        for dtype in (found.tail.dtype, None):  # If it never rounds to x's type, x is widened.
            tail = dataclasses.replace(found.tail, dtype=dtype)
            tail, unfused = fusion.extended(tail, raised.configuration.kernel, self.replaced)
            if tail.is_rounded:
                break
        op = raised.layer.op.replace(epilogue=tail.epilogue, unfused=unfused)
        return self._claim(
            Call(raised.layer._replace(op=op), tail, {"x": found.x}, None, found.earlier)
        )

    def _layer(self, index: int) -> Call | None:
        graph, eqn, earlier = self.graph, self.graph.eqns[index], tuple[int, ...]()
        if not raising.is_layer(eqn):
            return None
        lhs: Any = eqn.invars[0]
        if (padded := raising.with_padding(eqn, graph)) and graph.readers[lhs] == {index}:
            eqn, earlier = padded, (graph.written_at[lhs],)
        raised = raising.raised(eqn, self.platform, self.implementation)
        if not isinstance(raised, Raised):
            if eqn.primitive is op_p and self.implementation:
                op = eqn.params["op"]
                op = op.replace(implementation=op.implementation or self.implementation)
                self.replaced[index] = eqn.replace(params=eqn.params | {"op": op})
            return None

        layer, problem, configuration = raised
        operands, panels = dict(zip(layer.names, eqn.invars, strict=False)), None
        tail = fusion.Tail(graph, (index,), layer.channel_axis, layer.op.epilogue)
        if not configuration:
            return self._claim(Call(layer, tail, operands, None, earlier))
        tail, unfused = fusion.extended(tail, configuration.kernel, self.replaced)
        op = layer.op.replace(epilogue=tail.epilogue, unfused=unfused)
        may_prepare = self.prepares and "w" in operands
        panel = configuration.kernel.panel(problem, configuration) if may_prepare else 0
        if panel and (w := constants.value(graph, operands["w"])) is not None:
            op, panels = op.prepared(w.transpose(layer.orders[1]) if layer.orders else w, panel)
            del operands["w"]
        elif eqn.primitive.name == "dot_general" and not spellings.gains(
            layer, problem, tail.epilogue
        ):
            return None
        call = self._claim(Call(layer._replace(op=op), tail, operands, panels, earlier))
        if self.platform == "cpu":
            self.replaced |= batch_norm.replacements(tail, self.replaced)
        return call
