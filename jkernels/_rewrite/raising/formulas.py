"""The values that follow from an array x, as polynomials in x, its moments and other arrays.

Libraries write a normalisation in many ways, which are all one polynomial. Only operations that
keep the row-major order of the elements are followed. So where a symbol's elements lie in a value
is told by a *mask*: the runs of that order along which it varies, or is repeated.
"""

import collections
import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jkernels._rewrite import constants, moves
from jkernels._rewrite.graph import Graph, Node, Value

Mask = tuple[tuple[int, bool], ...]  # each run's length, and whether the symbol varies along it
Terms = dict[frozenset, float]  # a coefficient for each set of symbols with their powers

X, MEAN, MEAN_SQUARE, FACTOR = "x", "mean", "mean square", "1 / sqrt(variance + epsilon)"

_MAX_TERMS = 6


class Formula(NamedTuple):
    terms: Terms
    masks: dict[Hashable, Mask]


def mask(runs: Iterable[tuple[int, bool]]) -> Mask:
    groups = itertools.groupby((run for run in runs if run[0] > 1), lambda run: run[1])
    return tuple((math.prod(length for length, _ in own), varies) for varies, own in groups)


def term(*symbols: Hashable) -> frozenset:
    return frozenset(collections.Counter(symbols).items())


def keeps_numbers(node: Node) -> bool:
    """Whether its result has the same numbers in the same order."""
    if node.name not in ("copy", "convert_element_type"):
        return moves.is_reshape(node)
    before, after = node.inputs[0].aval.dtype, node.outputs[0].aval.dtype
    return before == after or (before in (jnp.bfloat16, jnp.float16) and after == jnp.float32)


