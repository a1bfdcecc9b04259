"""Stage 3, fuse: finds the equations after a layer that can be steps of its kernel's epilogue.

A pattern looks at what reads the latest value. It returns a longer tail, or the reason why it
cannot take something of its kind, or None. Nothing else may read a value that a pattern passes.
"""

import dataclasses
import math
from collections.abc import Callable, Container
from typing import Any, NamedTuple

from jkernels._core import Epilogue, Kernel, sum_dtype
from jkernels._core.epilogue import Cast, Clamp
from jkernels._rewrite import activations
from jkernels._rewrite.graph import Graph

_BY_CHANNEL = {"add": "bias", "sub": "bias", "mul": "scale", "div": "divisor"}


class Operand(NamedTuple):
    name: str  # in the epilogue
    atom: Any  # or its value
    is_subtracted: bool = False


@dataclasses.dataclass(frozen=True)
class Tail:
    graph: Graph
    indices: tuple[int, ...]  # of the equations, the layer's first
    channel_axis: int  # of the layer's result
    epilogue: Epilogue = dataclasses.field(default_factory=Epilogue)
    operands: tuple[Operand, ...] = ()
    dtype: Any = None  # that the layer rounds to, if its equations end in a wider type
    is_cast: bool = False  # whether it has been narrowed since its last step that is no clamp

    @property
    def first(self) -> Any:
        """The type of the layer's result."""
        own: Any = self.graph.eqns[self.indices[0]].outvars[0].aval
        return own.update(dtype=self.dtype) if self.dtype else own

    @property
    def z(self) -> Any:
        return self.graph.eqns[self.indices[-1]].outvars[0]

    @property
    def is_rounded(self) -> bool:
        return self.z.aval.dtype == self.first.dtype

    @property
    def has_cast(self) -> bool:
        return self.is_cast or any(isinstance(step, Cast) for step in self.epilogue.steps)

    @property
    def reader(self) -> Any:
        """The equation that alone reads z."""
        return self.graph.sole_reader(self.z)

    def then(self, step: Any = None, indices: Any = None, operand: Any = None) -> "Tail":
        """With the reader, or these equations, as a step."""
        epilogue, operands, is_cast = self.epilogue, self.operands, self.is_cast
        # Storing y rounds it, and it makes no difference whether a clamp comes first.
        if is_cast and step and not isinstance(step, Clamp):
            epilogue, is_cast = epilogue.then(Cast(self.first.dtype)), False
        if step:
            epilogue = epilogue.then(step)
        if operand is not None:
            is_subtracted = self.reader.primitive.name == "sub"
            operands += (Operand([*epilogue.operands][-1], operand, is_subtracted),)
        indices = *self.indices, *(indices or self.graph.readers[self.z])
        return Tail(self.graph, indices, self.channel_axis, epilogue, operands, self.dtype, is_cast)


def extended(tail: Tail, kernel: Kernel, claimed: Container[int]) -> tuple[Tail, str | None]:
    """The longest tail that the kernel fuses, and why it ends. `claimed` are other tails' own."""
    best = tail
    while True:
        found = next(filter(None, (pattern(tail) for pattern in PATTERNS)), None)
        if not isinstance(found, Tail):
            return best, found or _obstacle(tail)
        if any(index in claimed for index in found.indices[len(tail.indices) :]):
            return best, "the next step is fused with another layer"
        if kernel.fused_steps(found.epilogue) < len(found.epilogue.steps):
            return best, f"the kernel cannot fuse the next {found.epilogue.steps[-1].kind} there"
        tail = found
        # The steps may run in a wider type, if they end in the layer's.
        is_longer = (tail.epilogue, tail.operands) != (best.epilogue, best.operands)
        if (is_longer or not best.is_rounded) and tail.is_rounded:
            best = tail


def channel_operand(tail: Tail, eqn: Any) -> Any:
    """The other operand, if `eqn` is arithmetic on z with one number for each channel."""
    if (other := _other_operand(tail, eqn, (*_BY_CHANNEL,))) is None:
        return None
    # No reshape changes the distance from one channel to the next.
    first, shape, axis = tail.first.shape, tail.z.aval.shape, tail.channel_axis
    channels = first[axis], math.prod(first[axis + 1 :])
    varying = [(n, math.prod(shape[i + 1 :])) for i, n in enumerate(other.aval.shape) if n != 1]
    return other if varying in ([], [channels]) else None


