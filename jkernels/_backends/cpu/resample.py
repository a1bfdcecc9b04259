"""The kernel of csrc/resample/."""

import math
from typing import Any

import numpy as np

from jkernels._backends.cpu import words
from jkernels._backends.cpu.native import LayerKernel
from jkernels._backends.cpu.words import Words
from jkernels._core import Epilogue
from jkernels._core.op import Problem

MIN_ELEMENTS = 2**12  # Below this, XLA gains more by fusing the neighbours.


class Resample(LayerKernel):
    name = "resample"

    def not_preferred(self, problem: Problem[Any]) -> str | None:
        size = max(math.prod(problem.shape(name)) for name in "xy")
        return "its pixels are too few" if size < MIN_ELEMENTS else None

    def fused_steps(self, epilogue: Epilogue) -> int:
        return 0

    def descriptor(self, problem: Problem[Any]) -> Words:
        """Channels-first, each plane is an image."""
        op = problem.op
        channels = 1 if op.channels_first else problem.groups
        images = problem.weight_batch * problem.batch * problem.groups // channels
        described: Words = {"images": images, "channels": channels}
        for name, (index, axis) in words.by_axis([*enumerate(op.axes)]).items():
            entries = axis.entries
            described |= {
                name: f"{axis.size},{axis.out_size},{len(entries)}",
                f"{name}_outputs": words.of_list(entries["output"]),
                f"{name}_inputs": words.of_list(entries["input"]),
                f"{name}_weights": words.of_list(entries["weight"].view(np.uint32)),
                f"{name}_is_dense": index in op.dense,
            }
        return described


RESAMPLE = Resample()
