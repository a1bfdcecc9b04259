"""Stage 2, raise: reads an equation as a layer of ours, or says why it is left alone.

It may be a call to one of our ops, one of those in spellings.py, or a `lax` convolution.
`jax.grad` writes the gradients of a convolution as more convolutions: the input's with a dilated
lhs, and the weights' with batch and channels exchanged. So there are four readings:

    lhs   rhs  result
    x     w    y         an ordinary convolution
    dy    w    dx        a dilated lhs; w is mirrored
    x     dy   dw        batch and channels exchanged
    dy    x    dw        both; dw is mirrored
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, primitives

from jkernels._backends import BACKENDS, xla
from jkernels._core import Axis, Configuration, choice, lowering, sharding, sum_dtype
from jkernels._core.op import Problem
from jkernels._core.primitive import op_p
from jkernels._core.tuning import Tuning
from jkernels._ops.conv.passes import Forward
from jkernels._ops.operands import FLOATS
from jkernels._rewrite import spellings
from jkernels._rewrite.graph import Graph
from jkernels._rewrite.layer import Layer, Order


class Raised(NamedTuple):
    layer: Layer
    problem: Problem
    configuration: Configuration | None  # to fuse a tail into; None where XLA fuses for itself


class Target(NamedTuple):
    """What bears on the choice for a layer, besides the layer."""

    platform: str
    implementation: str | None = None
    tuning: Tuning | None = None
    devices: int = 1
    has_constant_weights: bool = False


def is_layer(eqn: JaxprEqn) -> bool:
    return eqn.primitive in (primitives.conv_general_dilated_p, op_p) or bool(spellings.read(eqn))


def raised(eqn: JaxprEqn, target: Target) -> Raised | Problem | str:
    """Or else the problem, if `lax` runs it best; or why it is not a layer."""
    if layer := spellings.read(eqn):
        return between(layer, eqn.invars[0].aval, target)
    found = (_own_call if eqn.primitive is op_p else _lax_call)(eqn, target.platform)
    return found if isinstance(found, str) else _chosen(*found, target)


def between(layer: Layer, x: Any, target: Target) -> Raised | str:
    """An op between the convolutions. It is only ever taken for a CPU kernel that is preferred."""
    if target.platform == "cpu" and target.implementation in (None, "cpu"):
        found = _chosen(layer, layer.like(x), target._replace(implementation=None, devices=1))
        if isinstance(found, Raised) and found.configuration:
            return found
    return "XLA is as fast"


def _chosen(layer: Layer, like: Any, target: Target) -> Raised | Problem:
    """`like` is the type of the layer's first operand, in our layout."""
    platform, implementation, tuning, devices, has_constant_weights = target
    op = layer.op.replace(implementation=layer.op.implementation or implementation)
    devices = max(devices, like.sharding.mesh.size)
    problem = lowering.describe(op, layer.names[0], like, ("y",), platform, devices)
    problem = problem.replace(has_constant_weights=has_constant_weights)
    if op.implementation:  # Which platform it will be compiled for is only a guess.
        problem = problem.replace(platform=BACKENDS[op.implementation].platform or platform)
    best = choice.to_fuse_into(problem, tuning)
    kernel = best.configuration.kernel
    if best.backend != "xla":
        is_forward = layer.names[-1] == "y"
        return Raised(layer._replace(op=op), problem, best.configuration if is_forward else None)
    # On a CPU, JAX's own gradients of a convolution with a dilated lhs are very slow.
    is_better = xla.improves_on_lax(problem, kernel) or (layer.is_mirrored and platform == "cpu")
    return Raised(layer._replace(op=op), problem, None) if is_better or implementation else problem


def respelled(eqn: JaxprEqn) -> Any:
    """For a `lax` convolution that has no reading, a closed jaxpr of the same with one that has."""
    if eqn.primitive is not primitives.conv_general_dilated_p:
        return None
    params, types = dict(eqn.params), list[Any](var.aval for var in eqn.invars)
    if types[0].sharding.mesh.explicit_axes:
        return None
    spec, count = params["dimension_numbers"].lhs_spec, params["feature_group_count"]
    is_gradient = _is_gradient(params, [*types, eqn.outvars[0].aval])
    is_strided = max(params["rhs_dilation" if is_gradient else "window_strides"], default=1) > 1

    def regrouped(lhs: jax.Array) -> jax.Array:
        """Weight gradients under `vmap` are those of one layer with so many groups."""
        params.update(feature_group_count=1, batch_group_count=count)
        lhs = jnp.moveaxis(lhs, spec[:2], (0, 1))
        lhs = lhs.reshape(len(lhs), count, -1, *lhs.shape[2:]).swapaxes(0, 1)
        return jnp.moveaxis(lax.collapse(lhs, 0, 2), (0, 1), spec[:2])

    def dilated(lhs: jax.Array) -> jax.Array:
        steps = dict(zip(spec[2:], params["lhs_dilation"], strict=True))
        params.update(lhs_dilation=(1,) * len(steps))
        zeros = [(0, 0, steps.get(axis, 1) - 1) for axis in range(lhs.ndim)]
        return lax.pad(lhs, np.zeros((), lhs.dtype), zeros)

    if is_gradient and count > 1 and types[0].size:
        change = regrouped
    elif is_strided and max(params["lhs_dilation"]) > 1:
        change = dilated
    else:
        return None
    with eqn.ctx.manager:
        return jax.make_jaxpr(lambda lhs, rhs: eqn.primitive.bind(change(lhs), rhs, **params))(
            *types
        )


