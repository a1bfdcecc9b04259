"""Value numbering: atoms get the same number if the same operations make them from the same inputs.

A sum of cotangents is numbered by its terms, in whatever order they were added.
"""

import collections
import itertools
from collections.abc import Hashable, Iterable
from typing import Any, cast

import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jkernels._rewrite import nested


class Numbering:
    def __init__(self) -> None:
        self._of_key: dict[Hashable, int] = {}
        self._of_var: dict[Any, int] = {}
        self._terms: dict[int, tuple[int, ...]] = {}
        self._fresh = itertools.count()

    def __getitem__(self, atom: Any) -> int:
        if isinstance(atom, Literal):
            value = np.asarray(atom.val, cast(Any, atom.aval).dtype)
            return self._number((value.dtype, value.shape, value.tobytes()))
        if atom not in self._of_var:
            self._of_var[atom] = next(self._fresh)
        return self._of_var[atom]

    def __setitem__(self, var: Any, number: int) -> None:
        self._of_var[var] = number

    def terms(self, number: int) -> collections.Counter[int]:
        return collections.Counter(self._terms.get(number, [number]))

    def follow(self, eqns: Iterable[JaxprEqn]) -> None:
        for eqn in eqns:
            inputs = tuple(self[atom] for atom in eqn.invars)
            if eqn.primitive.name == "add_any":
                terms = tuple(sorted(t for own in inputs for t in self._terms.get(own, [own])))
                self[eqn.outvars[0]] = number = self._number(terms)
                self._terms[number] = terms
                continue
            key = eqn.primitive, _parameters(eqn), inputs
            for place, var in enumerate(eqn.outvars):
                self[var] = self._number((key, place))

    def _number(self, key: Hashable) -> int:
        return self._of_key.setdefault(key, next(self._fresh))


def _parameters(eqn: JaxprEqn) -> Hashable:
    if eqn.effects:
        return object()
    if body := nested.custom_jvp(eqn):
        return str(body)
    return tuple(
        (n, v if isinstance(v, Hashable) else object()) for n, v in sorted(eqn.params.items())
    )
