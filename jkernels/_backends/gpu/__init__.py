"""The `mosaic_gpu` backend: Pallas kernels for NVIDIA Hopper, one in each folder."""

import jax
import jax.numpy as jnp

from jkernels._backends.convolution import Problem
from jkernels._backends.gpu import device, matmul, stencil, toeplitz
from jkernels._core import Backend, Kernel


def _unsupported(problem: Problem) -> str | None:
    if problem.dtype == jnp.float64:
        return "it takes only bfloat16, float16 and float32, and x is float64"
    if jax.__version_info__ < (0, 11, 2):
        return f"it needs JAX 0.11.2 or later, and this is {jax.__version__}"
    gpu = device.Gpu.of(problem.device)
    if gpu.generation is not None and gpu.generation < device.HOPPER:
        return f"it needs compute capability 9.0 or later, which {gpu.name} lacks"
    return None


def _kernels(problem: Problem) -> list[Kernel]:
    if not problem.op.is_depthwise:
        return [matmul.Matmul()]
    direct, large = stencil.Stencil(), toeplitz.Toeplitz()
    if large.unsupported(problem):
        return [direct]
    # The estimate for the tensor cores has not been checked, so it must be well below the other.
    is_better = 1.25 * toeplitz.microseconds(problem) < stencil.microseconds(problem)
    return [large, direct] if is_better else [direct, large]


BACKEND = Backend("Pallas", "cuda", _unsupported, {"convolution": _kernels})
