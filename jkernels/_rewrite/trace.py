"""Traces a call to a closed jaxpr, so that something else can be evaluated in its place."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jkernels._rewrite import trees


def is_staged() -> bool:
    """Whether this code is itself being traced to a jaxpr, as under `jit`."""
    return isinstance(jax.lax.iota("int32", 1), jax.core.Tracer)


def is_debugging() -> bool:
    """Whether JAX is set to find the operation at fault, which a rewritten program would hide."""
    config: Any = jax.config
    return config.jax_disable_jit or config.jax_debug_nans or config.jax_debug_infs


def call(thunk: Callable[[], Any], evaluate: Callable[[Any], Any]) -> Any:
    """`thunk()`, a pytree with any leaves. Its inputs are constants of the trace."""
    builds = []

    def traced() -> list[Any]:
        tracers, build = trees.extracted(thunk(), trees.is_tracer)
        builds.append(build)
        return tracers

    values = evaluate(jax.make_jaxpr(traced)())
    # A constant comes out as a scalar or a NumPy array of a private type.
    return builds[0]([v if isinstance(v, jax.Array) else jnp.asarray(v) for v in values])
