"""Reads a batch, layer, group, instance or RMS normalisation, however its formula is arranged."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jkernels._core import Arrays, primitive
from jkernels._ops.norm import Norm
from jkernels._rewrite import moves
from jkernels._rewrite.fusing import outputs
from jkernels._rewrite.graph import Graph, Node, Value
from jkernels._rewrite.layer import Layer, Order
from jkernels._rewrite.raising import formulas
from jkernels._rewrite.raising.formulas import FACTOR, MEAN, Formula, Formulas, Mask, X, term

_MAX_NODES = 64


class _Reading(NamedTuple):
    op: Norm
    groups: int
    order: Order  # of the result's axes, in the op's


def read(graph: Graph, node: Node) -> Layer | None:
    """The one whose mean, or mean square, is found by this sum."""
    sources = list(node.inputs)  # x may have been reshaped, widened or squared for its statistics.
    if not graph.target.takes_networks or not moves.is_plain_float(sources[0].aval):
        return None
    while (made := sources[0].producer) and (_is_square(made) or formulas.keeps_numbers(made)):
        sources.insert(0, made.inputs[0])
    # The last to be found has the most of the scale and the bias.
    layer = next((found[-1] for x in sources if (found := [*_layers(graph, x)])), None)
    if not layer or (best := graph.target.best(layer.problem(graph))).backend == "xla":
        return None
    kernel = best.configuration.kernel
    if (
        longer := outputs.extended(graph, layer, kernel.fused_steps)
    ).result.aval.dtype == layer.dtype:
        return longer
    wide = layer.result.aval.dtype  # It never rounds to x's type, so x is widened.
    layer = layer._replace(like=layer.like.update(dtype=wide), dtype=wide)
    return outputs.extended(graph, layer, kernel.fused_steps)


def _run(layer: Layer, arrays: Arrays) -> list[jax.Array]:
    op, x, statistics = layer.op, arrays["x"], []
    if not _is_by_row(op, op.groups("x", x.shape)):
        moments = arrays["moments"] = primitive.bind(op.moments, ("moments",), x=x)["moments"]
        statistics = [moments[:, i].reshape(t.shape).astype(t.dtype) for i, t in layer.statistics]
    return [primitive.bind(op, ("y",), **arrays | {"x": x.astype(layer.dtype)})["y"], *statistics]


def _is_square(node: Node) -> bool:
    is_product = node.name == "mul" and node.inputs[0] is node.inputs[1]
    return is_product or node.name in ("square", "integer_pow")


def _is_by_row(op: Norm, groups: int) -> bool:
    return op.pixels == op.width == groups == 1


def _layers(graph: Graph, x: Value) -> Iterator[Layer]:
    known, taken, pending = Formulas(graph, x), list[Node](), set(graph.readers(x))
    while pending and len(taken) < _MAX_NODES:
        pending.remove(node := min(pending, key=lambda own: own.place))
        if node in taken or not (formula := known.follow(node)):
            continue
        taken.append(node)
        pending.update(graph.readers(node.outputs[0]))
        if known.epsilon and (layer := _layer(graph, known, formula, x, taken)):
            yield layer


def _layer(graph: Graph, known: Formulas, formula: Formula, x: Value, taken: list) -> Layer | None:
    result = taken[-1].outputs[0]
    if result.aval.weak_type or result.aval.size != x.aval.size:
        return None
    if (parameters := _parameters(known, formula, result.aval.size)) is None:
        return None
    masks = {formula.masks[value] for value in parameters.values()}
    if not (reading := _reading(known, result.shape, masks)):
        return None
    (op, groups, order), statistics = reading, _statistics(graph, known, taken)
    if statistics is None or (statistics and _is_by_row(op, groups)):
        return None

    image = op.own_shape("x", groups)
    shape = x.aval.size // math.prod(image), *image
    like = moves.reshaped_type(x.aval, shape)
    is_moved = not moves.is_in_order(result.shape, order)
    transposing = [(jnp.reshape, result.shape), (jnp.transpose, order)] if is_moved else []
    operands: list[Any] = [("x", (*transposing, (jnp.reshape, shape)))]
    for kind in parameters:
        op = op.replace(epilogue=op.epilogue.then(kind))
        operands.append((kind, ((jnp.ravel,), (jnp.broadcast_to, op.own_shape(kind, groups)))))
    inputs = x, *parameters.values()
    return Layer(op, like, (*operands,), inputs, result, order, x.aval.dtype, _run, statistics)


def _parameters(known: Formulas, formula: Formula, size: int) -> dict[str, Any] | None:
    """If the formula is (x - mean) * factor * scale + bias: those of the last two that it has."""
    masks = dict(formula.masks)
    if masks.pop(X, None) != formulas.mask([(size, True)]):
        return None
    if not masks.pop(FACTOR, None) == masks.pop(MEAN, known.groups) == known.groups:
        return None
    biases = [symbol for symbol in masks if term(symbol) in formula.terms]
    scales = [symbol for symbol in masks if symbol not in biases]
    wanted = {term(X, FACTOR, *scales): 1.0} | {term(bias): 1 for bias in biases}
    wanted |= {term(MEAN, FACTOR, *scales): -1.0} if known.is_centred else {}
    if max(len(scales), len(biases)) > 1 or not formulas.are_equal(formula.terms, wanted):
        return None
    if not all(isinstance(symbol, Value) for symbol in masks):
        return None
    return {kind: own[0] for kind, own in (("scale", scales), ("bias", biases)) if own}


def _reading(known: Formulas, shape: tuple[int, ...], of_parameters: set[Mask]) -> _Reading | None:
    """With no parameters several axes could be the channels. An image's are the one with groups."""
    axes = dict.fromkeys([len(shape) - 1, min(len(shape) - 1, 1), 0])
    found = [own for axis in axes if (own := _along(known, shape, axis, of_parameters))]
    return max(found, key=lambda own: len(shape) > 3 and own.groups > 1, default=None)


