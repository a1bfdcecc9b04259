"""An x that is never stored: an op reads it from the arrays that it is made of.

The primitive takes those arrays as operands, and its op has a `source`. The op's own rules see one
x, a `Gathered`, and pass it on. Its tangent and its gradient are ordinary arrays.
"""

import abc
import dataclasses
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self

import jax
from jax import Array

from jkernels._core.epilogue import Epilogue

if TYPE_CHECKING:
    from jkernels._core.op import Layout, Op

FIRST_PART = "part0"
STEP_PREFIX = "source_"  # of the names of the operands of its steps


class Source(abc.ABC):
    """How x is made."""

    steps: Epilogue  # the last that it takes
    groups: int  # of the op, which the shapes of its parts do not show

    @property
    @abc.abstractmethod
    def layouts(self) -> Mapping[str, "Layout"]:
        """Of its operands, with all of their channels."""

    @abc.abstractmethod
    def gather(self, arrays: Mapping[str, Array]) -> Array:
        """x itself."""

    @abc.abstractmethod
    def words(self) -> Iterable[str]:
        """For `explain`: what it does before the steps."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Gathered:
    arrays: dict[str, Array]
    source: Any = dataclasses.field(metadata={"static": True})

    @property
    def dtype(self) -> Any:
        return self.arrays[FIRST_PART].dtype

    def astype(self, dtype: Any) -> Self | Array:
        return self if dtype == self.dtype else dense(self).astype(dtype)


def dense(array: Any) -> Array:
    return array.source.gather(array.arrays) if isinstance(array, Gathered) else array


def take(op: "Op", arrays: dict[str, Any]) -> dict[str, Any]:
    """Removes and returns those that belong to the op's source."""
    names = op.source.layouts if op.source else ()
    return {name: arrays.pop(name) for name in names if name in arrays}


def grouped(op: "Op", arrays: Mapping[str, Any]) -> dict[str, Any]:
    """The primitive's operands, as the op's rules see them."""
    rest = dict(arrays)
    return {"x": Gathered(own, op.source)} | rest if (own := take(op, rest)) else rest


def flattened(op: "Op", arrays: dict[str, Any]) -> tuple["Op", dict[str, Any]]:
    """The reverse of `grouped`, with the op that has the right source for them."""
    if isinstance(x := arrays.get("x"), Gathered):
        rest = {name: array for name, array in arrays.items() if name != "x"}
        return op.replace(source=x.source), x.arrays | rest
    is_stale = op.source and FIRST_PART not in arrays
    return op.replace(source=None) if is_stale else op, arrays
