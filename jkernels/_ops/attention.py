"""The attention op, which `accelerate` makes of two products with a softmax between them."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jkernels._core import Arrays
from jkernels._core.op import Layout, Problem
from jkernels._ops.backward import WithBackward

_FLOAT32 = jnp.dtype(jnp.float32)


class ScoreStep(NamedTuple):
    """A "scale", a "divisor", a "bias", a "mask", a "cast" to bfloat16 or the "softmax"."""

    kind: str
    number: float = 0  # the scale, the divisor, or what stands where the mask is false
    # Which axes of the scores the bias or the mask has, besides the keys'.
    has_batch: bool = False
    has_heads: bool = False
    has_queries: bool = False


@dataclasses.dataclass(frozen=True)
class Attention(WithBackward):
    """y = steps(x k^T) v for each head, which is a group. x is the queries.

    The array of step i is "operand<i>". Only masks come after the softmax. Scores and biases are
    float32, and the weights are rounded to the type of the values.
    """

    name: ClassVar = "attention"

    queries: int
    keys: int
    width: int
    value_width: int
    steps: tuple[ScoreStep, ...]

    def own_layout(self, name: str) -> Layout:
        if name.startswith("operand"):
            step = self.steps[int(name.removeprefix("operand"))]
            sizes = 1, self.queries if step.has_queries else 1, self.keys
            return Layout(sizes, -3 if step.has_heads else None, step.has_batch, own_dtype=_FLOAT32)
        length = self.queries if name in ("x", "y") else self.keys
        return Layout((length, self.width if name in ("x", "k") else self.value_width), -1)

    def definition(self, **operands: Array) -> Arrays:
        heads = operands["x"].shape[-1] // self.width
        q, k, v = (a.reshape(*a.shape[:2], heads, -1) for a in map(operands.__getitem__, "xkv"))
        scores = jnp.einsum(
            "nqhd,nkhd->nhqk", q, k, precision="highest", preferred_element_type=_FLOAT32
        )
        for index, step in enumerate(self.steps):
            scores = _applied(step, scores, operands.get(f"operand{index}"))
        y = jnp.einsum("nhqk,nkhd->nqhd", scores.astype(v.dtype), v, precision="highest")
        return {"y": y.reshape(*y.shape[:2], heads * self.value_width)}

    def operations(self, problem: Problem) -> Any:
        heads = problem.weight_batch * problem.batch * problem.groups
        return 2 * heads * self.queries * self.keys * (self.width + self.value_width)

    def title(self, problem: Problem) -> str:
        return f"{super().title(problem)}, {problem.groups} heads, {self.keys} keys"


def _applied(step: ScoreStep, scores: Array, operand: Any) -> Array:
    match step.kind:
        case "scale":
            return scores * step.number
        case "divisor":
            return scores / step.number
        case "bias":
            return scores + operand
        case "mask":
            return jnp.where(operand, scores, step.number)
        case "cast":
            return scores.astype(jnp.bfloat16).astype(scores.dtype)
    return jax.nn.softmax(scores)
