"""The one primitive, which applies any op, with its result types and its `vmap` rule.

Most operands and results are optional, so its parameters name those that are present. The first
operand is like x or y, and gives the batch, the groups and the sharding.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jkernels._core import autodiff, lowering, sharding, source
from jkernels._core.op import Arrays, Names, Op

op_p = Primitive("jkernels")


def bind(op: Op, results: Names, **operands: Any) -> Arrays:
    """Applies an op to the operands that are not None."""
    op, operands = source.flattened(op, operands)
    names = op.ordered(name for name, array in operands.items() if array is not None)
    arrays = sharding.align(op, names, [operands[name] for name in names])
    found = op_p.bind(*arrays, op=op, operands=names, results=results)
    if op.checks_nan:  # `checkify` knows only JAX's own primitives. XLA drops these unused sums.
        for result in found:
            lax.add(result, result)
    return dict(zip(results, found, strict=True))


def _result_types(like: Any, *_: Any, op: Op, operands: Names, results: Names) -> list[Any]:
    return [
        like.update(
            shape=op.shape(name, operands[0], like.shape),
            dtype=op.layout(name).dtype(like.dtype),
            weak_type=False,
            sharding=like.sharding.update(spec=sharding.partition(op, name, operands[0], like)),
        )
        for name in results
    ]


def _batch(
    axis: Any,
    arrays: Sequence[Any],
    dims: Sequence[int | None],
    *,
    op: Op,
    operands: Names,
    results: Names,
) -> tuple[list[jax.Array], list[int | None]]:
    """Adds an axis to the batch, or to the weight batch. A reshape would lose shardings."""
    named = dict(zip(operands, arrays, strict=True))
    mapped = [name for name, dim in zip(operands, dims, strict=True) if dim is not None]
    place = None
    if mapped and (wider := op.widened(axis.size, mapped, named, results)):
        return _in_channels(op, wider, axis.size, named, dims, results)
    if mapped:
        shares_weights = all(op.layout(name).batched for name in (*mapped, *results))
        place = op.weight_axes if shares_weights else 0
        for name, dim in zip(operands, dims, strict=True):
            if op.layout(name).batched or not shares_weights:
                leading = batching.bdim_at_front(
                    named[name], dim, axis.size, mesh_axis=axis.explicit_mesh_axis
                )
                named[name] = jnp.moveaxis(leading, 0, place)
        if not shares_weights:
            op = op.replace(weight_axes=op.weight_axes + 1)
    return list(bind(op, results, **named).values()), [place] * len(results)


def _in_channels(
    op: Op, wider: Op, size: int, arrays: Arrays, dims: Sequence[int | None], results: Names
) -> tuple[list[jax.Array], list[int | None]]:
    """The mapped axis becomes the outer part of y's channels, and x is not repeated."""

    def place(name: str, ndim: int) -> int:
        return ndim + (op.layout(name).channel_axis or 0)

    for (name, array), dim in zip(arrays.items(), dims, strict=True):
        if op.layout(name) != wider.layout(name):
            array = batching.bdim_at_front(array, dim, size)
            at = place(name, array.ndim - 1)
            arrays[name] = lax.collapse(jnp.moveaxis(array, 0, at), at, at + 2)
    found = bind(wider, results, **arrays)
    places = [place(name, array.ndim) for name, array in found.items()]
    pairs = zip(found.values(), places, strict=True)
    split = [a.reshape(*a.shape[:i], size, a.shape[i] // size, *a.shape[i + 1 :]) for a, i in pairs]
    return split, [*places]


op_p.multiple_results = True
op_p.def_impl(functools.partial(xla.apply_primitive, op_p))
op_p.def_abstract_eval(_result_types)
batching.fancy_primitive_batchers[op_p] = _batch
ad.primitive_jvps[op_p] = autodiff.jvp
ad.primitive_transposes[op_p] = autodiff.transpose
for _platform in ("cpu", "cuda", "rocm", "tpu", None):
    _rule = functools.partial(lowering.lower, _platform or "other")
    mlir.register_lowering(op_p, _rule, platform=_platform)
