"""Works out the values that are known as the program is traced.

It uses NumPy, since JAX would compile each step.
"""

import dataclasses
import hashlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jkernels._rewrite.graph import Value


@dataclasses.dataclass(frozen=True)
class Steady:
    """What is known of an input that seldom changes: its place in the state."""

    place: int


@dataclasses.dataclass(frozen=True)
class Derived:
    """What is known of an input that is worked out again whenever the steady state changes."""

    source: Value
    convert: Callable[[np.ndarray], np.ndarray]


def _broadcast(a: np.ndarray, shape: tuple, broadcast_dimensions: tuple, **_: Any) -> np.ndarray:
    own = a.reshape(a.shape + (1,) * (len(shape) - a.ndim))
    return np.broadcast_to(np.moveaxis(own, range(a.ndim), broadcast_dimensions), shape)


def _reshape(a: np.ndarray, new_sizes: tuple, dimensions: tuple | None, **_: Any) -> np.ndarray:
    return a.transpose(dimensions or range(a.ndim)).reshape(new_sizes)


_MOVES: dict[str, Callable[..., np.ndarray]] = {
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "rev": lambda a, dimensions: np.flip(a, dimensions),
    "squeeze": lambda a, dimensions: a.squeeze(dimensions),
    "transpose": lambda a, permutation: a.transpose(permutation),
    **dict.fromkeys(("copy", "pvary", "pcast", "reshard"), lambda a, **_: a),
}
_ARITHMETIC: dict[str, Callable[..., np.ndarray]] = {
    "convert_element_type": np.asarray,
    "neg": np.negative,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "max": np.maximum,
    "gt": np.greater,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: a.astype(np.float64) ** -0.5,
}
_MAX_DEPTH = 16
_SHARED = weakref.WeakValueDictionary[tuple, jax.Array]()


def is_known(value: Value) -> bool:
    """Whether `array` can work it out, from constants on one device and from steady state."""

    def stand_in(leaf: Value) -> np.ndarray | None:
        is_given = isinstance(leaf.known, Steady) or is_concrete(leaf)
        return np.ones((), leaf.aval.dtype) if is_given and _is_real(leaf) else None

    return value.aval.sharding.mesh.empty and _evaluated(value, stand_in, True) is not None


def array(value: Value, state: Sequence[Any] = ()) -> np.ndarray:
    """The elements of one that `is_known`."""

    def elements(leaf: Value) -> np.ndarray:
        known = state[leaf.known.place] if isinstance(leaf.known, Steady) else leaf.known
        return np.asarray(known, leaf.aval.dtype)

    return _evaluated(value, elements, False)


def number(value: Value) -> float | None:
    """The one real number that fills it."""

    def element(leaf: Value) -> np.ndarray | None:
        is_number = is_concrete(leaf) and _is_real(leaf) and leaf.aval.size == 1
        return np.asarray(leaf.known, leaf.aval.dtype) if is_number else None

    found = _evaluated(value, element, True)
    return None if found is None else float(found.reshape(()))


def shared(array: np.ndarray) -> jax.Array:
    """One copy for all the programs that hold these elements. It goes with the last of them."""
    key = array.shape, array.dtype, hashlib.sha256(array.view(np.uint8).data).digest()
    if (found := _SHARED.get(key)) is None:
        with (
            jax.ensure_compile_time_eval(),
            jax.default_device(jax.local_devices(backend="cpu")[0]),
        ):
            found = _SHARED[key] = jax.device_put(array)
    return found


def is_stored(value: Value) -> bool:
    """Whether it is one of the program's inputs, at most moved about or converted."""
    while node := value.made_by(*_MOVES, "convert_element_type"):
        value = node.inputs[0]
    return not value.producer


def _evaluated(
    value: Value, of_leaf: Callable[[Value], Any], is_number: bool, depth: int = _MAX_DEPTH
) -> Any:
    """None if it cannot be. A number stays one, however it is broadcast."""
    node = value.producer
    if not node:
        return of_leaf(value)
    if not depth or (node.name not in _MOVES and node.name not in _ARITHMETIC):
        return None
    dtype, sources = value.aval.dtype, []
    is_float = jax.dtypes.issubdtype(dtype, np.floating) and node.params.get("out_dtype") is None
    if node.name in _ARITHMETIC and node.name != "gt" and not is_float:
        return None
    for source in node.inputs:
        sources.append(_evaluated(source, of_leaf, is_number, depth - 1))
        if sources[-1] is None:
            return None
    if node.name in _MOVES:
        return sources[0] if is_number else _MOVES[node.name](*sources, **node.params)
    with np.errstate(all="ignore"):
        return np.asarray(_ARITHMETIC[node.name](*sources), dtype)


def is_concrete(leaf: Value) -> bool:
    known = leaf.known
    if known is None or isinstance(known, jax.core.Tracer | Steady | Derived):
        return False
    return not isinstance(known, jax.Array) or len(known.devices()) == 1


def _is_real(leaf: Value) -> bool:
    kinds = np.floating, np.integer, np.bool_
    is_array = isinstance(leaf.aval, jax.core.ShapedArray)
    return is_array and any(jax.dtypes.issubdtype(leaf.aval.dtype, kind) for kind in kinds)
