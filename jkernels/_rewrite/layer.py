"""A layer: an op that can take the place of some of a graph's nodes."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from jkernels._core import Arrays, Names, primitive
from jkernels._core.op import Problem
from jkernels._rewrite import constants
from jkernels._rewrite.graph import Graph, Node, Value

Order = tuple[int, ...]
Move = tuple[Any, ...]  # a function of an array, and then its other arguments


def _bound(layer: "Layer", arrays: Arrays) -> list[Array]:
    return [primitive.bind(layer.op, ("y",), **arrays)["y"]]


class Layer(NamedTuple):
    op: Any
    like: Any  # the type of its first operand, as the op takes it
    operands: tuple[
        tuple[str, tuple[Move, ...]], ...
    ]  # each with the moves that make it of an input
    inputs: tuple[Value, ...]
    result: Any
    order: Order  # of the result's axes, in the op's result
    dtype: Any  # that the op's result is rounded to
    run: Callable[["Layer", Arrays], list[Array]] = _bound  # gives the result and the statistics
    statistics: tuple[tuple[int, Any], ...] = ()  # other values, by their rows in the "moments"

    @property
    def outputs(self) -> list[Value]:
        return [self.result, *(value for _, value in self.statistics)]

    @property
    def y_shape(self) -> tuple[int, ...]:
        return self.op.shape("y", self.operands[0][0], self.like.shape)

    @property
    def static(self) -> "Layer":
        """With types in place of its values, so that layers which are alike are traced once."""
        statistics = tuple((row, value.aval) for row, value in self.statistics)
        return self._replace(inputs=(), result=self.result.aval, statistics=statistics)

    def problem(self, graph: Graph) -> Problem:
        """That of the forward pass, whichever pass the layer is."""
        target, names = graph.target, [name for name, _ in self.operands]
        may_prepare = target.is_staged and target.takes_networks and "w" in names
        is_constant = may_prepare and constants.is_known(self.inputs[names.index("w")])
        problem = target.problem(self.op, names[0], self.like)
        return problem.replace(has_constant_weights=is_constant)

    def install(self, graph: Graph) -> None:
        found = graph.splice(self.result.producer, apply, self.static, *self.inputs)
        graph.replace(self.outputs, found)


def of_op(node: Node) -> Layer | None:
    """The layer that a call to an op is, if it has only a y."""
    if not node.op or node.params["results"] != ("y",) or "x" not in node.operands:
        return None
    (y,), operands = node.outputs, tuple((name, ()) for name in node.operands)
    order = tuple(range(y.aval.ndim))
    return Layer(node.op, node.inputs[0].aval, operands, (*node.inputs,), y, order, y.aval.dtype)


def moved(array: Array, moves: tuple[Move, ...]) -> Array:
    for function, *more in moves:
        array = function(array, *more)
    return array


def apply(layer: Layer, *inputs: Array) -> list[Array]:
    """The outputs of a static layer."""
    pairs = zip(layer.operands, inputs, strict=True)
    arrays = {name: moved(array, moves) for (name, moves), array in pairs}
    y, *statistics = layer.run(layer, arrays)
    wanted, sharding = layer.result, layer.result.sharding
    is_explicit = bool(sharding.mesh.explicit_axes)
    shape = tuple(wanted.shape[axis] for axis in layer.order)
    if y.shape != shape:
        spec = jax.P(*(sharding.spec[axis] for axis in layer.order))
        y = lax.reshape(y, shape, out_sharding=sharding.update(spec=spec) if is_explicit else None)
    y = y.astype(layer.dtype).transpose(np.argsort(layer.order).tolist())
    is_placed = not is_explicit or jax.typeof(y).sharding == sharding
    return [y if is_placed else jax.reshard(y, sharding), *statistics]


def bind(
    graph: Graph, like: Node, op: Any, results: Names, operands: Mapping[str, Value]
) -> list[Value]:
    """Adds a call to an op."""
    return graph.splice(like, call, op, (*operands,), results, *operands.values())


def call(op: Any, names: Names, results: Names, *arrays: Array) -> list[Array]:
    return [*primitive.bind(op, results, **dict(zip(names, arrays, strict=True))).values()]
