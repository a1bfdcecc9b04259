"""Derivatives for an op whose backward pass is a kernel that reads the forward pass's operands.

Its JVP binds Tangent, whose transpose binds Backward, so training keeps nothing but the operands.
Forward mode and higher orders come from those two ops' definitions, which differentiate the op's.
"""

import dataclasses
import functools
from typing import Any, ClassVar, Self

import jax

from jkernels._core import Arrays, Epilogue, Names, autodiff, primitive
from jkernels._core.op import Layout, Op, Problem, WithDerivatives


class WithBackward(WithDerivatives):
    # Operands that follow from the others, and only spare a kernel work. They need no tangents.
    redundant: ClassVar[Names] = ()

    def backward_steps(self) -> int:
        """How long a prefix of the epilogue the backward pass takes."""
        return 0

    def keeping_operands(self) -> Self:
        """The same op, if its operands are read again later."""
        return self

    def jvp(self, results: Names, primals: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
        op, count = self.keeping_operands(), self.backward_steps()
        tangents = {name: own for name, own in tangents.items() if name not in self.redundant}
        if tangents and count < len(op.epilogue.steps):
            function = functools.partial(op.in_part, count, results, _y)
            return autodiff.partial_jvp(function, primals, tangents)

        found, terms = primitive.bind(op, results, **primals), []
        if count and op.epilogue.steps[-1].kind == "residual":  # Its gradient is dy itself.
            op = op.replace(epilogue=op.epilogue.split(count - 1)[0])
            primals = {name: own for name, own in primals.items() if name != "residual"}
            terms += [{"y": tangents.pop("residual")}] if "residual" in tangents else []
        if tangents:
            moving = {f"t{name}": own for name, own in tangents.items()}
            terms.append(primitive.bind(Tangent.of(op), results, **primals, **moving))
        return found, jax.tree.map(lambda a, *rest: sum(rest, a), *terms) if terms else {}

    def transpose(self, known: Arrays, unknown: dict[str, Any], cotangents: Arrays) -> Arrays:
        return autodiff.transpose_by_definition(self, known, unknown, cotangents)


@dataclasses.dataclass(frozen=True)
class _Derivative(Op):
    """It has the forward op's operands. A "t" marks a tangent, and a "d" a gradient."""

    forward: Any

    @classmethod
    def of(cls, forward: Op, weight_axes: int | None = None) -> Self:
        axes = forward.weight_axes if weight_axes is None else weight_axes
        return cls(forward.replace(weight_axes=0), weight_axes=axes, checks_nan=forward.checks_nan)

    def own_layout(self, name: str) -> Layout:
        return self.forward.layout(name[1:] if name[0] in "td" else name)

    def channels_last(self) -> Self | None:
        forward = self.forward.channels_last()
        return forward and self.replace(forward=forward)

    def operations(self, problem: Problem) -> Any:
        return 2 * self.forward.operations(problem.replace(op=self.forward))

    def covered_steps(self) -> Epilogue:
        return self.forward.epilogue

    def title(self, problem: Problem) -> str:
        title = self.forward.title(problem.replace(op=self.forward))
        return title.replace(" of ", f" {self.name} of ", 1)

    def _plain(self, arrays: Arrays) -> Arrays:
        op = self.forward
        found = op.definition(**{n: a for n, a in arrays.items() if n not in op.epilogue.operands})
        if "y" in found:
            found |= op.finish(op.epilogue, found["y"], arrays, ("y",), found["y"].dtype)
        return found


class Tangent(_Derivative, WithDerivatives):
    name: ClassVar = "tangent"

    def definition(self, **operands: jax.Array) -> Arrays:
        tangents, primals = _marked("t", operands)
        return autodiff.partial_jvp(self._plain, primals, tangents)[1]

    def jvp(self, results: Names, primals: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
        return autodiff.jvp_by_definition(self, results, primals, tangents)

    def transpose(self, known: Arrays, unknown: dict[str, Any], cotangents: Arrays) -> Arrays:
        op, wanted = Backward.of(self.forward, self.weight_axes), [name[1:] for name in unknown]
        given = _marked("t", known)[1] | {f"d{name}": own for name, own in cotangents.items()}
        found = primitive.bind(op, tuple(f"d{name}" for name in wanted), **given)
        return {f"t{name}": found[f"d{name}"] for name in wanted}


class Backward(_Derivative):
    name: ClassVar = "backward"

    def definition(self, **operands: jax.Array) -> Arrays:
        cotangents, primals = _marked("d", operands)
        floats = {name: own for name, own in primals.items() if own.dtype != bool}
        (found,) = jax.vjp(lambda own: self._plain(primals | own), floats)[1](cotangents)
        return {f"d{name}": own for name, own in found.items()}


def _y(op: Op, **arrays: jax.Array) -> jax.Array:
    return primitive.bind(op, ("y",), **arrays)["y"]


def _marked(mark: str, arrays: Arrays) -> tuple[Arrays, Arrays]:
    """Those whose names have a mark, without it; and the others."""
    own = {name[1:]: array for name, array in arrays.items() if name[0] == mark}
    return own, {name: array for name, array in arrays.items() if name[0] != mark}
