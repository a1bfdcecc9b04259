"""Reads a `lax` convolution as a layer, or says why it is left alone.

`jax.grad` writes the gradients of a convolution as more convolutions: the input's with a dilated
lhs, and the weights' with batch and channels exchanged. So there are four readings:

    lhs   rhs  result
    x     w    y         an ordinary convolution
    dy    w    dx        a dilated lhs; w is mirrored
    x     dy   dw        batch and channels exchanged
    dy    x    dw        both; dw is mirrored
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jkernels._backends import xla
from jkernels._core import Arrays, Axis, Names, choice, sharding, sum_dtype
from jkernels._ops.conv import parallel
from jkernels._ops.conv.passes import Forward, Site
from jkernels._ops.operands import FLOATS
from jkernels._rewrite.fusing import outputs
from jkernels._rewrite.graph import Graph, Node
from jkernels._rewrite.layer import Layer, Order
from jkernels._rewrite.raising import spellings


def read(graph: Graph, node: Node) -> Layer | str:
    target, layer = graph.target, _layer(graph, node)
    if isinstance(layer, str):
        return layer
    problem = layer.problem(graph)
    best, names = target.best(problem), dict(layer.operands)
    kernel = best.configuration.kernel
    if best.backend != "xla":
        return layer if "dy" in names else outputs.extended(graph, layer, kernel.fused_steps)
    # On a CPU, JAX's own gradients of a convolution with a dilated lhs are very slow.
    is_mirrored = next(iter(names)) == "dy" and target.platform == "cpu"
    is_better = is_mirrored or xla.improves_on_lax(problem, kernel)
    return layer if is_better or target.implementation else choice.why_not_a_kernel(problem)


def _layer(graph: Graph, node: Node) -> Layer | str:
    (lhs, rhs), (result,), params = node.inputs, node.outputs, node.params
    types = [lhs.aval, rhs.aval, result.aval]
    if reason := _unreadable(params, types, graph.target.platform):
        return reason
    lhs, params = spellings.with_padding(graph, node)
    is_gradient = _is_gradient(params, types)
    moves, types[0], params = spellings.respelled(lhs.aval, params, is_gradient)
    if isinstance(found := _geometry(params, types), str):
        return found
    op, names, orders = found
    axes = sharding.axes(types[0])
    is_divided = any(axes[i] for i in params["dimension_numbers"].lhs_spec[2:])
    if is_divided and not (names == ("x", "w", "y") and op.is_causal):
        return "a spatial axis is sharded, and XLA exchanges only the halos"
    like = types[0].update(
        shape=tuple(types[0].shape[i] for i in orders[0]),
        dtype=op.weight_dtype,
        sharding=types[0].sharding.update(spec=jax.P(*(axes[i] for i in orders[0]))),
    )
    if names[2] == "dx":
        op = op.replace(has_mirrored_weights=orders[1][-1] == len(orders[1]) - 1)
    first, second = (((jnp.astype, op.weight_dtype), (jnp.transpose, o)) for o in orders[:2])
    operands = (names[0], (*moves, *first)), (names[1], second)
    return Layer(op, like, operands, (lhs, rhs), result, orders[2], result.aval.dtype, _run)


def _run(layer: Layer, arrays: Arrays) -> list[Array]:
    op, first = layer.op, layer.operands[0][0]
    groups = op.groups(first, layer.like.shape)
    if "dy" not in arrays:
        return [parallel.convolve(op, **arrays)]
    if "w" in arrays:
        w = _mirrored(op, groups, arrays["w"])
        return [parallel.convolve(op.replace(transposed=True), arrays["dy"], w)]
    dw = Site(op).backward(None, arrays["dy"], arrays["x"], None, False)["dw"]
    return [_mirrored(op, groups, dw) if first == "dy" else dw]


def _mirrored(op: Forward, groups: int, w: Array) -> Array:
    """With its taps reversed, and each group's inputs and outputs exchanged."""
    outer, inner = (0, 1) if op.channels_first else (w.ndim - 1, w.ndim - 2)
    w = lax.rev(w, [axis for axis in range(w.ndim) if axis not in (outer, inner)])
    if groups == 1:
        return w.swapaxes(outer, inner)
    if op.in_per_group == op.out_per_group == 1:
        return w
    w = jnp.moveaxis(sharding.resharded(w), (outer, inner), (0, 1))
    w = lax.collapse(w.reshape(groups, -1, *w.shape[1:]).swapaxes(1, 2), 0, 2)
    return jnp.moveaxis(w, (0, 1), (outer, inner))


def _is_gradient(params: dict[str, Any], types: list[Any]) -> bool:
    """Any ungrouped convolution is also a weight gradient. JAX's own have the batch first."""
    numbers = params["dimension_numbers"]
    rhs, result = ([t.shape[i] for i in s[2:]] for t, s in zip(types[1:], numbers[1:], strict=True))
    if any(map(jax.export.is_symbolic_dim, (*rhs, *result))):
        return False
    sums_the_batch = numbers.lhs_spec[1] == numbers.rhs_spec[1] == 0
    return params["batch_group_count"] > 1 or (
        sums_the_batch and math.prod(rhs) >= math.prod(result)
    )


