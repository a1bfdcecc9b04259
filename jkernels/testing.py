"""Compares a result with what was expected, and reports the differences."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

__all__ = ["validate"]

_LISTED = 10


@dataclasses.dataclass(frozen=True, repr=False)
class _Report:
    wrong: int
    _lines: tuple[str, ...]

    def __bool__(self) -> bool:
        return self.wrong == 0

    def __repr__(self) -> str:
        rest = self.wrong - len(self._lines)
        more = [f"... and {rest} more"] if rest else []
        return "\n".join([*self._lines, *more, "VALID" if self else "INVALID"])


def validate(actual: Any, expected: Any, *, atol: float = 1e-3, rtol: float = 1e-3) -> _Report:
    """Compares two arrays, or two tuples of arrays such as gradients, element by element.

    An element is wrong when its absolute error exceeds `atol` and its relative error exceeds
    `rtol`; where 0 is expected, the absolute error decides. A NaN or an infinity is right only
    where the same is expected. A wrong shape counts as one wrong element.

    Returns:
        A report that is true when nothing is wrong. Printed, it lists the first ten wrong elements,
        counts the rest, and ends with `VALID` or `INVALID`. `report.wrong` is the count.
    """
    for name, tolerance in (("atol", atol), ("rtol", rtol)):
        if not tolerance >= 0:
            raise ValueError(f"{name} must be 0 or more; got {tolerance!r}")
    wrong, lines = 0, []
    for count, listed in _differences("", actual, expected, atol, rtol):
        wrong += count
        lines += listed
    return _Report(wrong, tuple(lines[:_LISTED]))


def _differences(
    label: str, actual: Any, expected: Any, atol: float, rtol: float
) -> Iterator[tuple[int, list[str]]]:
    """For each array, how many elements are wrong, and the first of them in words."""
    if isinstance(actual, tuple) and isinstance(expected, tuple):
        if len(actual) != len(expected):
            yield 1, [f"{label}expected {len(expected)} arrays, actual {len(actual)}"]
            return
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            yield from _differences(f"{label}array {index} ", *pair, atol, rtol)
        return
    shapes = [None if array is None else np.shape(array) for array in (expected, actual)]
    if shapes[0] != shapes[1]:
        yield 1, [f"{label}shape: expected {shapes[0]}, actual {shapes[1]}"]
    elif expected is not None:
        actual, expected = _widened(actual), _widened(expected)
        with np.errstate(invalid="ignore"):
            is_close = np.abs(actual - expected) <= np.maximum(atol, rtol * np.abs(expected))
        is_same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        places = np.flatnonzero(~(is_same | (is_close & np.isfinite(expected))))
        lines = [
            f"{label}{list(map(int, np.unravel_index(place, actual.shape)))}: "
            f"expected {expected.flat[place]:.9g}, actual {actual.flat[place]:.9g}"
            for place in places[:_LISTED]
        ]
        yield len(places), lines


def _widened(array: Any) -> np.ndarray:
    array = np.asarray(array)
    if array.dtype.kind in "iu" and array.dtype.itemsize == 8:
        return array.astype(np.longdouble)
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)
