"""The `xla` backend: every op on every platform, in ordinary JAX operations."""

import dataclasses
import math

from jkernels._backends.convolution import Problem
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
    """Those that give the right result, the best guess first."""
    op, platform = LAX.view(problem).op, problem.platform
    if op.packed:
        return [slices.SLICES]
    # The other methods hold a padded copy of x, or one value for each phase of the stride.
    spanned = math.prod(max(a.padded_size, a.stride) for a in op.axes)
    if (
        spanned > 2**16 + 64 * math.prod(max(a.size, a.out_size) for a in op.axes)
        and not problem.auto_sharded
    ):
        return [LAX]
    on_cpu, is_small = platform == "cpu", math.prod(op.kernel) <= slices.UNROLLED
    has_wide_groups = op.in_per_group * op.out_per_group > 1
    is_dense = problem.groups == 1 and has_wide_groups
    is_depthwise, is_pointwise = op.is_depthwise and not is_dense, op.is_pointwise
    is_slow_in_cudnn = is_small and (op.rank == 1 or any(a.extent != a.taps for a in op.axes))
    # XLA's partitioner gathers a convolution whose groups hold more than one channel.
    would_gather = problem.auto_sharded and problem.groups > 1 and has_wide_groups
    # A grouped convolution's own weight gradient is hundreds of times too slow on a CPU, and
    # JAX 0.11.2's partitioner doubles it on some meshes.
    has_bad_dw = problem.groups > 1 and (on_cpu or problem.auto_sharded)

    found = []
    if is_depthwise and (on_cpu or (platform == "cuda" and is_slow_in_cudnn)):
        found.append(slices.SLICES)
    if is_pointwise and not is_depthwise and (on_cpu or (is_dense and not op.channels_first)):
        found.append(matmul.MATMUL)
    # On a CPU, many float64 convolutions take ten times as long as their matrix products.
    is_wide = min(op.in_per_group, op.out_per_group) >= 32 and is_small and not is_pointwise
    if on_cpu and is_dense and is_wide and problem.dtype.itemsize == 8:
        found.append(matmul.BY_TAP)
    if would_gather:
        found.append(slices.SLICES if op.is_depthwise else matmul.BY_TAP)
    elif has_bad_dw:
        found.append(_LAX_WITH_SLICES if op.is_depthwise else _LAX_WITH_MATMUL)
    else:
        found.append(LAX)
    found += [slices.SLICES] * is_depthwise + [matmul.MATMUL] * (is_pointwise and not is_depthwise)
    # Nothing guards its error, so only `autotune` may choose it.
    if is_depthwise and platform == "cuda" and not problem.auto_sharded and fft.suits(problem):
        found.append(fft.FFT)
    return list(dict.fromkeys(found))


BACKEND = Backend("", None, lambda problem: None, {"convolution": methods})
