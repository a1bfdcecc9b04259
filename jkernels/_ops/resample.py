"""The resampling op, which `accelerate` makes of resizing and of padding with x's own pixels."""

import dataclasses
import functools
import math
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jkernels._core import Arrays, Names, primitive
from jkernels._core.op import Layout, Problem, WithDerivatives


@dataclasses.dataclass(frozen=True)
class Sampling:
    """A sparse matrix from the pixels along one axis of x to those of y."""

    size: int
    out_size: int
    _entries: bytes = dataclasses.field(repr=False)

    _ENTRY: ClassVar = np.dtype([("output", np.int32), ("input", np.int32), ("weight", np.float32)])

    @classmethod
    def of(cls, size: int, out_size: int, outputs: Any, inputs: Any, weights: Any) -> Self:
        entries = np.empty(len(outputs), cls._ENTRY)
        entries["output"], entries["input"], entries["weight"] = outputs, inputs, weights
        return cls(size, out_size, entries[np.lexsort((inputs, outputs))].tobytes())

    @classmethod
    def taking(cls, size: int, indices: Any = None) -> Self:
        """By default it takes each pixel once."""
        indices = np.arange(size) if indices is None else indices
        return cls.of(size, len(indices), np.arange(len(indices)), indices, 1)

    @property
    def entries(self) -> np.ndarray:
        """In the order of their outputs."""
        return np.frombuffer(self._entries, self._ENTRY)

    @functools.cached_property
    def is_copy(self) -> bool:
        is_one_each = np.array_equal(self.entries["output"], np.arange(self.out_size))
        return is_one_each and bool(np.all(self.entries["weight"] == 1))

    @functools.cached_property
    def is_identity(self) -> bool:
        return self == self.taking(self.size)

    @functools.cached_property
    def transposed(self) -> Self:
        own = self.entries
        return self.of(self.out_size, self.size, own["input"], own["output"], own["weight"])

    def matrix(self) -> np.ndarray:
        found = np.zeros((self.out_size, self.size), np.float32)
        found[self.entries["output"], self.entries["input"]] = self.entries["weight"]
        return found


@dataclasses.dataclass(frozen=True)
class Resample(WithDerivatives):
    """x times a sparse matrix along each spatial axis. Each channel is a group.

    It is linear, and its backward pass is the same op with the matrices transposed. Along the
    `dense` axes the user's program multiplies by the zeros too, which spreads what is not finite.
    """

    name: ClassVar = "resampling"

    axes: tuple[Sampling, ...]
    channels_first: bool = False
    dense: tuple[int, ...] = ()

    @property
    def is_copy(self) -> bool:
        return not self.dense and all(axis.is_copy for axis in self.axes)

    def own_layout(self, name: str) -> Layout:
        sizes = [a.size if name == "x" else a.out_size for a in self.axes]
        if self.channels_first:
            return Layout((1, *sizes), -1 - len(sizes))
        return Layout((*sizes, 1), -1)

    def channels_last(self) -> Self | None:
        return self.replace(channels_first=False) if self.channels_first else None

    def definition(self, **operands: Array) -> Arrays:
        y = operands["x"]
        for index, axis in enumerate(self.axes):
            place = index + 1 + self.channels_first
            if index in self.dense:
                y = jnp.matmul(jnp.moveaxis(y, place, -1), axis.matrix().T, precision="highest")
                y = jnp.moveaxis(y, -1, place)
            elif not axis.is_identity:
                y = _sparse_product(y, axis, place)
        return {"y": y}

    def jvp(self, results: Names, primals: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
        found = primitive.bind(self, results, **primals)
        return found, primitive.bind(self, results, **tangents) if tangents else {}

    def transpose(self, known: Arrays, unknown: dict[str, Any], cotangents: Arrays) -> Arrays:
        op = self.replace(axes=tuple(axis.transposed for axis in self.axes))
        return {"x": primitive.bind(op, ("y",), x=cotangents["y"])["y"]}

    def operations(self, problem: Problem) -> Any:
        entries = math.prod(len(axis.entries) for axis in self.axes)
        return 2 * entries * problem.weight_batch * problem.batch * problem.groups

    def title(self, problem: Problem) -> str:
        return f"{super().title(problem)} to {'x'.join(str(a.out_size) for a in self.axes)}"


def _sparse_product(x: Array, axis: Sampling, place: int) -> Array:
    before, entries = (slice(None),) * place, axis.entries
    terms = x[*before, entries["input"]]
    if axis.is_copy:
        return terms
    terms *= entries["weight"].reshape(-1, *[1] * (x.ndim - 1 - place))
    zeros = jnp.zeros_like(x, shape=(*x.shape[:place], axis.out_size, *x.shape[place + 1 :]))
    return zeros.at[*before, entries["output"]].add(terms)
