"""Rewrites a jaxpr, and the programs within it, by running the passes on its graph."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxpr_as_fun

from jkernels._core.primitive import op_p
from jkernels._rewrite import layer, moves, nested, raising, trace
from jkernels._rewrite.fusing import blocks, inputs, layout, loops, memory, outputs, weights
from jkernels._rewrite.graph import Graph
from jkernels._rewrite.target import Target


def _hoist_moves(graph: Graph) -> None:
    loops.hoist_moves(graph, Compiler(graph.target).in_loop.jaxpr)


# These find the ops. The others leave alone a graph that has none, even in its loops.
FIRST_PASSES = (raising.raise_ops, _hoist_moves)
PASSES = (
    layout.to_channels_last,
    outputs.fuse_outputs,
    moves.cancel_reshapes,
    memory.recompute_centring,
    memory.keep_masks,
    weights.read_weights_as_stored,
    weights.multiply_as_stored,
    weights.pack_weights,
    weights.round_weights_as_packed,
    blocks.form_blocks,
    memory.keep_inputs,
    memory.normalise_in_place,
    inputs.fuse_inputs,
)

# JAX's caches go by a jaxpr's identity. None stands for the jaxpr itself, which must not be kept.
_DONE: weakref.WeakKeyDictionary[Any, dict["Compiler", Any]] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Compiler:
    target: Target

    @property
    def inner(self) -> "Compiler":
        """That of a program within this one."""
        own = self.target._replace(is_staged=True, is_in_loop=False, has_steady_state=False)
        return Compiler(own)

    @property
    def in_loop(self) -> "Compiler":
        return Compiler(self.inner.target._replace(is_in_loop=True))

    def call(self, thunk: Callable[[], Any]) -> Any:
        """`thunk()`, rewritten."""
        return trace.call(thunk, lambda program: jaxpr_as_fun(self.jaxpr(program))())

    def program(self, program: Any) -> Any:
        """The outermost closed jaxpr, whose constants are known."""
        found = self._compiled(program.jaxpr, program.consts)
        return found if program.jaxpr is program else program.replace(jaxpr=found)

    def jaxpr(self, jaxpr: Any) -> Any:
        """An open or a closed one. It is the same object, if nothing in it changes."""
        done = _DONE.setdefault(jaxpr, {})
        if self not in done:
            if isinstance(jaxpr, Jaxpr):
                found = self._compiled(jaxpr)
            else:  # Before JAX 0.11, a closed jaxpr wraps an open one.
                inner = self.jaxpr(jaxpr.jaxpr)
                found = jaxpr if inner is jaxpr.jaxpr else jaxpr.replace(jaxpr=inner)
            done[self] = None if found is jaxpr else found
            _DONE.setdefault(found, {}).setdefault(self, None)
        return jaxpr if done[self] is None else done[self]

    def graph(self, graph: Graph) -> Jaxpr | None:
        """None if the passes leave it as it is."""
        for run in FIRST_PASSES:
            run(graph)
        for run in PASSES if graph.is_changed or any(node.op for node in graph.nodes) else ():
            run(graph)
        return graph.jaxpr(lambda eqn: _as_call(self._within(eqn))) if graph.is_changed else None

    def _compiled(self, jaxpr: Jaxpr, consts: Sequence[Any] = ()) -> Jaxpr:
        if nested.has_layers(jaxpr) and (found := self.graph(Graph(jaxpr, self.target, consts))):
            return found
        eqns = [*map(self._within, jaxpr.eqns)]
        return jaxpr if eqns == jaxpr.eqns else jaxpr.replace(eqns=eqns)

    def _within(self, eqn: JaxprEqn) -> JaxprEqn:
        """An op gets the tuning, which its derivatives inherit and its lowering reads."""
        if eqn.primitive is op_p:
            op, tuning = self.target.named(eqn.params["op"]), self.target.tuning
            op = op.replace(tuning=tuning) if tuning and not op.tuning else op
            return eqn if op is eqn.params["op"] else eqn.replace(params=eqn.params | {"op": op})
        return nested.rewritten(eqn, self.in_loop if eqn.primitive.name == "scan" else self.inner)


@functools.partial(jax.jit, static_argnums=range(3))
def jkernels_layer(op: Any, names: Any, results: Any, *arrays: jax.Array) -> list[jax.Array]:
    return layer.call(op, names, results, *arrays)


def _as_call(eqn: JaxprEqn) -> JaxprEqn:
    """An op in a `jit` of its own, which JAX transforms only once for layers that are alike."""
    if eqn.primitive is not op_p:
        return eqn
    static = (eqn.params[name] for name in ("op", "operands", "results"))
    function = functools.partial(jkernels_layer, *static)
    (call,) = nested.trace(eqn, function, *(atom.aval for atom in eqn.invars)).eqns
    return call.replace(invars=eqn.invars, outvars=eqn.outvars, source_info=eqn.source_info)
