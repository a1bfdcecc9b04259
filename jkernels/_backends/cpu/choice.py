"""Ranks the C++ kernels for a convolution, by the time that the cost model expects of each."""

import functools
import math

from jkernels._backends.convolution import Problem
from jkernels._backends.cpu.convolution import ConvolutionKernel, is_prepared
from jkernels._backends.cpu.dwconv import NCHW, NHWC
from jkernels._backends.cpu.fir import FFT, FIR
from jkernels._backends.cpu.igemm import IGEMM, IGEMM_LAST, WINOGRAD

# If none can run a problem, the user is given the first one's reason.
KERNELS = (FIR, FFT, NHWC, NCHW, IGEMM, IGEMM_LAST, WINOGRAD)

PREPARED_GAIN = 1.15  # The layer may yet join a block, which needs its weights packed too.


@functools.lru_cache(maxsize=1024)
def kernels(problem: Problem) -> list[ConvolutionKernel]:
    return sorted(KERNELS, key=lambda kernel: nanoseconds(kernel, problem))


def nanoseconds(kernel: ConvolutionKernel, problem: Problem) -> float:
    own, _ = kernel.share(problem)
    if kernel.unsupported(own) or kernel.rounds_too_much(own):
        return math.inf
    gains = kernel in (IGEMM, WINOGRAD) and is_prepared(own) and not own.op.channels_first
    return kernel.nanoseconds(own) / (PREPARED_GAIN if gains else 1)
