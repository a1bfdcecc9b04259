"""An op, and a problem: one device's share of a call to it."""

import abc
import dataclasses
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar, cast

import jax.numpy as jnp
from jax import Array

from jkernels._core.epilogue import Epilogue, sum_dtype
from jkernels._core.placement import Device
from jkernels._core.source import Source
from jkernels._core.tuning import Signature, Tuning

Names = tuple[str, ...]
Arrays = dict[str, Array]


class Layout(NamedTuple):
    """An array's own axes, which follow those of the weight batch and any of the batch."""

    sizes: tuple[int, ...]  # with the channels of one group
    channel_axis: int | None  # counted from the end; None if all the groups share the array
    batched: bool = True  # A result that is not is a sum over the batch, in the type of sums.
    is_statistic: bool = False  # A batched array that is in the type of sums too.
    own_dtype: Any = None  # of a result whose type does not follow from x's

    @property
    def is_activation(self) -> bool:
        return self.batched and self.channel_axis is not None and not self.is_statistic

    def dtype(self, of_x: Any) -> jnp.dtype:
        """That of a result."""
        if self.own_dtype is not None:
            return self.own_dtype
        return of_x if self.batched and not self.is_statistic else sum_dtype(of_x)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Op(abc.ABC):
    """A function of named arrays, among them "x" and "y". Subclasses add its static parameters.

    It treats each element of the batch, and each group of channels, on its own. So those are the
    axes that may be divided among devices, and an op does not record their sizes.
    """

    name: ClassVar[str]  # under which backends list its kernels
    has_epilogue: ClassVar = False  # whether `accelerate` may add steps to it

    epilogue: Epilogue = dataclasses.field(default_factory=Epilogue)  # applied to y
    source: Source | None = None  # If x is made of other arrays, those are operands in its place.
    implementation: str | None = None
    tuning: Tuning | None = None
    checks_nan: bool = False  # whether `checkify` should see a NaN in its results
    may_round: bool = False  # whether the user's program rounds y before the steps
    weight_axes: int = 0  # The weight batch: leading axes of every array, which `vmap` adds.

    @abc.abstractmethod
    def own_layout(self, name: str) -> Layout:
        """Of an operand or a result. The epilogue's need none."""

    @abc.abstractmethod
    def definition(self, **operands: Array) -> Arrays:
        """The results before the epilogue, in plain JAX, for one batch axis and no weight batch."""

    def compose(
        self, problem: "Problem", run: Callable[[Arrays], Arrays], arrays: Arrays
    ) -> Arrays:
        """The results on one device, where `run` is the chosen kernel."""
        return run(arrays)

    def around_kernel(self, run: Callable[[Self, Arrays], Arrays], arrays: Arrays) -> Arrays:
        """One run of a kernel, to which it may give another op and other arrays."""
        return run(self, arrays)

    def with_ordinary_weights(self, arrays: Arrays) -> tuple[Self, Arrays]:
        """The same for a kernel that does not know the form in which its weights are stored."""
        return self, arrays

    def as_stored(self, results: Arrays) -> Arrays:
        """Its results, from those of `with_ordinary_weights`."""
        return results

    def channels_last(self) -> Self | None:
        """If it is channels-first: the same of activations whose channel axes are moved last."""
        return None

    def operations(self, problem: "Problem") -> Any:
        """For `explain`: about how much arithmetic it does."""
        return math.prod(problem.shape("x")) * (2 + len(self.covered_steps().steps))

    def widened(self, times: int, mapped: list[str], arrays: Arrays, results: Names) -> Self | None:
        """With so many times y's channels, if that is the way to map over these operands."""
        return None

    def layers_of(self, problem: "Problem") -> list["Problem"]:
        """The layers that it is made of."""
        return [problem]

    def covered_steps(self) -> Epilogue:
        """For `explain`: the steps that it applies, or differentiates."""
        return self.epilogue

    def title(self, problem: "Problem") -> str:
        """For `explain`."""
        return f"{self.name} of {problem.type_of('x')}"

    def signature(self, problem: "Problem") -> Signature | None:
        """None if `autotune` leaves it alone."""
        return None

    def exact(self, arrays: Arrays) -> tuple[Self, Arrays]:
        """The same on the `xla` backend at full precision, for `autotune` to compare with."""
        wide = {
            name: a.astype(sum_dtype(a.dtype)) if jnp.issubdtype(a.dtype, jnp.floating) else a
            for name, a in arrays.items()
        }
        return self.replace(implementation="xla", tuning=None), wide

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def layout(self, name: str) -> Layout:
        """Of any array. Tracing asks often, so the answers are kept."""
        known = vars(self).setdefault("_layouts", {})
        return known.get(name) or known.setdefault(name, self._layout(name))

    def _layout(self, name: str) -> Layout:
        if self.is_of_source(name):
            return cast(Source, self.source).layouts[name]
        kind = self.epilogue.operands.get(name)
        if not kind:
            return self.own_layout("y" if name == "derivative" else name)
        y: Any = self.own_layout("y")
        if kind == "embedding":
            axes = enumerate(y.sizes, -len(y.sizes))
            return y._replace(sizes=tuple(n if i == y.channel_axis else 1 for i, n in axes))
        return y if kind == "residual" else Layout((y.sizes[y.channel_axis],), -1, batched=False)

    def is_of_source(self, name: str) -> bool:
        return self.source is not None and name in self.source.layouts

    def ordered(self, names: Iterable[str]) -> Names:
        """Operands, with one that is like x or y first."""
        steps = self.epilogue.operands
        return tuple(sorted(names, key=lambda n: n in steps or not self.layout(n).is_activation))

    def own_shape(self, name: str, groups: int) -> tuple[int, ...]:
        sizes, axis, *_ = self.layout(name)
        if self.is_of_source(name):
            return sizes
        return tuple(n * groups if i == axis else n for i, n in enumerate(sizes, -len(sizes)))

    def groups(self, name: str, shape: Sequence[int]) -> int:
        """How many the array `name` has, if this is its shape."""
        if self.is_of_source(name):
            return cast(Source, self.source).groups
        layout: Any = self.layout(name)
        return shape[layout.channel_axis] // layout.sizes[layout.channel_axis]

    def leading(self, name: str, facts: Sequence[Any]) -> tuple[tuple, tuple]:
        """Of facts about an array's axes, those about the weight batch and about the batch."""
        end = len(facts) - len(self.layout(name).sizes)
        return tuple(facts[: self.weight_axes]), tuple(facts[self.weight_axes : end])

    def shape(self, name: str, like_name: str, like: Sequence[int]) -> tuple[int, ...]:
        """Of the array `name`, given that of a batched one."""
        weights, batch = self.leading(like_name, like)
        own = self.own_shape(name, self.groups(like_name, like))
        return *weights, *(batch if self.layout(name).batched else ()), *own

    def label(self, problem: "Problem") -> str:
        """The title as a name, for the profiler."""
        return re.sub(r"\W+", "_", self.title(problem).replace(" of ", " ")).strip("_")

    def against_y(self, operand: Array, ndim: int) -> Array:
        """An operand of the epilogue, reshaped to broadcast against a y of so many axes."""
        if operand.ndim == ndim:
            return operand
        channels = ndim + (self.own_layout("y").channel_axis or 0)
        return jnp.expand_dims(operand, [i for i in range(operand.ndim - 1, ndim) if i != channels])

    def finish(
        self, steps: Epilogue, z: Array, arrays: Mapping[str, Array], results: Names, dtype: Any
    ) -> Arrays:
        """Applies the last steps of the epilogue in plain JAX, and rounds to `dtype`."""
        operands = {name: self.against_y(arrays[name], z.ndim) for name in steps.operands}
        earlier, last = steps.split_at_nonlinearity()
        z = earlier.apply(z, operands)
        found = {"y": last.apply(z, {})}
        if "derivative" in results:
            found["derivative"] = last.nonlinearity.derivative(z)
        return {name: array.astype(dtype) for name, array in found.items()}

    def in_part(
        self, count: int, results: Names, run: Callable[..., Array], arrays: Arrays
    ) -> Arrays:
        """Runs only so many steps in `run(op, **arrays)`, and the rest in plain JAX.

        They run in the type of sums, so that y is rounded once. That means widening x, which a
        layer that may round is spared before a scale.
        """
        (fused, rest), dtype = self.epilogue.split(count), arrays["x"].dtype
        is_scaled = rest.matching(("scale",)) or rest.matching(("divisor",))
        wide = dtype if self.may_round and is_scaled else sum_dtype(dtype)
        own = {
            name: array.astype(wide) if self.layout(name).is_activation else array
            for name, array in arrays.items()
            if name not in rest.operands
        }
        z = run(self.replace(epilogue=fused), **own).astype(sum_dtype(dtype))
        return self.finish(rest, z, arrays, results, dtype)


