"""The kernels of csrc/igemm/, which multiply by packed weights: the indirect GEMM, and Winograd."""

import math
from typing import Any

from jax import lax

from jkernels._backends.convolution import Problem
from jkernels._backends.cpu import library
from jkernels._backends.cpu.convolution import ConvolutionKernel, is_nchw
from jkernels._backends.cpu.native import Geometry
from jkernels._core import Arrays, Configuration, cdiv


class Igemm(ConvolutionKernel):
    name = "igemm"

    def unsupported(self, problem: Problem) -> str | None:
        if problem.op.packed:
            return "it takes no segment_ids"
        return super().unsupported(problem)

    def not_preferred(self, problem: Problem) -> str | None:
        op = problem.op
        sources, targets = (op.in_per_group, op.out_per_group)[:: -1 if op.is_backward else 1]
        if "dw" in problem.results and "dx" not in problem.results:
            sources, targets = targets, sources
        if problem.groups == 1 and targets < 8 and sources >= 16:
            return "under 8 outputs do not fill its vectors"
        return super().not_preferred(problem)

    def panel(self, problem: Problem, configuration: Configuration) -> int:
        is_one_matrix = problem.groups == problem.weight_batch == 1
        return library.load().isas[configuration.isa or ""].panel if is_one_matrix else 0

    def geometry(self, problem: Problem) -> Geometry:
        op = problem.op
        mirrors = op.is_backward and not (is_nchw(problem) or op.has_mirrored_weights)
        return super().geometry(problem)._replace(mirrors_weights=mirrors)

    def backward_weights(self, problem: Problem, w: Any, undo: bool = False) -> Any:
        """Those of the convolution from dy to dx, unless the kernel mirrors them as it packs."""
        if self.geometry(problem).mirrors_weights:
            return w
        op, groups = problem.op, problem.groups
        inputs, outputs, taps = op.in_per_group, op.out_per_group, math.prod(op.kernel)
        if undo:  # dw is not mirrored, and is channels-last.
            by_tap = w.reshape(-1, taps, inputs, groups * outputs)
            return by_tap.swapaxes(1, 3).reshape(w.shape) if op.channels_first else w
        first = 3 if op.channels_first else 1
        mirrored = lax.rev(w, range(first, first + op.rank))
        if op.channels_first:
            return mirrored.reshape(-1, groups, outputs, inputs, taps).swapaxes(2, 3)
        return mirrored.reshape(-1, inputs, groups, outputs).swapaxes(1, 3)

    def run(self, problem: Problem, configuration: Configuration, arrays: Arrays) -> Arrays:
        """With no dw to find, it leaves dbias to the core."""
        results = tuple(n for n in problem.results if n != "dbias" or "dw" in problem.results)
        return super().run(problem.replace(results=results), configuration, arrays)


class Winograd(Igemm):
    name = "winograd"

    def unsupported(self, problem: Problem) -> str | None:
        op = problem.op
        if op.kernel != (3, 3) or any(a.stride * a.dilation > 1 for a in op.axes):
            return "it takes only 3x3 kernels with no stride or dilation"
        return super().unsupported(problem)

    def suits(self, problem: Problem) -> bool:
        """Whether it is allowed to round more than the direct product, and is faster."""
        op = problem.op
        if self.unsupported(problem) or lax.Precision.HIGHEST in (op.precision or ()):
            return False
        if any((a.low, a.high) == (2, 0) for a in op.axes):
            return False  # A causal layer's outputs must not feel later inputs, even in rounding.
        sizes = [a.size if op.is_backward else a.out_size for a in op.axes]
        tiles, pixels = math.prod(cdiv(size, 4) for size in sizes), math.prod(sizes)
        # In products of a weight: transforming the weights costs as much as two tiles, and the
        # two other transforms as much as 20 channels.
        transforms = 20 / op.in_per_group + 20 / op.out_per_group
        return 36 * (tiles * (1 + transforms) + 2.5 / problem.batch) < 0.8 * 9 * pixels


IGEMM, WINOGRAD = Igemm(), Winograd()
