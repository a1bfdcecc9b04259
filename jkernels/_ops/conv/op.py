"""The convolution op: its geometry, its arrays and its definition."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jkernels._core import Arrays, Axis, Epilogue, Names, cdiv, sum_dtype
from jkernels._core.op import Layout, Op, Problem
from jkernels._core.tuning import Signature

Precision = tuple[lax.Precision, lax.Precision] | None

# The array that each other one is shaped like. A "t" marks a tangent, and a "d" a gradient.
_LIKE = {mark + name: name for mark in "td" for name in ("x", "y", "w", "bias")} | {"saved": "y"}


@dataclasses.dataclass(frozen=True)
class Convolution(Op):
    """What the three passes of a convolution share. Those are in passes.py.

    A `packed` one is causal, over sequences laid end to end. It takes `segment_positions`, the
    number of earlier inputs in each output's sequence, and ignores taps that reach further back.
    """

    name: ClassVar = "convolution"
    step: ClassVar[str]  # "forward", "tangent" or "backward"

    axes: tuple[Axis, ...]
    in_per_group: int = 1
    out_per_group: int = 1
    channels_first: bool = False
    packed: bool = False
    weight_dtype: jnp.dtype = jnp.dtype(jnp.float32)  # noqa: RUF009 (a dtype is immutable)
    precision: Precision = None
    transposed: bool = False  # The user's forward pass is this convolution's backward pass.
    written_as: str = "lax"  # in plain JAX; or as a "matmul", or as shifted "slices"
    widened_from: Any = None  # The user's 16-bit type, if a kernel is given float32 to round once.
    has_mirrored_weights: bool = False  # w was just mirrored, and XLA cancels doing so again.
    weights_first: bool = False  # whether w and dw are channels-first, though x and y are not
    x_first: bool = False  # whether x and dx are too, and are transposed round the kernel
    panel: int = 0  # If its weights are constants, prepared in panels: how wide those are.
    is_paired: bool = False  # whether those hold two inputs' bfloat16 in the place of each float32
    rounds_weights: bool = False  # whether w is float32, and stands for its cast to bfloat16

    @property
    def is_backward(self) -> bool:
        return self.step == "backward"

    @property
    def rank(self) -> int:
        return len(self.axes)

    @property
    def kernel(self) -> tuple[int, ...]:
        return tuple(axis.taps for axis in self.axes)

    @property
    def is_depthwise(self) -> bool:
        return self.in_per_group == 1

    @property
    def is_pointwise(self) -> bool:
        return max(self.kernel) == 1

    @property
    def is_causal(self) -> bool:
        """Whether it is over a sequence, with each output's last tap on its own token."""
        a = self.axes[0]
        return self.rank == a.stride == 1 and (a.low, a.high) == (a.extent - 1, 0)

    @property
    def channel_axis(self) -> int:
        """Of x and y, counted from the end."""
        return -1 - self.rank if self.channels_first else -1

    @property
    def is_w_first(self) -> bool:
        return self.channels_first or self.weights_first

    @property
    def lax_precision(self) -> Any:
        return lax.Precision.HIGHEST if self.is_depthwise else self.precision

    def arrange(self, spatial: Sequence[Any], channels: Any, *inputs: Any) -> tuple:
        """Orders facts about the own axes of x or y; or of w, with one about its inputs too."""
        return (
            (channels, *inputs, *spatial) if self.channels_first else (*spatial, *inputs, channels)
        )

    def own_layout(self, name: str) -> Layout:
        name = _LIKE.get(name, name)
        if name == "bias":
            return Layout((self.out_per_group,), -1, batched=False)
        if name == "w":
            if self.is_w_first:
                sizes = self.out_per_group, self.in_per_group, *self.kernel
                return Layout(sizes, -len(sizes), batched=False)
            return Layout((*self.kernel, self.in_per_group, self.out_per_group), -1, batched=False)
        if name == "panels":
            depth = math.prod(self.kernel) * self.in_per_group
            kr = 1 + self.is_paired
            sizes = cdiv(self.out_per_group, self.panel), depth // kr, self.panel * kr
            return Layout(sizes, None, batched=False)
        spatial = [a.size if name == "x" else a.out_size for a in self.axes]
        if name == "segment_positions":
            return Layout(self.arrange(spatial, 1), None)
        channels = {"x": self.in_per_group, "y": self.out_per_group}[name]
        if name == "x" and self.x_first:
            return Layout((channels, *spatial), -1 - self.rank)
        return Layout(self.arrange(spatial, channels), self.channel_axis)

    def definition(self, **operands: Array) -> Arrays:
        """The forward pass of one that is not packed."""
        x, padding = operands["x"], [(axis.low, axis.high) for axis in self.axes]
        left = min(a.size + min(a.low, 0) + min(a.high, 0) for a in self.axes)
        # Before 0.12.1, XLA reads out of bounds when one operation both crops and pads.
        if min(map(min, padding)) < 0 and (left <= 0 or jax.__version_info__ < (0, 12, 1)):
            x, padding = self.crop(x)
        space = "DHW"[-self.rank :]
        data = "N" + "".join(self.arrange(space, "C"))
        y = lax.conv_general_dilated(
            x,
            operands["w"],
            window_strides=[axis.stride for axis in self.axes],
            padding=padding,
            rhs_dilation=[axis.dilation for axis in self.axes],
            dimension_numbers=(data, "".join(self.arrange(space, "O", "I")), data),
            feature_group_count=self.groups("x", x.shape),
            precision=self.lax_precision,
        )
        return {"y": y}

    def widened(self, times: int, mapped: list[str], arrays: Arrays, results: Names) -> Self | None:
        """Many filters on one x are one layer with all of their outputs."""
        like_x = {name for name in (*arrays, *results) if _LIKE.get(name, name) == "x"}
        of_weights = any(not self.layout(name).batched for name in (*mapped, *results))
        if (
            not like_x
            or like_x & {*mapped, *results}
            or not of_weights
            or self.panel
            or self.packed
        ):
            return None
        types = [jax.typeof(array) for array in arrays.values()]
        x = arrays[min(like_x)]
        is_plain = (
            all(t.sharding.mesh.empty for t in types) and isinstance(times, int) and times > 1
        )
        if (
            not is_plain
            or self.groups("x", x.shape) > 1
            or self.implementation not in (None, "cpu")
        ):
            return None
        return self.replace(out_per_group=times * self.out_per_group)

    def simplified(self, groups: int) -> Self:
        """The same sums of the same flat arrays, with as few axes as can be.

        An axis that the kernel covers exactly is more input channels, if it lies next to those.
        """

        def is_covered(a: Axis) -> bool:
            return a.out_size == 1 and a.low == 0 and a.taps == a.extent == a.size

        axes = [a for a in self.axes if not (is_covered(a) and a.size == 1)]
        inner, inputs = 0 if self.channels_first else -1, self.in_per_group
        while (
            axes
            and groups == 1
            and not (self.weights_first or self.panel * self.channels_first)
            and is_covered(axes[inner])
        ):
            inputs *= axes.pop(inner).size
        if self.packed or len(axes) == self.rank:
            return self
        return self.replace(axes=tuple(axes) or (Axis(1, 1),), in_per_group=inputs)

    def packed_weights(self, w: np.ndarray, panel: int, is_paired: bool = False) -> np.ndarray:
        """The "panels" that an op with these fields takes in place of an ungrouped w."""
        w = np.moveaxis(w, (0, 1), (-1, -2)) if self.is_w_first else w
        w = w.astype(jnp.bfloat16 if is_paired else np.float32, copy=False)
        w, kr = w.reshape(-1, self.out_per_group), 1 + is_paired
        w = np.pad(w, [(0, 0), (0, spare)]) if (spare := -self.out_per_group % panel) else w
        lanes = w.reshape(len(w) // kr, kr, -1, panel).transpose(2, 0, 3, 1)
        return lanes.copy().reshape(*lanes.shape[:2], -1)

    def around_kernel(self, run: Callable[[Self, Arrays], Arrays], arrays: Arrays) -> Arrays:
        if not self.x_first:
            return run(self, arrays)
        moved = {"x": jnp.moveaxis(arrays["x"], -1 - self.rank, -1)} if "x" in arrays else {}
        found = run(self.replace(x_first=False), arrays | moved)
        return found | (
            {"dx": jnp.moveaxis(found["dx"], -1, -1 - self.rank)} if "dx" in found else {}
        )

    def with_ordinary_weights(self, arrays: Arrays) -> tuple[Self, Arrays]:
        arrays = dict(arrays)
        if self.weights_first and "w" in arrays:
            arrays["w"] = jnp.moveaxis(arrays["w"], self._first_axes, (-1, -2))
        if self.rounds_weights:
            arrays["w"] = arrays["w"].astype(self.weight_dtype)
        if not self.panel:
            return self.replace(weights_first=False, rounds_weights=False), arrays
        w = arrays.pop("panels")
        w = jnp.moveaxis(w.reshape(*w.shape[:-1], self.panel, -1), (-3, -1), (-4, -3))
        w = w.reshape(*w.shape[:-4], *self.kernel, self.in_per_group, -1)[..., : self.out_per_group]
        if self.channels_first:
            w = jnp.moveaxis(w, (-1, -2), self._first_axes)
        return self.replace(panel=0, is_paired=False), arrays | {"w": w.astype(self.weight_dtype)}

    def as_stored(self, results: Arrays) -> Arrays:
        if self.weights_first and "dw" in results:
            return results | {"dw": jnp.moveaxis(results["dw"], (-1, -2), self._first_axes)}
        return results

    @property
    def _first_axes(self) -> tuple[int, int]:
        """Those of the outputs and the inputs, in channels-first weights."""
        return -2 - self.rank, -1 - self.rank

    def channels_last(self) -> Self | None:
        if self.x_first:
            return self.replace(x_first=False)
        if not self.channels_first or self.packed or self.panel:
            return None
        return self.replace(channels_first=False, weights_first=True)

    def operations(self, problem: Problem) -> Any:
        products = len({"y", "dx", "dw"}.intersection(problem.results))
        terms = 2 * products * math.prod(self.kernel) * self.in_per_group
        return math.prod(problem.shape("y")) * (terms + len(self.epilogue.steps))

    def crop(self, x: Array) -> tuple[Array, list[tuple[int, int]]]:
        """Applies the negative amounts of padding, and returns the padding that is left to do."""
        left = []
        for dim, axis in enumerate(self.axes, 1 + self.channels_first):
            first = min(max(-axis.low, 0), axis.size)
            end = max(axis.size + min(axis.high, 0), first)
            x = lax.slice_in_dim(x, first, end, axis=dim)
            missing = axis.padded_size - (end - first)
            before = min(max(axis.low, 0), missing)
            left.append((before, missing - before))
        return x, left

    def signature(self, problem: Problem) -> Signature | None:
        def each(values: Iterable[Any]) -> str:
            return "x".join(map(str, values))

        precisions = dict.fromkeys(own.name.lower() for own in self.precision or ())
        w = ",".join(map(str, self.own_shape("w", problem.groups)))
        layer = {
            f"{problem.type_of('x')} * [{w}]": True,
            "channels-first": self.channels_first,
            "weights-first": self.weights_first,
            "x-first": self.x_first,
            f"stride {each(a.stride for a in self.axes)}": any(a.stride > 1 for a in self.axes),
            f"dilation {each(a.dilation for a in self.axes)}": any(
                a.dilation > 1 for a in self.axes
            ),
            f"padding {each(f'{a.low}:{a.high}' for a in self.axes)}": any(
                a.low or a.high for a in self.axes
            ),
            "segments": self.packed,
        }
        step = {
            " ".join(problem.results): True,
            str(self.epilogue): str(self.epilogue),
            f"{jnp.dtype(self.weight_dtype)} weights": self.weight_dtype != problem.dtype,
            "prepared": self.panel,
            f"precision {' '.join(precisions)}": self.precision,
        }
        return Signature(*(", ".join(filter(own.get, own)) for own in (layer, step)))

    def exact(self, arrays: Arrays) -> tuple[Self, Arrays]:
        op, arrays = self, dict(arrays)
        if "saved" in arrays:  # What it holds depends on its type.
            dz = self.epilogue.nonlinearity.times_derivative(arrays.pop("saved"), arrays["dy"])
            op, arrays["dy"] = self.replace(epilogue=Epilogue()), dz
        highest = (lax.Precision.HIGHEST,) * 2
        op = op.replace(precision=highest, weight_dtype=sum_dtype(self.weight_dtype))
        return Op.exact(op, arrays)

    def title(self, problem: Problem) -> str:
        ungrouped = "pointwise" if self.is_pointwise else "dense"
        family = (
            "depthwise" if self.is_depthwise else "grouped" if problem.groups > 1 else ungrouped
        )
        step, given = self.step, "x"
        if self.transposed:
            step, given = "transposed" if self.is_backward else "transposed derivative", "y"
        parts = [f"{family} {step} of {problem.type_of(given)}"]
        for option, field in (("kernel", "taps"), ("stride", "stride"), ("dilation", "dilation")):
            values = [getattr(axis, field) for axis in self.axes]
            if option == "kernel" or max(values) > 1:
                parts.append(f"{option} {'x'.join(map(str, values))}")
        return ", ".join(parts)
