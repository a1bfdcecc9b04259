"""A convolution kernel of the library: its limits, and its call as csrc/ffi/call.h describes it."""

import math
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jkernels._backends.convolution import Problem
from jkernels._backends.cpu import library
from jkernels._backends.cpu.call import call
from jkernels._core import Activation, Arrays, Axis, Configuration, Epilogue, Kernel

MAX_STEP = 2**20  # of a stride or dilation


def is_nchw(problem: Problem) -> bool:
    """With one channel, the two layouts are the same."""
    op = problem.op
    return op.channels_first or problem.groups * op.in_per_group * op.out_per_group == 1


class NativeKernel(Kernel):
    """Its name is the one that the library knows it by."""

    def unsupported(self, problem: Problem) -> str | None:
        if any(max(a.stride, a.dilation) > MAX_STEP for a in problem.op.axes):
            return f"it takes only strides and dilations up to {MAX_STEP}"
        return None

    def not_preferred(self, problem: Problem) -> str | None:
        op = problem.op
        if op.rank == 1 and op.is_depthwise and op.axes[0].out_size < 4:
            return "for so few tokens, XLA's fusion with the surrounding ops is faster"
        return None

    def fused_steps(self, epilogue: Epilogue) -> int:
        affines = ("scale", "shift") * len(epilogue.affines())
        return epilogue.matching(("bias", *affines, "residual", "activation", "clamp"))

    def configurations(self, problem: Problem) -> Iterable[Configuration]:
        return [Configuration(self, isa) for isa in library.load().isas]

    def backward_weights(self, problem: Problem, w: Any, undo: bool = False) -> Any:
        """w as the backward pass takes it; or with `undo`, dw from the way it gives it."""
        return w

    def run(self, problem: Problem, configuration: Configuration, arrays: Arrays) -> Arrays:
        # Results have the shape that the caller ends up with: XLA copies one that is reshaped and
        # then updated in place.
        single = problem.weight_batch == 1
        types = {n: (problem.shape(n)[single:], problem.result_dtype(n)) for n in problem.results}
        handler = "jkernels_backward" if problem.op.is_backward else "jkernels_forward"
        operands, described = self.buffers(problem, arrays), attributes(problem, configuration)
        found = call(problem.op.label(problem), handler, operands, types, described)
        if "dw" in found:
            found["dw"] = self.backward_weights(problem, found["dw"], undo=True)
        return found

    def buffers(self, problem: Problem, arrays: Arrays) -> Arrays:
        """The operands as the handler takes them."""
        given = dict(arrays)
        if pairs := problem.op.epilogue.affines():
            shifts = [given.pop(b) if b else jnp.full_like(given[a], -0.0) for a, b in pairs]
            for name, rows in (("scale", [given.pop(a) for a, _ in pairs]), ("shift", shifts)):
                given[name] = jnp.concatenate([row.astype(jnp.float32) for row in rows])
        if "residual" in given:
            given["residual"] = given["residual"].astype(problem.dtype)
        if problem.op.is_backward and "w" in given:
            given["w"] = self.backward_weights(problem, given["w"])
        return {n: a.astype(jnp.float32) if a.dtype == jnp.float64 else a for n, a in given.items()}


def attributes(problem: Problem, configuration: Configuration) -> dict[str, Any]:
    op, nonlinearity = problem.op, problem.op.epilogue.nonlinearity
    activation, clamp = nonlinearity.activation or Activation("identity"), nonlinearity.clamp

    def integers(source: Any, *names: str) -> dict[str, Any]:
        return {name: np.int64(getattr(source, name)) for name in names}

    axes = zip(("depth", "height", "width"), (*[Axis(1, 1)] * (3 - op.rank), *op.axes), strict=True)
    return {
        "kernel": configuration.kernel.name,
        "isa": configuration.isa,
        "channels_first": is_nchw(problem),
        **integers(problem, "weight_batch", "batch", "groups"),
        **integers(op, "in_per_group", "out_per_group"),
        **{
            n: integers(a, "size", "out_size", "taps", "stride", "dilation", "low") for n, a in axes
        },
        "epilogue": {
            "activation": activation.name,
            "alpha": np.float32(activation.alpha or 0),
            "low": np.float32(math.nan if clamp.low == -math.inf else clamp.low),
            "high": np.float32(math.nan if clamp.high == math.inf else clamp.high),
            "saves_output": nonlinearity.saves_output(problem.dtype),
        },
    }
