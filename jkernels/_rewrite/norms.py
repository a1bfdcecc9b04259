"""Raises a batch, layer, group, instance or RMS normalisation, however its formula is arranged."""

import functools
import math
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, Var

from jkernels._core import Epilogue, primitive
from jkernels._ops.norm import Moments, Norm
from jkernels._rewrite import formulas, replacement, spellings
from jkernels._rewrite.formulas import FACTOR, MEAN, Formula, Formulas, Mask, X, term
from jkernels._rewrite.fusion import Operand, Tail
from jkernels._rewrite.graph import Graph
from jkernels._rewrite.layer import Layer

_MAX_EQUATIONS = 64


class Found(NamedTuple):
    layer: Layer
    x: Any
    tail: Tail
    earlier: tuple[int, ...]  # the equations before the tail's; first the first to read x
    statistics: dict[Any, int]  # what else is read among them: 0 for the mean, 1 for the variance

    def moments(self) -> JaxprEqn | None:
        """What finds its `statistics`, and last the op's "moments", if it needs those."""
        op, groups = self.layer.op, self.layer.groups
        if _is_by_row(op, groups):
            return None
        wanted = tuple((row, var.aval) for var, row in self.statistics.items())
        function = functools.partial(jkernels_moments, op.moments, groups, wanted)
        first = self.tail.graph.eqns[self.earlier[0]]
        return replacement.equation(function, [self.x], first, [*self.statistics])


@functools.partial(jax.jit, static_argnums=range(3))
def jkernels_moments(op: Moments, groups: int, wanted: tuple, x: jax.Array) -> list[jax.Array]:
    moments = primitive.bind(op, ("moments",), x=x.reshape(-1, *op.own_shape("x", groups)))[
        "moments"
    ]
    return [*(moments[:, row].reshape(t.shape).astype(t.dtype) for row, t in wanted), moments]


def starting_at(graph: Graph, index: int, claimed: Container[int]) -> Found | None:
    """The one whose mean, or mean square, is found by this equation."""
    eqn = graph.eqns[index]
    if eqn.primitive.name != "reduce_sum" or not isinstance(x := eqn.invars[0], Var):
        return None
    if not eqn.params["axes"] or not spellings.is_plain(x.aval):
        return None
    sources = [x]  # x may have been reshaped, widened or squared for its statistics alone.
    while (writer := graph.writer(sources[0])) and graph.written_at[sources[0]] not in claimed:
        is_square = writer.primitive.name in ("square", "integer_pow") or (
            writer.primitive.name == "mul" and writer.invars[0] is writer.invars[1]
        )
        if not isinstance(writer.invars[0], Var) or not (is_square or formulas.keeps_order(writer)):
            break
        sources.insert(0, writer.invars[0])
    # The last to be found has the most of the scale and the bias.
    return next((own[-1] for x in sources if (own := [*_of(graph, x, claimed)])), None)


def _is_by_row(op: Norm, groups: int) -> bool:
    return op.pixels == op.width == groups == 1


def _of(graph: Graph, x: Any, claimed: Container[int]) -> Iterator[Found]:
    known, taken, pending = Formulas(graph, x), list[int](), set(graph.readers[x])
    while pending and len(taken) < _MAX_EQUATIONS:
        pending.remove(place := min(pending))
        if place in claimed or not (own := graph.at(place)) or not (formula := known.follow(own)):
            continue
        taken.append(place)
        pending |= graph.readers[own.outvars[0]]
        if known.epsilon and (found := _found(graph, known, formula, x, taken)):
            yield found


