"""Reads options as people type them, and says what is wrong with those that cannot be read."""

import math
import numbers
import operator
from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jkernels._core import BACKENDS, Axis, Epilogue, activations, cdiv
from jkernels._core.epilogue import Clamp, named_activation

Integers = int | Sequence[int]
Padding = str | int | Sequence[int | Sequence[int]]
Bounds = Sequence[float | None] | None

_PADDINGS = ("VALID", "SAME", "SAME_LOWER", "CAUSAL")
_PRECISIONS = ("default", "high", "highest", "bfloat16", "tensorfloat32", "float32", "fastest")


def choice(name: str, value: Any, choices: Collection[str]) -> str:
    """The one of `choices` that `value` spells, in any letter case."""
    for candidate in choices:
        if isinstance(value, str) and value.lower() == candidate.lower():
            return candidate
    error = ValueError if isinstance(value, str) else TypeError
    raise error(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def integer(name: str, value: Any, least: float = -math.inf) -> int:
    _require_static(name, value)
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise TypeError(f"{name} takes integers; got {value!r}")
    if number < least:
        raise ValueError(f"{name} must be at least {least}; got {number}")
    if abs(number) >= 2**63:
        raise ValueError(f"{name} must fit a 64-bit integer; got {number}")
    return number


def per_axis(name: str, value: Any, rank: int, least: int = 1) -> list[int]:
    items = _items(name, value)
    if len(items) not in (1, rank):
        raise ValueError(
            f"{name} must be one integer, or one for each of the {rank} spatial axes; got {value!r}"
        )
    return [integer(name, item, least) for item in items] * (rank // len(items))


def padding(value: Any, axes: Sequence[Axis]) -> list[tuple[int, int]]:
    """The (low, high) amounts for each of these unpadded axes."""
    if isinstance(value, str):
        name = choice("padding", value, _PADDINGS)
        return [_named_padding(name, axis) for axis in axes]
    items = _items("padding", value)
    if len(items) == 1 and not _is_sequence(items[0]):
        items *= len(axes)
    elif len(axes) == 1 and len(items) == 2 and not any(map(_is_sequence, items)):
        items = [items]
    pairs = [_items("padding", item) if _is_sequence(item) else [item, item] for item in items]
    if len(pairs) != len(axes) or any(len(pair) != 2 for pair in pairs):
        raise ValueError(
            f"padding must be one of {', '.join(map(repr, _PADDINGS))}, an integer, or an integer "
            f"or a (low, high) pair for each of the {len(axes)} spatial axes; got {value!r}"
        )
    return [(integer("padding", low), integer("padding", high)) for low, high in pairs]


def is_same(padding: Any) -> bool:
    return isinstance(padding, str) and padding.upper().startswith("SAME")


def channels_first(layout: Any) -> bool:
    return choice("layout", layout, ("channels_last", "channels_first")) == "channels_first"


def epilogue(has_bias: bool, activation: Any, clamp: Any) -> Epilogue:
    found = Epilogue().then("bias") if has_bias else Epilogue()
    if activation is not None:
        name = choice("activation", activation, (*activations.NAMES, *activations.ALIASES))
        found = found.then(named_activation(activations.ALIASES.get(name, name)))
    if clamp is None:
        return found
    bounds = _items("clamp", clamp)
    if len(bounds) != 2:
        error = ValueError if _is_sequence(clamp) else TypeError
        raise error(f"clamp must be a pair (low, high), either of which may be None; got {clamp!r}")
    low, high = _bound(bounds[0], -math.inf), _bound(bounds[1], math.inf)
    if not low <= high:
        raise ValueError(f"clamp needs low <= high, and no NaN; got {clamp!r}")
    return found.then(Clamp(low, high))


def precision(value: Any) -> tuple[lax.Precision, lax.Precision] | None:
    if value is None:  # The backend runs later, when a context manager may have ended.
        value = jax.config.jax_default_matmul_precision
        if value not in _PRECISIONS:
            return None
    items = _items("precision", value)
    if len(items) not in (1, 2):
        raise ValueError(f"precision must be one value, or a pair for x and w; got {value!r}")
    found = [
        item
        if isinstance(item, lax.Precision)
        else lax.Precision(choice("precision", item, _PRECISIONS))
        for item in items
    ]
    return found[0], found[-1]


def implementation(value: Any) -> str | None:
    return None if value is None else choice("implementation", value, BACKENDS)


def _named_padding(name: str, axis: Axis) -> tuple[int, int]:
    if name == "VALID":
        return 0, 0
    if name == "CAUSAL":
        return axis.extent - 1, 0
    outputs = cdiv(axis.size, axis.stride)
    total = max((outputs - 1) * axis.stride + axis.extent - axis.size, 0)
    low = total // 2 if name == "SAME" else total - total // 2
    return low, total - low


def _bound(value: Any, absent: float) -> float:
    if value is None:
        return absent
    _require_static("clamp", value)
    is_scalar_array = getattr(value, "shape", None) == () and value.dtype.kind in "iufV"
    if not (isinstance(value, numbers.Real) or is_scalar_array):
        raise TypeError(f"clamp takes numbers or None as bounds; got {value!r}")
    return float(value)


def _is_sequence(value: Any) -> bool:
    if isinstance(value, np.ndarray | jax.Array):
        return value.ndim > 0
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _items(name: str, value: Any) -> list[Any]:
    _require_static(name, value)
    if isinstance(value, jax.Array):  # Iterating over it under `jit` would yield tracers.
        value = np.asarray(value)
    return list(value) if _is_sequence(value) else [value]


def _require_static(name: str, value: Any) -> None:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{name} must be known at trace time; got a traced {jax.typeof(value).str_short()}. "
            "Pass Python or NumPy numbers, or mark the argument as static in jax.jit"
        )
