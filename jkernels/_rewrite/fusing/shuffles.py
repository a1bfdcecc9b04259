"""Recognises a pixel shuffle, whatever reshapes and transpositions it is written with.

Such moves make *runs* of an array: the sizes and the steps of nested loops, which visit its
elements in the order in which they end up.
"""

import math

from jkernels._ops.source import Shuffle
from jkernels._rewrite import moves
from jkernels._rewrite.graph import Node, Value

Runs = list[tuple[int, int]]


def of(y: Value, pixels: tuple[int, ...]) -> tuple[Value, Shuffle] | None:
    """What y is a shuffle of. The shuffle must give these spatial sizes."""
    x, nodes = y, list[Node]()
    while node := x.producer:
        if node.name != "transpose" and not moves.is_reshape(node):
            break
        (x,), nodes = node.inputs, [node, *nodes]
        if x.aval.ndim <= len(pixels) or x.shape[-1] <= y.shape[-1]:
            continue
        block = tuple(a // b for a, b in zip(pixels, x.shape[-1 - len(pixels) : -1], strict=True))
        for shuffle in (Shuffle(block, False), Shuffle(block, True)):
            if math.prod(block) * y.shape[-1] == x.shape[-1] and _is_made_by(
                x, nodes, shuffle, pixels
            ):
                return x, shuffle
    return None


def _is_made_by(x: Value, nodes: list[Node], shuffle: Shuffle, pixels: tuple[int, ...]) -> bool:
    split, order, shape = shuffle.moves(x.shape)
    runs: Runs | None = [(x.aval.size, 1)]
    for node in nodes:
        if runs and node.name == "transpose":
            runs = _transposed(runs, node.inputs[0].shape, node.params["permutation"])
    wanted = _transposed([(x.aval.size, 1)], split, order)
    return runs == wanted and shape[-1 - len(pixels) : -1] == pixels


def _transposed(runs: Runs, shape: tuple[int, ...], order: tuple[int, ...]) -> Runs | None:
    """None if an axis ends within a run that it does not divide."""
    left, axes = list(runs), []
    for size in shape:
        axes.append(own := Runs())
        while size > 1:
            count, step = left.pop(0)
            if max(size, count) % (taken := min(size, count)):
                return None
            own.append((taken, step * count // taken))
            left[:0] = [(count // taken, step)] * (count > taken)
            size //= taken
    found = Runs()
    for count, step in (run for axis in order for run in axes[axis]):
        is_adjacent = found and found[-1][1] == count * step
        found.append((found.pop()[0] * count if is_adjacent else count, step))
    return found
