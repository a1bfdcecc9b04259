"""Makes a batch normalisation in training, after a kernel, keep one array fewer.

To differentiate `(z - mean) * scale`, JAX keeps `z - mean` as well as z, and on a CPU XLA stores
it. The derivative of `z * scale - mean * scale` needs z alone. The value keeps its own formula.
"""

import functools
from collections.abc import Container
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from jkernels._core import sum_dtype
from jkernels._rewrite import replacement, tail
from jkernels._rewrite.uses import Uses

_STEPS = {"add": lax.add, "sub": lax.sub, "mul": lax.mul, "div": lax.div}


def replacements(
    conv: JaxprEqn, z: Any, uses: Uses, claimed: Container[int]
) -> dict[int, JaxprEqn | None]:
    """By index, for any arithmetic by the channel that centres z and then scales it."""
    if z.aval.dtype != sum_dtype(z.aval.dtype):
        return {}
    for place in sorted(uses.readers[z]):
        found, value = tail.Tail(()), z
        while place not in claimed and (eqn := uses.at(place)):
            if (operand := tail.channel_operand(conv, value, eqn)) is None:
                break
            found, value = found.then(place, eqn, operand), eqn.outvars[0]
            if len(uses.readers[value]) != 1:
                break
            (place,) = uses.readers[value]
        if found.steps[:2] in (("sub", "mul"), ("sub", "div")):
            ends = uses.eqns[found.indices[0]], uses.eqns[found.indices[-1]]
            function = functools.partial(_normalised, found.steps)
            new = replacement.equation(function, [z, *found.operands], *ends)
            return dict.fromkeys(found.indices) | {found.indices[-1]: new}
    return {}


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _normalised(steps: tuple[str, ...], z: jax.Array, *operands: jax.Array) -> jax.Array:
    for step, operand in zip(steps, operands, strict=True):
        z = _STEPS[step](z, operand)
    return z


@_normalised.defjvp
def _normalised_jvp(steps: tuple[str, ...], primals: tuple, tangents: tuple) -> tuple[Any, Any]:
    def expanded(z: jax.Array, *operands: jax.Array) -> jax.Array:
        scale, bias = tail.scale_and_bias(steps, operands)
        return z * scale + bias

    return _normalised(steps, *primals), jax.jvp(expanded, primals, tangents)[1]
