"""Works out the values that are known as the program is traced.

It uses NumPy, since JAX would compile each step.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jkernels._rewrite.graph import Value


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


def array(value: Value) -> np.ndarray | None:
    """Its elements, if they are known and lie on one device."""
    return _evaluated(value, False, _MAX_DEPTH) if value.aval.sharding.mesh.empty else None


def number(value: Value) -> float | None:
    """The one real number that fills it."""
    found = _evaluated(value, True, _MAX_DEPTH)
    return None if found is None else float(found.reshape(()))


def is_stored(value: Value) -> bool:
    """Whether it is one of the program's inputs, at most moved about or converted."""
    while node := value.made_by(*_MOVES, "convert_element_type"):
        value = node.inputs[0]
    return not value.producer


def _evaluated(value: Value, is_number: bool, depth: int) -> np.ndarray | None:
    """A number stays one, however it is broadcast."""
    node = value.producer
    if not node:
        return _known(value, is_number)
    if not depth or (node.name not in _MOVES and node.name not in _ARITHMETIC):
        return None
    dtype, sources = value.aval.dtype, []
    is_float = jax.dtypes.issubdtype(dtype, np.floating) and node.params.get("out_dtype") is None
    if node.name in _ARITHMETIC and node.name != "gt" and not is_float:
        return None
    for source in node.inputs:
        sources.append(_evaluated(source, is_number, depth - 1))
        if sources[-1] is None:
            return None
    if node.name in _MOVES:
        return sources[0] if is_number else _MOVES[node.name](*sources, **node.params)
    with np.errstate(all="ignore"):
        return np.asarray(_ARITHMETIC[node.name](*sources), dtype)


def _known(value: Value, is_number: bool) -> np.ndarray | None:
    known = value.known
    if not isinstance(value.aval, jax.core.ShapedArray) or known is None:
        return None
    if isinstance(known, jax.core.Tracer) or (is_number and value.aval.size != 1):
        return None
    if isinstance(known, jax.Array) and len(known.devices()) > 1:
        return None
    kinds = np.floating, np.integer, np.bool_
    is_real = any(jax.dtypes.issubdtype(value.aval.dtype, kind) for kind in kinds)
    return np.asarray(known, value.aval.dtype) if is_real else None
