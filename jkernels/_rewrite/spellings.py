"""Reads a `Dense` layer's `dot_general`, and a pooling layer's `reduce_window`, as ops."""

import math
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jkernels._core import Axis, Epilogue, cdiv
from jkernels._core.op import Problem
from jkernels._ops.conv.passes import Forward
from jkernels._ops.operands import FLOATS
from jkernels._ops.pool import Pool
from jkernels._rewrite.layer import Layer

MIN_DENSE_PRODUCTS = 2**19  # Below this, XLA gains more by fusing the neighbours.
MAX_OVERLAP = 256  # the windows that hold one input


def gains(dense: Layer, problem: Problem, epilogue: Epilogue) -> bool:
    """Whether a `Dense` layer beats XLA's product, if its weights must be packed at each call."""
    rows = math.prod(problem.shape("x")[:-1])
    return bool(epilogue) and rows >= 8 and dense.orders[1] == (0, 1)


def is_plain(aval: Any) -> bool:
    """Whether it is an array of floats that can be reshaped freely."""
    if not isinstance(aval, jax.core.ShapedArray) or any(
        map(jax.export.is_symbolic_dim, aval.shape)
    ):
        return False
    return aval.dtype in FLOATS and aval.size > 0 and not aval.sharding.mesh.explicit_axes


def read(eqn: JaxprEqn) -> Layer | None:
    readers: dict[str, Any] = {
        "dot_general": _dense,
        "reduce_window_max": _pool,
        "reduce_window_sum": _pool,
    }
    if eqn.primitive.name not in readers:
        return None
    types = list[Any](var.aval for var in (*eqn.invars, *eqn.outvars))
    is_alike = all(is_plain(t) and t.dtype == types[0].dtype and not t.weak_type for t in types)
    return readers[eqn.primitive.name](eqn, *types) if is_alike else None


def _dense(eqn: JaxprEqn, x: Any, w: Any, y: Any) -> Layer | None:
    (of_x, of_w), batch = eqn.params["dimension_numbers"]
    if any(batch) or w.ndim != 2 or [*of_x] != [x.ndim - 1] or x.ndim > 5:
        return None
    if min(w.shape) < 8 or x.size * y.shape[-1] < MIN_DENSE_PRODUCTS:
        return None
    if not isinstance(precision := eqn.params["precision"], tuple | None):
        return None
    axes = tuple(Axis(size, 1) for size in x.shape[x.ndim > 2 : -1] or (1,))
    op = Forward(axes, x.shape[-1], y.shape[-1], weight_dtype=w.dtype, precision=precision)
    orders = tuple(range(x.ndim)), (of_w[0], 1 - of_w[0]), tuple(range(x.ndim))
    return Layer(op.replace(checks_nan=True), ("x", "w", "y"), y.ndim - 1, 1, orders, True)


def _pool(eqn: JaxprEqn, x: Any, y: Any) -> Layer | None:
    params = eqn.params
    steps = (params[key] for key in ("window_dimensions", "window_strides", "window_dilation"))
    axes = [
        Axis(*list[Any](map(int, (*own, *pair))))
        for *own, pair in zip(x.shape, *steps, params["padding"], strict=True)
    ]
    windowed = [i for i, axis in enumerate(axes) if axis != Axis(axis.size, 1)]
    if not windowed or windowed[-1] == x.ndim - 1 or x.ndim - windowed[0] > 4:
        return None
    if max(params["base_dilation"]) > 1 or any(min(a.low, a.high) < 0 for a in axes):
        return None
    # A running sum is a window as long as its axis, and XLA has a quicker way for that.
    if math.prod(cdiv(axis.taps, axis.stride) for axis in axes) > MAX_OVERLAP:
        return None
    op = Pool(tuple(axes[windowed[0] : -1]), eqn.primitive.name.endswith("max"), checks_nan=True)
    return Layer(op, ("x", "y"), y.ndim - 1, x.shape[-1], reshapes=True)
