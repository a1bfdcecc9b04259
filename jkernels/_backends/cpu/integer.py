"""The kernels for 8-bit integers: the packed GEMM on a dot product, and the depthwise kernel."""

from collections.abc import Iterable
from typing import Any

from jkernels._backends.cpu import library, words
from jkernels._backends.cpu.native import LayerKernel
from jkernels._backends.cpu.words import Words
from jkernels._core import Configuration
from jkernels._core.op import Problem

MAX_EXACT_TERMS = 256  # as in csrc/ffi/integers.cc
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
        return super().unsupported(problem)

    def descriptor(self, problem: Problem[Any]) -> Words:
        op = problem.op
        own = {name: getattr(problem, name) for name in ("weight_batch", "batch", "groups")}
        own |= {"inputs": op.in_per_group, "outputs": op.out_per_group} | words.of_axes(op.axes)
        for name, axis in words.by_axis(op.axes).items():
            own[f"{name}_input_dilation"] = axis.input_dilation > 1 and axis.input_dilation
        if quantiser := op.quantiser:
            own |= {"next_low": str(quantiser.low), "next_high": str(quantiser.high)}
            own["next_divides"] = quantiser.divides
        return own


class Depthwise(IntegerKernel):
    """It multiplies in float32, which is exact for so few terms."""

    name = "integer_dwconv"

    def unsupported(self, problem: Problem[Any]) -> str | None:
        if problem.op.terms > MAX_EXACT_TERMS:
            return f"it takes only sums of up to {MAX_EXACT_TERMS} terms"
        return super().unsupported(problem)


class Igemm(IntegerKernel):
    name = "integer_igemm"

    def configurations(self, problem: Problem[Any]) -> Iterable[Configuration]:
        for isa in library.load().isas:
            able = (dot for dot in library.dots(isa) if dot.takes(problem.op.weight_dtype))
            yield from (Configuration(self, isa, dot.name.decode()) for dot in able)


DEPTHWISE, IGEMM = Depthwise(), Igemm()


def kernels(problem: Problem[Any]) -> list[IntegerKernel]:
    op = problem.op
    is_narrow = problem.groups > 1 and max(op.in_per_group, op.out_per_group) <= NARROW_GROUP
    return [DEPTHWISE, IGEMM] if is_narrow else [IGEMM, DEPTHWISE]
