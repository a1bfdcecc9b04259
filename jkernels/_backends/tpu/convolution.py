"""What the TPU's convolution kernels have in common, short of importing Pallas."""

import abc
import math
from collections.abc import Iterable
from typing import Any

import jax

from jkernels._backends.convolution import Problem
from jkernels._backends.tpu.device import LANES, MAX_INDEX
from jkernels._core import Arrays, Configuration, Epilogue, Kernel, Names, cdiv

MAX_TAPS = 64  # Each has code of its own.
ACTIVATIONS = ("silu", "gelu", "hard_swish", "leaky_relu", "sigmoid", "tanh")  # Mosaic has no erfc.


def is_matmul(problem: Problem) -> bool:
    is_plain = all(a.taps == a.stride == 1 and a.low == a.high == 0 for a in problem.op.axes)
    return is_plain and problem.groups == 1


class TpuKernel(Kernel):
    """A pass goes from a *source* to a *target*: from x to y, or from dy to dx."""

    @abc.abstractmethod
    def tile(self, problem: Problem) -> Any:
        """The best guess."""

    @abc.abstractmethod
    def launch(self, problem: Problem, tile: Any, arrays: Arrays, results: Names) -> Arrays:
        """`run`, with the source and the target under those names."""

    def unsupported(self, problem: Problem) -> str | None:
        op = problem.op
        if not is_matmul(problem) and not (
            op.is_depthwise and op.out_per_group == 1 and op.rank < 3
        ):
            return (
                "it takes only 1D and 2D depthwise convolutions with no channel multiplier, "
                "and ungrouped pointwise ones with no stride or padding"
            )
        if op.channels_first:
            return "it takes only layout='channels_last'"
        if (taps := math.prod(op.kernel)) > MAX_TAPS:
            return f"it takes up to {MAX_TAPS} taps, and there are {taps}"
        for *pixels, channels in map(problem.shape, "xy"):
            if math.prod(pixels) * cdiv(channels, LANES) > MAX_INDEX:
                return (
                    "its coordinates and step numbers are 32-bit, and x or y is too large for them"
                )
        return None

    def not_preferred(self, problem: Problem) -> str | None:
        return "it has not run on a TPU"

    def fused_steps(self, epilogue: Epilogue) -> int:
        return epilogue.matching(("bias", "activation", "clamp"), ACTIVATIONS)

    def configurations(self, problem: Problem) -> Iterable[Configuration]:
        return [Configuration(self, tile=self.tile(problem))]

    def run(self, problem: Problem, configuration: Configuration, arrays: Arrays) -> Arrays:
        source, target = ("dy", "dx") if problem.op.is_backward else ("x", "y")
        own = {"source" if name == source else name: array for name, array in arrays.items()}
        results = tuple("target" if name == target else name for name in problem.results)
        with jax.enable_x64(False):  # Mosaic has no 64-bit indices.
            found = self.launch(problem, configuration.tile, own, results)
        return {target if name == "target" else name: array for name, array in found.items()}
