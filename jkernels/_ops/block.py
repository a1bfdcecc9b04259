"""The block op: convolutions of which each reads the one before, for one kernel to run."""

import dataclasses
import functools
from typing import Any, ClassVar, Self

import jax
from jax import Array

from jkernels._core import Arrays, Names, autodiff, primitive
from jkernels._core.op import Layout, Problem, WithDerivatives
from jkernels._core.tuning import Signature
from jkernels._ops.conv.passes import Forward


@dataclasses.dataclass(frozen=True)
class Block(WithDerivatives):
    """Its layers are channels-last. The operand "w" of the second is named "1.w", and so on.

    With a "gate", which has a number for each image and channel, x is first multiplied by that.
    The result "sums" is those of y over its pixels. Together they serve squeeze-and-excite.
    Under differentiation the layers run one by one, since the backward pass needs what is between.
    """

    name: ClassVar = "block"

    layers: tuple[Forward, ...]
    layer_groups: tuple[int, ...]
    is_gated: bool = False
    casts: bool = False  # whether what passes between the layers must be rounded to x's 16-bit type

    def own_layout(self, name: str) -> Layout:
        number, _, own = name.rpartition(".")
        index = int(number) if number else 0 if own in ("x", "gate") else -1
        layer, groups = self.layers[index], self.layer_groups[index]
        if own in ("gate", "sums"):
            return Layout(layer.own_shape("x" if own == "gate" else "y", groups)[-1:], -1)
        batched = layer.layout(own).batched
        return Layout(layer.own_shape(own, groups), -1 if batched else None, batched)

    def operands_of(self, index: int, arrays: Arrays) -> Arrays:
        prefix = f"{index}."
        return {n.removeprefix(prefix): a for n, a in arrays.items() if n.startswith(prefix)}

    def layers_of(self, problem: Problem) -> list[Problem]:
        pairs = zip(self.layers, self.layer_groups, strict=True)
        return [problem.replace(op=op, groups=groups, results=("y",)) for op, groups in pairs]

    def definition(self, **operands: Array) -> Arrays:
        return self.replace(weight_axes=0)._one_by_one(("y", "sums"), operands)

    def jvp(self, results: Names, primals: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
        return autodiff.partial_jvp(functools.partial(self._one_by_one, results), primals, tangents)

    def transpose(self, known: Arrays, unknown: dict[str, Any], cotangents: Arrays) -> Arrays:
        function = functools.partial(self._one_by_one, (*cotangents,))
        return autodiff.transposed(lambda own: function(known | own), unknown, cotangents)

    def signature(self, problem: Problem) -> Signature:
        parts: list[Any] = [part.op.signature(part) for part in self.layers_of(problem)]
        layer, step = ("; ".join(words) for words in zip(*parts, strict=True))
        return Signature(
            layer, "gate; " * self.is_gated + step + "; sums" * ("sums" in problem.results)
        )

    def exact(self, arrays: Arrays) -> tuple[Self, Arrays]:
        op, arrays = super().exact(arrays)
        return op.replace(layers=tuple(layer.exact({})[0] for layer in self.layers)), arrays

    def title(self, problem: Problem) -> str:
        return f"block of {problem.type_of('x')} to {problem.type_of('y')}"

    def _one_by_one(self, results: Names, arrays: Arrays) -> Arrays:
        y, pixels = arrays["x"], range(-1 - self.layers[0].rank, -1)
        if self.is_gated:
            y *= jax.lax.expand_dims(arrays["gate"], pixels)
        for index, layer in enumerate(self.layers):
            own = layer.replace(weight_axes=self.weight_axes, tuning=self.tuning)
            y = primitive.bind(own, ("y",), x=y, **self.operands_of(index, arrays))["y"]
        return {name: y if name == "y" else y.sum(pixels) for name in results}
