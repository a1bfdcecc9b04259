"""The kernels of csrc/pool/ and csrc/norm/, for the ops between the convolutions."""

import math
from typing import Any

from jkernels._backends.cpu import words
from jkernels._backends.cpu.attention import ATTENTION
from jkernels._backends.cpu.native import LayerKernel, LibraryKernel, Request, result_types
from jkernels._backends.cpu.words import Words
from jkernels._core import Arrays, Configuration, Epilogue
from jkernels._core.op import Problem

MIN_ELEMENTS = 2**12  # Below this, XLA gains more by fusing the neighbours.


class Between(LayerKernel):
    def not_preferred(self, problem: Problem[Any]) -> str | None:
        return "its pixels are too few" if math.prod(problem.shape("x")) < MIN_ELEMENTS else None


class Pool(Between):
    def __init__(self, name: str) -> None:
        self.name = name

    def descriptor(self, problem: Problem[Any]) -> Words:
        sizes = {"images": problem.weight_batch * problem.batch, "channels": problem.groups}
        return sizes | words.of_axes(problem.op.axes)

    def unsupported(self, problem: Problem[Any]) -> str | None:
        if problem.op.channels_first:
            return "it is channels-first, and has no neighbours that repay transposing it"
        return super().unsupported(problem)

    def fused_steps(self, epilogue: Epilogue) -> int:
        return epilogue.matching(("residual", "activation", "clamp"))


class Moments(Between):
    name = "moments"
    takes_source = True

    def descriptor(self, problem: Problem[Any]) -> Words:
        op = problem.op
        sizes = {name: getattr(problem, name) for name in ("weight_batch", "batch", "groups")}
        sizes |= {name: getattr(op, name) for name in ("pixels", "per_group", "width")}
        return sizes | {"uncentred": not op.is_centred}


class Norm(Moments):
    name = "norm"

    def fused_steps(self, epilogue: Epilogue) -> int:
        return epilogue.matching_one_affine()

    def descriptor(self, problem: Problem[Any]) -> Words:
        return super().descriptor(problem) | {"epsilon": words.bits(problem.op.epsilon)}

    def request(
        self, problem: Problem[Any], configuration: Configuration, arrays: Arrays
    ) -> Request:
        own = super().request(problem, configuration, arrays)
        return (
            _in_place(own, problem.op.made_in)
            if problem.op.spends_x and "x" in own.operands
            else own
        )


class Backward(LibraryKernel):
    """A kernel's backward pass, which takes the forward pass's operands and dy."""

    def __init__(self, forward: Between) -> None:
        self.forward, self.name, self.takes_source = forward, forward.name, forward.takes_source

    def unsupported(self, problem: Problem[Any]) -> str | None:
        if self.forward is MOMENTS:
            return "it finds no gradient of the moments alone"
        return self.forward.unsupported(problem.replace(op=problem.op.forward))

    def not_preferred(self, problem: Problem[Any]) -> str | None:
        return self.forward.not_preferred(problem.replace(op=problem.op.forward))

    def request(
        self, problem: Problem[Any], configuration: Configuration, arrays: Arrays
    ) -> Request:
        own, types = problem.replace(op=problem.op.forward), result_types(problem)
        if like := types.get("dx") or types.get("dresidual"):  # The two are written together.
            types = {"dx": like} | types
        operands = self.forward.buffers(own, {"dy": arrays["dy"]} | arrays)
        if self.forward is SUM_POOL:
            del operands["x"]
        request = Request(operands, types, [self.forward.layer(own, arrays)])
        # After a nonlinearity, dy is seldom read by anything else.
        spends_dy = self.forward is NORM and own.op.epilogue.nonlinearity and like
        return _in_place(request, own.op.made_in) if spends_dy else request


def _in_place(request: Request, shape: tuple[int, ...]) -> Request:
    """The first result takes the first operand's buffer, if that was made in this shape.

    XLA copies an array that is reshaped and then overwritten.
    """
    (name, array), result = next(iter(request.operands.items())), next(iter(request.types))
    if math.prod(shape) != array.size:
        return request
    return request._replace(
        operands=request.operands | {name: array.reshape(shape)},
        types=request.types | {result: (shape, array.dtype)},
        in_place=True,
    )


MAX_POOL, SUM_POOL, MOMENTS, NORM = Pool("max_pool"), Pool("sum_pool"), Moments(), Norm()
_BACKWARD: dict[Any, Any] = {own: Backward(own) for own in (MAX_POOL, SUM_POOL, MOMENTS, NORM)}
_BACKWARD[ATTENTION] = ATTENTION


def kernels(problem: Problem[Any]) -> list[Any]:
    op = problem.op
    if op.name == "backward":
        return [_BACKWARD[own] for own in kernels(problem.replace(op=op.forward))]
    if op.name == "pooling":
        return [MAX_POOL if op.is_max else SUM_POOL]
    return [{"moments": MOMENTS, "normalisation": NORM, "attention": ATTENTION}[op.name]]
