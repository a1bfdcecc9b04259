"""How each operation works on arrays whose channel axis has been moved to the end.

transpose -> operation  =>  operation -> transpose
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from jkernels._rewrite import layer, moves, nested
from jkernels._rewrite.graph import Graph, Node, Value

_ELEMENTWISE_NAMES = """
    abs add add_any and atan2 ceil clamp convert_element_type copy cos div eq erf erfc exp exp2
    expm1 floor ge gt integer_pow is_finite le log log1p logistic lt max min mul ne neg not
    one_minus_square or pow reduce_precision rem round rsqrt select_n sign sin sqrt square
    stop_gradient sub tanh xor
"""
ELEMENTWISE = frozenset(_ELEMENTWISE_NAMES.split())
_WINDOW = "window_dimensions", "window_strides", "padding"
# Parameters that have an entry for each axis.
_FOR_EACH_AXIS = {
    "pad": ("padding_config",),
    "tile": ("reps",),
    "slice": ("start_indices", "limit_indices", "strides"),
    "select_and_scatter_add": _WINDOW,
    "reduce_window_max": (*_WINDOW, "base_dilation", "window_dilation"),
    "reduce_window_sum": (*_WINDOW, "base_dilation", "window_dilation"),
}
REDUCTIONS = ("reduce_sum", "reduce_max", "reduce_min", "argmax", "argmin")
# Parameters that name an axis, or several.
_NAMING_AXES = {"concatenate": "dimension", "split": "axis", "rev": "dimensions", "cumsum": "axis"}
_NAMING_AXES |= dict.fromkeys(REDUCTIONS, "axes")


class Moved(NamedTuple):
    """The axes to move, of a node's inputs and outputs. None leaves an array as it is."""

    inputs: Sequence[int | None]
    outputs: Sequence[int | None]
    build: Callable[[Graph, list[Value]], list[Value]]  # the moved outputs, of the moved inputs
    is_cancelled: bool = False  # whether it is a transposition that is then no more


def last(facts: Sequence[Any], axis: int | None) -> tuple:
    """Facts about an array's axes, with one moved to the end."""
    return tuple(facts) if axis is None else (*facts[:axis], *facts[axis + 1 :], facts[axis])


def of_op(node: Node) -> Moved | None:
    """Of a channels-first op. Its weights stay as they are."""
    if not (op := node.op.channels_last()):
        return None
    names, results, values = node.params["operands"], node.params["results"], node.inputs

    def axes(names: Sequence[str], values: list[Value]) -> list[int | None]:
        pairs = zip(map(node.op.layout, names), values, strict=True)
        return [v.aval.ndim + own.channel_axis if own.is_activation else None for own, v in pairs]

    def build(graph: Graph, inputs: list[Value]) -> list[Value]:
        leading = sum(node.op.leading(names[0], values[0].shape), ())
        like = *leading, *op.own_shape(names[0], node.op.groups(names[0], values[0].shape))
        operands = {
            name: _reshaped(graph, node, value, op.shape(name, names[0], like))
            for name, value in zip(names, inputs, strict=True)
        }
        found = zip(
            layer.bind(graph, node, op, results, operands), node.outputs, outputs, strict=True
        )
        return [_reshaped(graph, node, new, last(old.shape, axis)) for new, old, axis in found]

    inputs, outputs = axes(names, values), axes(results, node.outputs)
    pairs = zip([*values, *node.outputs], [*inputs, *outputs], strict=True)
    has_channels = any(axis is not None and value.shape[axis] != 1 for value, axis in pairs)
    return Moved(inputs, outputs, build) if has_channels else None


def through(node: Node, value: Value, axis: int) -> Moved | None:
    """Of any other node, given the axis of one of its inputs."""
    if node.name == "transpose":
        return _transpose(node, axis)
    if moves.is_reshape(node):
        return _reshape(node, axis)
    if node.name in ("broadcast_in_dim", "gather") and value is node.inputs[0]:
        return (_gather if node.name == "gather" else _broadcast)(node, axis)
    if nested.custom_jvp(node.eqn):
        return _custom(node, value, axis)
    if node.name in ELEMENTWISE or node.name in _FOR_EACH_AXIS or node.name in _NAMING_AXES:
        return _by_parameters(node, value.aval.ndim, axis)
    return None


def _by_parameters(node: Node, ndim: int, axis: int) -> Moved:
    order, params, after = last(range(ndim), axis), node.params, axis
    keys = _FOR_EACH_AXIS.get(node.name, ())
    changes: dict[str, Any] = {key: last(params[key], axis) for key in keys if params[key]}
    if key := _NAMING_AXES.get(node.name):
        named = params[key]
        is_one = not isinstance(named, Sequence)
        changes[key] = order.index(named) if is_one else tuple(sorted(map(order.index, named)))
    if node.name in REDUCTIONS:
        kept = [i for i in range(ndim) if i not in params["axes"]]
        after = kept.index(axis) if axis in kept else len(kept) - 1
    return _copied(node, [axis if v.shape else None for v in node.inputs], after, changes)


