"""Raises a layer, group or instance normalisation, however its formula is arranged."""

from collections.abc import Container
from typing import Any, NamedTuple

from jax.extend.core import Var

from jkernels._core import Epilogue
from jkernels._ops.norm import Norm
from jkernels._rewrite import formulas, spellings
from jkernels._rewrite.formulas import FACTOR, MEAN, Formula, Formulas, X, term
from jkernels._rewrite.fusion import Operand, Tail
from jkernels._rewrite.graph import Graph
from jkernels._rewrite.layer import Layer

_MAX_EQUATIONS = 48


class Found(NamedTuple):
    layer: Layer
    x: Any
    tail: Tail
    earlier: tuple[int, ...]  # the equations before the tail's


def starting_at(graph: Graph, index: int, claimed: Container[int]) -> Found | None:
    """The one whose mean is found by this equation, if nothing else reads its statistics."""
    eqn = graph.eqns[index]
    if eqn.primitive.name != "reduce_sum" or not isinstance(x := eqn.invars[0], Var):
        return None
    summed: Any = x.aval
    if (
        not summed.ndim
        or not spellings.is_plain(summed)
        or (summed.ndim > 1 and 0 in eqn.params["axes"])
    ):
        return None  # A batch normalisation sums over the first axis.
    sources = [x]  # x may have been reshaped or widened for its statistics alone.
    while (writer := graph.writer(sources[0])) and formulas.keeps_order(writer):
        if not isinstance(writer.invars[0], Var) or graph.written_at[sources[0]] in claimed:
            break
        sources.insert(0, writer.invars[0])
    return next(filter(None, (_of(graph, x, summed.shape[-1], claimed) for x in sources)), None)


def _of(graph: Graph, x: Any, last_axis: int, claimed: Container[int]) -> Found | None:
    known, taken, pending = Formulas(graph, x), list[int](), set(graph.readers[x])
    while pending and len(taken) < _MAX_EQUATIONS:
        pending.remove(place := min(pending))
        if place in claimed or not (own := graph.at(place)) or not (formula := known.follow(own)):
            continue
        taken.append(place)
        pending |= graph.readers[own.outvars[0]]
        if known.epsilon and (found := _found(graph, known, formula, x, taken, last_axis)):
            return found
    return None


def _found(
    graph: Graph, known: Formulas, formula: Formula, x: Any, taken: list[int], last_axis: int
) -> Found | None:
    """If the formula is (x - mean) * factor * scale + bias, where the last two are optional."""
    result: Any = graph.eqns[taken[-1]].outvars[0].aval
    runs, masks = [*(known.groups or ())], dict(formula.masks)
    runs = runs[1:] if runs and runs[0][1] else runs  # the batch
    if result.size != x.aval.size or result.weak_type or not 1 <= len(runs) <= 3:
        return None
    pixels, groups, per_group = (*(length for length, _ in runs), 1, 1)[:3]
    if groups == 1:
        pixels, per_group = pixels // last_axis, last_axis
    channels = groups * per_group
    if not pixels or result.shape[-1] != channels:
        return None
    if masks.pop(X, None) != formulas.mask([(result.size, True)]):
        return None
    if not masks.pop(MEAN, None) == masks.pop(FACTOR, None) == known.groups:
        return None
    by_channel = formulas.mask([(result.size // channels, False), (channels, True)])
    if not all(isinstance(symbol, Var) and own == by_channel for symbol, own in masks.items()):
        return None

    biases = [symbol for symbol in masks if term(symbol) in formula.terms]
    scales = [symbol for symbol in masks if symbol not in biases]
    wanted = {term(X, FACTOR, *scales): 1.0, term(MEAN, FACTOR, *scales): -1.0}
    if max(len(scales), len(biases)) > 1 or not formulas.are_equal(
        formula.terms, wanted | {term(b): 1 for b in biases}
    ):
        return None
    earlier = set(taken[-1:])
    for index in reversed(taken[:-1]):
        readers = graph.readers[graph.eqns[index].outvars[0]]
        if readers & earlier and not readers <= earlier:
            return None
        earlier |= {index} if readers & earlier else set()

    epilogue, operands = Epilogue(), []
    for kind, arithmetic, atoms in (("scale", "mul", scales), ("bias", "add", biases)):
        for atom in atoms:
            epilogue = epilogue.then(kind)
            operands.append(Operand(kind, arithmetic, atom))
    is_spent = pixels > 1 and x in graph.written_at and graph.readers[x] <= earlier
    op = Norm(
        pixels,
        per_group,
        known.epsilon or 0,
        x.aval.shape * is_spent,
        epilogue=epilogue,
        checks_nan=True,
    )
    tail = Tail(graph, (taken[-1],), result.ndim - 1, epilogue, tuple(operands), x.aval.dtype)
    layer = Layer(op, ("x", "y"), result.ndim - 1, groups, reshapes=True)
    return Found(layer, x, tail, tuple(earlier - {taken[-1]}))
