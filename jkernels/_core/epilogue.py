"""The steps that follow an op's sums, as oneDNN's post-ops do."""

import dataclasses
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jkernels._core import activations


def sum_dtype(dtype: DTypeLike) -> jnp.dtype:
    """The type in which arrays of `dtype` are summed."""
    return jnp.dtype(jnp.float64 if dtype == jnp.float64 else jnp.float32)


@dataclasses.dataclass(frozen=True)
class Binary:
    """A "scale", a "divisor" or a "bias" has a number for each channel.

    An "embedding" is added, and has one for each image and channel. A "residual" is like y.
    """

    kind: str
    operand: str

    @property
    def is_added(self) -> bool:
        return self.kind in ("bias", "embedding", "residual")

    @property
    def is_by_channel(self) -> bool:
        return self.kind not in ("embedding", "residual")

    def apply(self, z: Array, operand: Array) -> Array:
        operand = operand.astype(z.dtype)
        return (
            z + operand if self.is_added else z * operand if self.kind == "scale" else z / operand
        )


@dataclasses.dataclass(frozen=True)
class Activation:
    kind: ClassVar = "activation"
    name: str
    alpha: float | None = None

    def value(self, z: Array) -> Array:
        row = activations.FUNCTIONS[self.name]
        return (row.value or row.plain)(z, *self._parameters)

    def derivative(self, z: Array) -> Array:
        return activations.FUNCTIONS[self.name].derivative(z, *self._parameters)

    @property
    def _parameters(self) -> tuple[float, ...]:
        return () if self.alpha is None else (self.alpha,)


@dataclasses.dataclass(frozen=True)
class Clamp:
    """It is false if it has no bound.

    Its derivative at a bound is 0, unless it `splits_ties` as `jnp.maximum` does. No kernel finds
    that derivative, so under differentiation such a clamp is left to JAX.
    """

    kind: ClassVar = "clamp"
    low: float = -math.inf
    high: float = math.inf
    splits_ties: bool = False

    def __bool__(self) -> bool:
        return (self.low, self.high) != (-math.inf, math.inf)

    def value(self, y: Array) -> Array:
        y = y if self.low == -math.inf else jnp.maximum(y, self.low)
        return y if self.high == math.inf else jnp.minimum(y, self.high)

    def mask(self, y: Array, values: Array) -> Array:
        """`values` where y is strictly between the bounds, and 0 elsewhere."""
        if not self:
            return values
        if self.high == math.inf:
            return jnp.where(y > self.low, values, 0.0)
        is_inside = y < self.high if self.low == -math.inf else (y > self.low) & (y < self.high)
        return jnp.where(is_inside, values, 0.0)


@dataclasses.dataclass(frozen=True)
class Cast:
    """Rounds to a 16-bit type, where the user's program does so between two steps."""

    kind: ClassVar = "cast"
    dtype: jnp.dtype


Step = Binary | Activation | Clamp | Cast


def named_activation(name: str) -> Activation | Clamp:
    if name in activations.CLAMPS:
        return Clamp(*activations.CLAMPS[name])
    return Activation(name, activations.FUNCTIONS[name].alpha)


