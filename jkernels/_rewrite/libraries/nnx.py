"""Moves the Flax NNX objects among a call's arguments in and out of its trace, as `nnx.jit` does.

Unlike `nnx.jit`, it writes only what has changed. So threads can share a model that none changes.
"""

import contextlib
import sys
from typing import Any, NamedTuple

import jax

from jkernels._rewrite import trees


def is_node(value: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return bool(nnx and not trees.is_tracer(value) and nnx.graphlib.is_graph_node(value))


def as_pytree(tree: Any) -> Any:
    """Flattening an NNX object as it is would part the layers that it shares."""
    nnx = sys.modules.get("flax.nnx")
    return nnx.to_tree(tree) if nnx else tree


def from_pytree(tree: Any) -> Any:
    nnx = sys.modules.get("flax.nnx")
    return nnx.from_tree(tree) if nnx else tree


class Changes(NamedTuple):
    values: dict[int, Any]  # the new ones, by their places among the leaves
    graph: tuple[Any, list[Any]] | None  # all of it instead, if more than variables changed
    results: tuple[Any, list[Any]]


class Graphs(contextlib.ExitStack):
    """Enter it outside the trace. `copies` and `changes` belong inside, and `apply` after."""

    def __init__(self, given: Any) -> None:
        super().__init__()
        self._nnx: Any = sys.modules.get("flax.nnx")
        self._given = trees.extracted(given, is_node)[0] if self._nnx else []

    def __enter__(self) -> "Graphs":
        if self._nnx:
            self._context = self.enter_context(self._nnx.update_context(self))
            with self._nnx.split_context(self) as context:
                self._graphdef, self._leaves = context.flatten(self._given, with_paths=False)
        return self

    def copies(self) -> dict[int, Any]:
        """By the ids of the originals."""
        if not self._nnx:
            return {}
        with self._nnx.merge_context(self, True) as context:
            self._copies = context.unflatten(self._graphdef, self._leaves)
        return dict(zip(map(id, self._given), self._copies, strict=True))

    def changes(self, results: list[Any]) -> Changes | None:
        """`results` are the objects that the call returns, which may be among those given."""
        if not self._nnx:
            return None
        with self._nnx.split_context(self) as context:
            graph = context.flatten(vars(self).pop("_copies"), with_paths=False)
            returned = context.flatten(results, with_paths=False)
        graphdef, leaves = graph
        if graphdef != self._graphdef.with_same_outer_index():
            return Changes({}, graph, returned)
        pairs = enumerate(zip(leaves, self._leaves, strict=True))
        values = {i: new for i, (new, old) in pairs if not _is_kept(new, old)}
        holders = self._holders() if values else []
        if all(isinstance(holders[i], self._nnx.Variable) for i in values):
            return Changes(values, None, returned)
        return Changes({}, graph, returned)

    def apply(self, changes: Changes | None) -> list[Any]:
        """Returns the objects that the call returned."""
        if not changes:
            return []
        holders = self._holders() if changes.values else []
        for place, value in changes.values.items():
            holders[place].set_raw_value(value)
        if changes.graph:
            self._nnx.to_tree(self._given)  # It refuses another trace's, before any is emptied.
        with self._nnx.merge_context(self, False) as context:
            if changes.graph:
                context.unflatten(*changes.graph)
            else:
                context.index_ref.update(self._context.outer_index_outer_ref)
            return context.unflatten(*changes.results)

    def _holders(self) -> list[Any]:
        """For each leaf, its variable, or itself if it is a bare array."""
        return self._nnx.flatten(self._given, graph=True)[1].leaves


def _is_kept(new: Any, old: Any) -> bool:
    """What is written to a reference needs no carrying out."""
    return new is old or isinstance(old, jax.Ref)
