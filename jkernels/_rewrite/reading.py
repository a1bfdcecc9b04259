"""Reads a `lax` convolution as one pass of a convolution of ours, or says why it is left alone.

`jax.grad` writes the gradients of a convolution as more convolutions: the input's with a dilated
lhs, and the weights' with batch and channels exchanged. So there are four readings:

    lhs   rhs  result
    x     w    y         an ordinary convolution
    dy    w    dx        a dilated lhs; w is mirrored
    x     dy   dw        batch and channels exchanged
    dy    x    dw        both; dw is mirrored
"""

import dataclasses
import math
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jkernels._backends import xla
from jkernels._core import Axis, Names, choice, lowering, sharding, sum_dtype
from jkernels._core.op import Problem
from jkernels._ops.conv.passes import Forward
from jkernels._ops.operands import FLOATS

Order = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Reading:
    """`names` and `orders` are for lhs, rhs and the result. An order transposes to our layout."""

    op: Forward
    groups: int
    names: Names
    orders: tuple[Order, ...]
    on_kernel: bool = False

    @property
    def is_mirrored(self) -> bool:
        """Whether the taps are reversed, and each group's inputs and outputs exchanged."""
        return self.names[0] == "dy"


def read(eqn: JaxprEqn, platform: str, devices: int = 1) -> Reading | Problem | str:
    """Or else the problem, if `lax` runs it best; or why it is not one of ours."""
    types: list[Any] = [var.aval for var in (*eqn.invars, *eqn.outvars)]
    if reason := _unreadable(eqn.params, types, platform):
        return reason
    reading = _geometry(eqn.params, types)
    if isinstance(reading, str):
        return reading

    op, name, order, lhs = reading.op, reading.names[0], reading.orders[0], types[0]
    axes = sharding.axes(lhs)
    like = lhs.update(
        shape=tuple(lhs.shape[i] for i in order),
        dtype=op.weight_dtype,
        sharding=lhs.sharding.update(spec=jax.P(*(axes[i] for i in order))),
    )
    is_divided = any(axes[i] for i in eqn.params["dimension_numbers"].lhs_spec[2:])
    if is_divided and not (name == "x" and reading.names[2] == "y" and op.is_causal):
        return "a spatial axis is sharded, and XLA exchanges only the halos"
    problem = lowering.describe(
        op, name, like, ("y",), platform, max(devices, lhs.sharding.mesh.size)
    )
    best = choice.choose(problem)
    if best.backend == "xla" and not xla.improves_on_lax(problem, best.configuration.kernel):
        return problem
    return dataclasses.replace(reading, on_kernel=best.backend != "xla")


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
    if any(0 in t.shape for t in types):
        return "it is empty"
    if any(t.weak_type or t.sharding.spec.unreduced or t.sharding.spec.reduced for t in types):
        return "it is weakly typed, or its sharding leaves a sum unfinished"
    return None


def _geometry(params: dict[str, Any], types: list[Any]) -> Reading | str:
    numbers = params["dimension_numbers"]
    sizes = [[t.shape[i] for i in spec] for t, spec in zip(types, numbers, strict=True)]
    if any(jax.export.is_symbolic_dim(size) for own in sizes for size in own[2:]):
        return "a spatial size is symbolic"
    # Any ungrouped convolution is also a weight gradient. JAX's own have the batch first.
    is_gradient = params["batch_group_count"] > 1 or (
        numbers.lhs_spec[1] == numbers.rhs_spec[1] == 0
        and math.prod(sizes[1][2:]) >= math.prod(sizes[2][2:])
    )
    is_transposed = max(params["lhs_dilation"]) > 1
    if is_gradient and params["feature_group_count"] > 1:
        return "it is a batch of weight gradients; apply vmap outside accelerate"
    if is_transposed and max(params["rhs_dilation" if is_gradient else "window_strides"]) > 1:
        return "it has both a dilated lhs and a stride"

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
    op = spec.replace(weight_dtype=dtype, precision=params["precision"])
    return Reading(
        op, groups, names, tuple(order(n, *s) for n, s in zip(names, specs, strict=True))
    )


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