class Formulas:
    def __init__(self, graph: Graph, x: Value) -> None:
        self.graph, self.known = graph, {x: _symbol(X, x.aval.size)}
        self.groups: Mask | None = None  # of the moments, in x
        self.epsilon: float | None = None
        self.is_centred = True  # whether FACTOR is of the variance, and not of the mean square
        self._later: dict[Value, Formula] = {}  # of sums that are found in two stages

    def follow(self, node: Node) -> Formula | None:
        """That of a node's result, which is then known."""
        is_plain = len(node.outputs) == 1 and moves.is_plain_float(node.outputs[0].aval)
        found = self._applied(node, node.outputs[0]) if is_plain else None
        if not found or len(found.terms) > _MAX_TERMS:
            return None
        self.known[node.outputs[0]] = found
        return found

    def _applied(self, node: Node, result: Value) -> Formula | None:
        name, first = node.name, node.inputs[0]
        if result in self._later:
            return self._later[result]
        if keeps_numbers(node):
            return self._of(first)
        axes = node.params.get("broadcast_dimensions", ())
        if name == "broadcast_in_dim" and sorted(axes) == [*axes]:
            sizes = dict(zip(axes, first.shape, strict=True))
            padded = [sizes.get(axis, 1) for axis in range(result.aval.ndim)]
            return _broadcast(self._of(first), padded, result.shape)
        if name == "reduce_sum":
            return self._sum(node)
        if name == "select_n" and (case := constants.number(first)) is not None:
            return self._of(node.inputs[1 + int(case)])  # `jnp.var` checks its divisor so.
        return self._arithmetic(node, result.aval) if name in _ARITHMETIC else None

    def _arithmetic(self, node: Node, result: Any) -> Formula | None:
        name, given, masks = node.name, [], dict[Hashable, Mask]()
        for value in node.inputs:
            own = _broadcast(self._of(value), value.shape or (1,) * result.ndim, result.shape)
            if not own or any(masks.setdefault(*pair) != pair[1] for pair in own.masks.items()):
                return None
            given.append(own.terms)
        if name in ("sqrt", "rsqrt"):
            masks[FACTOR] = masks.get(MEAN_SQUARE, ())
            is_aligned = masks[FACTOR] == masks.get(MEAN, masks[FACTOR])
            terms = self._root(given[0], 1 if name == "rsqrt" else -1) if is_aligned else None
        elif name == "integer_pow" and node.params["y"] != 2:
            return None
        else:
            terms = _ARITHMETIC[name](*given)
        return _formula(terms, masks) if terms else None

    def _root(self, terms: Terms, power: int) -> Terms | None:
        rest, epsilon = {own: c for own, c in terms.items() if own}, terms.get(term(), 0)
        if epsilon <= 0 or not (is_variance(rest) or are_equal(rest, {term(MEAN_SQUARE): 1})):
            return None
        if self.epsilon and (self.epsilon, self.is_centred) != (epsilon, is_variance(rest)):
            return None
        self.epsilon, self.is_centred = epsilon, is_variance(rest)
        return {frozenset([(FACTOR, power)]): 1}

    def _sum(self, node: Node) -> Formula | None:
        """Under `vmap`, a mean over the pixels may be followed by one over the batch."""
        (summed,), (result,), axes = node.inputs, node.outputs, node.params["axes"]
        later, divisor = self.graph.sole_reader(result), 1.0
        if later and later.name == "div" and (number := constants.number(later.inputs[1])):
            later, divisor = self.graph.sole_reader(later.outputs[0]), number
        is_sum = later and later.name in ("reduce_sum", "psum") and len(later.inputs) == 1
        if not is_sum or not all(isinstance(own, int | np.integer) for own in later.params["axes"]):
            return self._summed(self._of(summed), summed.shape, axes)
        kept = [axis for axis in range(summed.aval.ndim) if axis not in axes]
        axes = *axes, *(kept[axis] for axis in later.params["axes"])
        if not (whole := self._summed(self._of(summed), summed.shape, axes)):
            return None
        self._later[later.outputs[0]] = whole._replace(terms=_scaled(whole.terms, 1 / divisor))
        return _symbol(result, result.aval.size)

    def _summed(
        self, formula: Formula, shape: Sequence[int], axes: Sequence[int]
    ) -> Formula | None:
        """The moments that it holds must be those of the same groups."""
        groups = mask((size, axis not in axes) for axis, size in enumerate(shape))
        count, masks = math.prod(shape[axis] for axis in axes), dict(formula.masks)
        is_whole = masks.pop(X, None) == mask([(math.prod(shape), True)])
        if not is_whole or self.groups not in (None, groups):
            return None
        if masks.keys() - {MEAN} or masks.get(MEAN, groups) != groups:
            return None
        self.groups, terms = groups, Terms()
        for own, coefficient in formula.terms.items():
            if (power := dict(own).get(X, 0)) > 2:
                return None
            moment = term(*([], [MEAN], [MEAN_SQUARE])[power])
            terms = _plus(terms, _times({own - {(X, power)}: coefficient * count}, {moment: 1}))
        whole = mask([(math.prod(shape) // count, True)])
        return _formula(terms, {MEAN: whole, MEAN_SQUARE: whole})

    def _of(self, value: Value) -> Formula:
        """An array that does not follow from x is its own symbol."""
        if (number := constants.number(value)) is not None:
            return Formula({term(): number} if number else {}, {})
        if self._is_repeated(value) and (found := self.follow(value.made_by("broadcast_in_dim"))):
            return found
        return self.known.get(value) or _symbol(value, value.aval.size)

    def _is_repeated(self, value: Value) -> bool:
        """Whether it is a smaller array broadcast, as Equinox's parameters are."""
        if not (node := value.made_by("broadcast_in_dim")) or value in self.known:
            return False
        return node.inputs[0].aval.size < value.aval.size or self._is_repeated(node.inputs[0])


def are_equal(a: Terms, b: Terms) -> bool:
    return a.keys() == b.keys() and all(math.isclose(a[own], b[own], rel_tol=2e-7) for own in a)


def is_variance(terms: Terms) -> bool:
    return are_equal(terms, {term(MEAN_SQUARE): 1, term(MEAN, MEAN): -1})


def _symbol(symbol: Hashable, size: int) -> Formula:
    return Formula({term(symbol): 1}, {symbol: mask([(size, True)])})


def _formula(terms: Terms, masks: dict[Hashable, Mask]) -> Formula:
    return Formula(terms, {symbol: masks[symbol] for own in terms for symbol, _ in own})


def _scaled(terms: Terms, factor: float) -> Terms:
    return {own: coefficient * factor for own, coefficient in terms.items()}


def _plus(a: Terms, b: Terms) -> Terms:
    return {own: total for own in a | b if (total := a.get(own, 0) + b.get(own, 0))}


def _times(a: Terms, b: Terms) -> Terms:
    found: Terms = {}
    for (left, p), (right, q) in itertools.product(a.items(), b.items()):
        powers = _plus(dict(left), dict(right))
        found = _plus(found, {frozenset(powers.items()): p * q})
    return found


def _divided(a: Terms, b: Terms) -> Terms | None:
    if len(b) != 1 or any(symbol != FACTOR for own in b for symbol, _ in own):
        return None
    return _times(a, {frozenset((s, -power) for s, power in own): 1 / c for own, c in b.items()})


def _maximum(a: Terms, b: Terms) -> Terms | None:
    """A variance is kept from rounding to below 0."""
    return (a or b) if not (a and b) and is_variance(a or b) else None


_ARITHMETIC: dict[str, Any] = {
    "add": _plus,
    "sub": lambda a, b: _plus(a, _scaled(b, -1)),
    "neg": lambda a: _scaled(a, -1),
    "mul": _times,
    "div": _divided,
    "max": _maximum,
    **dict.fromkeys(("square", "integer_pow"), lambda a: _times(a, a)),
    **dict.fromkeys(("sqrt", "rsqrt")),
}


def _broadcast(formula: Formula, shape: Sequence[int], wanted: Sequence[int]) -> Formula | None:
    masks = {}
    for symbol, own in formula.masks.items():
        left, runs = list(own), []
        for size, new in zip(shape, wanted, strict=True):
            runs.append((new // size, False))
            while size > 1:
                length, varies = left.pop(0)
                if size % length and length % size:
                    return None
                runs.append((part := min(size, length), varies))
                left[:0], size = [(length // part, varies)] * (length > part), size // part
        masks[symbol] = mask(runs)
    return Formula(formula.terms, masks)
