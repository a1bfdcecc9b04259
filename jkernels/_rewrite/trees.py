"""Takes pytrees apart and builds them again. Unlike `jax.tree`, it keeps a dictionary's order."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax

Build = Callable[[Sequence[Any]], Any]


def is_tracer(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def children(node: Any) -> tuple[list[Any], Build] | None:
    """With the function that makes such a node of others. None if it is a leaf."""
    if type(node) is dict:
        keys = list(node)
        return list(node.values()), lambda values: dict(zip(keys, values, strict=True))
    structure: Any
    found, structure = jax.tree.flatten(node, is_leaf=lambda child: child is not node)
    is_leaf = len(found) == 1 and found[0] is node
    return None if is_leaf else (found, structure.unflatten)


def extracted(
    tree: Any, is_wanted: Callable[[Any], bool], replaced: Mapping[int, Any] = {}
) -> tuple[list[Any], Build]:
    """The wanted values, and a function that builds the tree with others in their places.

    That function holds none of them, so it may outlive their trace. `replaced` has, by their ids,
    what to put in place of some nodes.
    """
    wanted: list[Any] = []

    def builder(node: Any) -> Callable[[Iterator[Any]], Any]:
        if id(node) in replaced:
            replacement = replaced[id(node)]
            return lambda _: replacement
        if is_wanted(node):
            wanted.append(node)
            return next
        if not (parts := children(node)):
            return lambda _: node
        builders, make = [builder(child) for child in parts[0]], parts[1]
        return lambda values: make([build(values) for build in builders])

    build = builder(tree)
    found = wanted.copy()
    wanted.clear()  # `builder` is in a cycle, and would keep them until it is collected.
    return found, lambda values: build(iter(values))