def _found(
    graph: Graph, known: Formulas, formula: Formula, x: Any, taken: list[int]
) -> Found | None:
    """If the formula is (x - mean) * factor * scale + bias, where the last two are optional."""
    result: Any = graph.eqns[taken[-1]].outvars[0].aval
    masks = dict(formula.masks)
    if result.weak_type or masks.pop(X, None) != formulas.mask([(result.size, True)]):
        return None
    if not masks.pop(FACTOR, None) == masks.pop(MEAN, known.groups) == known.groups:
        return None
    biases = [symbol for symbol in masks if term(symbol) in formula.terms]
    scales = [symbol for symbol in masks if symbol not in biases]
    wanted = {term(X, FACTOR, *scales): 1.0} | {term(bias): 1 for bias in biases}
    wanted |= {term(MEAN, FACTOR, *scales): -1.0} if known.is_centred else {}
    if max(len(scales), len(biases)) > 1 or not formulas.are_equal(formula.terms, wanted):
        return None
    if not all(isinstance(symbol, Var) for symbol in masks) or result.size != x.aval.size:
        return None
    axes = dict.fromkeys([result.ndim - 1, min(result.ndim - 1, 1), 0])
    layers = (_layer(known, result.shape, axis, {*masks.values()}) for axis in axes)
    if not (layer := next(filter(None, layers), None)):
        return None

    earlier, statistics = set(taken[-1:]), {}
    for index in reversed(taken[:-1]):
        var = graph.eqns[index].outvars[0]
        if not graph.readers[var] & earlier:
            continue
        if not graph.readers[var] <= earlier:
            if (row := _statistic(known, var)) is None or _is_by_row(layer.op, layer.groups):
                return None
            statistics[var] = row
        earlier.add(index)
    if any(atom in statistics for atom in masks):
        return None
    before = sorted(earlier - {taken[-1]})
    for index in sorted(known.broadcasts, reverse=True):
        before += [index] * (graph.readers[graph.eqns[index].outvars[0]] <= {*earlier, *before})

    epilogue, operands = Epilogue(), []
    for kind, atoms in (("scale", scales), ("bias", biases)):
        for atom in atoms:
            epilogue = epilogue.then(kind)
            operands.append(Operand(kind, atom))
    is_spent = layer.op.pixels > 1 and x in graph.written_at and graph.readers[x] <= earlier
    op = layer.op.replace(made_in=x.aval.shape, spends_x=is_spent, epilogue=epilogue)
    tail = Tail(graph, (taken[-1],), layer.channel_axis, epilogue, tuple(operands), x.aval.dtype)
    return Found(layer._replace(op=op), x, tail, tuple(before), statistics)


def _layer(known: Formulas, shape: tuple, axis: int, of_parameters: set[Mask]) -> Layer | None:
    """If its channels can lie along this axis."""
    runs, channels, width = known.groups or (), shape[axis], math.prod(shape[axis + 1 :])
    by_channel = [(math.prod(shape[:axis]), False), (channels, True), (width, False)]
    per_group = min((runs[-1][0] if runs and not runs[-1][1] else 1) // width, channels)
    if not per_group or channels % per_group or of_parameters - {formulas.mask(by_channel)}:
        return None
    groups = channels // per_group
    batch = max(math.prod(length for length, varies in runs if varies) // groups, 1)
    pixels = math.prod(shape[:axis]) // batch
    own = [(batch, True), (pixels, False), (groups, True), (per_group * width, False)]
    if formulas.mask(own) != runs:
        return None
    options = {"epsilon": known.epsilon, "is_centred": known.is_centred, "checks_nan": True}
    op = Norm(pixels, per_group, width, **dict[str, Any](options))
    return Layer(op, ("x", "y"), axis, groups, reshapes=True)


def _statistic(known: Formulas, var: Any) -> int | None:
    """As in `Found.statistics`, if it has just one number for each group."""
    terms, masks = known.known[var]
    if not known.is_centred:
        return None
    if var.aval.weak_type or {*masks.values()} != {formulas.mask([(var.aval.size, True)])}:
        return None
    if formulas.is_variance(terms):
        return 1
    return 0 if formulas.are_equal(terms, {term(MEAN): 1}) else None
