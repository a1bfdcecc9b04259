"""Reads a `reduce_window` as a pooling layer."""

import math
from typing import Any

import jax.numpy as jnp

from jkernels._core import Axis, cdiv, choice
from jkernels._ops.pool import Pool
from jkernels._rewrite import moves
from jkernels._rewrite.fusing import outputs
from jkernels._rewrite.graph import Graph, Node
from jkernels._rewrite.layer import Layer

MAX_OVERLAP = 256  # the windows that hold one input, along one axis


def read(graph: Graph, node: Node) -> Layer | str:
    (x,), (y,), params = node.inputs, node.outputs, node.params
    if not graph.target.takes_networks:
        return "only the cpu kernels take pooling"
    if not all(moves.is_plain_float(own.aval) and not own.aval.weak_type for own in (x, y)):
        return "the kernels take floats, with fixed sizes and no Explicit mesh axes"
    steps = (params[key] for key in ("window_dimensions", "window_strides", "window_dilation"))
    facts = zip(x.shape, *steps, params["padding"], strict=True)
    axes = [Axis(*list[Any](map(int, (*sizes, *padding)))) for *sizes, padding in facts]
    windowed = [i for i, axis in enumerate(axes) if axis != Axis(axis.size, 1)] or [len(axes)]
    is_first = windowed[-1] == len(axes) - 1
    spatial = axes[windowed[0] : None if is_first else -1]
    if not 1 <= len(spatial) <= 3 or (is_first and windowed[0] not in (1, 2)):
        return "its window is not over 1 to 3 axes beside the channels"
    if max(params["base_dilation"]) > 1 or any(min(a.low, a.high) < 0 for a in axes):
        return "it dilates or crops its input"
    if max(cdiv(axis.taps, axis.stride) for axis in axes) > MAX_OVERLAP:
        return "its windows overlap as those of a running sum do, for which XLA has a quicker way"

    op = Pool(tuple(spatial), node.name.endswith("max"), is_first, checks_nan=True)
    image = op.own_shape("x", x.shape[windowed[0] - 1 if is_first else -1])
    shape = x.aval.size // math.prod(image), *image
    like = moves.reshaped_type(x.aval, shape)
    operands, order = (("x", ((jnp.reshape, shape),)),), tuple(range(y.aval.ndim))
    layer = Layer(op, like, operands, (x,), y, order, y.aval.dtype)
    problem = layer.problem(graph)
    if (best := graph.target.best(problem)).backend == "xla":
        return choice.why_not_a_kernel(problem.replace(op=op.channels_last() or op))
    return outputs.extended(graph, layer, best.configuration.kernel.fused_steps)
