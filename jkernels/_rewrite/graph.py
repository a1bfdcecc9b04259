"""Stage 1, inline: a jaxpr's equations with those of its `jit` calls among them, and their uses.

A call in which nothing ends up replaced stays a call.
"""

import collections
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

_KEEPS_CONSTANTS = {
    "broadcast_in_dim",
    "reshape",
    "convert_element_type",
    "pvary",
    "pcast",
    "reshard",
}

Replacements = Mapping[int, JaxprEqn | None]  # by index; None removes the equation


class Graph:
    """`body(eqn)` is a closed jaxpr to put in an equation's place, or None."""

    def __init__(
        self, jaxpr: Jaxpr, body: Callable[[JaxprEqn], Any], consts: Sequence[Any] = ()
    ) -> None:
        self._jaxpr, self._body = jaxpr, body
        self.values: dict[Any, Any] = dict(zip(jaxpr.constvars, consts, strict=False))
        self.eqns: list[JaxprEqn] = []
        self._calls: list[tuple[JaxprEqn, range]] = []  # each equation, and those it became
        renamed: dict[Any, Any] = {}
        for eqn in jaxpr.eqns:
            eqn, first = _with_inputs(eqn, renamed), len(self.eqns)
            if inner := body(eqn):
                results = self._inline(eqn, inner)
                renamed |= zip(eqn.outvars, results, strict=True)
                eqn = eqn.replace(outvars=_definitions(results, self.eqns[first:]))
            else:
                self.eqns.append(eqn)
            self._calls.append((eqn, range(first, len(self.eqns))))
        self.results = [_renamed(atom, renamed) for atom in jaxpr.outvars]

        self.written_at = {var: i for i, eqn in enumerate(self.eqns) for var in eqn.outvars}
        # The jaxpr's results count as one more equation.
        self.readers: dict[Any, set[int]] = collections.defaultdict(set)
        for index, atoms in enumerate([*(eqn.invars for eqn in self.eqns), self.results]):
            for atom in atoms:
                if isinstance(atom, Var):
                    self.readers[atom].add(index)

    def at(self, index: int) -> JaxprEqn | None:
        return self.eqns[index] if index < len(self.eqns) else None

    def writer(self, atom: Any) -> JaxprEqn | None:
        is_written = isinstance(atom, Var) and atom in self.written_at
        return self.eqns[self.written_at[atom]] if is_written else None

    def sole_reader(self, var: Any) -> Any:
        return self.at(*readers) if len(readers := self.readers[var]) == 1 else None

    def without(self, hidden: set[int]) -> "Graph":
        """A view in which these equations read nothing."""
        view = copy.copy(self)
        view.readers = collections.defaultdict(
            set, {v: r - hidden for v, r in self.readers.items()}
        )
        return view

    def part(self, indices: Sequence[int], inputs: list[Any], result: Any) -> Jaxpr:
        """Some equations, which have no effects, as a program of their own."""
        eqns, names = [self.eqns[index] for index in indices], self._jaxpr.debug_info
        return Jaxpr([], inputs, [result], eqns, debug_info=names.with_unknown_names())

    def constant(self, atom: Any) -> float | None:
        """The one real number that fills it, if that is written in the program."""
        if isinstance(atom, Literal):
            is_number = np.shape(atom.val) == () and not np.iscomplexobj(atom.val)
            return float(atom.val) if is_number else None
        writer = self.writer(atom)
        if not writer or writer.primitive.name not in _KEEPS_CONSTANTS:
            return None
        value = self.constant(writer.invars[0])
        if value is None or writer.primitive.name != "convert_element_type":
            return value
        is_float = jax.dtypes.issubdtype(atom.aval.dtype, np.floating)
        return float(atom.aval.dtype.type(value)) if is_float else None

    def rebuilt(self, replaced: Replacements, other: Callable[[JaxprEqn], JaxprEqn]) -> Jaxpr:
        """The jaxpr with these replacements, and with `other` applied to the rest."""
        gone = {var for index in replaced for var in self.eqns[index].outvars}
        gone -= {var for eqn in replaced.values() if eqn for var in eqn.outvars}
        # A replacement may read a value from inside a call, which then cannot stay.
        read = {a for eqn in replaced.values() if eqn for a in eqn.invars if isinstance(a, Var)}
        read -= {var for call, _ in self._calls for var in call.outvars}
        opened = replaced.keys() | {self.written_at[var] for var in read & self.written_at.keys()}

        def eqns() -> Iterator[JaxprEqn | None]:
            for call, own in self._calls:
                # A call may be given a value that it does not read.
                lacks_input = any(isinstance(atom, Var) and atom in gone for atom in call.invars)
                if lacks_input or not opened.isdisjoint(own):
                    yield from (replaced[i] if i in replaced else other(self.eqns[i]) for i in own)
                else:
                    yield other(call)

        return self._jaxpr.replace(eqns=[eqn for eqn in eqns() if eqn], outvars=self.results)

    def _inline(self, call: JaxprEqn, body: Any) -> list[Any]:
        """Adds a call's equations, with variables of their own. Returns its results."""
        jaxpr, names = body.jaxpr, call.source_info.name_stack
        renamed: dict[Any, Any] = dict(zip(jaxpr.invars, call.invars, strict=True))
        if body.consts:
            (eqn,) = jax.make_jaxpr(jax.jit(lambda: body.consts))().eqns
            own = [Var(var.aval) for var in jaxpr.constvars]
            self.eqns.append(eqn.replace(outvars=own))
            renamed |= zip(jaxpr.constvars, own, strict=True)
            self.values |= zip(own, body.consts, strict=True)
        for original in jaxpr.eqns:
            source = original.source_info
            eqn = original.replace(
                invars=[_renamed(atom, renamed) for atom in original.invars],
                outvars=[Var(var.aval) for var in original.outvars],
                source_info=source.replace(name_stack=names + source.name_stack),
            )
            if not (inner := self._body(eqn)):
                self.eqns.append(eqn)
            results = self._inline(eqn, inner) if inner else eqn.outvars
            renamed |= zip(original.outvars, results, strict=True)
        return [_renamed(atom, renamed) for atom in jaxpr.outvars]


def jit_body(eqn: JaxprEqn) -> Any:
    """That of a `jit` call which asks for nothing, such as a sharding, that inlining would lose."""
    params = eqn.params
    if eqn.primitive.name != "jit" or eqn.effects or params["compiler_options_kvs"]:
        return None
    shardings = *params["in_shardings"], *params["out_shardings"]
    is_placed = any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
    return (
        None
        if is_placed or any((*params["in_layouts"], *params["out_layouts"]))
        else params["jaxpr"]
    )


def _renamed(atom: Any, renamed: dict[Any, Any]) -> Any:
    return atom if isinstance(atom, Literal) else renamed.get(atom, atom)


def _with_inputs(eqn: JaxprEqn, renamed: dict[Any, Any]) -> JaxprEqn:
    if not any(isinstance(atom, Var) and atom in renamed for atom in eqn.invars):
        return eqn
    return eqn.replace(invars=[_renamed(atom, renamed) for atom in eqn.invars])


def _definitions(results: list[Any], eqns: list[JaxprEqn]) -> list[Any]:
    """The outputs for a call that stays. One that repeats an input or another output is unused."""
    own = {var: var for eqn in eqns for var in eqn.outvars}
    return [(isinstance(atom, Var) and own.pop(atom, None)) or Var(atom.aval) for atom in results]
