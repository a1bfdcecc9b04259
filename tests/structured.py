"""Data that is not Gaussian noise, and a comparison that holds each element to its own window."""

import numpy as np

from tests.cases import ROUNDING, SUMS


def _spatial(array):
    """The shape that has one number for each pixel of a channels-last array."""
    return (*array.shape[:-1], 1)


def zero_background(random, array):
    """Strokes: a few whole rows and columns, and single dots."""
    lines = [random.random(size) < 0.08 for size in array.shape[1:-1]]
    is_drawn = sum(np.meshgrid(*lines, indexing="ij"))[..., None] + (
        random.random(_spatial(array)) < 0.01
    )
    return array * (is_drawn > 0)


def one_huge_value(size):
    def place(random, array):
        array = array.copy()
        corner = [random.choice([0, n - 1, random.integers(n)]) for n in array.shape]
        array[tuple(corner)] = size
        return array

    return place


def quiet_half(random, array):
    is_quiet = np.arange(array.shape[1]) > array.shape[1] // 2
    return array * np.where(is_quiet, 1e-6, 1).reshape(-1, *[1] * (array.ndim - 2))


# Each takes a generator and a channels-last Gaussian array.
ACTIVATIONS = {
    "gaussian": lambda random, array: array,
    "zero_background": zero_background,
    "sparse": lambda random, array: array * (random.random(array.shape) < 0.03),
    "rectified": lambda random, array: np.maximum(array + random.normal(0, 1, array.shape[-1]), 0),
    "bits": lambda random, array: 1.0 * (array > 0),
    "whole": lambda random, array: np.round(4 * array),
    "huge_1e3": one_huge_value(1e3),
    "huge_1e5": one_huge_value(1e5),
    "huge_1e9": one_huge_value(-1e9),
    "quiet_half": quiet_half,
    "scaled_pixels": lambda random, array: array * 10 ** random.uniform(-4, 4, _spatial(array)),
    "scaled_channels": lambda random, array: array * 10 ** random.uniform(-3, 3, array.shape[-1]),
}


def later_taps(shape):
    """PixelCNN's mask, for weights that are (*taps, inputs, outputs)."""
    count = np.prod(shape[:-2])
    return (np.arange(count) >= count // 2).reshape(*shape[:-2], 1, 1)


def blocks(random, w):
    inputs, outputs = (np.arange(n) * 4 // n for n in w.shape[-2:])
    return w * (inputs[:, None] == outputs)


WEIGHTS = {
    "gaussian": lambda random, w: w,
    "masked": lambda random, w: w * ~later_taps(w.shape),
    "last_output_masked": lambda random, w: (
        w * ~(later_taps(w.shape) & (np.arange(w.shape[-1]) == w.shape[-1] - 1))
    ),
    "blocks": blocks,
    "signs": lambda random, w: np.sign(w),
}


def assert_within(actual, expected, magnitude, name=""):
    """`magnitude` is the same sum of the operands' magnitudes. Where that is 0, so is the error."""
    dtype = actual.dtype.name
    error = np.abs(np.asarray(actual, np.float64) - expected)
    excess = error - (SUMS[dtype] * magnitude + ROUNDING[dtype] * np.abs(expected))
    worst = np.unravel_index(np.argmax(excess), excess.shape)
    assert excess[worst] <= 0, (
        f"{name}{[*map(int, worst)]} is {actual[worst]}, not {expected[worst]}, and its terms' "
        f"magnitudes sum to {magnitude[worst]}; {(excess > 0).sum()} are wrong"
    )
