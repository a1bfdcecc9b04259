"""The convolution of 8-bit integers, which `accelerate` makes of a quantised layer."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array, lax

from jkernels._core import Arrays, Axis, Epilogue, Names, autodiff, primitive
from jkernels._core.op import Layout, Problem, WithDerivatives

BYTES = (jnp.int8, jnp.uint8)
_NUMBERS = ("zero_point", "next_scale", "next_zero_point")


@dataclasses.dataclass(frozen=True)
class Quantiser:
    """The nearest integer to z / "next_scale" + "next_zero_point", within its bounds.

    Either operand may be absent.
    """

    low: int
    high: int
    divides: bool = True  # or else it multiplies

    def apply(self, z: Array, operands: Mapping[str, Array]) -> Array:
        if (scale := operands.get("next_scale")) is not None:
            z = z / scale if self.divides else z * scale
        return jnp.round(z + operands.get("next_zero_point", -0.0)).clip(self.low, self.high)


@dataclasses.dataclass(frozen=True)
class IntegerConvolution(WithDerivatives):
    """The int32 sums of (x - "zero_point") * w, channels-last. The padding adds nothing.

    Unless y is those sums, they become float32 and take the epilogue, and then any quantiser.
    """

    name: ClassVar = "integer convolution"

    axes: tuple[Axis, ...]
    in_per_group: int
    out_per_group: int
    weight_dtype: jnp.dtype
    result_dtype: jnp.dtype = jnp.dtype(jnp.int32)  # noqa: RUF009 (a dtype is immutable)
    has_zero_point: bool = False
    quantiser: Quantiser | None = None

    @property
    def terms(self) -> int:
        """Of each sum."""
        return math.prod(axis.taps for axis in self.axes) * self.in_per_group

    def own_layout(self, name: str) -> Layout:
        if name in _NUMBERS:
            return Layout((1,), None, batched=False)
        if name == "w":
            taps = (axis.taps for axis in self.axes)
            return Layout((*taps, self.in_per_group, self.out_per_group), -1, batched=False)
        if name == "x":
            return Layout((*(axis.size for axis in self.axes), self.in_per_group), -1)
        sizes = *(axis.out_size for axis in self.axes), self.out_per_group
        return Layout(sizes, -1, own_dtype=self.result_dtype)

    def definition(self, **operands: Array) -> Arrays:
        x, w, space = operands["x"], operands["w"], "DHW"[-len(self.axes) :]
        if self.has_zero_point or x.dtype != w.dtype:
            x, w = x.astype(jnp.int32) - operands.get("zero_point", 0), w.astype(jnp.int32)
        sums = lax.conv_general_dilated(
            x,
            w,
            window_strides=[axis.stride for axis in self.axes],
            padding=[(axis.low, axis.high) for axis in self.axes],
            lhs_dilation=[axis.input_dilation for axis in self.axes],
            rhs_dilation=[axis.dilation for axis in self.axes],
            dimension_numbers=(f"N{space}C", f"{space}IO", f"N{space}C"),
            feature_group_count=self.groups("x", x.shape),
            preferred_element_type=jnp.int32,
        )
        return {"y": sums}

    def finish(
        self, steps: Epilogue, z: Array, arrays: Mapping[str, Array], results: Names, dtype: Any
    ) -> Arrays:
        if self.result_dtype == jnp.int32:
            return {"y": z}
        z = super().finish(steps, z.astype(jnp.float32), arrays, results, jnp.float32)["y"]
        if self.quantiser:
            numbers = {n: self.against_y(arrays[n], z.ndim) for n in _NUMBERS if n in arrays}
            z = self.quantiser.apply(z, numbers)
        return {"y": z.astype(self.result_dtype)}

    def jvp(self, results: Names, primals: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
        """Only the steps have derivatives, and those are left to JAX."""
        if self.result_dtype != jnp.float32 or not tangents:
            return primitive.bind(self, results, **primals), {}
        own = {name: a for name, a in primals.items() if name not in self.epilogue.operands}
        z = primitive.bind(self.replace(epilogue=Epilogue()), results, **own)["y"]
        finish = functools.partial(self.finish, self.epilogue, z, results=results, dtype=z.dtype)
        return autodiff.partial_jvp(finish, primals, tangents)

    def transpose(self, known: Arrays, unknown: dict[str, Any], cotangents: Arrays) -> Arrays:
        return autodiff.transpose_by_definition(self, known, unknown, cotangents)

    def operations(self, problem: Problem) -> Any:
        terms = self.terms // math.prod(axis.input_dilation for axis in self.axes)
        return math.prod(problem.shape("y")) * (2 * terms + len(self.epilogue.steps))

    def title(self, problem: Problem) -> str:
        kernel = "x".join(str(axis.taps) for axis in self.axes)
        outputs = problem.groups * self.out_per_group
        return f"{super().title(problem)}, kernel {kernel}, to {outputs} {self.result_dtype}"
