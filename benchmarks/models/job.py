"""One measurement of a network: its seeded inputs, and what a contender made of them."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from benchmarks.models.networks import CLASSES, WITH_KINKS, input_shape

RATE = 1e-4  # of the gradient descent in a training step
# In int8, a convolution's input is rounded to these steps, and its weights come in steps of their
# deviation over this many.
INPUT_STEP, WEIGHT_STEPS = 1 / 16, 32


@dataclasses.dataclass(frozen=True)
class Job:
    network: str
    batch: int
    side: int
    dtype: str  # of the activations, with float32 parameters; or int8, of convolutions' operands
    training: bool
    smooth: bool = False  # SiLU stands in for ReLU, and the mean for the maximum
    layout: str = "channels_last"  # of the JAX contenders

    @property
    def float_dtype(self) -> str:
        return "float32" if self.dtype == "int8" else self.dtype

    @property
    def differentiates_kinks(self) -> bool:
        return self.training and not self.smooth and self.network in WITH_KINKS

    def images(self) -> np.ndarray:
        own = input_shape(self.network, self.side)
        return np.random.default_rng(0).standard_normal((self.batch, *own), np.float32)

    def labels(self) -> np.ndarray:
        return np.random.default_rng(0).integers(CLASSES, size=self.batch, dtype=np.int32)


class Outcome(NamedTuple):
    logits: np.ndarray  # [batch, position, class]
    gradients: Sequence[np.ndarray]
    peak_bytes: int | None = None

    def errors(self, reference: "Outcome") -> list[float]:
        """Of the logits and of any gradients, each relative to the norm of the whole."""
        pairs = ([self.logits], [reference.logits]), (self.gradients, reference.gradients)
        flat = [[np.concatenate(side, None) for side in pair] for pair in pairs if len(pair[1])]
        return [float(np.linalg.norm(own - right) / np.linalg.norm(right)) for own, right in flat]
