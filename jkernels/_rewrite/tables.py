"""Works out the indices and the weights that a program computes from constants, as resizing does.

XLA does it here too. With NumPy's rounding, an index on the edge of a pixel could differ.
"""

import collections
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from jkernels._rewrite import constants, nested
from jkernels._rewrite.graph import Graph, Node, Value

_MAX_NODES, _MAX_ELEMENTS, _MAX_KEPT = 200, 2**22, 64
_KEPT = collections.OrderedDict[Any, np.ndarray]()


def of(graph: Graph, value: Value, is_formula: bool = False) -> np.ndarray | None:
    """None unless it follows from constants. A formula has no array among those."""
    if not (found := _sources(value)) or value.aval.size > _MAX_ELEMENTS:
        return None
    nodes, leaves = found
    if is_formula and (leaves or not any(node.name == "iota" for node in nodes)):
        return None
    arrays = [np.asarray(leaf.known, leaf.aval.dtype) for leaf in leaves]
    program = graph.part(graph.between(leaves, [value]), leaves, value)
    key = str(program), *(array.tobytes() for array in arrays)
    if key not in _KEPT:
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            run = jax.jit(lambda *own: jax.core.eval_jaxpr(program, [], *own))
            _KEPT[key] = np.asarray(run.lower(*arrays).compile()(*arrays)[0])
    if len(_KEPT) > _MAX_KEPT:
        _KEPT.popitem(last=False)
    return _KEPT[key]


def _sources(value: Value) -> tuple[set[Node], list[Value]] | None:
    """The nodes that make it, and the arrays that those read."""
    pending, nodes, leaves = [value], set[Node](), dict[Value, None]()
    while pending:
        own = pending.pop()
        if not (node := own.producer):
            if not constants.is_concrete(own):
                return None
            leaves |= {} if isinstance(own.atom, Literal) else {own: None}
        elif node not in nodes:
            is_plain = not node.eqn.effects and node.name not in nested.LAYERS
            if not is_plain or not own.aval.sharding.mesh.empty or len(nodes) == _MAX_NODES:
                return None
            nodes.add(node)
            pending += node.inputs
    return nodes, [*leaves]
