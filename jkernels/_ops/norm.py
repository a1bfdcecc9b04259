"""The normalisation op, which `accelerate` makes of layer, group and instance normalisation."""

import dataclasses
from typing import ClassVar

import jax.numpy as jnp
from jax import Array, lax

from jkernels._core import Arrays
from jkernels._core.op import Layout, Op


@dataclasses.dataclass(frozen=True)
class Norm(Op):
    """(x - mean) / sqrt(variance + epsilon), over each group's channels and all of its pixels.

    A layer normalisation has one pixel and one group. Any scale and bias are in the epilogue.
    """

    name: ClassVar = "normalisation"

    pixels: int
    per_group: int
    epsilon: float
    spent_shape: tuple[int, ...] = ()  # If nothing else reads x: the shape that it was made in.

    def own_layout(self, name: str) -> Layout:
        return Layout((self.pixels, self.per_group), -1)

    def definition(self, **operands: Array) -> Arrays:
        def mean(values: Array) -> Array:
            if self.pixels == 1 and values.shape[-1] == self.per_group:
                return values.mean(-1, keepdims=True)
            by_group = values.mean(1).reshape(len(values), 1, -1, self.per_group).mean(-1)
            return jnp.repeat(by_group, self.per_group, -1)

        centred = operands["x"] - mean(operands["x"])
        return {"y": centred * lax.rsqrt(mean(jnp.square(centred)) + self.epsilon)}
