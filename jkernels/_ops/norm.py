"""The ops that `accelerate` makes of batch, layer, group, instance and RMS normalisation."""

import dataclasses
from typing import ClassVar, Self

import jax.numpy as jnp
from jax import Array, lax

from jkernels._core import Arrays
from jkernels._core.op import Layout
from jkernels._ops.backward import WithBackward


@dataclasses.dataclass(frozen=True)
class Moments(WithBackward):
    """The mean and the variance of each group, over its channels and all of its pixels.

    x is [batch, pixels, channels], or with a `width` [batch, pixels, channels, width]. For a batch
    normalisation, the batch is 1, and the images are among the pixels.
    """

    name: ClassVar = "moments"

    pixels: int
    per_group: int
    width: int = 1
    is_centred: bool = True  # If not, they are 0 and the mean square.

    def own_layout(self, name: str) -> Layout:
        if name == "moments":
            return Layout((2, 1), -1, is_statistic=True)
        if self.width > 1:
            return Layout((self.pixels, self.per_group, self.width), -2)
        return Layout((self.pixels, self.per_group), -1)

    def channels_last(self) -> Self | None:
        return self.replace(pixels=self.pixels * self.width, width=1) if self.width > 1 else None

    def definition(self, **operands: Array) -> Arrays:
        mean = self._mean(operands["x"])
        mean = mean if self.is_centred else jnp.zeros_like(mean)
        variance = self._mean(jnp.square(operands["x"] - self._by_channel(mean)))
        return {"moments": jnp.stack([mean, variance], 1)}

    def _mean(self, values: Array) -> Array:
        """[batch, groups]"""
        by_channel = values.mean((1, 3)[: values.ndim - 2])
        return by_channel.reshape(len(values), -1, self.per_group).mean(-1)

    def _by_channel(self, statistic: Array) -> Array:
        if statistic.shape[1] > 1:
            statistic = jnp.repeat(statistic, self.per_group, 1)
        return jnp.expand_dims(statistic, (1, 3)[: 1 + (self.width > 1)])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Norm(Moments):
    """(x - mean) / sqrt(variance + epsilon). Any scale and bias are in the epilogue.

    A layer normalisation has one pixel and one group. Any other also takes x's "moments".
    """

    name: ClassVar = "normalisation"
    has_epilogue: ClassVar = True
    redundant: ClassVar = ("moments",)

    epsilon: float
    made_in: tuple[int, ...] = ()  # the shape of x before it was reshaped, if that is known
    spends_x: bool = False  # whether nothing else reads it

    @property
    def moments(self) -> Moments:
        sizes = self.pixels, self.per_group, self.width
        return Moments(*sizes, self.is_centred, checks_nan=self.checks_nan)

    def definition(self, **operands: Array) -> Arrays:
        x = operands["x"]
        x = x - self._by_channel(self._mean(x)) if self.is_centred else x
        return {"y": x * self._by_channel(lax.rsqrt(self._mean(jnp.square(x)) + self.epsilon))}

    def backward_steps(self) -> int:
        count = self.epilogue.matching_one_affine()
        return count - self.epilogue.split(count)[0].nonlinearity.clamp.splits_ties

    def keeping_operands(self) -> Self:
        return self.replace(spends_x=False)
