"""Raises each layer of a graph, gives it its tail, prepares its weights, and joins blocks."""

import dataclasses
from collections.abc import Callable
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
from jkernels._rewrite.gradients import Gradients
from jkernels._rewrite.graph import Graph
from jkernels._rewrite.raising import Raised
from jkernels._rewrite.replacement import Call


@dataclasses.dataclass
class Layers:
    graph: Graph
    target: raising.Target
    prepares: bool  # whether the result is compiled once, with its constants
    replaced: dict[int, JaxprEqn | None] = dataclasses.field(default_factory=dict)

    def replacements(self) -> dict[int, JaxprEqn | None]:
        calls, gradients = [], Gradients(self.graph)
        for find in (self._normalisation, self._layer):
            for index in range(len(self.graph.eqns)):
                if index in self.replaced or self._with_its_gradients(find, index, gradients):
                    continue
                if call := find(self.graph, index, self.prepares):
                    calls.append(self._claim(call))
        # A call takes its last equation's place, where all of its operands are known.
        for own in blocks.joined(calls, self.target.platform, self.replaced):
            if isinstance(own, Call):
                self.replaced[own.tail.indices[-1]] = replacement.of_call(own)
            else:
                self.replaced |= own.replacements()
        return gradients.pruned(self.replaced)

    def _with_its_gradients(self, find: Callable[..., Any], index: int, own: Gradients) -> bool:
        """Replaces a layer and its backward pass together, if the program has both."""
        call = own.may_have(index) and find(own.forward, index, False)
        found = own.replacements(call, self.replaced) if call else {}
        self.replaced |= found
        return bool(found)

    def _claim(self, call: Call) -> Call:
        self.replaced |= dict.fromkeys(call.earlier + call.tail.indices)
        if call.moments:
            self.replaced[call.earlier[0]] = call.moments
        if self.target.platform == "cpu" and call.layer.op.name == "convolution":
            self.replaced |= batch_norm.replacements(call.tail, self.replaced)
        return call._replace(tail=constants.folded(call.tail)) if self.prepares else call

    def _normalisation(self, graph: Graph, index: int, prepares: bool) -> Call | None:
        if self.target.platform != "cpu" or not (
            found := norms.starting_at(graph, index, self.replaced)
        ):
            return None
        raised = raising.between(found.layer, found.x.aval, self.target)
        if not isinstance(raised, Raised) or not raised.configuration:
            return None
        for dtype in (found.tail.dtype, None):  # If it never rounds to x's type, x is widened.
            tail = dataclasses.replace(found.tail, dtype=dtype)
            tail, unfused = fusion.extended(tail, raised.configuration.kernel, self.replaced)
            if tail.is_rounded:
                break
        op, moments = (
            raised.layer.op.replace(epilogue=tail.epilogue, unfused=unfused),
            found.moments(),
        )
        operands = {"x": found.x} | ({"moments": moments.outvars[-1]} if moments else {})
        return Call(raised.layer._replace(op=op), tail, operands, None, found.earlier, moments)

    def _layer(self, graph: Graph, index: int, prepares: bool) -> Call | None:
        eqn, earlier = graph.eqns[index], tuple[int, ...]()
        if not raising.is_layer(eqn):
            return None
        lhs: Any = eqn.invars[0]
        if (padded := raising.with_padding(eqn, graph)) and graph.readers[lhs] == {index}:
            eqn, earlier = padded, (graph.written_at[lhs],)
        is_prepared = prepares and self.target.platform == "cpu" and len(eqn.invars) > 1
        w = constants.value(graph, eqn.invars[1]) if is_prepared else None
        raised = raising.raised(eqn, self.target._replace(has_constant_weights=w is not None))
        if not isinstance(raised, Raised):
            if eqn.primitive is op_p and self.target.implementation:
                op = eqn.params["op"]
                op = op.replace(implementation=op.implementation or self.target.implementation)
                self.replaced[index] = eqn.replace(params=eqn.params | {"op": op})
            return None

        layer, problem, configuration = raised
        operands, panels = dict(zip(layer.names, eqn.invars, strict=False)), None
        tail = fusion.Tail(graph, (index,), layer.channel_axis, layer.op.epilogue)
        if not configuration:
            return Call(layer, tail, operands, None, earlier)
        tail, unfused = fusion.extended(tail, configuration.kernel, self.replaced)
        op = layer.op.replace(epilogue=tail.epilogue, unfused=unfused, may_round=bool(layer.orders))
        panel = configuration.kernel.panel(problem, configuration)
        if panel and w is not None and operands.get("w") is eqn.invars[1]:
            op, panels = op.prepared(w.transpose(layer.orders[1]) if layer.orders else w, panel)
            del operands["w"]
        elif eqn.primitive.name == "dot_general" and not spellings.gains(
            layer, problem, tail.epilogue
        ):
            return None
        return Call(layer._replace(op=op), tail, operands, panels, earlier)
