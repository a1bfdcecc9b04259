"""The kernels for 8-bit integers: the packed GEMM on a dot product, Winograd, and depthwise."""

from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp

from jkernels._backends.cpu import cost, library, words
from jkernels._backends.cpu.native import LayerKernel
from jkernels._backends.cpu.words import Words
from jkernels._core import Configuration
from jkernels._core.op import Problem

PAIRS = "pairs"
NARROW_GROUP = 4  # inputs or outputs. With more, a group fills enough of the packed GEMM's tile.


class IntegerKernel(LayerKernel):
    later_steps = ("residual", "activation", "clamp")

    def unsupported(self, problem: Problem[Any]) -> str | None:
        op = problem.op
        if problem.weight_batch > 1 and (op.has_zero_point or op.quantiser):
            return (
                "it takes one zero point and one quantiser, which a batch of weights may not have"
            )
        if any(axis.stride > 1 and axis.input_dilation > 1 for axis in op.axes):
            return "it takes no dilated lhs together with a stride"
        return super().unsupported(problem) or self.estimate(problem)[1]

    def estimate(self, problem: Problem[Any]) -> tuple[cost.Terms, str | None]:
        """The library plans the sums alone."""
        own = self.shape(problem) | {"dot": next(iter(self.configurations(problem))).tile}
        buffers = {"x": problem.dtype, "w": problem.op.weight_dtype, "y": jnp.int32}
        return cost.of_call(words.text([(self.name, own)], buffers))

    def shape(self, problem: Problem[Any]) -> Words:
        op = problem.op
        own = {name: getattr(problem, name) for name in ("weight_batch", "batch", "groups")}
        own |= {"inputs": op.in_per_group, "outputs": op.out_per_group} | words.of_axes(op.axes)
        for name, axis in words.by_axis(op.axes).items():
            own[f"{name}_input_dilation"] = axis.input_dilation > 1 and axis.input_dilation
        return own

    def descriptor(self, problem: Problem[Any]) -> Words:
        own = self.shape(problem)
        if quantiser := problem.op.quantiser:
            own |= {"next_low": str(quantiser.low), "next_high": str(quantiser.high)}
            own["next_divides"] = quantiser.divides
        return own


class Depthwise(IntegerKernel):
    """It multiplies in float32, which is exact for so few terms."""

    name = "integer_dwconv"


class Igemm(IntegerKernel):
    name = "integer_igemm"

    def configurations(self, problem: Problem[Any]) -> Iterable[Configuration]:
        for isa in library.load().isas:
            able = (dot for dot in library.dots(isa) if dot.takes(problem.op.weight_dtype))
            yield from (Configuration(self, isa, dot.name.decode()) for dot in able)


class Winograd(IntegerKernel):
    """It is exact in the pairs of 16-bit integers that every instruction set multiplies."""

    name = "integer_winograd"

    def configurations(self, problem: Problem[Any]) -> Iterable[Configuration]:
        return [Configuration(self, isa, PAIRS) for isa in library.load().isas]


DEPTHWISE, IGEMM, WINOGRAD = Depthwise(), Igemm(), Winograd()


def kernels(problem: Problem[Any]) -> list[IntegerKernel]:
    op = problem.op
    if problem.groups > 1 and max(op.in_per_group, op.out_per_group) <= NARROW_GROUP:
        return [DEPTHWISE, IGEMM]
    if WINOGRAD.unsupported(problem):
        return [IGEMM, DEPTHWISE]
    if next(iter(IGEMM.configurations(problem))).tile != PAIRS:
        return [IGEMM, WINOGRAD]  # A dot product of bytes is over twice as fast as one of pairs.
    return sorted([IGEMM, WINOGRAD], key=lambda own: cost.nanoseconds(own.estimate(problem)[0]))
