"""A custom call to the library, under a name of its own.

JAX's profiler shows a call under the name of its primitive, which for `jax.ffi.ffi_call` is the
same for every layer. So each name has a primitive. They are only ever mapped and lowered.
"""

import functools
import itertools
from collections.abc import Mapping
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import batching, mlir

from jkernels._backends.cpu import library
from jkernels._core import Arrays


def call(
    name: str,
    handler: str,
    operands: Arrays,
    types: Mapping[str, tuple],
    layers: str,
    in_place: bool = False,
) -> Arrays:
    """`types` are the results' shapes and dtypes.

    If it is `in_place`, the first result takes the first operand's buffer.
    """
    parameters = {
        "handler": handler,
        "types": tuple(types.values()),
        "layers": layers,
        "has_parts": False,
        "in_place": in_place,
        "is_partitioned": False,
    }
    # The handler reads no shapes. XLA may copy an array only to give it an axis of size 1.
    first, *others = operands.values()
    arrays = first if in_place else first.ravel(), *(array.ravel() for array in others)
    return dict(zip(types, _primitive(name).bind(*arrays, **parameters), strict=True))


@functools.cache
def _primitive(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *_, types, **__: [jax.core.ShapedArray(*t) for t in types])
    batching.fancy_primitive_batchers[primitive] = functools.partial(_in_parts, primitive)
    mlir.register_lowering(primitive, _lower)
    return primitive


def _in_parts(primitive: Primitive, axis: Any, arrays: Any, dims: Any, **parameters: Any) -> Any:
    """The handler loops over a leading axis. XLA may divide one of fixed size among devices."""
    is_fixed = not jax.export.is_symbolic_dim(axis.size)
    arrays = [
        batching.bdim_at_front(array, dim, axis.size if is_fixed else 1)
        for array, dim in zip(arrays, dims, strict=True)
    ]
    changes = {
        "types": tuple(((axis.size, *shape), dtype) for shape, dtype in parameters["types"]),
        "has_parts": True,
        "is_partitioned": is_fixed,
    }
    return primitive.bind(*arrays, **parameters | changes), [0] * len(parameters["types"])


def _lower(
    ctx: Any,
    *operands: Any,
    handler: str,
    types: Any,
    in_place: bool,
    is_partitioned: bool,
    **attributes: Any,
) -> Any:
    rule = jax.ffi.ffi_lowering(
        library.target(handler, is_partitioned),
        operand_output_aliases={0: 0} if in_place else {},
        extra_attributes=_partitioning(ctx.avals_in, ctx.avals_out) if is_partitioned else None,
    )
    return rule(ctx, *operands, **attributes)


def _partitioning(operands: Any, results: Any) -> dict[str, Any]:
    """Tells Shardy and the partitioner that the arrays share their leading axis and no other."""
    names = itertools.chain("jklmnopqrstuvwxyz", (f"z_{n}" for n in itertools.count(1)))
    sizes = {"i": results[0].shape[0]}

    def factors(array: Any) -> str:
        own = {next(names): size for size in array.shape[1:]}
        sizes.update(own)
        return f"[{', '.join(['i', *own])}]"

    given, found = (", ".join(map(factors, arrays)) for arrays in (operands, results))
    listed = ", ".join(f"{name}={size}" for name, size in sizes.items())
    rule = f"#sdy.op_sharding_rule<({given})->({found}) {{{listed}}}, custom>"
    return {
        "mhlo.frontend_attributes": ir.DictAttr.get({"num_batch_dims": ir.StringAttr.get("1")}),
        "sdy.sharding_rule": ir.Attribute.parse(rule),
    }