def _activation(tail: Tail) -> Tail | None:
    found = activations.following(tail.z, tail.graph)
    return tail.then(*found) if found else None


def _by_channel(tail: Tail) -> Tail | str | None:
    if (operand := channel_operand(tail, tail.reader)) is None:
        return None
    kind, steps = _BY_CHANNEL[tail.reader.primitive.name], tail.epilogue.steps
    if kind == "bias" and steps and steps[-1].kind == "bias" and tail.z.aval.dtype.itemsize == 2:
        return "the sum with one 16-bit bias is rounded before the next is added"
    return tail.then(kind, operand=operand)


def _residual(tail: Tail) -> Tail | str | None:
    if (other := _other_operand(tail, tail.reader, ("add",))) is None:
        return None
    own, first = other.aval, tail.first
    if own.shape != tail.z.aval.shape or own.dtype != first.dtype:
        return "what is added next is neither like the result nor a number for each channel"
    if own.shape != first.shape and own.sharding.mesh.explicit_axes:
        return "the residual is sharded, and would have to be reshaped"
    return tail.then("residual", operand=other)


def _clamp(tail: Tail) -> Tail | str | None:
    eqn, name = tail.reader, tail.reader and tail.reader.primitive.name
    if name == "clamp" and eqn.invars[1] is tail.z:
        bounds = [tail.graph.constant(atom) for atom in eqn.invars[::2]]
    elif (other := _other_operand(tail, eqn, ("max", "min"))) is not None:
        bound = tail.graph.constant(other)
        bounds = [bound, math.inf] if name == "max" else [-math.inf, bound]
    else:
        return None
    low, high = bounds
    if low is None or high is None or not low < high:
        return "the bounds of the next clamp are not constants in order"
    return tail.then(Clamp(low, high, splits_ties=name != "clamp"))


def _same_values(tail: Tail) -> Tail | None:
    """A reshape, or a conversion to the layer's type or to that of its sums."""
    if not (eqn := tail.reader) or len(eqn.outvars) != 1 or eqn.invars[0] is not tail.z:
        return None
    name, params, result, first = eqn.primitive.name, eqn.params, eqn.outvars[0].aval, tail.first
    if name == "convert_element_type":
        is_same = result.dtype in (first.dtype, sum_dtype(first.dtype)) and not result.weak_type
        if is_same and result.dtype.itemsize < tail.z.aval.dtype.itemsize:
            return dataclasses.replace(tail.then(), is_cast=True)
    elif name == "broadcast_in_dim":
        axes = list(params["broadcast_dimensions"])
        is_same = result.size == first.size and axes == sorted(axes)
    else:
        is_same = name == "squeeze" or (name == "reshape" and params["dimensions"] is None)
    return tail.then() if is_same else None


PATTERNS: list[Callable[[Tail], Tail | str | None]] = [
    _activation,
    _by_channel,
    _residual,
    _clamp,
    _same_values,
]


def _other_operand(tail: Tail, eqn: Any, names: tuple[str, ...]) -> Any:
    """If `eqn` is one of these, of z and something else, and keeps z's shape and type."""
    if not eqn or (name := eqn.primitive.name) not in names:
        return None
    z, others = tail.z, [atom for atom in eqn.invars if atom is not tail.z]
    if len(others) != 1 or (name in ("sub", "div") and eqn.invars[0] is not z):
        return None
    own, result = others[0].aval, eqn.outvars[0].aval
    is_alike = (result.shape, result.dtype, own.dtype) == (z.aval.shape, z.aval.dtype, z.aval.dtype)
    return others[0] if is_alike else None


def _obstacle(tail: Tail) -> str | None:
    if (count := len(tail.graph.readers[tail.z])) > 1:
        return f"its result is read {count} times"
    return f"the next operation is {tail.reader.primitive.name}" if tail.reader else None
