"""The table of activations.

A new one is a row here, a struct in csrc/ukernels/activations.h and a formula in the reference.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

# GELU's approximation is z * (1 + tanh(u)) / 2, with u = z * (GELU_LINEAR + GELU_CUBIC * z * z).
GELU_LINEAR = math.sqrt(2 / math.pi)
GELU_CUBIC = GELU_LINEAR * 0.044715


class Row(NamedTuple):
    """Each function takes z, and then `alpha` if the row has one."""

    plain: Callable[..., Array]  # as users write it
    derivative: Callable[..., Array]
    kinks: tuple[float, ...] = ()  # where the derivative jumps
    alpha: float | None = None  # the default of its parameter
    value: Callable[..., Array] | None = None  # for kernels, where `plain` does not suit them


def _silu_derivative(z: Array) -> Array:
    sigmoid = jax.nn.sigmoid(z)
    rest = jax.nn.sigmoid(-z) if z.dtype.itemsize == 2 else 1 - sigmoid  # which would cancel there
    return sigmoid * (1 + z * rest)


def _gelu_derivative(z: Array) -> Array:
    # (1 + tanh(u)) / 2 is sigmoid(2 * u), whose tails XLA finds more accurately.
    twice = z * (2 * GELU_LINEAR + 2 * GELU_CUBIC * z * z)
    growth = z * jax.nn.sigmoid(-twice) * (2 * GELU_LINEAR + 6 * GELU_CUBIC * z * z)
    return jax.nn.sigmoid(twice) * (1 + growth)


def _gelu_exact_derivative(z: Array) -> Array:
    density = jnp.exp(-0.5 * z * z) * (2 * math.pi) ** -0.5
    return 0.5 * jax.lax.erfc(z * -math.sqrt(0.5)) + z * density


FUNCTIONS = {
    "silu": Row(jax.nn.silu, _silu_derivative),
    "gelu": Row(jax.nn.gelu, _gelu_derivative),
    "gelu_exact": Row(functools.partial(jax.nn.gelu, approximate=False), _gelu_exact_derivative),
    "hard_swish": Row(
        jax.nn.hard_swish,
        lambda z: jnp.where(z <= -3, 0.0, jnp.where(z >= 3, 1.0, z * (1 / 3) + 0.5)),
        kinks=(-3, 3),
        # Pallas cannot lower the custom derivative inside jax.nn.hard_swish.
        value=lambda z: z * (jnp.minimum(jnp.maximum(z + 3, 0), 6) * (1 / 6)),
    ),
    "leaky_relu": Row(
        jax.nn.leaky_relu,
        lambda z, alpha: jnp.where(z >= 0, jnp.ones_like(z), alpha),
        kinks=(0,),
        alpha=0.01,
    ),
    "sigmoid": Row(jax.nn.sigmoid, lambda z: jax.nn.sigmoid(z) * jax.nn.sigmoid(-z)),
    "tanh": Row(jnp.tanh, lambda z: (1 - jnp.tanh(z)) * (1 + jnp.tanh(z))),
}
CLAMPS = {"relu": (0.0, math.inf), "relu6": (0.0, 6.0)}
ALIASES = {"swish": "silu"}
NAMES = (*CLAMPS, *FUNCTIONS)


def plain(name: str) -> Callable[..., Array]:
    """The activation in plain JAX."""
    return FUNCTIONS[name].plain if name in FUNCTIONS else getattr(jax.nn, name)


def kinks(name: str) -> tuple[float, ...]:
    return FUNCTIONS[name].kinks if name in FUNCTIONS else CLAMPS.get(name, ())
