"""Which of the C++ kernels is the best guess for a convolution."""

from jkernels._backends.convolution import Problem
from jkernels._backends.cpu import library
from jkernels._backends.cpu.dwconv import NCHW, NCHW_FLAT, NHWC
from jkernels._backends.cpu.gemm import GEMM
from jkernels._backends.cpu.igemm import IGEMM, WINOGRAD
from jkernels._core import Kernel, round_up

MAX_SMALL = 2**16  # weights


def kernels(problem: Problem) -> list[Kernel]:
    return list(dict.fromkeys([_best(problem), NHWC, NCHW, NCHW_FLAT, IGEMM, WINOGRAD, GEMM]))


def _gemms(problem: Problem) -> list[Kernel]:
    op = problem.op
    is_scattered = op.is_backward and any(a.stride > 1 for a in op.axes)
    if "dw" in problem.results:
        # Memory bounds a small layer's gradients, and `gemm` reads dy once for both. Its vectors
        # also lie along the taps, which fills them in the dx of a stem.
        is_small = op.in_per_group * op.out_per_group <= MAX_SMALL and not is_scattered
        is_stem = "dx" in problem.results and op.in_per_group < 8
        if is_stem or (op.is_pointwise and is_small):
            return [GEMM, IGEMM]
    # The packed GEMM is channels-last inside. These cost it more to transpose than to multiply.
    elif op.channels_first and (op.is_pointwise or is_scattered):
        return [GEMM, IGEMM]
    return [WINOGRAD] * WINOGRAD.suits(problem) + [IGEMM, GEMM]


def _best(problem: Problem) -> Kernel:
    op, lanes = problem.op, library.load().best.lanes
    inputs, outputs = op.in_per_group, op.out_per_group
    is_dense = problem.groups == 1 or (op.is_pointwise and op.channels_first)
    is_wide = max(inputs, outputs) > (1 if is_dense else 8)
    # A dwconv kernel only has to permute a vector that holds whole groups.
    fits_vectors = inputs == outputs and lanes % inputs == 0 and not op.is_pointwise
    if is_wide and (is_dense or not fits_vectors):
        able = [kernel for kernel in _gemms(problem) if not kernel.unsupported(problem)]
        if able:
            return next((kernel for kernel in able if not kernel.not_preferred(problem)), able[0])
    is_mostly_padding = any(a.extent > 4 * a.size + 64 for a in op.axes)
    if is_wide or is_mostly_padding or NCHW.unsupported(problem):
        return NHWC

    # Short rows waste lanes, and multiply padding. Transposing each block in cache then costs less.
    row, has_few_channels = op.axes[-1], problem.groups < 8
    fills_lanes = row.out_size / round_up(row.out_size, lanes) > 0.8
    if (row.taps == 3 or not fills_lanes) and not NCHW_FLAT.unsupported(problem):
        return NCHW_FLAT if has_few_channels or row.size > 3 * row.taps else NHWC
    return NCHW if has_few_channels or row.out_size >= max(24, row.taps) else NHWC
