"""Recognises the activations of `jax.nn` in a graph, by comparing formulas with their own traces.

A custom derivative is part of the formula, and is traced too, since a name can be copied. So a
`relu` with a straight-through gradient is not `relu`, and neither is `jnp.maximum(z, 0)`, whose
derivative at 0 is 1/2.
"""

import functools
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jkernels._core import activations
from jkernels._core.epilogue import Activation, Clamp, named_activation
from jkernels._rewrite import nested
from jkernels._rewrite.graph import Graph, jit_body

_COMMUTATIVE = {"add", "mul", "max", "min"}
_OTHERS = {"div", "neg", "tanh", "logistic", "erfc", "integer_pow", "ge", "select_n"}
_OF_RULES = {"gt", "lt", "and"}
_MAX_EQUATIONS = 16

Formula = Hashable | None  # None stands for one that is no part of an activation.


def following(z: Any, graph: Graph) -> tuple[Activation | Clamp, list[int]] | None:
    """The activation that is the only use of z, with the indices of its equations."""
    known: dict[Any, Formula] = {z: "z"}
    pending, taken, numbers = set(graph.readers[z]), list[int](), set[float]()
    while pending and len(taken) < _MAX_EQUATIONS:
        taken.append(min(pending))
        pending.remove(taken[-1])
        eqn = graph.at(taken[-1])
        inputs = [_formula(atom, graph, known) for atom in eqn.invars] if eqn else []
        if not eqn or (found := _applied(eqn, inputs)) is None:
            break
        numbers |= {number for number in inputs if isinstance(number, float)}
        result: Any = eqn.outvars[0]
        if not pending and result.aval.shape == z.aval.shape:
            for alpha in (None, *numbers):
                if step := _steps(z.aval.dtype, alpha).get(found):
                    return step, taken
        known[result] = found
        pending |= graph.readers[result]
    return None


@functools.lru_cache(maxsize=256)
def _steps(dtype: np.dtype, alpha: float | None) -> dict[Formula, Activation | Clamp]:
    """By formula: the activations that have no parameter, or those that have, with this one."""
    found = {}
    for name in activations.NAMES:
        step, plain = named_activation(name), activations.plain(name)
        if (getattr(step, "alpha", None) is None) == (alpha is None):
            own = plain if alpha is None else lambda z, plain=plain: plain(z, alpha)
            formula = _results(jax.make_jaxpr(own)(jax.ShapeDtypeStruct((1,), dtype)).jaxpr, ["z"])
            found[formula and formula[0]] = step if alpha is None else Activation(name, alpha)
    return {formula: step for formula, step in found.items() if formula}


def _formula(atom: Any, graph: Graph, known: dict[Any, Formula]) -> Formula:
    number = graph.constant(atom)
    return known.get(atom) if number is None and isinstance(atom, Var) else number


def _applied(eqn: JaxprEqn, inputs: list[Formula], is_in_rule: bool = False) -> Formula:
    name = eqn.primitive.name
    if None in inputs or len(eqn.outvars) != 1 or eqn.params.get("out_dtype") is not None:
        return None
    if name == "copy":
        return inputs[0]
    if name in _COMMUTATIVE:
        return name, frozenset(inputs)
    if name in _OTHERS or (is_in_rule and name in _OF_RULES):
        return name, eqn.params.get("y"), *inputs
    body = None if eqn.effects else nested.custom_jvp(eqn)
    if not body or not (value := _results(body, inputs, is_in_rule)):
        return None
    rule = "its own" if is_in_rule else _rule(eqn, body)
    return rule and (rule, value)


def _rule(eqn: JaxprEqn, body: Jaxpr) -> tuple[Formula, ...] | None:
    """The value and the tangent that a custom derivative of one operand gives."""
    if len(eqn.invars) != 1:
        return None
    z, names = Var(eqn.invars[0].aval), body.debug_info.with_unknown_names()
    alone = Jaxpr([], [z], eqn.outvars, [eqn.replace(invars=[z])], debug_info=names)

    def jvp(z: jax.Array, tangent: jax.Array) -> Any:
        return jax.jvp(lambda z: jax.core.eval_jaxpr(alone, [], z)[0], (z,), (tangent,))

    try:
        with eqn.ctx.manager:
            jaxpr = jax.make_jaxpr(jvp)(z.aval, z.aval).jaxpr
    except Exception:  # The user's rule may refuse to run, in a program that never needs it.
        return None
    return None if jaxpr.effects else _results(jaxpr, ["z", "tangent"], is_in_rule=True)


def _results(
    jaxpr: Any, inputs: list[Formula], is_in_rule: bool = False
) -> tuple[Formula, ...] | None:
    if len(jaxpr.eqns) > _MAX_EQUATIONS or len(jaxpr.invars) != len(inputs):
        return None
    graph, known = Graph(jaxpr, jit_body), dict(zip(jaxpr.invars, inputs, strict=True))
    for eqn in graph.eqns:
        found = _applied(eqn, [_formula(atom, graph, known) for atom in eqn.invars], is_in_rule)
        known |= dict.fromkeys(eqn.outvars, found)
    results = tuple(_formula(atom, graph, known) for atom in graph.results)
    return None if None in results else results
