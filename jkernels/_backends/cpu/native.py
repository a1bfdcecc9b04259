"""A kernel of the library, and its call as csrc/ffi/call.h describes it."""

import abc
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jkernels._backends.cpu import library
from jkernels._backends.cpu.call import call
from jkernels._core import Activation, Arrays, Axis, Cast, Configuration, Epilogue, Kernel
from jkernels._core.op import Problem

MAX_STEP = 2**20  # of a stride or dilation


class Geometry(NamedTuple):
    axes: Sequence[Axis]
    in_per_group: int = 1
    out_per_group: int = 1
    channels_first: bool = False
    mirrors_weights: bool = False
    epsilon: float = 0
    is_centred: bool = True
    weights_first: bool = False
    panel: int = 0


class Request(NamedTuple):
    handler: str
    operands: Arrays
    types: dict[str, tuple]  # each result's shape and dtype
    attributes: dict[str, Any]
    in_place: bool = False


class LibraryKernel(Kernel):
    takes_float64 = False

    def unsupported(self, problem: Problem) -> str | None:
        if problem.dtype == jnp.float64 and not self.takes_float64:
            return "it takes only float32, bfloat16 and float16, and x is float64"
        return None

    @abc.abstractmethod
    def request(self, problem: Problem, configuration: Configuration, arrays: Arrays) -> Request:
        """The custom call."""

    def configurations(self, problem: Problem) -> Iterable[Configuration]:
        return [Configuration(self, isa) for isa in library.load().isas]

    def run(self, problem: Problem, configuration: Configuration, arrays: Arrays) -> Arrays:
        return call(problem.op.label(problem), *self.request(problem, configuration, arrays))


class LayerKernel(LibraryKernel):
    """It runs one layer. Its name, up to any comma, is the one that the library knows it by."""

    @abc.abstractmethod
    def geometry(self, problem: Problem) -> Geometry: ...

    def unsupported(self, problem: Problem) -> str | None:
        if any(max(a.stride, a.dilation) > MAX_STEP for a in self.geometry(problem).axes):
            return f"it takes only strides and dilations up to {MAX_STEP}"
        return super().unsupported(problem)

    def fused_steps(self, epilogue: Epilogue) -> int:
        count = len(epilogue.by_channel())
        later = epilogue.split(count)[1]
        return count + later.matching(("cast", "residual", "activation", "clamp"))

    def request(self, problem: Problem, configuration: Configuration, arrays: Arrays) -> Request:
        operands, types = self.buffers(problem, arrays), result_types(problem)
        attributes = self.attributes(problem, configuration.isa, [*operands, *types])
        handler = "jkernels_backward" if "dy" in operands else "jkernels_forward"
        return Request(handler, operands, types, attributes)

    def buffers(self, problem: Problem, arrays: Arrays) -> Arrays:
        """The operands as the handler takes them."""
        given = _with_affines(problem.op.epilogue, arrays)
        if "residual" in given:
            given["residual"] = given["residual"].astype(problem.dtype)
        if problem.dtype == jnp.float64:
            return given
        return {n: a.astype(jnp.float32) if a.dtype == jnp.float64 else a for n, a in given.items()}

    def attributes(self, problem: Problem, isa: str | None, buffers: list[str]) -> dict[str, Any]:
        own, nonlinearity = self.geometry(problem), problem.op.epilogue.nonlinearity
        activation, clamp = nonlinearity.activation or Activation("identity"), nonlinearity.clamp
        casts = [step.dtype.name for step in problem.op.epilogue.steps if isinstance(step, Cast)]

        def integers(source: Any, *names: str) -> dict[str, Any]:
            return {name: np.int64(getattr(source, name)) for name in names}

        axes = zip(
            ("depth", "height", "width"), (Axis(1, 1), Axis(1, 1), *own.axes)[-3:], strict=True
        )
        return {
            "kernel": self.name.partition(",")[0] + " weights_first" * own.weights_first,
            "isa": isa,
            "buffers": " ".join(buffers),
            "channels_first": own.channels_first,
            "mirrors_weights": own.mirrors_weights,
            "epsilon": np.float32(own.epsilon),
            "is_centred": own.is_centred,
            "has_parts": False,
            **integers(problem, "weight_batch", "batch", "groups"),
            **integers(own, "in_per_group", "out_per_group", "panel"),
            **{
                n: integers(a, "size", "out_size", "taps", "stride", "dilation", "low")
                for n, a in axes
            },
            "epilogue": {
                "activation": " ".join([*casts, activation.name]),
                "alpha": np.float32(activation.alpha or 0),
                "low": np.float32(math.nan if clamp.low == -math.inf else clamp.low),
                "high": np.float32(math.nan if clamp.high == math.inf else clamp.high),
                "saves_output": nonlinearity.saves_output(problem.dtype),
            },
        }


def _with_affines(epilogue: Epilogue, arrays: Arrays) -> Arrays:
    """With the operands of its pairs stacked, as in Affine of csrc/runtime/problem.h."""
    given, pairs = dict(arrays), epilogue.affines()
    if not pairs:
        return given
    like = arrays[pairs[0][0] or pairs[0][1] or ""]

    def row(name: str | None, neutral: float) -> Array:
        return (given.pop(name) if name else jnp.full_like(like, neutral)).astype(jnp.float32)

    scales, shifts = [row(a, 1.0) for a, _ in pairs], [row(b, -0.0) for _, b in pairs]
    given |= {"scale": jnp.concatenate(scales), "shift": jnp.concatenate(shifts)}
    divides = [epilogue.operands.get(name or "") == "divisor" for name, _ in pairs]
    return given | {"divides": jnp.array(divides, jnp.float32)} if any(divides) else given


def result_types(problem: Problem) -> dict[str, tuple]:
    """With the shapes that the caller ends up with: XLA copies one that is reshaped and updated."""
    single = problem.weight_batch == 1
    return {n: (problem.shape(n)[single:], problem.result_dtype(n)) for n in problem.results}
