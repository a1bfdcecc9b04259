"""Runs the three stages on a jaxpr, and on the programs within it. Other equations stay."""

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn

from jkernels._core.placement import placement
from jkernels._core.primitive import op_p
from jkernels._rewrite import fusion, nested, normalisation, raising, replacement, staging
from jkernels._rewrite.graph import Graph, jit_body

# JAX's caches go by a jaxpr's identity. None stands for the jaxpr itself, which must not be kept.
_DONE: weakref.WeakKeyDictionary[Any, dict["Rewriter", Any]] = weakref.WeakKeyDictionary()


def run(thunk: Callable[[], Any], implementation: str | None, roots: list[Any]) -> Any:
    """`thunk()`, rewritten for the platform of its arrays. `roots` are as in `staging.call`."""
    # With no `jit` around it, a call that has layers is left whole, so that it is compiled once.
    is_staged = isinstance(jax.lax.iota("int32", 1), jax.core.Tracer)

    def rewritten(program: Any) -> Any:
        return Rewriter(placement(program.consts)[0], implementation).jaxpr(program, is_staged)

    return staging.call(thunk, rewritten, roots)


@dataclasses.dataclass(frozen=True)
class Rewriter:
    platform: str
    implementation: str | None = None

    def call(self, thunk: Callable[[], Any]) -> Any:
        return staging.call(thunk, self.jaxpr, [])

    def jaxpr(self, jaxpr: Any, inlines_layers: bool = True) -> Any:
        done = _DONE.setdefault(jaxpr, {})
        if self not in done:
            if isinstance(jaxpr, Jaxpr):
                found = self._stages(jaxpr, inlines_layers)
            else:  # Before JAX 0.11, a closed jaxpr wraps an open one.
                inner = self.jaxpr(jaxpr.jaxpr, inlines_layers)
                found = jaxpr if inner is jaxpr.jaxpr else jaxpr.replace(jaxpr=inner)
            done[self] = None if found is jaxpr else found
        return jaxpr if done[self] is None else done[self]

    def _stages(self, jaxpr: Jaxpr, inlines_layers: bool) -> Jaxpr:
        def body(eqn: JaxprEqn) -> Any:
            inner = jit_body(eqn)
            is_kept = inner and not inlines_layers and _has_layers(inner)
            return None if is_kept else inner or raising.respelled(eqn)

        if _has_layers(jaxpr):
            graph = Graph(jaxpr, body)
            if replaced := self._replacements(graph):
                return graph.rebuilt(replaced, lambda eqn: nested.rewritten(eqn, self))
        eqns = [nested.rewritten(eqn, self) for eqn in jaxpr.eqns]
        return jaxpr if eqns == jaxpr.eqns else jaxpr.replace(eqns=eqns)

    def _replacements(self, graph: Graph) -> dict[int, JaxprEqn | None]:
        replaced: dict[int, JaxprEqn | None] = {}
        for index, eqn in enumerate(graph.eqns):
            if not raising.is_layer(eqn):
                continue
            found = raising.raised(eqn, self.platform, self.implementation)
            if not isinstance(found, raising.Raised):
                if eqn.primitive is op_p and self.implementation:
                    op = eqn.params["op"]
                    op = op.replace(implementation=op.implementation or self.implementation)
                    replaced[index] = eqn.replace(params=eqn.params | {"op": op})
                continue
            layer, kernel = found
            tail, unfused = (
                fusion.Tail(graph, (index,), layer.channel_axis, layer.op.epilogue),
                None,
            )
            if kernel:
                tail, unfused = fusion.extended(tail, kernel, replaced)
            # It takes the last equation's place, where all of its operands are known.
            replaced |= dict.fromkeys(tail.indices)
            replaced[tail.indices[-1]] = replacement.of_layer(layer, tail, unfused)
            if kernel and self.platform == "cpu":
                replaced |= normalisation.replacements(tail, replaced)
        return replaced


def _has_layers(jaxpr: Any) -> bool:
    """Whether there are any in it, or in the calls that can be inlined."""
    return any(
        raising.is_layer(e) or ((own := jit_body(e)) and _has_layers(own)) for e in jaxpr.eqns
    )
