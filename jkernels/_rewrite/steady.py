"""Runs a step whose state is an argument, but seldom changes, as fast as if it were constant.

The packed weights and the folded normalisations are further inputs of the compiled step. They are
worked out again whenever the state holds another array, so they are never stale, and new weights
need no new program.
"""

import functools
import operator
import weakref
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Jaxpr, Var

from jkernels._rewrite import constants
from jkernels._rewrite.graph import Graph
from jkernels._rewrite.passes import Compiler
from jkernels._rewrite.target import Target

Step = Callable[[Any, Any], tuple[Any, Any]]  # from a state and a batch, to results and a state


def jit(step: Step, target: Target) -> Step:
    """The arrays that the step returns as it got them are the steady ones."""

    # It computes nothing. Through it, JAX finds the program for these types and settings.
    @jax.jit
    def program_for(state: Any, batch: Any) -> _Program:
        return _Program(step, state, batch, target._replace(has_steady_state=True))

    return lambda state, batch: program_for(state, batch)(state, batch)


@jax.tree_util.register_static
class _Program:
    def __init__(self, step: Step, state: Any, batch: Any, target: Target) -> None:
        closed, types = jax.make_jaxpr(step, return_shape=True)(state, batch)
        jaxpr, count = closed.jaxpr, len(jax.tree.leaves(state))
        places = {var: place for place, var in enumerate(jaxpr.invars[:count])}
        # For each result, the array of the state that it is, if any.
        self._kept = [places.get(a) if isinstance(a, Var) else None for a in jaxpr.outvars]
        self._steady = [place for place in self._kept if place is not None]
        self._structure = jax.tree.structure(types)

        results = [a for a, place in zip(jaxpr.outvars, self._kept, strict=True) if place is None]
        inputs, names = [*jaxpr.constvars, *jaxpr.invars], jaxpr.debug_info.with_unknown_names()
        opened = Jaxpr([], inputs, results, jaxpr.eqns, jaxpr.effects, names)
        graph, compiler = Graph(opened, target), Compiler(target)
        for value, array in zip(graph.inputs, closed.consts, strict=False):
            value.known = array
        for place in self._steady:
            graph.inputs[len(closed.consts) + place].known = constants.Steady(place)
        found = compiler.graph(graph) or compiler.inner.jaxpr(opened)

        self._recipes = [value.known for value in graph.inputs[len(inputs) :]]
        self._run = jax.jit(functools.partial(jax.core.eval_jaxpr, found, [], *closed.consts))
        self._prepared: tuple[list[weakref.ref], list[jax.Array]] | None = None

    def __call__(self, state: Any, batch: Any) -> tuple[Any, Any]:
        given = jax.tree.leaves((state, batch))
        found = iter(self._run(*given, *self._derived(given)))
        leaves = [next(found) if place is None else given[place] for place in self._kept]
        return jax.tree.unflatten(self._structure, leaves)

    def _derived(self, state: list[Any]) -> list[jax.Array]:
        sources = [state[place] for place in self._steady]
        if prepared := self._prepared:
            references, arrays = prepared
            if all(map(operator.is_, sources, map(operator.call, references))):
                return arrays
        self._forget()
        arrays = [
            constants.shared(recipe.convert(constants.array(recipe.source, state)))
            for recipe in self._recipes
        ]
        if all(isinstance(source, jax.Array) for source in sources):  # Others change in place.
            self._prepared = [weakref.ref(source, self._forget) for source in sources], arrays
        return arrays

    def _forget(self, _: Any = None) -> None:
        self._prepared = None
