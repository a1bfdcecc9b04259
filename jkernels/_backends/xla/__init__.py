"""The `xla` backend: every op on every platform, in ordinary JAX operations."""

import dataclasses
import math

import jax

from jkernels._backends.convolution import Problem
from jkernels._backends.gpu.device import HOPPER, Gpu
from jkernels._backends.xla import fft, matmul, method, slices
from jkernels._backends.xla.method import Method
from jkernels._core import Backend, Kernel

LAX = method.by_transposition(
    "lax.conv_general_dilated",
    lambda problem, x, w: problem.op.definition(x=x, w=w)["y"],
    stays_narrow=True,
)
_LAX_WITH_SLICES, _LAX_WITH_MATMUL = (
    dataclasses.replace(
        LAX, name=f"{LAX.name}, with dw by {other.name}", weight_gradient=other.weight_gradient
    )
    for other in (slices.SLICES, matmul.BY_TAP)
)


def improves_on_lax(problem: Problem, kernel: Kernel) -> bool:
    """Whether a kernel is anything but what XLA makes of `lax.conv_general_dilated`."""
    return problem.platform == "cpu" if kernel is matmul.MATMUL else kernel is not LAX


def methods(problem: Problem) -> list[Method]:
    """Those that give the right result, the default first."""
    op = LAX.view(problem).op
    if op.packed:
        return [slices.SLICES]
    # The other methods hold a padded copy of x, or one value for each phase of the stride.
    spanned = math.prod(max(a.padded_size, a.stride) for a in op.axes)
    is_sparse = spanned > 2**16 + 64 * math.prod(max(a.size, a.out_size) for a in op.axes)
    if is_sparse and not problem.auto_sharded:
        return [LAX]
    problem = problem.replace(op=op)
    found = _on_a_cpu(problem) if problem.platform == "cpu" else [_on_an_accelerator(problem), LAX]
    if _is_depthwise(problem):
        found += [slices.SLICES, *[fft.FFT] * fft.suits(problem)]
    elif op.is_pointwise:
        found.append(matmul.MATMUL)
    return list(dict.fromkeys(found))


def _is_depthwise(problem: Problem) -> bool:
    """One input channel with several outputs is a dense layer."""
    return problem.op.is_depthwise and (problem.groups > 1 or problem.op.out_per_group == 1)


def _with_its_own_dw(problem: Problem) -> Method:
    return _LAX_WITH_SLICES if problem.op.is_depthwise else _LAX_WITH_MATMUL


def _on_a_cpu(problem: Problem) -> list[Method]:
    op, found = problem.op, []
    if _is_depthwise(problem):
        found.append(slices.SLICES)
    elif op.is_pointwise:
        found.append(matmul.MATMUL)
    # Many float64 convolutions take ten times as long as their matrix products.
    is_wide = min(op.in_per_group, op.out_per_group) >= 32 and problem.dtype.itemsize == 8
    if problem.groups == 1:
        by_tap = is_wide and 1 < math.prod(op.kernel) <= slices.UNROLLED
        return [*found, *[matmul.BY_TAP] * by_tap, LAX]
    # XLA's partitioner gathers a convolution whose groups hold more than one channel.
    if problem.auto_sharded and op.in_per_group * op.out_per_group > 1:
        return [*found, slices.SLICES if op.is_depthwise else matmul.BY_TAP]
    # A grouped convolution's own weight gradient is hundreds of times too slow.
    return [*found, _with_its_own_dw(problem)]


def _on_an_accelerator(problem: Problem) -> Method:
    """What plain JAX would run, unless another method has run right and faster on such a card."""
    op = problem.op
    # The partitioner then adds the copies' weight gradients too, if the layer is grouped.
    if problem.may_have_copies and problem.groups > 1 and jax.__version_info__ < (0, 12, 1):
        return _with_its_own_dw(problem)
    if op.written_as == "matmul" and not op.channels_first:
        return matmul.MATMUL
    return slices.SLICES if problem.platform == "cuda" and _suits_slices(problem) else LAX


def _suits_slices(problem: Problem) -> bool:
    """On Hopper, the classes of shapes in which they were timed. docs/backends.md has the times."""
    op = problem.op
    is_short = op.rank == 1 and 1 < op.kernel[0] <= 4
    if is_short and op.written_as == "slices":
        return True
    is_dilated = op.kernel == (3, 3) and all(a.dilation > 1 for a in op.axes)
    is_plain = op.in_per_group == op.out_per_group == 1 and all(a.stride == 1 for a in op.axes)
    is_16_bit = problem.dtype.itemsize == op.weight_dtype.itemsize == 2
    was_timed = (is_short or is_dilated) and is_plain and is_16_bit and not op.channels_first
    return was_timed and Gpu.of(problem.device).generation == HOPPER


BACKEND = Backend("", None, lambda problem: None, {"convolution": methods})
