"""Runs a call that has no `jit` around it.

Each call is traced, so nothing can be stale. One that traces to the same equations as an earlier
one runs that one's compiled program, with its own arrays as the arguments. A number in the
equations becomes an argument too, once it has been seen to change.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxpr_as_fun

from jkernels._rewrite import nested, trees
from jkernels._rewrite.passes import Compiler
from jkernels._rewrite.target import Target

MAX_EQUATIONS = 5000  # More are likely an unrolled loop, which would take long to compile.
_RULES = ("jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees")  # of custom derivatives


class _IncomparableError(Exception):
    """The equations do not show all that the program does, or `jit` would change that."""


class _Compiled(NamedTuple):
    numbers: dict[int, bytes]  # those that it was compiled for, by their places among the literals
    run: Callable[..., Any]


def evaluate(program: Any, target: Target) -> Any:
    jaxpr, arrays = program.jaxpr, program.consts
    is_transformed = any(map(trees.is_tracer, arrays))
    placed = (a for a in arrays if not trees.is_tracer(a) and getattr(a, "committed", False))
    try:
        if len({frozenset(a.devices()) for a in placed}) > 1 or len(jaxpr.eqns) > MAX_EQUATIONS:
            raise _IncomparableError
        latest = _latest(target, is_transformed, _structure(jaxpr, is_transformed))
    except _IncomparableError:
        return jaxpr_as_fun(Compiler(target._replace(is_staged=False)).program(program))()
    literals = _literals(jaxpr)
    numbers = dict(enumerate(map(_bits, literals)))
    compiled = latest[0]
    fixed = dict(numbers.items() & compiled.numbers.items()) if compiled else numbers
    varying = [literal for place, literal in enumerate(literals) if place not in fixed]
    if not compiled or fixed != compiled.numbers:
        compiled = latest[0] = _Compiled(fixed, _jitted(jaxpr, fixed, target))
    return compiled.run(*arrays, *(literal.val for literal in varying))


@functools.lru_cache(maxsize=32)
def _latest(*key: Hashable) -> list[_Compiled | None]:
    return [None]


def _jitted(jaxpr: Any, fixed: dict[int, bytes], target: Target) -> Callable[..., Any]:
    """A function of the constants, and then of the literals that are not fixed."""
    inputs, places = list(jaxpr.constvars), iter(range(len(_literals(jaxpr))))

    def opened(atom: Any) -> Any:
        if isinstance(atom, Var) or next(places) in fixed:
            return atom
        inputs.append(Var(atom.aval))
        return inputs[-1]

    eqns = [eqn.replace(invars=[*map(opened, eqn.invars)]) for eqn in jaxpr.eqns]
    results, names = [*map(opened, jaxpr.outvars)], jaxpr.debug_info.with_unknown_names()
    found = Compiler(target).jaxpr(Jaxpr([], inputs, results, eqns, debug_info=names))

    @jax.jit
    def accelerated(*arrays: Any) -> Any:
        return jax.core.eval_jaxpr(found, [], *arrays)

    return accelerated


def _literals(jaxpr: Any) -> list[Literal]:
    atoms = [*(atom for eqn in jaxpr.eqns for atom in eqn.invars), *jaxpr.outvars]
    return [atom for atom in atoms if isinstance(atom, Literal)]


def _bits(literal: Any) -> bytes:
    """They tell 0 from -0, and a NaN equals itself."""
    return np.asarray(literal.val, literal.aval.dtype).tobytes()


def _structure(jaxpr: Any, has_rules: bool) -> Hashable:
    """All but its literals' values. Custom derivatives count only if it `has_rules`."""
    numbers = {var: number for number, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def named(atoms: Any) -> tuple:
        return tuple(numbers[atom] if isinstance(atom, Var) else atom.aval for atom in atoms)

    found: list[Hashable] = [var.aval for var in numbers]
    for eqn in jaxpr.eqns:
        found.append((eqn.primitive, eqn.ctx, named(eqn.invars), _parameters(eqn, has_rules)))
        numbers |= {var: (len(found), place) for place, var in enumerate(eqn.outvars)}
    return *found, named(jaxpr.outvars)


def _parameters(eqn: JaxprEqn, has_rules: bool) -> Hashable:
    name, params = eqn.primitive.name, eqn.params
    if name == "jit" and nested.jit_body(eqn) and not any(params["donated_invars"]):
        return params["jaxpr"]  # JAX traces a function to the same object again.
    if eqn.effects or name == "jit" or (name == "device_put" and any(params["devices"])):
        raise _IncomparableError
    if has_rules and nested.custom_jvp(eqn):
        if not (derivative := nested.derivative(eqn)):
            raise _IncomparableError
        return _parameter(derivative, False)
    kept = (value for key, value in sorted(params.items()) if has_rules or key not in _RULES)
    return tuple(_parameter(value, has_rules) for value in kept)


def _parameter(value: Any, has_rules: bool) -> Hashable:
    if isinstance(value, Jaxpr | ClosedJaxpr):
        jaxpr = getattr(value, "jaxpr", value)
        if jaxpr.constvars:
            raise _IncomparableError
        return _structure(jaxpr, has_rules), *map(_bits, _literals(jaxpr))
    if type(value) is tuple:
        return tuple(_parameter(item, has_rules) for item in value)
    if callable(value) or hasattr(value, "call_wrapped") or not isinstance(value, Hashable):
        raise _IncomparableError
    return value
