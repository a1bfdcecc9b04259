"""Makes a batch normalisation that is left to XLA, after a kernel, keep one array fewer.

To differentiate `(z - mean) * scale`, JAX keeps `z - mean` as well as z, and on a CPU XLA stores
it. Under `checkpoint`, the backward pass subtracts again.
"""

import functools
import operator
from collections.abc import Container

import jax
from jax.extend.core import JaxprEqn

from jkernels._core import sum_dtype
from jkernels._rewrite import fusion, replacement
from jkernels._rewrite.fusion import Tail

_STEPS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}


def replacements(tail: Tail, claimed: Container[int]) -> dict[int, JaxprEqn | None]:
    """By index, for any arithmetic by the channel that centres the tail's z and then scales it."""
    graph, z = tail.graph, tail.z
    if z.aval.dtype != sum_dtype(z.aval.dtype):
        return {}
    for place in sorted(graph.readers[z]):
        own, operands = tail, []
        while place not in claimed:
            if (operand := fusion.channel_operand(own, graph.at(place))) is None:
                break
            own = own.then(indices=[place])
            operands.append(operand)
            if not own.reader:
                break
            (place,) = graph.readers[own.z]
        indices = own.indices[len(tail.indices) :]
        steps = tuple(graph.eqns[index].primitive.name for index in indices)
        if steps[:2] in (("sub", "mul"), ("sub", "div")):
            function = functools.partial(_normalised, steps)
            new = replacement.equation(function, [z, *operands], graph.eqns[indices[0]], [own.z])
            return dict.fromkeys(indices) | {indices[-1]: new}
    return {}


@functools.partial(jax.checkpoint, static_argnums=0)
def _normalised(steps: tuple[str, ...], z: jax.Array, *operands: jax.Array) -> jax.Array:
    for step, operand in zip(steps, operands, strict=True):
        z = _STEPS[step](z, operand)
    return z
