"""Pointwise convolution, as matrix products on the matrix unit."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jkernels._backends.convolution import Problem
from jkernels._backends.tpu.convolution import TpuKernel
from jkernels._backends.tpu.matmul.plan import Product, Tile, choose
from jkernels._core import Arrays, Names


class Matmul(TpuKernel):
    name = "matmul"

    def unsupported(self, problem: Problem) -> str | None:
        for backward, side in ((False, "input"), (True, "output")):
            if not choose(product := product_of(problem, backward)):
                return (
                    f"a block holds all {product.sources} {side} channels, which do not fit in VMEM"
                )
        return super().unsupported(problem)

    def tile(self, problem: Problem) -> Tile | None:
        return choose(product_of(problem, problem.op.is_backward))

    def launch(self, problem: Problem, tile: Tile, arrays: Arrays, results: Names) -> Arrays:
        from jkernels._backends.tpu.matmul import kernel  # Pallas is slow to import.

        product, count = product_of(problem, problem.op.is_backward), problem.weight_batch
        matrices = {name: a.reshape(count, -1, a.shape[-1]) for name, a in arrays.items()}
        return kernel.run(problem, product, tile, matrices, results)


def product_of(problem: Problem, backward: bool) -> Product:
    op = problem.op
    channels = (op.in_per_group, op.out_per_group)
    sources, targets = channels[::-1] if backward else channels
    # As in lax, a TPU's default precision rounds each factor to bfloat16.
    is_precise = bool(jax.config.jax_default_matmul_precision)  # It names an algorithm, if set.
    if problem.op.precision:
        is_precise = set(problem.op.precision) != {lax.Precision.DEFAULT}
    is_precise |= op.is_depthwise  # as a layer of one channel is too
    is_wide = is_precise and not problem.dtype == problem.op.weight_dtype == jnp.bfloat16
    pixels = math.prod(problem.shape("x")[1:-1])
    return Product(pixels, sources, targets, backward, problem.dtype.itemsize, is_wide)
