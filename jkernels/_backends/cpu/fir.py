"""The kernels of csrc/fir/, for few channels and for float64: a direct sum, and transforms."""

import math

from jkernels._backends.convolution import Problem
from jkernels._backends.cpu.convolution import ConvolutionKernel
from jkernels._core import Arrays, Configuration, Epilogue

MAX_PLANES = 2**12
MAX_FFT_TAPS = 2**20


class Fir(ConvolutionKernel):
    """In float64 it leaves the whole epilogue to XLA, in both passes."""

    name = "fir"
    takes_float64 = True

    def unsupported(self, problem: Problem) -> str | None:
        if problem.op.packed or math.prod(a.stride for a in problem.op.axes) > MAX_PLANES:
            return f"it takes strides whose product is up to {MAX_PLANES}, and no segment_ids"
        return super().unsupported(problem)

    def share(self, problem: Problem) -> tuple[Problem, Epilogue]:
        if problem.dtype.itemsize < 8 or problem.op.is_backward:
            return super().share(problem)
        bare = problem.replace(op=problem.op.replace(epilogue=Epilogue()), results=("y",))
        return super().share(bare)[0], problem.op.epilogue

    def finds_dbias(self, problem: Problem) -> bool:
        return problem.dtype.itemsize < 8

    def run(self, problem: Problem, configuration: Configuration, arrays: Arrays) -> Arrays:
        if problem.dtype.itemsize == 8:
            op, arrays = problem.op, {n: a.astype(problem.dtype) for n, a in arrays.items()}
            if "saved" in arrays:
                saved = arrays.pop("saved")
                arrays["dy"] = op.epilogue.nonlinearity.times_derivative(saved, arrays["dy"])
            problem = problem.replace(op=op.replace(epilogue=Epilogue()))
        return super().run(problem, configuration, arrays)


class Fft(Fir):
    name = "fft"

    def unsupported(self, problem: Problem) -> str | None:
        row, *others = problem.op.axes
        if others or row.stride * row.dilation > 1 or row.taps > MAX_FFT_TAPS:
            return f"it takes sequences, up to {MAX_FFT_TAPS} taps, and no stride or dilation"
        return super().unsupported(problem)

    def finds_dbias(self, problem: Problem) -> bool:
        return False


FIR, FFT = Fir(), Fft()
