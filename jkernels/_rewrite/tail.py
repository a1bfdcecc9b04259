"""Finds the equations after a convolution that its kernel can do as well.

They are any arithmetic with one number for each channel, such as a bias or a batch normalisation
with stored statistics, and then an activation. Nothing else may read what lies between.
"""

import math
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jkernels._ops.operands import FLOATS
from jkernels._rewrite import activations
from jkernels._rewrite.uses import Uses


class Tail(NamedTuple):
    indices: tuple[int, ...]  # of the equations, the convolution's first
    steps: tuple[str, ...] = ()  # "add", "sub", "mul" or "div"
    operands: tuple[Any, ...] = ()  # one for each step
    activation: str | None = None

    def then(self, index: int, eqn: JaxprEqn, operand: Any) -> "Tail":
        steps = *self.steps, eqn.primitive.name
        return Tail((*self.indices, index), steps, (*self.operands, operand))


def following(index: int, uses: Uses, claimed: Container[int]) -> Tail:
    """`claimed` holds the equations of other convolutions' tails."""
    conv: Any = uses.eqns[index]
    w, z = conv.invars[1], conv.outvars[0]
    first = z.aval
    # A scale goes into a copy of the weights, and XLA may make every layer's copy at the start.
    may_scale = 4 * w.aval.size < first.size

    tail = best = Tail((index,))
    while True:
        is_rounded = z.aval.dtype == first.dtype
        if is_rounded and tail.steps != best.steps:
            best = tail
        if is_rounded and (found := activations.following(z, uses)):
            return tail._replace(indices=(*tail.indices, *found[1]), activation=found[0])
        place = min(uses.readers[z], default=index)
        if len(uses.readers[z]) != 1 or place in claimed or not (eqn := uses.at(place)):
            return best
        operand = channel_operand(conv, z, eqn)
        if operand is not None and (may_scale or eqn.primitive.name in ("add", "sub")):
            tail = tail.then(place, eqn, operand)
        elif _keeps_values(eqn, first):
            tail = tail._replace(indices=(*tail.indices, place))
        else:
            return best
        z = eqn.outvars[0]


def channel_operand(conv: Any, z: Any, eqn: Any) -> Any:
    """The other operand, if `eqn` is arithmetic on z with one number for each channel."""
    name, others = eqn.primitive.name, [atom for atom in eqn.invars if atom is not z]
    is_step = name in ("add", "mul") or (name in ("sub", "div") and eqn.invars[0] is z)
    if not is_step or len(others) != 1:
        return None
    own, result, shape = others[0].aval, eqn.outvars[0].aval, z.aval.shape
    if (result.shape, result.dtype, own.dtype) != (shape, z.aval.dtype, z.aval.dtype):
        return None
    # No reshape changes the distance from one channel to the next.
    first, axis = conv.outvars[0].aval.shape, conv.params["dimension_numbers"].out_spec[1]
    channels = first[axis], math.prod(first[axis + 1 :])
    varying = [(n, math.prod(shape[axis + 1 :])) for axis, n in enumerate(own.shape) if n != 1]
    return others[0] if varying in ([], [channels]) else None


def scale_and_bias(steps: Sequence[str], operands: Sequence[Any]) -> tuple[Any, Any]:
    """The steps as `z * scale + bias`. Either may be None."""
    scale = bias = None
    for step, row in zip(steps, operands, strict=True):
        if step in ("add", "sub"):
            row = row if step == "add" else -row
            bias = row if bias is None else bias + row
        else:
            apply = jnp.multiply if step == "mul" else jnp.divide
            scale = apply(1.0 if scale is None else scale, row)
            bias = None if bias is None else apply(bias, row)
    return scale, bias


def _keeps_values(eqn: JaxprEqn, first: Any) -> bool:
    """Whether it only reshapes, or converts to the convolution's type or a wider one."""
    name, params = eqn.primitive.name, eqn.params
    result: Any = eqn.outvars[0].aval if eqn.outvars else None
    if name == "convert_element_type":
        is_wider = result.dtype in FLOATS and result.dtype.itemsize > first.dtype.itemsize
        return (is_wider or result.dtype == first.dtype) and not result.weak_type
    if name == "broadcast_in_dim":
        axes = list(params["broadcast_dimensions"])
        return result.size == first.size and axes == sorted(axes)
    return name == "squeeze" or (name == "reshape" and params["dimensions"] is None)
