"""Which equations of a jaxpr read each variable, and which one writes it."""

import collections
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Var


class Uses:
    def __init__(self, jaxpr: Jaxpr) -> None:
        self.eqns = jaxpr.eqns
        self.writer = {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}
        self.readers: dict[Any, set[int]] = collections.defaultdict(set)
        # The jaxpr's results count as one more equation.
        for index, atoms in enumerate([*(eqn.invars for eqn in jaxpr.eqns), jaxpr.outvars]):
            for atom in atoms:
                if isinstance(atom, Var):
                    self.readers[atom].add(index)

    def at(self, index: int) -> JaxprEqn | None:
        return self.eqns[index] if index < len(self.eqns) else None
