"""One measurement of a network: its seeded inputs, and what a contender made of them."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from benchmarks.models.networks import CLASSES, WITH_KINKS

RATE = 1e-4  # of the gradient descent in a training step


@dataclasses.dataclass(frozen=True)
class Job:
    network: str
    batch: int
    side: int
    dtype: str  # of the activations; parameters are float32
    training: bool
    smooth: bool = False  # SiLU stands in for ReLU, and the mean for the maximum

    @property
    def differentiates_kinks(self) -> bool:
        return self.training and not self.smooth and self.network in WITH_KINKS

    def images(self) -> np.ndarray:
        """A side of 224 stands for about a second of sound. A U-Net's is a multiple of 16."""
        side = self.side // 16 * 16 if self.network == "unet" else self.side
        own = (72 * side, 1) if self.network == "speech" else (side, side, 3)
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
