"""The `cpu` backend: the C++ kernels of csrc/, called through XLA's FFI."""

from jkernels._backends.cpu import between, block, choice, library
from jkernels._core import Backend
from jkernels._core.op import Problem


def _unsupported(problem: Problem) -> str | None:
    if problem.dtype not in library.TYPES:
        return f"it takes only floats of 16, 32 and 64 bits, and x is {problem.dtype}"
    if problem.offloaded:
        return "under compute_on, an accelerator's client would have to find its handler"
    return library.load().missing


BACKEND = Backend(
    "C++ kernel",
    "cpu",
    _unsupported,
    {
        "convolution": choice.kernels,
        "block": lambda problem: [block.BLOCK],
        **dict.fromkeys(("pooling", "moments", "normalisation", "backward"), between.kernels),
    },
    lambda: next(iter(library.load().isas), ""),
)
