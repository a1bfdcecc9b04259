"""Addition and multiplication, as plain JAX operations that XLA can fuse with their neighbours."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jkernels._core import sharding
from jkernels._ops.operands import as_array, check_cotangent

Array = jax.Array
_jit = functools.partial(jax.jit, inline=True)


def add(*arrays: ArrayLike) -> Array:
    """The sum of one or more arrays, from left to right, with NumPy broadcasting.

    Types promote as in `jnp`. Floats narrower than float32 are summed in float32, and round once.
    """
    return _add(*_summands(arrays))


def add_backward(dy: ArrayLike, *arrays: ArrayLike) -> tuple[Array, ...]:
    """For each operand of `add`, `dy` summed over the axes along which it was broadcast."""
    return _add_backward(as_array("dy", dy), *_summands(arrays))


def add_cyclic(a: ArrayLike, b: ArrayLike) -> Array:
    """`a.flat[i] + b.flat[i % b.size]`, in the shape of `a`. The sizes need not divide."""
    return _add_cyclic(as_array("a", a), as_array("b", b))


def add_cyclic_backward(dy: ArrayLike, a: ArrayLike, b: ArrayLike) -> tuple[Array, Array]:
    """`da = dy`, and `db.flat[j]` is the sum of `dy.flat[i]` over `i % b.size == j`."""
    return _add_cyclic_backward(as_array("dy", dy), as_array("a", a), as_array("b", b))


def multiply(a: ArrayLike, b: ArrayLike) -> Array:
    """`a * b`, with NumPy broadcasting. Types promote as in `jnp`."""
    return _multiply(as_array("a", a), as_array("b", b))


def multiply_backward(dy: ArrayLike, a: ArrayLike, b: ArrayLike) -> tuple[Array, Array]:
    """`da = dy * b` and `db = dy * a`, each summed over the axes along which it was broadcast.

    As in `jax.vjp`, complex operands are not conjugated.
    """
    return _multiply_backward(as_array("dy", dy), as_array("a", a), as_array("b", b))


@_jit
def _add(*arrays: Array) -> Array:
    _broadcast_shape(arrays)
    dtype, operands = _promoted(*arrays)
    return _as(functools.reduce(operator.add, operands), dtype)


@_jit
def _add_backward(dy: Array, *arrays: Array) -> tuple[Array, ...]:
    check_cotangent("dy", dy, _broadcast_shape(arrays))
    _, (dy,) = _promoted(dy)
    return tuple(_gradient(dy, array) for array in arrays)


@_jit
def _add_cyclic(a: Array, b: Array) -> Array:
    _check_cycle(a, b)
    dtype, (a, b) = _promoted(a, b)
    if a.size == 0:
        return _as(a + b.sum(dtype=b.dtype), dtype)
    for axis in range(a.ndim + 1):
        if math.prod(a.shape[axis:]) == b.size:
            return _as(a + b.reshape((1,) * axis + a.shape[axis:]), dtype)
    # Unlike jnp.resize, this takes a symbolic size.
    cycles = jnp.broadcast_to(b.ravel(), (a.size // b.size + 1, b.size))
    return _as(a + lax.dynamic_slice_in_dim(cycles.ravel(), 0, a.size).reshape(a.shape), dtype)


@_jit
def _add_cyclic_backward(dy: Array, a: Array, b: Array) -> tuple[Array, Array]:
    _check_cycle(a, b)
    check_cotangent("dy", dy, a.shape)
    _, (dy,) = _promoted(dy)
    cycles, flat = a.size // max(b.size, 1), sharding.resharded(dy).ravel()
    whole, rest = flat[: cycles * b.size].reshape(cycles, b.size), flat[cycles * b.size :]
    db = whole.sum(0) + jnp.pad(rest, (0, b.size - rest.size))
    return _gradient(dy, a), _gradient(db.reshape(b.shape), b)


@_jit
def _multiply(a: Array, b: Array) -> Array:
    _broadcast_shape((a, b))
    dtype, (a, b) = _promoted(a, b)
    return _as(a * b, dtype)


@_jit
def _multiply_backward(dy: Array, a: Array, b: Array) -> tuple[Array, Array]:
    check_cotangent("dy", dy, _broadcast_shape((a, b)))
    _, (dy, wide_a, wide_b) = _promoted(dy, a, b)
    return _gradient(dy * wide_b, a), _gradient(dy * wide_a, b)


def _summands(arrays: Sequence[Any]) -> list[Array]:
    if not arrays:
        raise TypeError("add needs at least one array")
    return [as_array(f"operand {index}", array) for index, array in enumerate(arrays)]


def _promoted(*arrays: Array) -> tuple[jnp.dtype, list[Array]]:
    """The result's type, and the operands in the type to work in.

    Narrow floats are widened before they are broadcast, so that `jax.grad` too sums in float32.
    """
    dtype = jnp.result_type(*arrays)
    if not any(jnp.issubdtype(a.dtype, jnp.floating) and a.dtype.itemsize < 4 for a in arrays):
        return dtype, list(arrays)
    return dtype, [a.astype(dtype if dtype.itemsize >= 4 else jnp.float32) for a in arrays]


def _as(array: Array, dtype: jnp.dtype) -> Array:
    return array if array.dtype == dtype else array.astype(dtype)  # A weak type stays weak.


def _gradient(full: Array, operand: Array) -> Array:
    """Sums down to the operand's shape, in its type unless that would drop a fraction."""
    shape = (1,) * (full.ndim - operand.ndim) + operand.shape
    axes = [axis for axis, size in enumerate(shape) if size != full.shape[axis]]
    total = full.sum(axes).reshape(operand.shape)
    if jnp.issubdtype(operand.dtype, jnp.floating):
        return total.real.astype(operand.dtype)
    are_integers = all(jnp.issubdtype(array.dtype, jnp.integer) for array in (total, operand))
    return total.astype(operand.dtype) if are_integers or jnp.iscomplexobj(operand) else total


def _broadcast_shape(arrays: Sequence[Array]) -> tuple[int, ...]:
    shapes = [array.shape for array in arrays]
    try:
        return jnp.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(
            f"the operands' shapes do not broadcast: {', '.join(map(str, shapes))}. Counted from "
            "the last axis, their sizes must be equal or 1"
        ) from None


def _check_cycle(a: Array, b: Array) -> None:
    if a.size and not b.size:
        raise ValueError(f"b must have at least one element to repeat; got shape {b.shape}")