class WithDerivatives(Op):
    """An op with a backward kernel, whose rules bind that in place of the definition."""

    @abc.abstractmethod
    def jvp(self, results: Names, primals: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
        """The results and their tangents. A tangent that is left out is zero, in and out."""

    @abc.abstractmethod
    def transpose(self, known: Arrays, unknown: dict[str, Any], cotangents: Arrays) -> Arrays:
        """The cotangents of the operands that are `unknown`, and given by their types."""


class Parts(NamedTuple):
    """One of the leading axes, cut into so many."""

    axis: int
    number: Any
    mesh_axes: tuple[str, ...] = ()  # If there are any, each device has one part.


OpType = TypeVar("OpType", bound=Op)


@dataclasses.dataclass(frozen=True)
class Problem(Generic[OpType]):
    """What a kernel is asked to do. Each index of the weight batch has its own `batch` of x."""

    op: OpType
    results: Names
    weight_batch: int
    batch: int
    groups: int
    dtype: jnp.dtype
    platform: str
    auto_sharded: bool = False
    device: Device = Device()  # noqa: RUF009 (it is immutable)
    may_have_copies: bool = False  # whether Auto axes may give two devices the same part of x
    exporting: bool = False
    parts: Parts | None = None  # If it is one of several, as in parts.py.
    offloaded: bool = False  # to the host, from an accelerator's program
    has_constant_weights: bool = False  # which will be prepared, if the chosen kernel can use that

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape("x") or 0 in self.shape("y")

    def shape(self, name: str) -> tuple[int, ...]:
        batch = (self.batch,) if self.op.layout(name).batched else ()
        return self.weight_batch, *batch, *self.op.own_shape(name, self.groups)

    def result_dtype(self, name: str) -> jnp.dtype:
        return self.op.layout(name).dtype(self.dtype)

    def type_of(self, name: str) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape(name)[self.weight_batch == 1 :]))}]"

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)