def _unreadable(params: dict[str, Any], types: list[Any], platform: str) -> str | None:
    dtypes = {t.dtype for t in types}
    if not 3 <= types[0].ndim <= 5:
        return "the kernels take 1 to 3 spatial axes"
    if not dtypes <= set(FLOATS):
        return "the kernels take only float32, bfloat16, float16 and float64"
    if len(dtypes) > 1 and platform != "cpu":
        return "its types are mixed, and converting them would cost a pass"
    if not isinstance(params["precision"], tuple | None):
        return "its precision names an algorithm"
    if types[2].weak_type:
        return "its result is weakly typed"
    if any(0 in t.shape for t in types):
        return "it is empty"
    if any(t.sharding.spec.unreduced or t.sharding.spec.reduced for t in types):
        return "its sharding leaves a sum unfinished"
    return None


def _geometry(params: dict[str, Any], types: list[Any]) -> tuple[Forward, Names, list[Order]] | str:
    """The op, its names for lhs, rhs and the result, and the orders that give their layouts."""
    numbers = params["dimension_numbers"]
    sizes = [[t.shape[i] for i in spec] for t, spec in zip(types, numbers, strict=True)]
    if any(jax.export.is_symbolic_dim(size) for own in sizes for size in own[2:]):
        return "a spatial size is symbolic"
    is_gradient = _is_gradient(params, types)
    is_strided = max(params["rhs_dilation" if is_gradient else "window_strides"]) > 1
    is_transposed = max(params["lhs_dilation"]) > 1
    if (is_gradient and params["feature_group_count"] > 1) or (is_transposed and is_strided):
        return "it is sharded, and is a batch of weight gradients or has a dilated lhs and a stride"
    # With no stride, a transposed layer is an ordinary one that is mostly padding.
    before, after = math.prod(sizes[0][2:]), math.prod(sizes[1 if is_gradient else 2][2:])
    is_transposed |= not is_strided and after >= 2 * before

    groups = params["batch_group_count" if is_gradient else "feature_group_count"]
    if any(map(jax.export.is_symbolic_dim, (sizes[0][not is_gradient], sizes[1][0], groups))):
        return "a channel count is symbolic"
    per_group = sizes[0][not is_gradient] // groups, sizes[1][0] // groups
    axes = [
        _axis(is_gradient, is_transposed, *facts)
        for facts in zip(
            *(own[2:] for own in sizes),
            *(params[key] for key in ("window_strides", "lhs_dilation", "rhs_dilation", "padding")),
            strict=True,
        )
    ]

    # Following lhs' own order of the spatial axes spares a transposition.
    places = sorted(range(len(axes)), key=numbers.lhs_spec[2:].__getitem__)
    specs = [(*spec[:2][:: -1 if is_gradient else 1], *spec[2:]) for spec in numbers]
    inputs, columns = per_group[:: -1 if is_transposed else 1]
    channels_first = specs[0][1] < min(specs[0][2:])
    spec = Forward(tuple(axes[i] for i in places), inputs, columns, channels_first=channels_first)
    lhs = "dy" if is_transposed else "x"
    if is_gradient:
        names = (lhs, "x" if is_transposed else "dy", "dw")
    else:
        names = (lhs, "w", "dx" if is_transposed else "y")

    def order(name: str, first: int, second: int, *spatial: int) -> Order:
        spatial = tuple(spatial[i] for i in places)
        if name in ("w", "dw"):
            return spec.arrange(spatial, first, second)
        return first, *spec.arrange(spatial, second)

    dtypes = {t.dtype for t in types}
    dtype = dtypes.pop() if len(dtypes) == 1 else max(map(sum_dtype, dtypes))
    op = spec.replace(weight_dtype=dtype, precision=params["precision"])
    orders = [order(name, *own) for name, own in zip(names, specs, strict=True)]
    return op.replace(checks_nan=True, may_round=True), names, orders


def _axis(
    is_gradient: bool,
    is_transposed: bool,
    lhs: int,
    rhs: int,
    result: int,
    window_stride: int,
    lhs_dilation: int,
    rhs_dilation: int,
    padding: tuple[int, int],
) -> Axis:
    taps, other, stride, dilation = rhs, result, window_stride, rhs_dilation
    if is_gradient:
        taps, other, stride, dilation = other, taps, dilation, stride
    size, count, low, extent = lhs, other, int(padding[0]), (taps - 1) * dilation + 1
    if is_transposed:
        size, count, low, stride = count, size, extent - 1 - low, lhs_dilation
    high = (count - 1) * stride + extent - low - size
    # Inputs that a stride leaves over need no cropping.
    return Axis(size, taps, int(stride), int(dilation), low, 0 if -stride < high < 0 else int(high))
