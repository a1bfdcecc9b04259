"""What the Hopper kernels have in common, short of importing Pallas."""

import dataclasses
from typing import Any

from jkernels._backends.gpu import device
from jkernels._core import Epilogue, Kernel
from jkernels._core.op import Problem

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
            return f"it is tuned for Hopper, and this is {gpu.name}"
        return self.unmeasured(problem)

    def unmeasured(self, problem: Problem) -> str | None:
        """Why it is not the default on Hopper either."""
        return f"the design of its {self.name} kernel has not been measured on a card"
