"""Checks the arrays that the ops are given."""

from typing import Any

import jax
import jax.numpy as jnp

FLOATS = tuple(map(jnp.dtype, (jnp.float32, jnp.bfloat16, jnp.float16, jnp.float64)))


def as_array(name: str, value: Any) -> jax.Array:
    try:
        return value if isinstance(value, jax.Array) else jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array; got {type(value).__name__}") from error


def array(name: str, value: Any) -> jax.Array:
    """`value` as an array of a supported float type, or of integers."""
    found = as_array(name, value)
    if found.dtype not in FLOATS and found.dtype.kind not in "iub":
        raise TypeError(f"{name} must be float32, bfloat16, float16 or float64; got {found.dtype}")
    return found


def floats(x: Any, w: Any, bias: Any) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """The operands as float arrays. An integer x takes w's type."""
    x, w = array("x", x), array("w", w)
    if x.dtype not in FLOATS:
        if w.dtype not in FLOATS:
            raise TypeError(
                f"x or w must have a float type; got {x.dtype} and {w.dtype}. "
                "Convert with w.astype('float32')"
            )
        x = x.astype(w.dtype)

    def weight(value: jax.Array) -> jax.Array:
        if value.dtype in FLOATS:
            return value
        return value.astype(jnp.float64 if x.dtype == jnp.float64 else jnp.float32)

    return x, weight(w), None if bias is None else weight(array("bias", bias))


def check_cotangent(name: str, given: jax.Array, shape: tuple[int, ...]) -> None:
    if given.shape != shape:
        raise ValueError(f"{name} must have the output's shape, {shape}; got {given.shape}")


def check_bias(bias: jax.Array | None, channels: int) -> None:
    if bias is not None and bias.shape != (channels,):
        raise ValueError(
            f"bias must have shape ({channels},), one value for each output channel; "
            f"got {bias.shape}"
        )
