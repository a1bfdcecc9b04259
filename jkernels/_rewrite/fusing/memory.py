"""Passes that make a program keep fewer arrays."""

import functools
import math
import operator

import jax
import jax.numpy as jnp

from jkernels._core import sum_dtype
from jkernels._ops.conv.passes import Forward
from jkernels._ops.norm import Norm
from jkernels._rewrite import layer, moves
from jkernels._rewrite.fusing import outputs, sinking
from jkernels._rewrite.graph import Graph, Node, Value
from jkernels._rewrite.layer import Layer

_STEPS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}


def recompute_centring(graph: Graph) -> None:
    """layer -> (z - mean) * scale  =>  the same under `checkpoint`

    To differentiate a batch normalisation that is left to it, XLA would store z - mean beside z.
    """
    for node in [*graph.nodes] if graph.target.takes_networks else ():
        own = layer.of_op(node) if isinstance(node.op, Forward) else None
        if not own or node not in graph.nodes or own.dtype != sum_dtype(own.dtype):
            continue
        reshapes = [user.outputs[0] for user in own.result.users if moves.is_reshape(user)]
        for z in (own.result, *reshapes):
            for reader in [*z.users]:
                _recompute(graph, own._replace(result=z, order=(*range(z.aval.ndim),)), reader)


def _recompute(graph: Graph, own: Layer, node: Node) -> None:
    z, names, operands = own.result, [], []
    while node in graph.nodes and (found := outputs.channel_operand(own, node)):
        names.append(node.name)
        operands.append(found[0])
        own = own._replace(result=node.outputs[0])
        node = graph.sole_reader(own.result)
    if names[:2] in (["sub", "mul"], ["sub", "div"]):
        new = graph.splice(own.result.producer, _normalised, tuple(names), z, *operands)
        graph.replace([own.result], new)


@functools.partial(jax.checkpoint, static_argnums=0)
def _normalised(steps: tuple[str, ...], z: jax.Array, *operands: jax.Array) -> jax.Array:
    for step, operand in zip(steps, operands, strict=True):
        z = _STEPS[step](z, operand)
    return z


def keep_masks(graph: Graph) -> None:
    """In a loop, which stacks what it keeps, a clamp keeps its mask unless y is kept anyway."""
    for node in [*graph.nodes] if graph.target.is_in_loop else ():
        if not isinstance(node.op, Forward) or not layer.of_op(node) or node.op.keeps_mask:
            continue
        (y,), nonlinearity = node.outputs, node.op.epilogue.nonlinearity
        is_kept = any(user.op and user.operands.get("residual") is not y for user in y.users)
        if nonlinearity.clamp and not nonlinearity.activation and not is_kept:
            _set_op(graph, node, node.op.replace(keeps_mask=True))


def keep_inputs(graph: Graph) -> None:
    """a loop's input -> transpose -> layer  =>  a layer that transposes x in each of its passes

    The loop has the input already, and would stack the transposed copies beside it.
    """
    for node in [*graph.nodes] if graph.target.is_in_loop else ():
        is_forward = isinstance(node.op, Forward) and layer.of_op(node)
        if is_forward and not node.op.channels_last() and (source := _untransposed(node)):
            if moves.reshaped_from(source)[-1] not in graph.inputs:
                continue
            op = node.op.replace(x_first=True)
            shape = op.shape("x", "y", node.outputs[0].shape)
            operands = node.operands | {"x": graph.splice(node, jnp.reshape, source, shape)[0]}
            graph.replace(node.outputs, layer.bind(graph, node, op, ("y",), operands))


def _untransposed(node: Node) -> Value | None:
    """The channels-first array that a channels-last layer's x was made of."""
    x = node.operands["x"]
    moved = moves.reshaped_from(x)[-1]
    transposing = moved.made_by("transpose")
    if not transposing or node.op.channels_first or not moves.is_plain(x.aval):
        return None
    (source,), order = transposing.inputs, transposing.params["permutation"]
    is_to_last = order == sinking.last(range(len(order)), order[-1])
    is_by_image = math.prod(source.shape[order[-1] :]) == math.prod(x.shape[-1 - node.op.rank :])
    return source if is_to_last and is_by_image and moved.shape[-1] == x.shape[-1] else None


def normalise_in_place(graph: Graph) -> None:
    """A normalisation may overwrite x, and its backward pass dy, in the shape it was made in."""
    for node in [*graph.nodes]:
        forward = getattr(node.op, "forward", node.op)
        if not isinstance(forward, Norm) or node.op.name == "tangent" or node.op.source:
            continue
        chain = moves.reshaped_from(node.operands["x" if node.op is forward else "dy"])
        readers = {user for value in chain for user in value.users} - {v.producer for v in chain}
        others = (user for user in readers - {node} if user.op != forward.moments)
        is_spent = forward.pixels > 1 and bool(chain[-1].producer) and not any(others)
        op = forward.replace(made_in=chain[-1].shape, spends_x=is_spent and node.op is forward)
        if op != forward:
            _set_op(graph, node, op if node.op is forward else node.op.replace(forward=op))


def _set_op(graph: Graph, node: Node, op: object) -> None:
    types = [value.aval for value in node.outputs]
    graph.replace(node.outputs, graph.copy(node, node.inputs, types, op=op))
