"""Runs the three stages on a jaxpr, and on the programs within it. Other equations stay."""

import abc
import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn

from jkernels._core.placement import placement
from jkernels._core.primitive import op_p
from jkernels._core.tuning import Tuning
from jkernels._rewrite import nested, raising, staging
from jkernels._rewrite.graph import Graph, jit_body
from jkernels._rewrite.layers import Layers

# JAX's caches go by a jaxpr's identity. None stands for the jaxpr itself, which must not be kept.
_DONE: weakref.WeakKeyDictionary[Any, dict["_Walk", Any]] = weakref.WeakKeyDictionary()


def run(thunk: Callable[[], Any], implementation: str | None, tuning: Tuning | None) -> Any:
    """`thunk()`, rewritten for the platform of its arrays."""
    # With no `jit` around it, a call that has layers is left whole, so that it is compiled once.
    is_staged = isinstance(jax.lax.iota("int32", 1), jax.core.Tracer)

    def rewritten(program: Any) -> Any:
        target = raising.Target(placement(program.consts)[0], implementation, tuning)
        program = Rewriter(target).program(program, is_staged)
        return _Tuner(tuning).jaxpr(program) if tuning else program

    return staging.call(thunk, rewritten)


class _Walk(abc.ABC):
    """Rewrites a jaxpr and those within it, each only once."""

    @abc.abstractmethod
    def _stages(self, jaxpr: Jaxpr) -> Jaxpr:
        """The same object, if nothing in it changes."""

    def call(self, thunk: Callable[[], Any]) -> Any:
        return staging.call(thunk, self.jaxpr)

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


@dataclasses.dataclass(frozen=True)
class _Tuner(_Walk):
    """Gives each op the tuning, which its derivatives inherit and its lowering reads."""

    tuning: Tuning

    def _stages(self, jaxpr: Jaxpr) -> Jaxpr:
        def tuned(eqn: JaxprEqn) -> JaxprEqn:
            if eqn.primitive is not op_p or (op := eqn.params["op"]).tuning:
                return nested.rewritten(eqn, self)
            return eqn.replace(params=eqn.params | {"op": op.replace(tuning=self.tuning)})

        eqns = [*map(tuned, jaxpr.eqns)]
        return jaxpr if eqns == jaxpr.eqns else jaxpr.replace(eqns=eqns)


@dataclasses.dataclass(frozen=True)
class Rewriter(_Walk):
    target: raising.Target

    def program(self, program: Any, is_staged: bool) -> Any:
        """The outermost closed jaxpr. If it is being staged, its constants are the program's."""
        found = self._stages(program.jaxpr, is_staged, program.consts)
        return found if program.jaxpr is program else program.replace(jaxpr=found)

    def _stages(self, jaxpr: Jaxpr, is_staged: bool = True, consts: Sequence[Any] = ()) -> Jaxpr:
        def body(eqn: JaxprEqn) -> Any:
            inner = jit_body(eqn)
            is_kept = inner and not is_staged and _has_layers(inner)
            return None if is_kept else inner or raising.respelled(eqn)

        if _has_layers(jaxpr):
            graph = Graph(jaxpr, body, consts)
            if replaced := Layers(graph, self.target, is_staged).replacements():
                return graph.rebuilt(replaced, lambda eqn: nested.rewritten(eqn, self))
        eqns = [nested.rewritten(eqn, self) for eqn in jaxpr.eqns]
        return jaxpr if eqns == jaxpr.eqns else jaxpr.replace(eqns=eqns)


def _has_layers(jaxpr: Any) -> bool:
    """Whether there are any in it, or in the calls that can be inlined."""
    return any(
        raising.is_layer(e) or ((own := jit_body(e)) and _has_layers(own)) for e in jaxpr.eqns
    )
