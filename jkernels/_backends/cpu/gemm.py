"""The GEMM kernel of csrc/gemm/, for pointwise and dense layers, and wide groups."""

import math

from jkernels._backends.convolution import Problem
from jkernels._backends.cpu.convolution import ConvolutionKernel

MAX_WINDOW = 2**13  # the pixels that it stages for one output


class Gemm(ConvolutionKernel):
    name = "gemm"

    def unsupported(self, problem: Problem) -> str | None:
        op = problem.op
        if op.packed or math.prod(max(a.extent, a.stride) for a in op.axes) > MAX_WINDOW:
            return f"it takes windows of up to {MAX_WINDOW} pixels, and no segment_ids"
        return super().unsupported(problem)


GEMM = Gemm()
