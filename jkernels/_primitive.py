"""The three primitives, with their types and their `vmap` rule.

    forward:   y  = epilogue(conv(x, w) + bias), and on request the epilogue's slope
    tangent:   ty = gate * (conv(tx, w) + conv(x, tw) + tbias)
    backward:  dx, dw, dbias: the transpose of tangent

dx needs w, and dw needs x. dw and dbias come in the type of sums, to be rounded by the caller.
The first operand is an x or a y, and a packed convolution has `ages` as one more.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir, xla

from jkernels import _lowering, _sharding
from jkernels._activation import sum_dtype
from jkernels._call import KINDS, Call, Names
from jkernels._geometry import Kind

Arrays = dict[str, jax.Array]

forward_p = Primitive("jkernels_forward")
tangent_p = Primitive("jkernels_tangent")
backward_p = Primitive("jkernels_backward")


def bind(primitive: Primitive, call: Call, results: Names, **operands: Any) -> Arrays:
    """Applies a primitive to the operands that are not None."""
    present = [name for name, array in operands.items() if array is not None]
    names = tuple(sorted(present, key=lambda name: KINDS[name] not in (Kind.X, Kind.Y)))
    arrays = _sharding.align(call, names, [operands[name] for name in names])
    found = primitive.bind(*arrays, call=call, operands=names, results=results)
    return dict(zip(results, found, strict=True))


def _result_types(like: Any, *_: Any, call: Call, operands: Names, results: Names) -> list[Any]:
    return [
        like.update(
            shape=call.shape(name, operands[0], like.shape),
            dtype=like.dtype if KINDS[name].has_batch else sum_dtype(like.dtype),
            weak_type=False,
            sharding=like.sharding.update(spec=_sharding.partition(call, name, operands[0], like)),
        )
        for name in results
    ]


def _batch(
    primitive: Primitive,
    axis: Any,
    arrays: Sequence[Any],
    dims: Sequence[int | None],
    *,
    call: Call,
    operands: Names,
    results: Names,
) -> tuple[list[jax.Array], list[int | None]]:
    """Adds a batch axis, or a set axis if weights are involved. A reshape would lose shardings."""
    named = dict(zip(operands, arrays, strict=True))
    mapped = [name for name, dim in zip(operands, dims, strict=True) if dim is not None]
    place = None
    if mapped:
        shares_weights = all(KINDS[name].has_batch for name in (*mapped, *results))
        place = call.set_axes if shares_weights else 0
        for name, dim in zip(operands, dims, strict=True):
            if KINDS[name].has_batch or not shares_weights:
                leading = batching.bdim_at_front(
                    named[name], dim, axis.size, mesh_axis=axis.explicit_mesh_axis
                )
                named[name] = jnp.moveaxis(leading, 0, place)
        if not shares_weights:
            call = dataclasses.replace(call, set_axes=call.set_axes + 1)
    return list(bind(primitive, call, results, **named).values()), [place] * len(results)


for _primitive, _step in (
    (forward_p, _lowering.forward),
    (tangent_p, _lowering.tangent),
    (backward_p, _lowering.backward),
):
    _primitive.multiple_results = True
    _primitive.def_impl(functools.partial(xla.apply_primitive, _primitive))
    _primitive.def_abstract_eval(_result_types)
    batching.fancy_primitive_batchers[_primitive] = functools.partial(_batch, _primitive)
    for _platform in ("cpu", "cuda", "rocm", "tpu", None):
        _rule = functools.partial(_lowering.lower, _step, _platform or "other")
        mlir.register_lowering(_primitive, _rule, platform=_platform)
