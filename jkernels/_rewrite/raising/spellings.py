"""Convolutions that are layers only once they are written in another way."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jkernels._rewrite import constants
from jkernels._rewrite.graph import Graph, Node, Value
from jkernels._rewrite.layer import Move

Params = dict[str, Any]


def with_padding(graph: Graph, node: Node) -> tuple[Value, Params]:
    """pad(x, 0) -> conv  =>  a conv of x with more padding, where Keras pads for itself"""
    (lhs, rhs), params = node.inputs, node.params
    pad = lhs.made_by("pad")
    if not pad or lhs is rhs or not graph.sole_reader(lhs) or max(params["lhs_dilation"]) > 1:
        return lhs, params
    amounts = pad.params["padding_config"]
    first, second, *spatial = (amounts[i] for i in params["dimension_numbers"].lhs_spec)
    is_plain = all(not jax.export.is_symbolic_dim(n) and n >= 0 for own in amounts for n in own)
    if not is_plain or any((*first, *second, *(interior for *_, interior in spatial))):
        return lhs, params
    if constants.number(pad.inputs[1]) != 0 or 0 in pad.inputs[0].shape:
        return lhs, params
    pairs = zip(params["padding"], spatial, strict=True)
    padding = tuple((low + int(own[0]), high + int(own[1])) for (low, high), own in pairs)
    return pad.inputs[0], params | {"padding": padding}


def respelled(lhs: Any, params: Params, is_gradient: bool) -> tuple[list[Move], Any, Params]:
    """The moves of lhs that give a convolution a reading, and the type and parameters then."""
    moves, spec = list[Move](), params["dimension_numbers"].lhs_spec
    if lhs.sharding.mesh.explicit_axes:
        return moves, lhs, params
    if is_gradient and (groups := params["feature_group_count"]) > 1:
        moves.append((_regrouped, spec[:2], groups))
        params = params | {"feature_group_count": 1, "batch_group_count": groups}
    is_strided = max(params["rhs_dilation" if is_gradient else "window_strides"]) > 1
    if is_strided and max(params["lhs_dilation"]) > 1:
        moves.append((_dilated, spec[2:], params["lhs_dilation"]))
        params = params | {"lhs_dilation": (1,) * len(spec[2:])}
    for function, *more in moves:
        like = jax.ShapeDtypeStruct(lhs.shape, lhs.dtype)
        moved = jax.jit(function, static_argnums=(1, 2)).eval_shape(like, *more)
        lhs = lhs.update(shape=moved.shape)
    return moves, lhs, params


def _regrouped(lhs: Array, axes: tuple[int, int], groups: int) -> Array:
    """Weight gradients under `vmap` are those of one layer with so many groups."""
    lhs = jnp.moveaxis(lhs, axes, (0, 1))
    lhs = lhs.reshape(len(lhs), groups, -1, *lhs.shape[2:]).swapaxes(0, 1)
    return jnp.moveaxis(lax.collapse(lhs, 0, 2), (0, 1), axes)


def _dilated(lhs: Array, axes: tuple[int, ...], steps: tuple[int, ...]) -> Array:
    gaps = {axis: step - 1 for axis, step in zip(axes, steps, strict=True)}
    return lax.pad(lhs, np.zeros((), lhs.dtype), [(0, 0, gaps.get(i, 0)) for i in range(lhs.ndim)])


def split_complex(graph: Graph) -> None:
    """conv(a + bi, c + di)  =>  conv(a, c) - conv(b, d) + (conv(a, d) + conv(b, c)) i"""
    for node in [*graph.nodes] if graph.target.takes_networks else ():
        if node.name != "conv_general_dilated" or not 3 <= node.inputs[0].aval.ndim <= 5:
            continue
        dtype, *others = {value.aval.dtype for value in (*node.inputs, *node.outputs)}
        if dtype.kind == "c" and not others:
            params = tuple((node.params | {"preferred_element_type": None}).items())
            found = graph.splice(node, _of_parts, node.eqn.primitive, params, *node.inputs)
            graph.replace(node.outputs, found)


def _of_parts(primitive: Any, params: tuple, lhs: Array, rhs: Array) -> Array:
    parts = (lax.real(lhs), lax.imag(lhs)), (lax.real(rhs), lax.imag(rhs))
    ac, ad, bc, bd = (primitive.bind(x, w, **dict(params)) for x in parts[0] for w in parts[1])
    return lax.complex(ac - bd, ad + bc)
