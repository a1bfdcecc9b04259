"""Recognises the activations of `jax.nn` in a jaxpr, by comparing formulas with their own traces.

A custom derivative is part of the formula. So `jnp.maximum(z, 0)`, whose slope at 0 is 1/2, is not
`relu`, and neither is a `relu` with a straight-through gradient.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jkernels._rewrite.uses import Uses

_NAMES = ("relu", "relu6", "silu", "gelu", "hard_swish")
_COMMUTATIVE = {"add", "mul", "max", "min"}
_OTHERS = {"div", "tanh", "logistic", "integer_pow"}
_KEEPS_CONSTANTS = {"broadcast_in_dim", "convert_element_type", "pvary", "reshard"}
_MAX_EQUATIONS = 16

Formula = Hashable | None  # None stands for one that is no part of an activation.


def following(z: Any, uses: Uses) -> tuple[str, list[int]] | None:
    """The activation that is the only use of z, with the indices of its equations."""
    known: dict[Any, Formula] = {z: "z"}
    pending, taken = set(uses.readers[z]), list[int]()

    def formula(atom: Any) -> Formula:
        if isinstance(atom, Literal) or atom in known:
            return _look_up(atom, known)
        writer = uses.writer.get(atom)
        if writer and writer.primitive.name in _KEEPS_CONSTANTS:
            return _applied(writer, [formula(writer.invars[0])])
        return None

    while pending and len(taken) < _MAX_EQUATIONS:
        taken.append(min(pending))
        pending.remove(taken[-1])
        eqn = uses.at(taken[-1])
        if not eqn or (found := _applied(eqn, [*map(formula, eqn.invars)])) is None:
            break
        if not pending and (name := _formulas(z.aval.dtype).get(found)):
            return name, taken
        known[eqn.outvars[0]] = found
        pending |= uses.readers[eqn.outvars[0]]
    return None


@functools.cache
def _formulas(dtype: np.dtype) -> dict[Formula, str]:
    z = jax.ShapeDtypeStruct((1,), dtype)
    return {_result(jax.make_jaxpr(getattr(jax.nn, n))(z).jaxpr, ["z"]): n for n in _NAMES}


def _look_up(atom: Any, known: dict[Any, Formula]) -> Formula:
    if not isinstance(atom, Literal):
        return known.get(atom)
    is_number = np.shape(atom.val) == () and not np.iscomplexobj(atom.val)
    return float(atom.val) if is_number else None


def _applied(eqn: JaxprEqn, inputs: Sequence[Formula]) -> Formula:
    name, params = eqn.primitive.name, eqn.params
    if None in inputs or len(eqn.outvars) != 1 or eqn.effects:
        return None
    if name in _KEEPS_CONSTANTS:
        return inputs[0] if isinstance(inputs[0], float) else None
    if name == "jit":
        return _result(params["jaxpr"].jaxpr, inputs)
    if name == "custom_jvp_call":
        body = params["call_jaxpr"].jaxpr
        origins = [f.debug_info.func_src_info for f in (body, params["jvp_jaxpr_fun"])]
        return (found := _result(body, inputs)) and (*origins, found)
    if name in _COMMUTATIVE:
        return name, frozenset(inputs)
    return (name, params.get("y"), *inputs) if name in _OTHERS else None


def _result(jaxpr: Any, inputs: Sequence[Formula]) -> Formula:
    if len(jaxpr.eqns) > _MAX_EQUATIONS:
        return None
    known = dict(zip(jaxpr.invars, inputs, strict=True))
    for eqn in jaxpr.eqns:
        found = _applied(eqn, [_look_up(atom, known) for atom in eqn.invars])
        known |= dict.fromkeys(eqn.outvars, found)
    return _look_up(jaxpr.outvars[0], known)
