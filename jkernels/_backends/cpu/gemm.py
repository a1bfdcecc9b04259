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

    def not_preferred(self, problem: Problem) -> str | None:
        op = problem.op
        if problem.groups > 1 or op.is_depthwise:
            return super().not_preferred(problem)
        inputs, outputs = op.in_per_group, op.out_per_group
        weights = inputs * outputs * math.prod(op.kernel)
        is_strided = op.channels_first and op.axes[-1].stride > 1
        most = 2**21 if op.is_pointwise else 2**18
        limits = {
            "so many weights overflow its caches": weights > most,
            "under 8 outputs do not fill its vectors": outputs < 8 and inputs >= 16,
            "XLA gathers so many strided planes faster": is_strided and inputs >= 16,
        }
        return next((reason for reason, holds in limits.items() if holds), None)


GEMM = Gemm()
