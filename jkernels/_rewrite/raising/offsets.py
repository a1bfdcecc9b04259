"""Follows an array's elements through slices, reversals, repeats, gathers and concatenations.

A value that is made of x so has *offsets*: for each of its axes, a number for each index. Its
element [i, j, ...] is the one that lies at offsets[0][i] + offsets[1][j] + ... in x.
"""

import functools
import heapq
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jkernels._rewrite import moves, tables
from jkernels._rewrite.graph import Graph, Node, Value

Offsets = tuple[np.ndarray, ...]

FIRST_MOVES = ("slice", "rev", "gather", "broadcast_in_dim", "concatenate", "tile")
MOVES = (*FIRST_MOVES, "reshape", "copy")
_MAX_AXIS, _MAX_VALUES = 2**20, 128


def spread(graph: Graph, x: Value) -> dict[Value, Offsets]:
    """Those of x and of all that is made of it alone, the earliest first."""
    if max(x.shape) > _MAX_AXIS:
        return {}
    found = {
        x: tuple(np.arange(size) * step for size, step in zip(x.shape, _steps(x), strict=True))
    }
    pending = sorted((node.place, node) for node in graph.readers(x))
    while pending and len(found) < _MAX_VALUES:
        _, node = heapq.heappop(pending)
        if node.name not in MOVES or (y := node.outputs[0]) in found or not moves.is_plain(y.aval):
            continue
        if max(y.shape, default=0) <= _MAX_AXIS and (own := _through(graph, node, found)):
            found[y] = own
            for reader in graph.readers(y):
                heapq.heappush(pending, (reader.place, reader))
    return found


def indices(x: Value, offsets: Offsets) -> list[np.ndarray] | None:
    """For each axis, the indices along the same one of x; if it only takes those."""
    if len(offsets) != x.aval.ndim:
        return None
    pairs = [np.divmod(own, step) for own, step in zip(offsets, _steps(x), strict=True)]
    is_own = (
        i.max() < size and not rest.any() for (i, rest), size in zip(pairs, x.shape, strict=True)
    )
    return [own for own, _ in pairs] if all(is_own) else None


def _steps(x: Value) -> list[int]:
    return [math.prod(x.shape[axis + 1 :]) for axis in range(x.aval.ndim)]


def _through(graph: Graph, node: Node, found: dict[Value, Offsets]) -> Offsets | None:
    params, shape = node.params, node.outputs[0].shape
    if 0 in shape:  # `jnp.pad` makes such parts for the axes that it leaves alone.
        return tuple(np.zeros(size, int) for size in shape)
    if node.name == "concatenate":
        parts = [found.get(value) for value in node.inputs if value.aval.size]
        return _joined(parts, params["dimension"]) if all(parts) else None
    if not (given := found.get(node.inputs[0])):
        return None
    match node.name:
        case "slice":
            cuts = (
                params["start_indices"],
                params["limit_indices"],
                params["strides"] or [1] * len(shape),
            )
            return tuple(own[slice(*cut)] for own, *cut in zip(given, *cuts, strict=True))
        case "rev":
            return tuple(
                own[::-1] if i in params["dimensions"] else own for i, own in enumerate(given)
            )
        case "tile":
            return tuple(map(np.tile, given, params["reps"]))
        case "broadcast_in_dim":
            own = dict(zip(params["broadcast_dimensions"], given, strict=True))
            return tuple(np.broadcast_to(own.get(axis, 0), size) for axis, size in enumerate(shape))
        case "reshape":
            return None if params["dimensions"] else _merged(given, shape)
        case "gather":
            return _gathered(graph, node, given)
    return given


def _joined(parts: Sequence[Any], axis: int) -> Offsets | None:
    first, *others = ([*part[:axis], *part[axis + 1 :]] for part in parts)
    if not all(all(map(np.array_equal, first, own)) for own in others):
        return None
    return *first[:axis], np.concatenate([part[axis] for part in parts]), *first[axis:]


def _merged(given: Offsets, shape: tuple[int, ...]) -> Offsets | None:
    """Unless the reshape splits an axis, or drops one that has an offset."""
    left, found = list(given), []
    for size in shape:
        taken = [left.pop(0)] if left and len(left[0]) == size == 1 else [np.zeros(1, int)]
        while math.prod(map(len, taken)) < size:
            taken.append(left.pop(0))
        if math.prod(map(len, taken)) != size:
            return None
        found.append(functools.reduce(np.add.outer, taken).ravel())
    return None if any(own.any() for own in left) else tuple(found)


def _gathered(graph: Graph, node: Node, given: Offsets) -> Offsets | None:
    """One that takes a list of known indices along one axis, and all of the others."""
    (x, starts), numbers = node.inputs, node.params["dimension_numbers"]
    if len(numbers.start_index_map) != 1 or starts.aval.ndim != 2 or numbers.operand_batching_dims:
        return None
    (axis,) = numbers.start_index_map
    others = tuple(i for i in range(x.aval.ndim) if i != axis)
    sizes = tuple(1 if i == axis else size for i, size in enumerate(x.shape))
    form = numbers.offset_dims, numbers.collapsed_slice_dims, node.params["slice_sizes"]
    if (
        tuple(map(tuple, form)) != (others, (axis,), sizes)
        or (own := tables.of(graph, starts)) is None
    ):
        return None
    is_inside = own.min() >= 0 and own.max() < x.shape[axis]
    return (*given[:axis], given[axis][own[:, 0]], *given[axis + 1 :]) if is_inside else None
