"""The primitive's JVP and transpose: by an op's own rules, or else from its definition."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.interpreters import ad

from jkernels._core import lowering, sharding, source
from jkernels._core.definition import DEFINITION
from jkernels._core.kernel import Configuration
from jkernels._core.op import Arrays, Names, Op, WithDerivatives


def jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, op: Op, operands: Names, results: Names
) -> tuple[list[Any], list[Any]]:
    given, moving = dict(zip(operands, primals, strict=True)), _nonzero(operands, tangents)
    if op.source:
        parts, given = source.take(op, moving), source.grouped(op, given)
        if parts:
            moving["x"] = partial_jvp(op.source.gather, given["x"].arrays, parts)[1]
        op = op.replace(source=None)
    if isinstance(op, WithDerivatives):
        found, moved = op.jvp(results, given, moving)
    else:
        found, moved = jvp_by_definition(op, results, given, moving)
    zeros = {name: ad.Zero(jax.typeof(found[name]).to_tangent_aval()) for name in results}
    return [found[name] for name in results], [(zeros | moved)[name] for name in results]


def transpose(
    cotangents: Sequence[Any], *arrays: Any, op: Op, operands: Names, results: Names
) -> list[Any]:
    known = dict(zip(operands, arrays, strict=True))
    unknown = {n: known.pop(n).aval for n in operands if ad.is_undefined_primal(known[n])}
    if not (given := _nonzero(results, cotangents)):
        return [None] * len(operands)
    found = _transpose(op, known, unknown, given)
    return [found[n].astype(unknown[n].dtype) if n in found else None for n in operands]


def _transpose(op: Op, known: Arrays, unknown: dict[str, Any], cotangents: Arrays) -> Arrays:
    if op.source and (parts := source.take(op, unknown := dict(unknown))):
        gather, others = op.source.gather, source.take(op, known)
        x, pull_back = jax.vjp(
            lambda own: gather(others | own), jax.tree.map(sharding.zeros, parts)
        )
        found = _transpose(op, known, unknown | {"x": jax.typeof(x)}, cotangents)
        return found | pull_back(found["x"].astype(x.dtype))[0] if "x" in found else found
    op, known = op.replace(source=None), source.grouped(op, known)
    if isinstance(op, WithDerivatives):
        return op.transpose(known, unknown, cotangents)
    return transpose_by_definition(op, known, unknown, cotangents)


def partial_jvp(
    function: Callable[[Arrays], Any], primals: Arrays, tangents: Arrays
) -> tuple[Any, Any]:
    """`jax.jvp`, in only those of the arrays that have tangents."""
    moving = {name: source.dense(primals[name]) for name in tangents}
    return jax.jvp(lambda own: function(primals | own), (moving,), (tangents,))


def jvp_by_definition(
    op: Op, results: Names, primals: Arrays, tangents: Arrays
) -> tuple[Arrays, Arrays]:
    return partial_jvp(_by_definition(op, results), primals, tangents)


def transpose_by_definition(
    op: Op, known: Arrays, unknown: dict[str, Any], cotangents: Arrays
) -> Arrays:
    function = _by_definition(op, tuple(cotangents))
    return transposed(lambda own: function(known | own), unknown, cotangents)


def transposed(
    linear: Callable[[Arrays], Arrays], unknown: dict[str, Any], cotangents: Arrays
) -> Arrays:
    """By the rules for its derivative, which is the function itself."""
    zeros = {name: sharding.zeros(like) for name, like in unknown.items()}
    return jax.vjp(linear, zeros)[1](cotangents)[0]


def _by_definition(op: Op, results: Names) -> Callable[[Arrays], Arrays]:
    def function(arrays: Arrays) -> Arrays:
        arrays = {name: source.dense(array) for name, array in arrays.items()}
        operands = op.ordered(arrays)
        like = jax.typeof(arrays[operands[0]])
        problem = lowering.describe(op, operands[0], like, results, "any")
        own = lowering.as_function(problem, Configuration(DEFINITION), operands, like)
        return dict(zip(results, own(*(arrays[name] for name in operands)), strict=True))

    return function


def _nonzero(names: Names, arrays: Sequence[Any]) -> Arrays:
    pairs = zip(names, arrays, strict=True)
    return {n: a for n, a in pairs if type(a) is not ad.Zero and a.dtype != jax.dtypes.float0}
