"""Replaces the convolutions in a jaxpr, in the jaxprs within it, and in its custom derivatives.

Every other equation stays as it is, so this needs no rule for `scan`, `cond` and their like.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import linear_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxpr_as_fun, primitives

from jkernels._core.placement import placement
from jkernels._rewrite import normalisation, reading, replacement, tail
from jkernels._rewrite.uses import Uses

# JAX's caches go by a jaxpr's identity. None stands for the jaxpr itself, which must not be kept.
_DONE: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


def run(thunk: Callable[[], Any], platform: str | None = None) -> Any:
    """`thunk()`, rewritten. Its inputs are constants of the trace, so none needs to be an array."""
    found: dict[str, Any] = {}

    def tracers() -> list[Any]:
        leaves, found["tree"] = jax.tree.flatten(thunk())
        found["traced"] = [isinstance(leaf, jax.core.Tracer) for leaf in leaves]
        found["others"] = [leaf for leaf in leaves if not isinstance(leaf, jax.core.Tracer)]
        return [leaf for leaf in leaves if isinstance(leaf, jax.core.Tracer)]

    program = jax.make_jaxpr(tracers)()
    platform = platform or placement(program.consts)[0]
    sources = iter(found["others"]), iter(jaxpr_as_fun(_rewritten(program, platform))())
    return found["tree"].unflatten([next(sources[traced]) for traced in found["traced"]])


def _rewritten(value: Any, platform: str) -> Any:
    """A jaxpr or any other parameter of an equation; the same object if it has no convolution."""
    if isinstance(value, tuple):
        items = [_rewritten(item, platform) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return getattr(value, "_make", tuple)(items)
    if not isinstance(value, Jaxpr | ClosedJaxpr):
        return value
    done = _DONE.setdefault(value, {})
    if platform not in done:
        if isinstance(value, Jaxpr):
            eqns = _equations(value, platform)
            done[platform] = None if eqns == value.eqns else value.replace(eqns=eqns)
        else:  # Before JAX 0.11, a closed jaxpr wraps an open one.
            inner = _rewritten(value.jaxpr, platform)
            done[platform] = None if inner is value.jaxpr else value.replace(jaxpr=inner)
    return value if done[platform] is None else done[platform]


def _equations(jaxpr: Jaxpr, platform: str) -> list[JaxprEqn]:
    uses = functools.cache(lambda: Uses(jaxpr))
    replaced: dict[int, JaxprEqn | None] = {}
    for index, eqn in enumerate(jaxpr.eqns):
        if eqn.primitive is not primitives.conv_general_dilated_p:
            continue
        found = reading.read(eqn, platform)
        if not isinstance(found, reading.Reading):
            continue
        own = tail.Tail((index,))
        may_fuse = found.on_kernel and found.names[2] == "y"  # XLA fuses its own methods itself.
        if may_fuse:
            own = tail.following(index, uses(), replaced)
        # It takes the last equation's place, where all of its operands are known.
        last = own.indices[-1]
        replaced |= dict.fromkeys(own.indices)
        replaced[last] = replacement.convolution(eqn, jaxpr.eqns[last], found, own)
        z = jaxpr.eqns[last].outvars[0]
        if may_fuse and platform == "cpu":
            replaced |= normalisation.replacements(eqn, z, uses(), replaced)
    eqns = (
        replaced[i] if i in replaced else _within(e, platform) for i, e in enumerate(jaxpr.eqns)
    )
    return [eqn for eqn in eqns if eqn]


def _within(eqn: JaxprEqn, platform: str) -> JaxprEqn:
    if eqn.primitive.name == "pallas_call":
        return eqn
    params = dict(eqn.params)

    def rewrite() -> None:
        for name, value in eqn.params.items():
            if name in ("jvp_jaxpr_fun", "fwd_jaxpr_thunk"):
                params[name] = _rewriting_its_jaxpr(value, platform)
            elif name == "bwd" and isinstance(value, linear_util.WrappedFun):
                params[name] = _rewriting_itself(value)
            else:
                params[name] = _rewritten(value, platform)

    if eqn.primitive.name == "shard_map":  # The new equations are traced among the same axes.
        axes = params["newly_manual_axes"]
        options = {"mesh": params["mesh"], "axis_names": axes, "check_vma": params["check_vma"]}
        with eqn.ctx.manager:
            jax.make_jaxpr(jax.shard_map(rewrite, in_specs=(), out_specs=None, **options))()
    else:
        rewrite()
    is_same = all(params[name] is value for name, value in eqn.params.items())
    return eqn if is_same else eqn.replace(params=params)


@linear_util.transformation2
def _rewriting_its_jaxpr(rule: Callable[..., Any], platform: str, *args: Any) -> Any:
    jaxpr, *rest = rule(*args)
    return _rewritten(jaxpr, platform), *rest


@linear_util.transformation2
def _rewriting_itself(rule: Callable[..., Any], *args: Any) -> Any:
    return run(lambda: rule(*args))
