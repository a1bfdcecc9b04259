"""Traces a call to a jaxpr, and evaluates a rewritten one in its place."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

from jkernels._rewrite import trees


def call(thunk: Callable[[], Any], rewritten: Callable[[Any], Any]) -> Any:
    """`thunk()`, a pytree with any leaves. Its inputs are constants of the trace."""
    builds = []

    def traced() -> list[Any]:
        tracers, build = trees.extracted(thunk(), trees.is_tracer)
        builds.append(build)
        return tracers

    values = jaxpr_as_fun(rewritten(jax.make_jaxpr(traced)()))()
    # A constant comes out as a scalar or a NumPy array of a private type.
    return builds[0]([v if isinstance(v, jax.Array) else jnp.asarray(v) for v in values])
