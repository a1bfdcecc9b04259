"""A convolution kernel of the library: its limits, and its call as csrc/ffi/call.h describes it."""

import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jkernels._backends.convolution import Problem
from jkernels._backends.cpu import library
from jkernels._core import Activation, Arrays, Axis, Configuration, Epilogue, Kernel

MAX_STEP = 2**20  # of a stride or dilation

# The buffers of each handler, in order. An absent operand or an unwanted result is an empty one.
HANDLERS = {
    "jkernels_forward": (("x", "w", "bias", "scale", "shift", "residual"), ("y", "derivative")),
    "jkernels_backward": (("dy", "saved", "x", "w"), ("dx", "dw", "dbias")),
}
_ABSENT: Any = np.zeros(0, np.float32)
_NO_POSITIONS: Any = np.zeros(0, np.int32)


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
        shift = ("scale", "bias") if "scale" in epilogue.split(2)[0].operands else ()
        return epilogue.matching(("bias", *shift, "residual", "activation", "clamp"))

    def configurations(self, problem: Problem) -> Iterable[Configuration]:
        return [Configuration(self, isa) for isa in library.load().isas]

    def backward_weights(self, problem: Problem, w: Any, undo: bool = False) -> Any:
        """w as the backward pass takes it; or with `undo`, dw from the way it gives it."""
        return w

    def run(self, problem: Problem, configuration: Configuration, arrays: Arrays) -> Arrays:
        handler, operands = self.buffers(problem, arrays)
        results = HANDLERS[handler][1]
        # Results have the shape that the caller ends up with: XLA copies one that is reshaped and
        # then updated in place.
        types = [
            jax.ShapeDtypeStruct(
                problem.shape(name)[problem.weight_batch == 1 :]
                if name in problem.results
                else (0,),
                problem.result_dtype(name),
            )
            for name in results
        ]
        call = jax.ffi.ffi_call(handler, types)
        every = zip(
            results, call(*operands.values(), **attributes(problem, configuration)), strict=True
        )
        found = {name: array for name, array in every if name in problem.results}
        if "dw" in found:
            found["dw"] = self.backward_weights(problem, found["dw"], undo=True)
        return found

    def buffers(self, problem: Problem, arrays: Arrays) -> tuple[str, Arrays]:
        """The handler, and its operands."""
        given, steps = dict(arrays), [*problem.op.epilogue.operands]
        if "scale" in steps:  # The bias before it starts the sums, and the one after is the shift.
            after = [name for name in steps[steps.index("scale") :] if name.startswith("bias")]
            given["shift"] = given.pop(after[0]) if after else jnp.full_like(given["scale"], -0.0)
        if "residual" in given:
            given["residual"] = given["residual"].astype(problem.dtype)
        if problem.op.is_backward and "w" in given:
            given["w"] = self.backward_weights(problem, given["w"])
        handler = "jkernels_backward" if problem.op.is_backward else "jkernels_forward"
        found = {"segment_positions": given.get("segment_positions", _NO_POSITIONS)}
        for name in HANDLERS[handler][0]:
            array = given.get(name, _ABSENT)
            found[name] = array if array.dtype in library.TYPES else array.astype(jnp.float32)
        return handler, found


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
