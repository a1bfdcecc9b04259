"""The `mosaic_tpu` backend: Pallas kernels for a TPU, one in each folder."""

import jax
import jax.numpy as jnp

from jkernels._backends.convolution import Problem
from jkernels._backends.tpu import causal, device, matmul, stencil
from jkernels._backends.tpu.convolution import is_matmul
from jkernels._core import Backend, Kernel


def _unsupported(problem: Problem) -> str | None:
    if problem.dtype not in (jnp.bfloat16, jnp.float32):
        return f"it takes only bfloat16 and float32, and x is {problem.dtype}"
    if jax.__version_info__ < (0, 11, 2):
        return f"it needs JAX 0.11.2 or later, and this is {jax.__version__}"
    if device.is_too_old(problem.device):
        return f"it needs TPU v5 or later, and this is {problem.device.kind}"
    if problem.auto_sharded:
        return "XLA cannot divide it over Auto mesh axes, though Explicit axes and shard_map can"
    return None


def _kernels(problem: Problem) -> list[Kernel]:
    if is_matmul(problem):
        return [matmul.Matmul()]
    if problem.op.packed or (problem.op.is_causal and not stencil.is_brief(problem)):
        return [causal.Causal()]
    return [stencil.Stencil()]


BACKEND = Backend("Pallas", "tpu", _unsupported, {"convolution": _kernels})