def with_padding(eqn: JaxprEqn, graph: Graph) -> JaxprEqn | None:
    """A `lax` convolution that itself adds the zeros which are put round its lhs, as in Keras."""
    pad = graph.writer(eqn.invars[0])
    if (
        eqn.primitive is not primitives.conv_general_dilated_p
        or not pad
        or pad.primitive.name != "pad"
    ):
        return None
    if eqn.invars[0] is eqn.invars[1]:
        return None
    params, amounts = eqn.params, pad.params["padding_config"]
    first, second, *spatial = (amounts[i] for i in params["dimension_numbers"].lhs_spec)
    is_plain = all(not jax.export.is_symbolic_dim(n) and n >= 0 for own in amounts for n in own)
    if not is_plain or any((*first, *second, *(own[2] for own in spatial))):
        return None
    if graph.constant(pad.invars[1]) != 0 or any(step > 1 for step in params["lhs_dilation"]):
        return None
    pairs = zip(params["padding"], spatial, strict=True)
    padding = tuple((low + int(own[0]), high + int(own[1])) for (low, high), own in pairs)
    return eqn.replace(invars=[pad.invars[0], eqn.invars[1]], params=params | {"padding": padding})


def _own_call(eqn: JaxprEqn, platform: str) -> tuple[Layer, Any] | str:
    op, names, results = map(eqn.params.__getitem__, ("op", "operands", "results"))
    if not isinstance(op, Forward) or results != ("y",) or op.weight_axes:
        return "it is a derivative, or has a weight batch"
    like: Any = eqn.invars[0].aval
    return Layer(op, (*names, "y"), like.ndim + op.channel_axis, op.groups("x", like.shape)), like


def _lax_call(eqn: JaxprEqn, platform: str) -> tuple[Layer, Any] | str:
    """The layer, and the type of its first operand in our layout."""
    types: list[Any] = [var.aval for var in (*eqn.invars, *eqn.outvars)]
    layer = _unreadable(eqn.params, types, platform) or _geometry(eqn.params, types)
    if isinstance(layer, str):
        return layer
    lhs, order, axes = types[0], layer.orders[0], sharding.axes(types[0])
    is_divided = any(axes[i] for i in eqn.params["dimension_numbers"].lhs_spec[2:])
    if is_divided and not (layer.names == ("x", "w", "y") and layer.op.is_causal):
        return "a spatial axis is sharded, and XLA exchanges only the halos"
    return layer, lhs.update(
        shape=tuple(lhs.shape[i] for i in order),
        dtype=layer.op.weight_dtype,
        sharding=lhs.sharding.update(spec=jax.P(*(axes[i] for i in order))),
    )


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


def _geometry(params: dict[str, Any], types: list[Any]) -> Layer | str:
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
    inputs, outputs = math.prod(sizes[0][2:]), math.prod(sizes[1 if is_gradient else 2][2:])
    is_transposed |= not is_strided and outputs >= 2 * inputs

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
    inputs, outputs = per_group[:: -1 if is_transposed else 1]
    channels_first = specs[0][1] < min(specs[0][2:])
    spec = Forward(tuple(axes[i] for i in places), inputs, outputs, channels_first=channels_first)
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
    op = spec.replace(weight_dtype=dtype, precision=params["precision"], checks_nan=True)
    orders = tuple(order(name, *own) for name, own in zip(names, specs, strict=True))
    return Layer(op, names, numbers.out_spec[1], groups, orders)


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
    size, outputs, low, extent = lhs, other, int(padding[0]), (taps - 1) * dilation + 1
    if is_transposed:
        size, outputs, low, stride = outputs, size, extent - 1 - low, lhs_dilation
    high = (outputs - 1) * stride + extent - low - size
    # Inputs that a stride leaves over need no cropping.
    return Axis(size, taps, int(stride), int(dilation), low, 0 if -stride < high < 0 else int(high))
