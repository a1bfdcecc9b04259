"""Copies of a call's pytree arguments. A change to one is made to its original, or is refused."""

import gc
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax

from jkernels._rewrite import trees
from jkernels._rewrite.libraries import nnx


class _Copy(NamedTuple):
    original: Any
    copy: Any
    layout: Any  # at first: its keys, or its structure as a pytree
    contents: list[Any]


class _Target:
    """Hides a list or a dictionary from what builds pytrees again."""

    def __init__(self, container: Any) -> None:
        self.container = container


class Copies:
    """`nodes` has the copies of NNX's objects, by the originals' ids."""

    def __init__(self, tree: Any, nodes: Mapping[int, Any]) -> None:
        self._of_original = dict(nodes)
        self._originals: dict[int, Any] = {}  # by the ids of the copies, and of other leaves
        self._copies: list[_Copy] = []
        self._kept: list[Any] = []  # Whatever has its id as a key must stay alive.
        self.tree = self._copied(tree)

    def has_changes(self) -> bool:
        return any(map(self._is_changed, self._copies))

    def extracted(self, result: Any) -> tuple[list[Any], trees.Build]:
        """The tracers and NNX objects in the result and the changes, and what builds those two."""

        def is_wanted(value: Any) -> bool:
            if trees.is_tracer(value) or nnx.is_node(value):
                return True
            if not trees.children(value) and _holds_a_tracer(value):
                raise TypeError(
                    f"the accelerated function left arrays in a {type(value).__name__}, which is "
                    "not a pytree. Use a tuple, a list or a dict, or register its class with "
                    "jax.tree_util"
                )
            return False

        return trees.extracted((result, [*self._changes()]), is_wanted, self._originals)

    def _copied(self, node: Any) -> Any:
        if id(node) in self._of_original:
            return self._of_original[id(node)]
        self._kept.append(node)
        if not (parts := trees.children(node)):
            self._originals[id(node)] = node
            return node
        children, make = parts
        copy = self._of_original[id(node)] = make([self._copied(child) for child in children])
        self._originals[id(copy)] = node
        if not isinstance(copy, tuple | types.NoneType):
            self._copies.append(_Copy(node, copy, *self._look_at(copy)))
        return copy

    def _look_at(self, copy: Any) -> tuple[Any, list[Any]]:
        if isinstance(copy, dict):
            return list(copy), list(copy.values())
        if isinstance(copy, list):
            return len(copy), list(copy)

        def is_watched(node: Any) -> bool:
            return node is not copy and (id(node) in self._originals or nnx.is_node(node))

        leaves, structure = jax.tree.flatten(copy, is_leaf=is_watched)
        return structure, leaves

    def _is_changed(self, own: _Copy) -> bool:
        layout, contents = self._look_at(own.copy)
        return layout != own.layout or not all(map(_is_same, contents, own.contents))

    def _changes(self) -> Iterator[tuple[_Target, Any, Any]]:
        """Each is a container, what to remove from it, and what to put there."""
        for original, copy, layout, contents in filter(self._is_changed, self._copies):
            if isinstance(copy, dict):
                before = dict(zip(layout, contents, strict=True))
                put = {k: v for k, v in copy.items() if k not in before or v is not before[k]}
                yield _Target(original), _Target(before.keys() - copy.keys()), put
            elif isinstance(copy, list):
                pairs = enumerate(zip(copy, contents, strict=False))
                same = next((i for i, (a, b) in pairs if a is not b), min(len(copy), layout))
                yield _Target(original), slice(same, layout), copy[same:]
            else:
                raise TypeError(
                    f"the accelerated function changed a {type(copy).__name__} among its "
                    "arguments, and only a change to a list or a dict can be kept. Return a new "
                    "one instead"
                )


def apply(changes: list[tuple[_Target, Any, Any]]) -> None:
    """Only what the call changed is written, so what other threads did meanwhile stays."""
    for target, removed, put in changes:
        if isinstance(removed, slice):
            target.container[removed] = put
            continue
        for key in removed.container:
            target.container.pop(key, None)
        target.container.update(put)


def _is_same(a: Any, b: Any) -> bool:
    """A node may make its numbers afresh whenever it is flattened."""
    return a is b or (type(a) is type(b) and isinstance(a, int | float | str) and a == b)


def _holds_a_tracer(value: Any, depth: int = 3) -> bool:
    """In its own attributes or closure. One that lies deeper raises JAX's error when it is used."""
    if isinstance(value, type | types.ModuleType):
        return False
    is_function = isinstance(value, types.FunctionType)
    for part in (value.__closure__ or ()) if is_function else gc.get_referents(value):
        is_container = isinstance(part, dict | list | tuple | types.CellType)
        if trees.is_tracer(part) or (is_container and depth and _holds_a_tracer(part, depth - 1)):
            return True
    return False
