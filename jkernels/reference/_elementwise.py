"""Addition and multiplication. Complex operands give complex128."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def add(*arrays: ArrayLike) -> NDArray:
    """The sum, with broadcasting."""
    return np.asarray(np.sum(np.broadcast_arrays(*map(_wide, arrays)), axis=0))


def add_backward(dy: ArrayLike, *arrays: ArrayLike) -> tuple[NDArray, ...]:
    """One gradient for each operand."""
    return tuple(_collect(_wide(dy), _broadcast_places(array, dy), array) for array in arrays)


def add_cyclic(a: ArrayLike, b: ArrayLike) -> NDArray:
    """`a.flat[i] + b.flat[i % b.size]`."""
    return _wide(a) + _wide(b).ravel()[_cyclic_places(b, a)]


def add_cyclic_backward(dy: ArrayLike, a: ArrayLike, b: ArrayLike) -> tuple[NDArray, NDArray]:
    """`(da, db)`."""
    return add_backward(dy, a)[0], _collect(_wide(dy), _cyclic_places(b, a), b)


def multiply(a: ArrayLike, b: ArrayLike) -> NDArray:
    """The product, with broadcasting."""
    return _wide(a) * _wide(b)


def multiply_backward(dy: ArrayLike, a: ArrayLike, b: ArrayLike) -> tuple[NDArray, NDArray]:
    """`(da, db)`."""
    return add_backward(multiply(dy, b), a)[0], add_backward(multiply(dy, a), b)[0]


def _wide(array: ArrayLike) -> NDArray:
    return np.asarray(array, np.complex128 if np.iscomplexobj(array) else np.float64)


def _broadcast_places(operand: ArrayLike, result: ArrayLike) -> NDArray:
    """For each element of the result, the flat index of the operand's element that went into it."""
    return np.broadcast_to(np.arange(np.size(operand)).reshape(np.shape(operand)), np.shape(result))


def _cyclic_places(operand: ArrayLike, result: ArrayLike) -> NDArray:
    return np.arange(np.size(result)).reshape(np.shape(result)) % max(np.size(operand), 1)


def _collect(terms: NDArray, places: NDArray, operand: ArrayLike) -> NDArray:
    total = np.zeros(np.size(operand), np.result_type(terms, _wide(operand)))
    np.add.at(total, places.ravel(), terms.ravel())
    return (total if np.iscomplexobj(operand) else total.real).reshape(np.shape(operand))
