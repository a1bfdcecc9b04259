"""The equation that does the work of a `lax` convolution and its tail."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jkernels._core import sharding, sum_dtype
from jkernels._ops import options
from jkernels._ops.conv import parallel
from jkernels._ops.conv.passes import Site
from jkernels._rewrite.reading import Reading
from jkernels._rewrite.tail import Tail, scale_and_bias

Array = jax.Array


def convolution(conv: JaxprEqn, last: JaxprEqn, reading: Reading, tail: Tail) -> JaxprEqn:
    plan = reading, tail.steps, tail.activation, conv.outvars[0].aval, last.outvars[0].aval
    function = functools.partial(jkernels_convolution, *plan)
    return equation(function, [*conv.invars, *tail.operands], conv, last)


def equation(
    function: Callable[..., Array], operands: list[Any], first: JaxprEqn, last: JaxprEqn
) -> JaxprEqn:
    """A call that stands for the equations from `first` to `last`. It must trace to just one."""
    with first.ctx.manager:
        (eqn,) = jax.make_jaxpr(function)(*(atom.aval for atom in operands)).jaxpr.eqns
    return eqn.replace(invars=operands, outvars=last.outvars, source_info=first.source_info)


@functools.partial(jax.jit, static_argnums=range(5))
def jkernels_convolution(
    reading: Reading,
    steps: tuple[str, ...],
    activation: str | None,
    own_type: Any,
    last_type: Any,
    lhs: Array,
    rhs: Array,
    *operands: Array,
) -> Array:
    op, (*names, wanted) = reading.op, reading.names
    given = {
        name: array.astype(op.weight_dtype).transpose(order)
        for name, array, order in zip(names, (lhs, rhs), reading.orders, strict=False)
    }
    if wanted == "y":
        w, bias = _folded(reading, given["w"], steps, operands)
        epilogue = options.epilogue(bias is not None, activation, None)
        op = op.replace(epilogue=epilogue, weight_dtype=w.dtype)
        found = parallel.convolve(op, given["x"], w, bias)
    elif wanted == "dx":
        op = op.replace(transposed=True)
        found = parallel.convolve(op, given["dy"], _mirrored(reading, given["w"]), None)
    else:
        found = Site(op).backward(None, given["dy"], given["x"], None, False)["dw"]
        found = _mirrored(reading, found) if reading.is_mirrored else found
    found = found.transpose(np.argsort(reading.orders[2]).tolist()).astype(own_type.dtype)
    if not last_type.sharding.mesh.explicit_axes:
        return found.reshape(last_type.shape)
    if found.shape != last_type.shape:
        return lax.reshape(found, last_type.shape, out_sharding=last_type.sharding)
    return jax.reshard(found, last_type.sharding)


def _folded(
    reading: Reading, w: Array, steps: Sequence[str], operands: Sequence[Array]
) -> tuple[Array, Array | None]:
    """The weights and the bias that leave no step to do."""
    op, wide = reading.op, sum_dtype(w.dtype)
    axis = 0 if op.channels_first else -1
    rows = [jnp.broadcast_to(operand.reshape(-1), w.shape[axis]) for operand in operands]
    if steps == ("add",):
        return w, rows[0]
    rows = [sharding.resharded(row.astype(wide), sharding.axes(w)[axis]) for row in rows]
    scale, bias = scale_and_bias(steps, rows)
    if scale is not None:
        w = w.astype(wide) * scale.reshape(op.arrange([1] * op.rank, -1, 1))
    return w, bias


def _mirrored(reading: Reading, w: Array) -> Array:
    op, groups = reading.op, reading.groups
    outer, inner = (0, 1) if op.channels_first else (w.ndim - 1, w.ndim - 2)
    w = lax.rev(w, [axis for axis in range(w.ndim) if axis not in (outer, inner)])
    if groups == 1:
        return w.swapaxes(outer, inner)
    if op.in_per_group == op.out_per_group == 1:
        return w
    w = jnp.moveaxis(sharding.resharded(w), (outer, inner), (0, 1))
    w = lax.collapse(w.reshape(groups, -1, *w.shape[1:]).swapaxes(1, 2), 0, 2)
    return jnp.moveaxis(w, (0, 1), (outer, inner))
