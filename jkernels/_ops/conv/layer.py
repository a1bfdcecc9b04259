"""A checked convolution, ready to run forward or backward. Each is traced once for each shape."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jkernels._core import sharding, sum_dtype
from jkernels._ops.conv.passes import Forward, Site
from jkernels._ops.operands import check_cotangent

Array = jax.Array


class Layer(NamedTuple):
    """`function(op, *operands, *fixed)`, with a gradient for each operand that is not None."""

    function: Callable[..., Any]
    op: Forward
    operands: tuple[Array | None, ...]
    fixed: tuple[Array | None, ...] = ()

    def forward(self) -> Any:
        return _forward(*self)

    def backward(self, dy: Any) -> Any:
        return _backward(*self, dy)


def convolve(op: Forward, x: Array, w: Array, **others: Any) -> Array:
    """The layer as the user sees it, transposed or not, with no exchange among devices."""
    if not op.transposed:  # w may lack axes of size 1.
        return op(x=x, w=w.reshape(op.own_shape("w", op.groups("x", x.shape))), **others)
    dy = x.astype(sum_dtype(x.dtype)) if op.epilogue else x
    op = op if dy.dtype == x.dtype else op.replace(widened_from=x.dtype)
    z = Site(op).backward(None, dy, None, w, False)["dx"]
    return op.finish(op.epilogue, z, others, ("y",), x.dtype)["y"]


def with_defaults(forward: Callable[..., Any], options: dict[str, Any]) -> dict[str, Any]:
    """The options of a backward function, completed from its forward function's signature."""
    defaults = forward.__kwdefaults__ or {}
    for name in options.keys() - defaults.keys():
        raise TypeError(
            f"{forward.__name__}_backward has no option {name!r}; it takes {', '.join(defaults)}"
        )
    return defaults | options


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _forward(function: Callable[..., Any], op: Forward, operands: tuple, fixed: tuple) -> Any:
    return function(op, *operands, *fixed)


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _backward(
    function: Callable[..., Any], op: Forward, operands: tuple, fixed: tuple, dy: Any
) -> Any:
    """Transposing binds the backward pass. Only a saved array keeps the forward pass alive."""
    y, pull_back = jax.vjp(lambda *operands: function(op, *operands, *fixed), *operands)
    if isinstance(y, tuple):
        names = ("dy", "the new state's cotangent")
        return pull_back(tuple(map(_cotangent, names, dy, y)))
    return pull_back(_cotangent("dy", dy, y))


def _cotangent(name: str, given: Array | None, output: Array) -> Array:
    if given is None:
        return jnp.zeros_like(output)
    check_cotangent(name, given, output.shape)
    return sharding.match(given.astype(output.dtype), output)
