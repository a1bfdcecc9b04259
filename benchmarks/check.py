"""A layer's pass as a trial of a few images, repeated to fill the batch, and its check."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from benchmarks.layers import Layer
from jkernels._cli.trial import Trial

# A batch cycles through this many images, which keeps the reference quick. It is prime, so that
# it divides no tile.
DISTINCT = 3

# The largest error allowed, relative to the largest element. Peers may round more than once.
TOLERANCES = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}
ALL_TOLERANCES = TOLERANCES | {"float64": 1e-12}


class Work(NamedTuple):
    layer: Layer
    step: str
    trial: Trial  # channels-last
    expected: dict[str, np.ndarray]

    @classmethod
    def of(cls, layer: Layer, step: str, dtype: str, activation: str = "relu6") -> "Work":
        options = layer.options | ({"activation": activation} if step == "fused" else {})
        if layer.outputs and dtype == "float32":
            options["precision"] = "highest"  # PyTorch's TF32 is off too.
        shapes = dataclasses.replace(layer, batch=min(layer.batch, DISTINCT)).shapes(None)
        has_gradients = step in ("backward", "training")
        trial = Trial(layer.op, shapes, options, dtype, step == "fused", backward=has_gradients)
        copies = np.bincount(np.arange(layer.batch) % DISTINCT).reshape(-1, *[1] * (layer.rank + 1))
        found = trial.expected(trial.arrays | {"dy": copies * np.float64(trial.arrays["dy"])})
        expected = dict(zip(trial.result_names, found, strict=True))
        if has_gradients:
            expected["dx"] /= copies
        if step == "backward":
            del expected["y"]
        wide = "d" if dtype == "float64" else "f"
        return cls(layer, step, trial, {name: a.astype(wide) for name, a in expected.items()})

    def arrays(self, channels_first: bool = False) -> dict[str, np.ndarray]:
        return {n: self.whole(n, a, channels_first) for n, a in self.trial.arrays.items()}

    def check(self, results: Sequence[Any], channels_first: bool = False) -> None:
        self.check_named(dict(zip(self.expected, results, strict=True)), channels_first)

    def check_named(self, results: dict[str, Any], channels_first: bool) -> None:
        for name, actual in results.items():
            expected = self.whole(name, self.expected[name], channels_first)
            error = (
                np.abs(np.asarray(actual, expected.dtype) - expected).max() / np.abs(expected).max()
            )
            if actual.shape != expected.shape or not error <= ALL_TOLERANCES[self.trial.dtype]:
                raise ArithmeticError(f"{name} is wrong, by {error:.1e} of its largest element")

    def whole(self, name: str, array: np.ndarray, channels_first: bool) -> np.ndarray:
        if name in ("w", "dw"):
            return np.moveaxis(array, (-1, -2), (0, 1)) if channels_first else array
        if name == "bias":
            return array
        return np.moveaxis(array, -1, 1 if channels_first else -1)[
            np.arange(self.layer.batch) % DISTINCT
        ]
