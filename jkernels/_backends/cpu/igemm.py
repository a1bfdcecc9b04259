"""The kernels of csrc/igemm/, which multiply by packed weights: the indirect GEMM, and Winograd."""

import math
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jkernels._backends.convolution import Problem
from jkernels._backends.cpu import cost, library
from jkernels._backends.cpu.convolution import ConvolutionKernel
from jkernels._backends.cpu.native import with_bfloat16_dots
from jkernels._backends.cpu.words import Words
from jkernels._core import Arrays, Configuration


def is_bfloat16(problem: Problem) -> bool:
    """Whether both factors are. No other type is narrowed."""
    return bool(problem.dtype == problem.op.weight_dtype == jnp.bfloat16)


def _mirrors(problem: Problem) -> bool:
    return problem.op.is_backward and not problem.op.has_mirrored_weights


class Igemm(ConvolutionKernel):
    name = "igemm"
    packs = takes_source = True
    later_steps = ("embedding", *ConvolutionKernel.later_steps)

    def configurations(self, problem: Problem) -> Iterable[Configuration]:
        return with_bfloat16_dots(self, is_bfloat16(problem))

    def pairs_weights(self, problem: Problem, configuration: Configuration) -> bool:
        return bool(configuration.tile) and self.view(problem).op.in_per_group % 2 == 0

    def panel(self, problem: Problem, configuration: Configuration) -> int:
        is_one_matrix = problem.groups == problem.weight_batch == 1
        if problem.op.channels_first and self.view(problem).op.kernel != problem.op.kernel:
            return 0  # Its view has the weights in another order.
        is_odd = configuration.tile and not self.pairs_weights(problem, configuration)
        if is_odd and problem.op.in_per_group == 3 and not problem.op.is_w_first:
            return 0  # The kernel pads the few weights of an image's colours into pairs.
        return library.load().isas[configuration.isa or ""].panel if is_one_matrix else 0

    def takes_stored_weights(self, problem: Problem, configuration: Configuration) -> bool:
        return problem.op.panel in (0, self.panel(problem, configuration))

    def descriptor(self, problem: Problem) -> Words:
        op = problem.op
        own = {name: getattr(op, name) for name in ("weights_first", "panel", "rounds_weights")}
        return super().descriptor(problem) | own | {"mirrors_weights": _mirrors(problem)}

    def backward_weights(self, problem: Problem, w: Any, undo: bool = False) -> Any:
        """Those of the convolution from dy to dx, unless the kernel mirrors them as it packs."""
        if undo or _mirrors(problem):
            return w
        op, groups = problem.op, problem.groups
        inputs, outputs, taps = op.in_per_group, op.out_per_group, math.prod(op.kernel)
        first = 3 if op.is_w_first else 1
        mirrored = lax.rev(w, range(first, first + op.rank))
        if op.is_w_first:
            return mirrored.reshape(-1, groups, outputs, inputs, taps).swapaxes(2, 3)
        return mirrored.reshape(-1, inputs, groups, outputs).swapaxes(1, 3)


class Winograd(Igemm):
    name = "winograd"

    def configurations(self, problem: Problem) -> Iterable[Configuration]:
        """Its transformed operands need all of float32's digits."""
        return with_bfloat16_dots(self, is_bfloat16=False)

    def rounds_too_much(self, problem: Problem) -> bool:
        """A causal layer's outputs must not feel later inputs, even in rounding."""
        is_causal = any((a.low, a.high) == (2, 0) for a in problem.op.axes)
        return is_causal or lax.Precision.HIGHEST in (problem.op.precision or ())


class Transposing(Igemm):
    """XLA makes a channels-first problem channels-last, which may leave it fewer axes."""

    name = "igemm, channels-last"
    later_steps = ConvolutionKernel.later_steps

    def unsupported(self, problem: Problem) -> str | None:
        if not problem.op.channels_first or self.last(problem).op.rank == problem.op.rank:
            return "it takes channels-first layers whose kernel is as wide as their input"
        return super().unsupported(problem)

    def panel(self, problem: Problem, configuration: Configuration) -> int:
        return 0

    def terms(self, problem: Problem) -> cost.Terms:
        moved = sum(math.prod(problem.shape(name)) for name in ("x", "w", "y"))
        return IGEMM.terms(self.last(problem)) + cost.Terms({"scalars": moved})

    def last(self, problem: Problem) -> Problem:
        return self.view(problem.replace(op=problem.op.replace(channels_first=False)))

    def run(self, problem: Problem, configuration: Configuration, arrays: Arrays) -> Arrays:
        own = self.last(problem)

        def order(name: str) -> list[int]:
            first, second, *spatial = range(1, problem.op.rank + 3)
            return (
                [0, *spatial, second, first]
                if name in ("w", "dw")
                else [0, first, *spatial, second]
            )

        for name, array in arrays.items():
            if array.ndim > 2:
                arrays = arrays | {name: array.transpose(order(name)).reshape(own.shape(name))}
        found = super().run(own, configuration, arrays)
        for name in found.keys() - {"dbias"}:
            shape = [problem.shape(name)[i] for i in order(name)]
            found[name] = found[name].reshape(shape).transpose(np.argsort(order(name)).tolist())
        return found


IGEMM, WINOGRAD, IGEMM_LAST = Igemm(), Winograd(), Transposing()
