"""The programs inside an equation: jaxprs among its parameters, and custom derivative rules.

Nothing here knows `scan`, `cond` or their like. JAX's newer `checkpoint`, `custom_jvp` and
`custom_vjp` keep their parameters in a *hijax* primitive, which is the equation's one parameter.
"""

import copy
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import jax
from jax.extend import linear_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var, jaxprs_in_params

_HIJAX_RULES = ("fwd", "bwd", "jvp_rule", "jvp_fun")
LAYERS = (
    "conv_general_dilated",
    "jkernels",
    "dot_general",
    "reduce_window_max",
    "reduce_window_sum",
)
_SIGNS_OF_LAYERS = (*LAYERS, "sqrt", "rsqrt", "scan")
_HAS_LAYERS: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


class Rewriter(Protocol):
    def jaxpr(self, jaxpr: Any) -> Any:
        """An open or a closed one, rewritten; the same object if nothing in it changes."""

    def call(self, thunk: Callable[[], Any]) -> Any:
        """`thunk()`, rewritten."""


def jaxprs(eqn: JaxprEqn) -> Iterator[Jaxpr]:
    params = _hijax(eqn) or eqn.params
    yield from jaxprs_in_params(params)
    if "traced" in params:
        yield params["traced"].jaxpr.jaxpr


def custom_jvp(eqn: JaxprEqn) -> Jaxpr | None:
    """The body of a call to a `custom_jvp`."""
    if eqn.primitive.name == "custom_jvp_call":
        return eqn.params["call_jaxpr"].jaxpr
    return next(jaxprs(eqn)) if {"jvp_rule", "jvp_fun"} & _hijax(eqn).keys() else None


def jit_body(eqn: JaxprEqn) -> Any:
    """That of a `jit` call which asks for nothing, such as a sharding, that inlining would lose."""
    params = eqn.params
    if eqn.primitive.name != "jit" or eqn.effects or params["compiler_options_kvs"]:
        return None
    shardings = *params["in_shardings"], *params["out_shardings"]
    is_placed = any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
    has_layouts = any((*params["in_layouts"], *params["out_layouts"]))
    return None if is_placed or has_layouts else params["jaxpr"]


def has_layers(jaxpr: Any) -> bool:
    """Whether there may be any in it, or in the calls that can be inlined."""
    if jaxpr not in _HAS_LAYERS:
        is_in_sight = any(eqn.primitive.name in _SIGNS_OF_LAYERS for eqn in jaxpr.eqns)
        bodies = filter(None, map(jit_body, jaxpr.eqns))
        _HAS_LAYERS[jaxpr] = is_in_sight or any(map(has_layers, bodies))
    return _HAS_LAYERS[jaxpr]


def trace(like: JaxprEqn, function: Callable[..., Any], *types: Any) -> Any:
    """A function's closed jaxpr, traced with the settings that an equation was."""
    with like.ctx.manager, jax.disable_jit(False):
        return jax.make_jaxpr(function)(*types)


def derivative(eqn: JaxprEqn) -> Any:
    """The jaxpr from a `custom_jvp`'s operands and their tangents to its results and theirs."""
    inputs: list[Any] = [Var(atom.aval) for atom in eqn.invars]
    call = eqn.replace(invars=inputs)
    names = next(jaxprs(eqn)).debug_info.with_unknown_names()
    alone = Jaxpr([], inputs, eqn.outvars, [call], debug_info=names)

    def jvp(primals: Any, tangents: Any) -> Any:
        return jax.jvp(functools.partial(jax.core.eval_jaxpr, alone, []), primals, tangents)

    try:
        return trace(eqn, jvp, *[[var.aval for var in inputs]] * 2).jaxpr
    except Exception:  # The user's rule may refuse to run, in a program that never needs it.
        return None


def rewritten(eqn: JaxprEqn, rewriter: Rewriter) -> JaxprEqn:
    if eqn.primitive.name == "pallas_call":
        return eqn
    if _hijax(eqn):
        return _of_hijax(eqn, rewriter)
    params = dict(eqn.params)

    def rewrite() -> None:
        for name, value in eqn.params.items():
            if name in ("jvp_jaxpr_fun", "fwd_jaxpr_thunk"):
                params[name] = _rewriting_its_jaxpr(value, rewriter)
            elif name == "bwd" and isinstance(value, linear_util.WrappedFun):
                params[name] = _rewriting_itself(value, rewriter)
            else:
                params[name] = _of_parameter(value, rewriter)

    if eqn.primitive.name == "shard_map":  # The new equations are traced among the same axes.
        axes = params["newly_manual_axes"]
        options = {"mesh": params["mesh"], "axis_names": axes, "check_vma": params["check_vma"]}
        trace(eqn, jax.shard_map(rewrite, in_specs=(), out_specs=None, **options))
    else:
        rewrite()
    is_same = all(params[name] is value for name, value in eqn.params.items())
    return eqn if is_same else eqn.replace(params=params)


def _hijax(eqn: JaxprEqn) -> dict[str, Any]:
    return eqn.params["_prim"].params if eqn.primitive.name == "call_hi_primitive" else {}


def _of_parameter(value: Any, rewriter: Rewriter) -> Any:
    if isinstance(value, Jaxpr | ClosedJaxpr):
        return rewriter.jaxpr(value)
    if not isinstance(value, tuple):
        return value
    items = [_of_parameter(item, rewriter) for item in value]
    is_same = all(new is old for new, old in zip(items, value, strict=True))
    return value if is_same else getattr(value, "_make", tuple)(items)


def _of_hijax(eqn: JaxprEqn, rewriter: Rewriter) -> JaxprEqn:
    params = _hijax(eqn)
    changes = {name: _of_parameter(value, rewriter) for name, value in params.items()}
    if (traced := params.get("traced")) and rewriter.jaxpr(traced.jaxpr) is not traced.jaxpr:
        changes["traced"] = _Traced(traced, rewriter)
        for name in params.keys() & _HIJAX_RULES:
            changes[name] = functools.partial(_call, rewriter, params[name])
    if all(changes[name] is value for name, value in params.items()):
        return eqn
    own = copy.copy(eqn.params["_prim"])
    vars(own).update(changes, params=changes)
    return eqn.replace(params=eqn.params | {"_prim": own})


class _Traced:
    """A `jax.stages.Traced`, rewritten."""

    def __init__(self, traced: Any, rewriter: Rewriter) -> None:
        self._traced, self._rewriter, self.jaxpr = traced, rewriter, rewriter.jaxpr(traced.jaxpr)

    def __call__(self, *args: Any) -> Any:
        return _call(self._rewriter, self._traced, *args)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._traced, name)


def _call(rewriter: Rewriter, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return rewriter.call(lambda: function(*args, **kwargs))


@linear_util.transformation2
def _rewriting_its_jaxpr(rule: Callable[..., Any], rewriter: Rewriter, *args: Any) -> Any:
    jaxpr, *rest = rule(*args)
    return rewriter.jaxpr(jaxpr), *rest


@linear_util.transformation2
def _rewriting_itself(rule: Callable[..., Any], rewriter: Rewriter, *args: Any) -> Any:
    return _call(rewriter, rule, *args)
