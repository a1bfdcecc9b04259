"""Pointwise convolution, as matrix products on the tensor cores."""

import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jkernels._backends.convolution import Problem
from jkernels._backends.gpu import device
from jkernels._backends.gpu.hopper import HopperKernel
from jkernels._backends.gpu.matmul import plan, terms
from jkernels._backends.gpu.matmul.plan import PANEL, Factor, Plan, Product
from jkernels._core import Arrays, Configuration, cdiv

_OPERANDS = {"y": ("x", "w"), "dx": ("dy", "w"), "dw": ("x", "dy")}
_AXES = {"x": "pc", "y": "po", "w": "co"}  # channels-last


class Matmul(HopperKernel):
    name = "matmul"

    def unsupported(self, problem: Problem) -> str | None:
        op, (images, pixels) = problem.op, _images_and_pixels(problem)
        if not op.is_pointwise or problem.groups > 1:
            return "it takes only depthwise and ungrouped pointwise convolutions"
        if any(a.stride > 1 or a.low or a.high for a in op.axes):
            return "it takes a pointwise convolution only without stride and padding"
        rows = {"input channels": op.in_per_group, "output channels": op.out_per_group}
        if op.channels_first:
            rows = {"pixels in a plane": pixels}
        for name, count in rows.items():
            if count % (multiple := 16 // problem.dtype.itemsize):
                return (
                    f"TMA needs a multiple of {multiple} {problem.dtype} {name}, "
                    f"and there are {count}"
                )
        panels = math.prod(cdiv(n, PANEL) for n in (pixels, op.in_per_group, op.out_per_group))
        if max(pixels, problem.weight_batch * images * panels) >= device.MAX_INDEX:
            return "its coordinates and step numbers are 32-bit, and x is too large for them"
        return device.lacks_wgmma(problem.device)

    def configurations(self, problem: Problem) -> Iterable[Configuration]:
        ranked = [plan.ranked(_product(problem, n)[0]) for n in _OPERANDS if n in problem.results]
        return [Configuration(self, tile=tiles) for tiles in device.together(ranked)]

    def run(self, problem: Problem, configuration: Any, arrays: Arrays) -> Arrays:
        from jkernels._backends.gpu.matmul import kernel  # Pallas is slow to import.

        op, found = problem.op, Arrays()
        wanted = [name for name in _OPERANDS if name in problem.results]
        for result, tile in zip(wanted, configuration.tile, strict=True):
            product, names = _product(problem, result)
            own = Plan(product, tile)
            given = _factors(own, names, arrays)
            parts = kernel.launch(own, op.epilogue.nonlinearity, given, self.interpret)
            if result == "dw":  # They are partial sums, with padded rows.
                widths = {"result": product.size(product.result[1]), "dbias": op.out_per_group}
                parts = {
                    name: a.reshape(problem.weight_batch, -1, *a.shape[1:]).sum(1)[
                        ..., : widths[name]
                    ]
                    for name, a in parts.items()
                }
            found |= {result: parts.pop("result"), **parts}
        return found


def _images_and_pixels(problem: Problem) -> tuple[int, int]:
    """Channels last, a whole batch is one matrix."""
    pixels = math.prod(a.size for a in problem.op.axes)
    return (problem.batch, pixels) if problem.op.channels_first else (1, problem.batch * pixels)


def _terms(problem: Problem, dtype: jnp.dtype, term_dtype: jnp.dtype) -> int:
    """Two terms keep 16 bits, where `lax` keeps 11 below its highest precision."""
    if dtype == term_dtype:
        return 1
    is_highest = bool(jax.config.jax_default_matmul_precision)  # It names an algorithm, if set.
    if problem.op.precision:
        is_highest = lax.Precision.HIGHEST in problem.op.precision
    return 3 if is_highest and dtype.itemsize > 2 else 2


def _product(problem: Problem, result: str) -> tuple[Product, list[str]]:
    """The product that gives y, dx or dw, and the names of its left and right factors."""
    op, names = problem.op, _OPERANDS[result]
    axes = {name: _AXES[name[-1]][:: -1 if op.channels_first else 1] for name in (*names, result)}
    ordered = sorted(names, key=lambda name: axes[result][0] not in axes[name])
    dtypes = {name: op.weight_dtype if name == "w" else problem.dtype for name in names}
    is_alike = problem.dtype.itemsize == 2 and len(set(dtypes.values())) == 1
    term_dtype = problem.dtype if is_alike else jnp.dtype(jnp.bfloat16)
    left, right = (
        Factor(axes[n], _terms(problem, dtypes[n], term_dtype), n == "dy" and bool(op.epilogue))
        for n in ordered
    )
    sizes = problem.weight_batch, *_images_and_pixels(problem), op.in_per_group, op.out_per_group
    results = 1 + ("derivative" in problem.results)
    sums_bias = result == "dw" and "dbias" in problem.results and not op.channels_first
    types = problem.dtype, term_dtype
    return Product(
        left, right, axes[result], *sizes, *types, device.Gpu.of(problem.device), results, sums_bias
    ), ordered


def _factors(own: Plan, names: list[str], given: Arrays) -> Arrays:
    """The operands, as `kernel.launch` takes them."""
    product, arrays = own.product, {}
    for (side, factor), name in zip(product.factors.items(), names, strict=True):
        arrays[side] = given[name].reshape(-1, *map(product.size, factor.axes))
        if name == "w":
            whole = _padded(arrays[side], 8, PANEL)
            split = jnp.stack(terms.split(whole, factor.terms, product.term_dtype), 1)
            arrays[side] = split.reshape(-1, *whole.shape[1:])
        if factor.has_saved:
            arrays["saved"] = given["saved"].reshape(arrays[side].shape)
    if (bias := given.get("bias")) is not None:
        bias = bias if bias.dtype == product.dtype else bias.astype(jnp.float32)
        arrays["bias"] = _padded(bias, own.extent("o"))
    return arrays


def _padded(array: Array, *multiples: int) -> Array:
    spare = [-size % multiple for size, multiple in zip(array.shape[1:], multiples, strict=True)]
    return jnp.pad(array, [(0, n) for n in (0, *spare)])
