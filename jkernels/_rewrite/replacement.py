"""The equation that does the work of a layer and its tail."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jkernels._core import Arrays, sharding, sum_dtype
from jkernels._ops.conv import parallel
from jkernels._ops.conv.passes import Site
from jkernels._rewrite.fusion import Tail
from jkernels._rewrite.raising import Layer


def of_layer(layer: Layer, tail: Tail, unfused: str | None) -> JaxprEqn:
    first, last = (tail.graph.eqns[tail.indices[end]] for end in (0, -1))
    layer = layer._replace(op=layer.op.replace(epilogue=tail.epilogue, unfused=unfused))
    steps = tuple((operand.name, operand.arithmetic) for operand in tail.operands)
    function = functools.partial(jkernels_layer, layer, steps, tail.first, tail.z.aval)
    return equation(function, [*first.invars, *(o.atom for o in tail.operands)], first, last)


def equation(
    function: Callable[..., Array], operands: list[Any], first: JaxprEqn, last: JaxprEqn
) -> JaxprEqn:
    """A call that stands for the equations from `first` to `last`. It must trace to just one."""
    with first.ctx.manager, jax.disable_jit(False):
        (eqn,) = jax.make_jaxpr(function)(*(atom.aval for atom in operands)).jaxpr.eqns
    return eqn.replace(invars=operands, outvars=last.outvars, source_info=first.source_info)


@functools.partial(jax.jit, static_argnums=range(4))
def jkernels_layer(
    layer: Layer, steps: tuple, own_type: Any, last_type: Any, *arrays: Array
) -> Array:
    op, (*names, wanted) = layer.op, layer.names
    given = dict(zip(names, arrays, strict=False))
    for name, order in zip(names, layer.orders, strict=False):
        given[name] = given[name].astype(op.weight_dtype).transpose(order)
    _add_operands(layer, given, own_type, zip(steps, arrays[len(names) :], strict=True))
    if not layer.orders:
        found = op(**given)
    elif wanted == "y":
        found = parallel.convolve(op, **given)
    elif wanted == "dx":
        found = parallel.convolve(
            op.replace(transposed=True), given["dy"], _mirrored(layer, given["w"])
        )
    else:
        found = Site(op).backward(None, given["dy"], given["x"], None, False)["dw"]
        found = _mirrored(layer, found) if layer.is_mirrored else found
    if layer.orders:
        found = found.transpose(np.argsort(layer.orders[2]).tolist()).astype(own_type.dtype)
    if not last_type.sharding.mesh.explicit_axes:
        return found.reshape(last_type.shape)
    if found.shape != last_type.shape:
        return lax.reshape(found, last_type.shape, out_sharding=last_type.sharding)
    return jax.reshard(found, last_type.sharding)


def _add_operands(layer: Layer, given: Arrays, own_type: Any, operands: Any) -> None:
    """Those of the tail, as the epilogue takes them."""
    for (name, arithmetic), array in operands:
        if layer.op.epilogue.operands[name] == "residual":
            array = array.reshape(own_type.shape)
            given[name] = array.transpose(layer.orders[2]) if layer.orders else array
            continue
        row = sharding.resharded(array).reshape(-1)
        row = jnp.broadcast_to(row, own_type.shape[layer.channel_axis])
        if name in given or arithmetic == "div":
            row = row.astype(sum_dtype(own_type.dtype))
        row = 1 / row if arithmetic == "div" else -row if arithmetic == "sub" else row
        given[name] = (
            sharding.resharded(given[name]).astype(row.dtype) + row if name in given else row
        )


def _mirrored(layer: Layer, w: Array) -> Array:
    op, groups = layer.op, layer.groups
    outer, inner = (0, 1) if op.channels_first else (w.ndim - 1, w.ndim - 2)
    w = lax.rev(w, [axis for axis in range(w.ndim) if axis not in (outer, inner)])
    if groups == 1:
        return w.swapaxes(outer, inner)
    if op.in_per_group == op.out_per_group == 1:
        return w
    w = jnp.moveaxis(sharding.resharded(w), (outer, inner), (0, 1))
    w = lax.collapse(w.reshape(groups, -1, *w.shape[1:]).swapaxes(1, 2), 0, 2)
    return jnp.moveaxis(w, (0, 1), (outer, inner))
