"""The kernels of csrc/pool/ and csrc/norm/, for the ops between the convolutions."""

import math
from typing import Any

from jkernels._backends.cpu.native import Geometry, LayerKernel, Request
from jkernels._core import Arrays, Axis, Configuration, Epilogue
from jkernels._core.op import Problem

MIN_ELEMENTS = 2**12  # Below this, XLA gains more by fusing the neighbours.


class Between(LayerKernel):
    def not_preferred(self, problem: Problem[Any]) -> str | None:
        *_, channels = shape = problem.shape("x")
        if channels < 8 or math.prod(shape) < MIN_ELEMENTS:
            return "its channels or its pixels are too few"
        return None


class Pool(Between):
    def __init__(self, name: str) -> None:
        self.name = name

    def geometry(self, problem: Problem[Any]) -> Geometry:
        return Geometry(problem.op.axes)

    def fused_steps(self, epilogue: Epilogue) -> int:
        return epilogue.matching(("residual", "activation", "clamp"))


class Norm(Between):
    name = "norm"

    def geometry(self, problem: Problem[Any]) -> Geometry:
        op = problem.op
        return Geometry([Axis(op.pixels, 1)], op.per_group, op.per_group, epsilon=op.epsilon)

    def request(
        self, problem: Problem[Any], configuration: Configuration, arrays: Arrays
    ) -> Request:
        own = super().request(problem, configuration, arrays)
        x, shape = own.operands["x"], problem.op.spent_shape
        if math.prod(shape) != x.size:
            return own
        # XLA copies an array that is reshaped and then overwritten.
        operands = own.operands | {"x": x.reshape(shape)}
        return own._replace(operands=operands, types={"y": (shape, x.dtype)}, in_place=True)


MAX_POOL, SUM_POOL, NORM = Pool("max_pool"), Pool("sum_pool"), Norm()
