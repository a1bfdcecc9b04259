"""The vocabulary of the primitives: their parameters, and the names of their arrays."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jkernels._activation import Epilogue
from jkernels._backends.problem import Precision
from jkernels._geometry import ConvSpec, Kind

# Most operands are optional, so a primitive's parameters name the arrays that are present.
Names = tuple[str, ...]

KINDS = {
    **dict.fromkeys(("x", "tx", "dx"), Kind.X),
    **dict.fromkeys(("y", "ty", "dy", "slope", "gate"), Kind.Y),
    **dict.fromkeys(("w", "tw", "dw"), Kind.W),
    **dict.fromkeys(("bias", "tbias", "dbias"), Kind.BIAS),
    "ages": Kind.AGES,
}


@dataclasses.dataclass(frozen=True)
class Call:
    """One convolution, as the user asked for it.

    Every array leads with `set_axes` axes over separate sets of weights, which `vmap` adds. In x
    and y, any number of batch axes follow.
    """

    spec: ConvSpec
    epilogue: Epilogue
    weight_dtype: jnp.dtype
    implementation: str | None
    precision: Precision = None
    transposed: bool = False  # the user's forward pass is this convolution's backward pass
    set_axes: int = 0

    def leading(self, facts: Sequence[Any]) -> tuple[tuple, tuple]:
        """Picks the set axes and the batch axes from facts about the axes of an x or a y."""
        return tuple(facts[: self.set_axes]), tuple(facts[self.set_axes : -self.spec.rank - 1])

    def shape(self, name: str, like_name: str, like: Sequence[int]) -> tuple[int, ...]:
        """The shape of the array `name`, given that of an x or a y."""
        (sets, batch), kind = self.leading(like), KINDS[name]
        own = self.spec.shape(kind, self.spec.groups(KINDS[like_name], like))
        return (*sets, *(batch if kind.has_batch else ()), *own)
