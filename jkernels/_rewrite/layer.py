"""An equation, read as an op."""

import math
from typing import Any, NamedTuple

import jax

from jkernels._core import Names

Order = tuple[int, ...]


class Layer(NamedTuple):
    """`names` are for the operands and then the result.

    So are the `orders` of a `lax` operation, which transpose its arrays to our layout.
    """

    op: Any
    names: Names
    channel_axis: int  # of the result
    groups: int = 1
    orders: tuple[Order, ...] = ()
    reshapes: bool = False  # whether its arrays have other shapes than the op's

    @property
    def is_mirrored(self) -> bool:
        """Whether the taps are reversed, and each group's inputs and outputs exchanged."""
        return self.names[0] == "dy"

    def like(self, x: Any) -> Any:
        """The type of x for an op that reshapes it."""
        own = self.op.own_shape("x", self.groups)
        spec = jax.P(*[None] * (1 + len(own)))
        return x.update(
            shape=(x.size // math.prod(own), *own), sharding=x.sharding.update(spec=spec)
        )
