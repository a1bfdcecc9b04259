"""A checked convolution, ready to run forward or backward. Each is traced once for each shape."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jkernels import _autodiff, _operands, _sharding
from jkernels._call import Call
from jkernels._geometry import Kind

Array = jax.Array


class Layer(NamedTuple):
    """`function(call, *operands, *fixed)`, with a gradient for each operand that is not None."""

    function: Callable[..., Any]
    call: Call
    operands: tuple[Array | None, ...]
    fixed: tuple[Array | None, ...] = ()

    def forward(self) -> Any:
        return _forward(*self)

    def backward(self, dy: Any) -> Any:
        return _backward(*self, dy)


def convolve(
    call: Call, x: Array, w: Array, bias: Array | None, ages: Array | None = None
) -> Array:
    site, spec = _autodiff.Site(call, ages), call.spec
    if call.transposed:
        return _autodiff.convolve_transposed(site, x, w, bias)
    w = w.reshape(spec.shape(Kind.W, spec.groups(Kind.X, x.shape)))  # It may lack axes of size 1.
    return _autodiff.convolve(site, x, w, bias)


def with_defaults(forward: Callable[..., Any], options: dict[str, Any]) -> dict[str, Any]:
    """The options of a backward function, completed from its forward function's signature."""
    defaults = forward.__kwdefaults__ or {}
    for name in options.keys() - defaults.keys():
        raise TypeError(
            f"{forward.__name__}_backward has no option {name!r}; it takes {', '.join(defaults)}"
        )
    return defaults | options


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _forward(function: Callable[..., Any], call: Call, operands: tuple, fixed: tuple) -> Any:
    return function(call, *operands, *fixed)


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _backward(
    function: Callable[..., Any], call: Call, operands: tuple, fixed: tuple, dy: Any
) -> Any:
    """Transposing binds the backward primitive. Only a gate keeps the forward pass alive."""
    y, pull_back = jax.vjp(lambda *operands: function(call, *operands, *fixed), *operands)
    if isinstance(y, tuple):
        names = ("dy", "the new state's cotangent")
        return pull_back(tuple(map(_cotangent, names, dy, y)))
    return pull_back(_cotangent("dy", dy, y))


def _cotangent(name: str, given: Array | None, output: Array) -> Array:
    if given is None:
        return jnp.zeros_like(output)
    _operands.check_cotangent(name, given, output.shape)
    return _sharding.match(given.astype(output.dtype), output)
