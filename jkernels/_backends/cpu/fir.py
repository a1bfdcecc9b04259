"""The kernels of csrc/fir/, for few channels and for float64: a direct sum, and transforms."""

from jkernels._backends.convolution import Problem
from jkernels._backends.cpu.convolution import ConvolutionKernel
from jkernels._core import Arrays, Configuration, Epilogue


class Fir(ConvolutionKernel):
    """In float64 it leaves the whole epilogue to XLA, in both passes."""

    name = "fir"
    takes_float64 = True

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

    def finds_dbias(self, problem: Problem) -> bool:
        return False


FIR, FFT = Fir(), Fft()