@dataclasses.dataclass(frozen=True)
class Nonlinearity:
    """An activation and then a clamp. It is false if it has neither.

    Its backward pass needs one *saved* array. That is the output where the output shows the
    derivative, and otherwise the derivative.
    """

    activation: Activation | None = None
    clamp: Clamp = dataclasses.field(default_factory=Clamp)

    def __bool__(self) -> bool:
        return bool(self.activation or self.clamp)

    def saves_output(self, dtype: DTypeLike) -> bool:
        # A 16-bit output rounds 5.99 to 6, and so cannot tell whether a bound other than 0 acted.
        is_at_zero = self.clamp.low in (0, -math.inf) and self.clamp.high in (0, math.inf)
        return not self.activation and (jnp.dtype(dtype).itemsize >= 4 or is_at_zero)

    def activate(self, z: Array) -> Array:
        return self.activation.value(z) if self.activation else z

    def value(self, z: Array) -> Array:
        return self.clamp.value(self.activate(z))

    def derivative(self, z: Array) -> Array:
        unclamped = self.activation.derivative(z) if self.activation else jnp.ones_like(z)
        return self.clamp.mask(self.activate(z), unclamped)

    def times_derivative(self, saved: Array | None, dy: Array) -> Array:
        """In the type of sums. Where the derivative is 0, so is the product, even of a NaN."""
        dy = dy.astype(sum_dtype(dy.dtype))
        if saved is None:
            return dy
        if self.saves_output(saved.dtype):
            return self.clamp.mask(saved, dy)
        return jnp.where(saved == 0, 0, dy) * saved.astype(dy.dtype)

    def differentiable(self, z: Array) -> Array:
        """`value`, for use outside the kernels, with the derivative that they give it."""

        def jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
            (z,), (tz,) = primals, tangents
            return value(z), self.derivative(z) * tz if self.activation else self.clamp.mask(z, tz)

        value = jax.custom_jvp(lambda z: self.value(z))
        value.defjvp(jvp)
        return value(z)


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """Steps in any order. It is false if it has none."""

    steps: tuple[Step, ...] = ()
    last_cast: Cast | None = None  # The user's, after the steps. Storing y does it.

    def __bool__(self) -> bool:
        return bool(self.steps)

    def __str__(self) -> str:
        """Part of a `Signature`. There a divisor is a scale, and biases in a row are one.

        It ends before an embedding, as it does in stored tunings.
        """

        def word(step: Step) -> str:
            if isinstance(step, Activation):
                return step.name + ("" if step.alpha is None else f"({step.alpha:g})")
            return f"clamp({step.low:g},{step.high:g})" if isinstance(step, Clamp) else step.kind

        steps = itertools.takewhile(lambda step: step.kind != "embedding", self.steps)
        words = " ".join(word(step) for step in steps if not isinstance(step, Cast))
        return re.sub("bias( bias)+", "bias", words).replace("divisor", "scale")

    @property
    def operands(self) -> dict[str, str]:
        """The kind of step that each operand belongs to."""
        return {step.operand: step.kind for step in self.steps if isinstance(step, Binary)}

    def then(self, step: Activation | Clamp | Cast | str) -> "Epilogue":
        """With one more step. A binary step is given as its kind, which also names its operand."""
        steps, cast = self.steps, self.last_cast
        if cast and not isinstance(step, Clamp):  # It makes no difference if a clamp comes first.
            steps, cast = (*steps, cast), None
        if isinstance(step, str):
            earlier = [*self.operands.values()].count(step)
            return Epilogue((*steps, Binary(step, f"{step}{earlier or ''}")))
        if isinstance(step, Clamp) and steps and isinstance(last := steps[-1], Clamp):
            bounds = [min(max(bound, step.low), step.high) for bound in (last.low, last.high)]
            # Ties that are split twice are not split in half.
            is_one_pair = last.high == -step.low == math.inf or step.high == -last.low == math.inf
            is_split_once = is_one_pair and bounds[0] < bounds[1]
            if step.splits_ties == last.splits_ties and (is_split_once or not step.splits_ties):
                steps, step = steps[:-1], Clamp(bounds[0], bounds[1], step.splits_ties)
        return Epilogue((*steps, step), cast) if step else self

    def cast_to(self, dtype: jnp.dtype) -> "Epilogue":
        return Epilogue(self.steps, Cast(dtype))

    @property
    def has_cast(self) -> bool:
        return bool(self.last_cast) or any(isinstance(step, Cast) for step in self.steps)

    def matching(self, kinds: Sequence[str], names: Sequence[str] = activations.NAMES) -> int:
        """The length of the longest prefix that has these kinds, in order, and these names.

        The kind "shift" is a bias just after a scale.
        """
        left, shifts = iter(kinds), {shift for scale, shift in self.affines() if scale} - {None}
        for index, step in enumerate(self.steps):
            kind = "shift" if getattr(step, "operand", None) in shifts else step.kind
            if kind not in left or (isinstance(step, Activation) and step.name not in names):
                return index
        return len(self.steps)

    def matching_one_affine(self) -> int:
        """As `matching`: a scale and its shift, or a bias; then the steps that may follow."""
        last = ("cast", "residual", "activation", "clamp")
        return max(self.matching((*own, *last)) for own in (["scale", "shift"], ["bias"]))

    def by_channel(self) -> list[Binary]:
        """The steps at its start that have a number for each channel."""
        found = []
        for step in self.steps:
            if not isinstance(step, Binary) or not step.is_by_channel:
                break
            found.append(step)
        return found

    def affines(self) -> list[tuple[str | None, str | None]]:
        """Those steps, but for a bias that comes first, as pairs of operands.

        A pair is a scale or a divisor, and then a bias. It may lack either.
        """
        pairs: list[tuple[str | None, str | None]] = []
        for index, step in enumerate(self.by_channel()):
            if step.kind != "bias":
                pairs.append((step.operand, None))
            elif pairs and not pairs[-1][1]:
                pairs[-1] = pairs[-1][0], step.operand
            elif index:
                pairs.append((None, step.operand))
        return pairs

    def split(self, count: int) -> tuple["Epilogue", "Epilogue"]:
        return Epilogue(self.steps[:count]), Epilogue(self.steps[count:])

    @property
    def nonlinearity(self) -> Nonlinearity:
        """The activation and the clamp that it ends in."""
        steps = [None, None, *self.steps]
        clamp = steps[-1] if isinstance(steps[-1], Clamp) else Clamp()
        last = steps[-1 - bool(clamp)]
        return Nonlinearity(last if isinstance(last, Activation) else None, clamp)

    def split_at_nonlinearity(self) -> tuple["Epilogue", "Epilogue"]:
        own = self.nonlinearity
        return self.split(len(self.steps) - bool(own.activation) - bool(own.clamp))

    def apply(self, z: Array, operands: Mapping[str, Array]) -> Array:
        """In plain JAX, given operands that broadcast against z."""
        for step in self.steps:
            if isinstance(step, Binary):
                z = step.apply(z, operands[step.operand])
            elif isinstance(step, Cast):
                z = z.astype(step.dtype).astype(z.dtype)
            elif isinstance(step, Clamp) and step.splits_ties:
                z = step.value(z)
            else:
                z = Epilogue((step,)).nonlinearity.differentiable(z)
        return z
