"""The `cpu` backend: the C++ kernels of csrc/, called through XLA's FFI."""

import functools
import warnings

from jkernels._backends.cpu import between, block, choice, integer, library, resample
from jkernels._core import Backend
from jkernels._core.op import Problem


def _unsupported(problem: Problem) -> str | None:
    if problem.dtype not in library.TYPES and problem.op.name != "integer convolution":
        return f"it takes only floats of 16, 32 and 64 bits, and x is {problem.dtype}"
    if problem.offloaded:
        return "under compute_on, an accelerator's client would have to find its handler"
    if (reason := library.load().missing) and problem.op.implementation is None:
        _warn_once(reason)
    return reason


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"jkernels runs on XLA, which is much slower, because {reason}", stacklevel=2)


library.load()  # A saved program needs the handlers, and lowers nothing. This starts no backend.


BACKEND = Backend(
    "C++ kernel",
    "cpu",
    _unsupported,
    {
        "convolution": choice.kernels,
        "integer convolution": integer.kernels,
        "block": lambda problem: [block.BLOCK],
        "resampling": lambda problem: [resample.RESAMPLE],
        **dict.fromkeys(
            ("pooling", "moments", "normalisation", "attention", "backward"), between.kernels
        ),
    },
    lambda: next(iter(library.load().isas), ""),
    takes_networks=True,
    retired=("gemm", "dwconv_nchw_flat"),
)
