"""The pooling op, which `accelerate` makes of `lax.reduce_window`."""

import dataclasses
from typing import ClassVar, Self

import numpy as np
from jax import Array, lax

from jkernels._core import Arrays, Axis
from jkernels._core.op import Layout, Problem
from jkernels._ops.backward import WithBackward


@dataclasses.dataclass(frozen=True)
class Pool(WithBackward):
    """The maximum or the sum of each window. Each channel is a group."""

    name: ClassVar = "pooling"
    has_epilogue: ClassVar = True

    axes: tuple[Axis, ...]
    is_max: bool
    channels_first: bool = False

    def own_layout(self, name: str) -> Layout:
        sizes = [a.size if name == "x" else a.out_size for a in self.axes]
        return (
            Layout((1, *sizes), -1 - len(sizes)) if self.channels_first else Layout((*sizes, 1), -1)
        )

    def channels_last(self) -> Self | None:
        return self.replace(channels_first=False) if self.channels_first else None

    def definition(self, **operands: Array) -> Arrays:
        axes = [Axis(1, 1), *self.axes]
        axes.insert(1 if self.channels_first else len(axes), Axis(1, 1))
        y = lax.reduce_window(
            operands["x"],
            *((-np.inf, lax.max) if self.is_max else (0.0, lax.add)),
            window_dimensions=[a.taps for a in axes],
            window_strides=[a.stride for a in axes],
            padding=[(a.low, a.high) for a in axes],
            window_dilation=[a.dilation for a in axes],
        )
        return {"y": y}

    def title(self, problem: Problem) -> str:
        window = "x".join(str(axis.taps) for axis in self.axes)
        return f"{'max' if self.is_max else 'sum'} {super().title(problem)}, window {window}"
