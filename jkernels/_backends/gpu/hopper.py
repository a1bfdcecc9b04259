"""What the Hopper kernels have in common, short of importing Pallas."""

import dataclasses
from typing import Any

from jkernels._backends.gpu import device
from jkernels._core import Epilogue, Kernel
from jkernels._core.op import Problem

# The defaults: the kernels that benchmarks/qualify has found right and faster on a card.
QUALIFIED: tuple[str, ...] = ()

# Mosaic GPU has no erfc, and its fast tanh is good to only 11 bits.
ACTIVATIONS = ("silu", "gelu", "hard_swish", "leaky_relu", "sigmoid")


@dataclasses.dataclass(frozen=True)
class HopperKernel(Kernel):
    """A configuration's tile is a tuple, with a tile for each launch."""

    interpret: Any = None  # the parameters of Pallas's interpreter, to run in that

    def fused_steps(self, epilogue: Epilogue) -> int:
        return epilogue.matching(("bias", "activation", "clamp"), ACTIVATIONS)

    def not_preferred(self, problem: Problem) -> str | None:
        gpu = device.Gpu.of(problem.device)
        if gpu.generation != device.HOPPER:
            reason: str | None = f"it is tuned for Hopper, and this is {gpu.name}"
        elif self.name not in QUALIFIED:
            reason = f"its {self.name} kernel has not yet run on a card"
        else:
            reason = self.unmeasured(problem)
        return reason and f"{reason} (jkernels.autotune or implementation='mosaic_gpu' takes it)"

    def unmeasured(self, problem: Problem) -> str | None:
        """Why it is not the default for this problem, even once it is qualified."""
        return None
