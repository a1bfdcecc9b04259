"""A custom call to the library, under a name of its own.

JAX's profiler shows a call under the name of its primitive, which for `jax.ffi.ffi_call` is the
same for every layer. So each name has a primitive. They are only ever lowered.
"""

import functools
from collections.abc import Mapping
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jkernels._core import Arrays


def call(
    name: str,
    handler: str,
    operands: Arrays,
    types: Mapping[str, tuple],
    attributes: dict,
    in_place: bool = False,
) -> Arrays:
    """`types` are the results' shapes and dtypes. An attribute may be a dictionary.

    If it is `in_place`, the first result takes the first operand's buffer.
    """
    parameters = {
        "handler": handler,
        "types": tuple(types.values()),
        "attributes": _frozen(attributes),
        "in_place": in_place,
    }
    return dict(zip(types, _primitive(name).bind(*operands.values(), **parameters), strict=True))


@functools.cache
def _primitive(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *_, types, **__: [jax.core.ShapedArray(*t) for t in types])
    mlir.register_lowering(primitive, _lower)
    return primitive


def _lower(
    ctx: Any, *operands: Any, handler: str, types: Any, attributes: tuple, in_place: bool
) -> Any:
    rule = jax.ffi.ffi_lowering(handler, operand_output_aliases={0: 0} if in_place else {})
    return rule(ctx, *operands, **_thawed(attributes))


def _frozen(value: Any) -> Any:
    return tuple((k, _frozen(v)) for k, v in value.items()) if isinstance(value, dict) else value


def _thawed(value: Any) -> Any:
    return {k: _thawed(v) for k, v in value} if isinstance(value, tuple) else value
