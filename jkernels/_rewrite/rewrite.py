"""Runs the three stages on a jaxpr, and on the programs within it. Other equations stay."""

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn

from jkernels._core.placement import placement
from jkernels._rewrite import nested, raising, staging
from jkernels._rewrite.graph import Graph, jit_body
from jkernels._rewrite.layers import Layers

# JAX's caches go by a jaxpr's identity. None stands for the jaxpr itself, which must not be kept.
_DONE: weakref.WeakKeyDictionary[Any, dict["Rewriter", Any]] = weakref.WeakKeyDictionary()


def run(thunk: Callable[[], Any], implementation: str | None, roots: list[Any]) -> Any:
    """`thunk()`, rewritten for the platform of its arrays. `roots` are as in `staging.call`."""
    # With no `jit` around it, a call that has layers is left whole, so that it is compiled once.
    is_staged = isinstance(jax.lax.iota("int32", 1), jax.core.Tracer)

    def rewritten(program: Any) -> Any:
        return Rewriter(placement(program.consts)[0], implementation).program(program, is_staged)

    return staging.call(thunk, rewritten, roots)


@dataclasses.dataclass(frozen=True)
class Rewriter:
    platform: str
    implementation: str | None = None

    def call(self, thunk: Callable[[], Any]) -> Any:
        return staging.call(thunk, self.jaxpr, [])

    def program(self, program: Any, is_staged: bool) -> Any:
        """The outermost closed jaxpr. If it is being staged, its constants are the program's."""
        found = self._stages(program.jaxpr, is_staged, program.consts)
        return found if program.jaxpr is program else program.replace(jaxpr=found)

    def jaxpr(self, jaxpr: Any) -> Any:
        done = _DONE.setdefault(jaxpr, {})
        if self not in done:
            if isinstance(jaxpr, Jaxpr):
                found = self._stages(jaxpr)
            else:  # Before JAX 0.11, a closed jaxpr wraps an open one.
                inner = self.jaxpr(jaxpr.jaxpr)
                found = jaxpr if inner is jaxpr.jaxpr else jaxpr.replace(jaxpr=inner)
            done[self] = None if found is jaxpr else found
        return jaxpr if done[self] is None else done[self]

    def _stages(self, jaxpr: Jaxpr, is_staged: bool = True, consts: Sequence[Any] = ()) -> Jaxpr:
        def body(eqn: JaxprEqn) -> Any:
            inner = jit_body(eqn)
            is_kept = inner and not is_staged and _has_layers(inner)
            return None if is_kept else inner or raising.respelled(eqn)

        if _has_layers(jaxpr):
            graph = Graph(jaxpr, body, consts)
            if replaced := Layers(
                graph, self.platform, self.implementation, is_staged
            ).replacements():
                return graph.rebuilt(replaced, lambda eqn: nested.rewritten(eqn, self))
        eqns = [nested.rewritten(eqn, self) for eqn in jaxpr.eqns]
        return jaxpr if eqns == jaxpr.eqns else jaxpr.replace(eqns=eqns)


def _has_layers(jaxpr: Any) -> bool:
    """Whether there are any in it, or in the calls that can be inlined."""
    return any(
        raising.is_layer(e) or ((own := jit_body(e)) and _has_layers(own)) for e in jaxpr.eqns
    )
