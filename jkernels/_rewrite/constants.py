"""Finds the weights that are constants of the program, so that they can be prepared once."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from jkernels._core import sum_dtype
from jkernels._rewrite.fusion import Operand, Tail
from jkernels._rewrite.graph import Graph


def _broadcast(a: np.ndarray, shape: tuple, broadcast_dimensions: tuple, **_: Any) -> np.ndarray:
    own = a.reshape(a.shape + (1,) * (len(shape) - a.ndim))
    return np.broadcast_to(np.moveaxis(own, range(a.ndim), broadcast_dimensions), shape)


def _plain(function: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    return lambda *arrays, **_: function(*arrays)


# What libraries do to stored weights on the way to a layer. In JAX, each would be compiled.
_IN_NUMPY: dict[str, Callable[..., np.ndarray]] = {
    "broadcast_in_dim": _broadcast,
    "reshape": lambda a, new_sizes, dimensions, **_: a.transpose(
        dimensions or range(a.ndim)
    ).reshape(new_sizes),
    "rev": lambda a, dimensions: np.flip(a, dimensions),
    "squeeze": lambda a, dimensions: a.squeeze(dimensions),
    "transpose": lambda a, permutation: a.transpose(permutation),
    "convert_element_type": _plain(np.asarray),
    "copy": _plain(np.asarray),
    "neg": _plain(np.negative),
    "add": _plain(np.add),
    "sub": _plain(np.subtract),
    "mul": _plain(np.multiply),
    "div": _plain(np.divide),
    "sqrt": _plain(np.sqrt),
    "rsqrt": _plain(lambda a: a.astype(np.float64) ** -0.5),
}
_MAX_DEPTH = 12


@np.errstate(all="ignore")
def value(graph: Graph, atom: Any, depth: int = _MAX_DEPTH) -> np.ndarray | None:
    """Its value, if that is known, is of floats, and lies on one device."""
    aval = atom.aval
    if not jax.dtypes.issubdtype(aval.dtype, np.floating) or not aval.sharding.mesh.empty:
        return None
    known = atom.val if isinstance(atom, Literal) else graph.values.get(atom)
    if known is not None:
        is_elsewhere = isinstance(known, jax.core.Tracer) or (
            isinstance(known, jax.Array) and len(known.devices()) > 1
        )
        return None if is_elsewhere else np.asarray(known, aval.dtype)
    writer = graph.writer(atom)
    if not depth or not writer or writer.primitive.name not in _IN_NUMPY:
        return None
    if writer.params.get("out_dtype") is not None:
        return None
    sources = []
    for source in writer.invars:
        sources.append(value(graph, source, depth - 1))
        if sources[-1] is None:
            return None
    return np.asarray(_IN_NUMPY[writer.primitive.name](*sources, **writer.params), aval.dtype)


@np.errstate(all="ignore")
def folded(tail: Tail) -> Tail:
    """With its constant scales and biases as its steps take them, so that XLA has nothing to do."""
    return dataclasses.replace(tail, operands=tuple(_folded(tail, own) for own in tail.operands))


def _folded(tail: Tail, operand: Operand) -> Operand:
    name, atom, is_subtracted = operand
    if tail.epilogue.operands[name] == "residual" or (row := value(tail.graph, atom)) is None:
        return operand
    row = row.astype(sum_dtype(tail.first.dtype)).reshape(-1)
    row = np.broadcast_to(row, tail.first.shape[tail.channel_axis])
    if not np.isfinite(row).all():
        return operand  # `checkify` must see where that came from.
    return Operand(name, -row if is_subtracted else row.copy())