def _along(known: Formulas, shape: tuple, axis: int, of_parameters: set[Mask]) -> _Reading | None:
    """If its channels can lie along this axis."""
    runs, order = known.groups or (), tuple(range(len(shape)))
    outer, channels, width = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    if of_parameters - {formulas.mask([(outer, False), (channels, True), (width, False)])}:
        return None
    options: Any = {"epsilon": known.epsilon, "is_centred": known.is_centred, "checks_nan": True}
    if runs == formulas.mask([(outer, True), (channels, False), (width, True)]):  # of each pixel
        return _Reading(Norm(1, channels, **options), 1, (*order[:axis], *order[axis + 1 :], axis))
    last_run = runs[-1][0] if runs and not runs[-1][1] else 1
    per_group = min(last_run // width, channels)
    if not per_group or channels % per_group:
        return None
    groups = channels // per_group
    batch = max(math.prod(length for length, varies in runs if varies) // groups, 1)
    pixels = outer // batch
    own = [(batch, True), (pixels, False), (groups, True), (per_group * width, False)]
    op = Norm(pixels, per_group, width, **options)
    return _Reading(op, groups, order) if formulas.mask(own) == runs else None


def _statistics(graph: Graph, known: Formulas, taken: list[Node]) -> tuple | None:
    """The values on the way to the last that others read too; None unless they are moments."""
    inside, found = {taken[-1]}, []
    for node in reversed(taken[:-1]):
        readers = set(graph.readers(value := node.outputs[0]))
        if readers.isdisjoint(inside):
            continue
        if not readers <= inside:
            if (row := _row(known, value)) is None:
                return None
            found.append((row, value))
        inside.add(node)
    return tuple(found)


def _row(known: Formulas, value: Value) -> int | None:
    """0 for the mean and 1 for the variance, if it has just one number for each group."""
    terms, masks = known.known[value]
    if not known.is_centred or value.aval.weak_type:
        return None
    if {*masks.values()} != {formulas.mask([(value.aval.size, True)])}:
        return None
    if formulas.is_variance(terms):
        return 1
    return 0 if formulas.are_equal(terms, {term(MEAN): 1}) else None
