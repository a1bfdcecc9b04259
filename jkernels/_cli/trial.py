"""One op on seeded random data: run by jkernels, by plain JAX and by the reference."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jkernels
from jkernels import reference, testing
from jkernels._cli import plain
from jkernels._core import activations

CONVOLUTIONS = ("conv", "depthwise_conv", "pointwise_conv", "conv_transpose", "causal_conv1d")
ELEMENTWISE = ("add", "add_cyclic", "multiply")


@dataclasses.dataclass(frozen=True)
class Trial:
    op: str
    shapes: tuple[tuple[int, ...], ...]
    options: dict[str, Any]
    dtype: str = "float32"
    bias: bool = False
    state: bool = False  # given and returned
    segments: int = 0  # runs in each row
    backward: bool = False
    seed: int = 0

    @functools.cached_property
    def types(self) -> dict[str, jax.ShapeDtypeStruct]:
        """Of every array that goes in. Raises if the op does not take them; allocates nothing."""
        names = ["x", "w"] if self.op in CONVOLUTIONS else ["a", "b"]
        if self.op == "add":
            names = [f"a{index}" for index in range(len(self.shapes))]
        if len(names) != len(self.shapes):
            raise ValueError(
                f"{self.op} takes two shapes, {' and '.join(names)}; got {len(self.shapes)}"
            )
        found = {name: self._type(shape) for name, shape in zip(names, self.shapes, strict=True)}
        y = jax.eval_shape(self._bare, *found.values())
        if self.bias:
            found["bias"] = self._type((y.shape[self._channel_axis],))
        if self.state:
            _, found["state"] = jax.eval_shape(
                functools.partial(self._bare, return_state=True), found["x"], found["w"]
            )
        if self.segments:
            length = y.shape[2 if self._channel_axis == 1 else 1]
            if not length:
                raise ValueError("--segments needs a sequence of at least one token")
            found["segment_ids"] = jax.ShapeDtypeStruct((y.shape[0], length), jnp.int32)
        return found | {"dy": y}

    @functools.cached_property
    def arrays(self) -> dict[str, np.ndarray]:
        """Uniform in [-0.5, 0.5), or small integers."""
        random, found = np.random.default_rng(self.seed), {}
        for name, like in self.types.items():
            if name == "segment_ids":
                values = np.sort(random.integers(self.segments, size=like.shape))
            elif jnp.issubdtype(like.dtype, jnp.integer):
                values = random.integers(-4, 5, like.shape)
            else:
                values = random.random(like.shape) - 0.5
            found[name] = np.asarray(values).astype(like.dtype)
        if self.backward and self.op in CONVOLUTIONS:
            found["dy"][self._near_a_kink(found)] = 0
        return found

    def function(self, module: Any = jkernels) -> Callable[[dict[str, Any]], tuple]:
        """From `arrays` to the results, in jkernels or in `plain`."""

        def run(arrays: dict[str, Any]) -> tuple:
            def forward(operands: dict[str, Any]) -> tuple:
                return self._call(module, self.op, arrays | operands)

            if not self.backward:
                return forward({})
            results, pull_back = jax.vjp(forward, {name: arrays[name] for name in self._moving})
            (gradients,) = pull_back((arrays["dy"], *map(jnp.zeros_like, results[1:])))
            return *results, *(gradients[name] for name in self._moving)

        return run

    @property
    def result_names(self) -> list[str]:
        gradients = [f"d{name}" for name in self._moving] * self.backward
        return ["y", *["new state"] * self.state, *gradients]

    def expected(self, arrays: dict[str, Any]) -> tuple:
        """The reference's results."""
        found = self._call(reference, self.op, arrays)
        if self.backward:
            found += self._call(reference, f"{self.op}_backward", arrays, arrays["dy"])
        return tuple(array for array in found if array is not None)

    def validate(self, results: tuple) -> dict[str, Any]:
        """A report for each result."""
        expected, reports = self.expected(self.arrays), {}
        for name, actual, wanted in zip(self.result_names, results, expected, strict=True):
            atol = rtol = 1e-3
            if self.dtype in ("bfloat16", "float16"):
                # An activation's gradient is made of terms that were each rounded to 16 bits.
                rtol = float(jnp.finfo(self.dtype).eps)
                if name.startswith("d") and self.options.get("activation"):
                    atol = max(atol, rtol * np.abs(wanted).max(initial=0))
            reports[name] = testing.validate(actual, wanted, atol=atol, rtol=rtol)
        return reports

    @property
    def flops(self) -> int:
        y = self.types["dy"].size
        if self.op in ELEMENTWISE:
            return y * (len(self.shapes) - 1) * (3 if self.backward else 1)
        wide = self.types["x" if self.op == "conv_transpose" else "dy"]
        pixels = wide.size // wide.shape[self._channel_axis]
        return 2 * pixels * math.prod(self.shapes[1]) * (3 if self.backward else 1)

    @property
    def bytes_moved(self) -> int:
        """Each array that must be read or written, once for each pass that needs it."""
        size = {name: like.size * like.dtype.itemsize for name, like in self.types.items()}
        y, operands = size.pop("dy"), sum(size.values())
        rereads = not self.op.startswith("add")
        return y + operands + self.backward * (y + operands * (1 + rereads))

    @property
    def peak_bytes(self) -> int:
        """A rough bound on memory: the float64 reference holds several copies of each array."""
        return 8 * (6 if self.backward else 4) * sum(like.size for like in self.types.values())

    @property
    def _moving(self) -> list[str]:
        return [name for name in self.types if name not in ("segment_ids", "dy")]

    @property
    def _channel_axis(self) -> int:
        return 1 if self.options.get("layout") == "channels_first" else -1

    def _type(self, shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, jnp.dtype(self.dtype))

    def _bare(self, *operands: Any, **more: Any) -> Any:
        return getattr(jkernels, self.op)(*operands, **self.options, **more)

    def _call(
        self, module: Any, name: str, arrays: dict[str, Any], *first: Any, **changes: Any
    ) -> tuple:
        named = {key: arrays[key] for key in ("state", "segment_ids") if key in arrays}
        operands = [arrays[key] for key in self._moving if key != "state"]
        options = self.options | named | changes | ({"return_state": True} if self.state else {})
        if module is plain:
            options.pop("implementation", None)
        found = getattr(module, name)(*first, *operands, **options)
        return found if isinstance(found, tuple) else (found,)

    def _near_a_kink(self, arrays: dict[str, Any]) -> np.ndarray:
        """Where rounding decides the derivative, so that the gradient has no one right value."""
        clamp = [bound for bound in self.options.get("clamp", ()) if bound is not None]
        unclamped = {"clamp": None} if clamp else {}
        near = np.zeros(self.types["dy"].shape, bool)
        for kinks, changes in (
            (
                activations.kinks(self.options.get("activation", "")),
                unclamped | {"activation": None},
            ),
            (clamp, unclamped),
        ):
            if kinks:
                values = self._call(reference, self.op, arrays, **changes)[0]
                near |= np.any([abs(values - kink) < 1e-3 for kink in kinks], axis=0)
        return near
