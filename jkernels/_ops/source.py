"""The x of a layer that reads a concatenation, a slice, padding or an activation where it lies."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jkernels._core import Epilogue, primitive, sum_dtype
from jkernels._core.op import Layout
from jkernels._core.source import STEP_PREFIX, Source
from jkernels._ops.resample import Resample, Sampling


@dataclasses.dataclass(frozen=True)
class Shuffle:
    """Each pixel's channels become a block of pixels with fewer."""

    block: tuple[int, ...]
    is_by_channel: bool  # whether they lie as [channel, *block], and not as [*block, channel]

    def moves(self, shape: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
        """What to reshape an array to, the order to transpose that to, and the shape at the end."""
        rank, channels = len(self.block), shape[-1] // math.prod(self.block)
        first, end = len(shape) - 1 - rank, len(shape) - 1
        split = (channels, *self.block) if self.is_by_channel else (*self.block, channels)
        pairs = [(first + i, end + self.is_by_channel + i) for i in range(rank)]
        order = *range(first), *sum(pairs, ()), end + rank * (not self.is_by_channel)
        sizes = (size * times for size, times in zip(shape[first:end], self.block, strict=True))
        return (*shape[:end], *split), order, (*shape[:first], *sizes, channels)


@dataclasses.dataclass(frozen=True)
class Part:
    """An array is shuffled, some of its channels are taken, and those are resampled."""

    shape: tuple[int, ...]  # of one of its images
    channels: range
    shuffle: Shuffle | None = None
    axes: tuple[Sampling, ...] = ()  # They only copy.

    def gather(self, array: Array) -> Array:
        if self.shuffle:
            split, order, shape = self.shuffle.moves(array.shape)
            array = array.reshape(split).transpose(order).reshape(shape)
        if len(self.channels) < array.shape[-1]:
            array = lax.slice_in_dim(array, self.channels.start, self.channels.stop, axis=-1)
        return primitive.bind(Resample(self.axes), ("y",), x=array)["y"] if self.axes else array

    def offsets(self) -> list[np.ndarray]:
        """For each axis of what it gives. An element's place in its image is the sum of these."""
        shuffle = self.shuffle or Shuffle((1,) * (len(self.shape) - 1), False)
        split, order, _ = shuffle.moves(self.shape)
        *pairs, channels = (np.arange(split[i]) * math.prod(split[i + 1 :]) for i in order)
        found = [np.add.outer(*pairs[i : i + 2]).ravel() for i in range(0, len(pairs), 2)]
        for index, axis in enumerate(self.axes):
            found[index] = found[index][axis.entries["input"]]
        return [*found, channels[self.channels]]


@dataclasses.dataclass(frozen=True)
class Concatenation(Source):
    """x = steps(the parts, joined along the channels), rounded to their type. All is channels-last.

    The steps are by channel, and then a nonlinearity. The layer's own padding stays zero.
    """

    parts: tuple[Part, ...]
    steps: Epilogue
    groups: int

    @property
    def channels(self) -> int:
        return sum(len(part.channels) for part in self.parts)

    @functools.cached_property
    def layouts(self) -> Mapping[str, Layout]:
        row = Layout((self.channels,), -1, batched=False)
        parts = {f"part{index}": Layout(part.shape, -1) for index, part in enumerate(self.parts)}
        return parts | {STEP_PREFIX + name: row for name in self.steps.operands}

    def gather(self, arrays: Mapping[str, Array]) -> Array:
        x = jnp.concatenate(
            [own.gather(arrays[f"part{i}"]) for i, own in enumerate(self.parts)], -1
        )
        rows = {name: arrays[STEP_PREFIX + name] for name in self.steps.operands}
        rows = {n: lax.expand_dims(row, range(row.ndim - 1, x.ndim - 1)) for n, row in rows.items()}
        return (
            self.steps.apply(x.astype(sum_dtype(x.dtype)), rows).astype(x.dtype)
            if self.steps
            else x
        )

    def words(self) -> Iterator[str]:
        if len(self.parts) > 1:
            yield "concatenation"
        for word, holds in {
            "shuffle": lambda part: part.shuffle,
            "slice": lambda part: not part.shuffle and len(part.channels) < part.shape[-1],
            "resampling": lambda part: part.axes,
        }.items():
            if any(map(holds, self.parts)):
                yield word