def _gather(node: Node, axis: int) -> Moved | None:
    """One that takes all the channels, as nearest resizing does."""
    numbers, sizes = node.params["dimension_numbers"], node.params["slice_sizes"]
    if numbers.operand_batching_dims or axis in numbers.collapsed_slice_dims:
        return None
    kept = [i for i in range(len(sizes)) if i not in numbers.collapsed_slice_dims]
    after = numbers.offset_dims[kept.index(axis)]
    of_x, of_y = last(range(len(sizes)), axis), last(range(node.outputs[0].aval.ndim), after)
    numbers = numbers._replace(
        offset_dims=tuple(sorted(map(of_y.index, numbers.offset_dims))),
        collapsed_slice_dims=tuple(map(of_x.index, numbers.collapsed_slice_dims)),
        start_index_map=tuple(map(of_x.index, numbers.start_index_map)),
    )
    changes = {"dimension_numbers": numbers, "slice_sizes": last(sizes, axis)}
    return _copied(node, [axis, None], after, changes)


def _copied(node: Node, inputs: list[int | None], axis: int, changes: dict[str, Any]) -> Moved:
    outputs = [axis if value.shape else None for value in node.outputs]
    pairs = zip(node.outputs, outputs, strict=True)
    types = [moves.reshaped_type(value.aval, last(value.shape, own)) for value, own in pairs]
    return Moved(inputs, outputs, lambda graph, given: graph.copy(node, given, types, **changes))


def _spliced(node: Node, axis: int, after: int, function: Any, *more: Any) -> Moved:
    return Moved([axis], [after], lambda graph, given: graph.splice(node, function, *given, *more))


def _transpose(node: Node, axis: int) -> Moved:
    permutation = node.params["permutation"]
    after, before = permutation.index(axis), last(range(len(permutation)), axis)
    order = tuple(map(before.index, last(permutation, after)))
    is_cancelled = moves.is_in_order(last(node.inputs[0].shape, axis), order)
    return _spliced(node, axis, after, jnp.transpose, order)._replace(is_cancelled=is_cancelled)


def _reshape(node: Node, axis: int) -> Moved | None:
    """One that keeps the channels an axis of their own."""
    before, shape = node.inputs[0].shape, node.outputs[0].shape
    wanted = math.prod(before[:axis]), before[axis]
    places = [i for i, size in enumerate(shape) if (math.prod(shape[:i]), size) == wanted]
    return (
        _spliced(node, axis, places[-1], jnp.reshape, last(shape, places[-1])) if places else None
    )


def _broadcast(node: Node, axis: int) -> Moved:
    axes, shape = node.params["broadcast_dimensions"], node.outputs[0].shape
    order = last(range(len(shape)), axes[axis])
    moved = last(shape, axes[axis]), tuple(map(order.index, last(axes, axis)))
    return _spliced(node, axis, axes[axis], lax.broadcast_in_dim, *moved)


def _custom(node: Node, value: Value, axis: int) -> Moved | None:
    """An elementwise `custom_jvp` has a fixed shape, but takes the elements in any order."""
    arrays = [*node.inputs, *node.outputs]
    if any(own.shape not in ((), value.shape) for own in arrays) or not node.outputs[0].shape:
        return None
    if not _is_elementwise(nested.derivative(node.eqn)):
        return None

    def build(graph: Graph, inputs: list[Value]) -> list[Value]:
        pairs = zip(inputs, node.inputs, strict=True)
        given = [_reshaped(graph, node, new, old.shape) for new, old in pairs]
        found = graph.copy(node, given, [own.aval for own in node.outputs])
        return [_reshaped(graph, node, own, last(value.shape, axis)) for own in found]

    inputs = [axis if own.shape else None for own in node.inputs]
    return Moved(inputs, [axis] * len(node.outputs), build) if len(node.outputs) == 1 else None


def _is_elementwise(jaxpr: Any) -> bool:
    if not jaxpr or any(var.aval.shape for var in jaxpr.constvars):
        return False
    for eqn in jaxpr.eqns:
        is_scalar = not any(getattr(atom.aval, "shape", True) for atom in eqn.invars)
        is_filled = eqn.primitive.name == "broadcast_in_dim" and is_scalar
        body = nested.custom_jvp(eqn) or getattr(nested.jit_body(eqn), "jaxpr", None)
        if not (is_filled or eqn.primitive.name in ELEMENTWISE or _is_elementwise(body)):
            return False
    return True


def _reshaped(graph: Graph, like: Node, value: Value, shape: tuple[int, ...]) -> Value:
    return value if value.shape == shape else graph.splice(like, jnp.reshape, value, shape)[0]
