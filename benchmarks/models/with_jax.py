"""The networks in plain JAX, with the arithmetic of Flax's layers, and through `accelerate`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jkernels as jk
from benchmarks.models.job import RATE, Job, Outcome
from benchmarks.models.networks import NETWORKS
from jkernels._core import activations
from jkernels._tune.timing import median_seconds


class Layers:
    """Channels-last. `take(shape, mean, deviation)` gives the next parameter."""

    def __init__(self, take: Callable[..., jax.Array], job: Job) -> None:
        self.take, self.job = take, job

    def conv(
        self, x: Any, outputs: int, taps: int, stride: int, padding: int, groups: int, bias: bool
    ) -> Any:
        inputs, space = x.shape[-1] // groups, "HW"[: x.ndim - 2]
        kernel = (taps,) * len(space)
        w = self.take((*kernel, inputs, outputs), 0, (math.prod(kernel) * inputs) ** -0.5)
        y = lax.conv_general_dilated(
            x,
            w.astype(x.dtype),
            [stride] * len(space),
            [(padding, padding)] * len(space),
            dimension_numbers=(f"N{space}C", f"{space}IO", f"N{space}C"),
            feature_group_count=groups,
        )
        return self._biased(y) if bias else y

    def upsample(self, x: Any, outputs: int) -> Any:
        w = self.take((2, 2, outputs, x.shape[-1]), 0, x.shape[-1] ** -0.5).astype(x.dtype)
        return self._biased(lax.conv_transpose(x, w, (2, 2), "VALID", transpose_kernel=True))

    def dense(self, x: Any, outputs: int) -> Any:
        w = self.take((x.shape[-1], outputs), 0, x.shape[-1] ** -0.5)
        return self._biased(x @ w.astype(x.dtype))

    def batch_norm(self, x: Any) -> Any:
        stored = self.take(x.shape[-1:], 0, 0.1), self.take(x.shape[-1:], 1, 0.1)
        return self._normalised(x, *(_moments(x, (0, 1, 2)) if self.job.training else stored))

    def layer_norm(self, x: Any) -> Any:
        return self._normalised(x, *(moment[..., None] for moment in _moments(x, (-1,))))

    def scale(self, x: Any) -> Any:
        return x * self.take(x.shape[-1:], 0.3, 0.1).astype(x.dtype)

    def group_norm(self, x: Any, groups: int) -> Any:
        moments = _moments(x.reshape(*x.shape[:-1], groups, -1), (*range(1, x.ndim - 1), -1))
        repeated = (jnp.repeat(moment, x.shape[-1] // groups, -1) for moment in moments)
        return self._normalised(x, *(jnp.expand_dims(m, range(1, x.ndim - 1)) for m in repeated))

    def activate(self, x: Any, name: str) -> Any:
        return activations.plain("silu" if self.job.smooth and "relu" in name else name)(x)

    def max_pool(self, x: Any, taps: int, padding: int) -> Any:
        window = (1, taps, taps, 1), (1, 2, 2, 1), [(0, 0), *[(padding, padding)] * 2, (0, 0)]
        if self.job.smooth:
            return lax.reduce_window(x, 0.0, lax.add, *window) / taps**2
        return lax.reduce_window(x, -jnp.inf, lax.max, *window)

    def pool(self, x: Any) -> Any:
        return x.mean((1, 2), keepdims=True)

    def concatenate(self, a: Any, b: Any) -> Any:
        return jnp.concatenate([a, b], -1)

    def _biased(self, y: Any) -> Any:
        return y + self.take(y.shape[-1:], 0, 0.1).astype(y.dtype)

    def _normalised(self, x: Any, mean: Any, variance: Any) -> Any:
        scale, bias = self.take(x.shape[-1:], 1, 0.1), self.take(x.shape[-1:], 0, 0.1)
        return ((x - mean) * (lax.rsqrt(variance + 1e-5) * scale) + bias).astype(x.dtype)


def _moments(x: Any, axes: tuple[int, ...]) -> tuple[Any, Any]:
    x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    mean = x.mean(axes)
    return mean, jnp.maximum(0, jnp.square(x).mean(axes) - jnp.square(mean))


def draw(job: Job) -> list[np.ndarray]:
    """Seeded parameters."""
    random, found = np.random.default_rng(1), []

    def take(shape: tuple[int, ...], mean: float, deviation: float) -> Any:
        found.append(random.normal(mean, deviation, shape).astype(np.float32))
        return found[-1]

    jax.eval_shape(lambda x: NETWORKS[job.network](Layers(take, job), x), job.images())
    return found


def function(job: Job, accelerated: bool) -> Callable[..., Any]:
    """From parameters, images and labels to the logits; in training, also to the gradients."""

    def logits(parameters: list[jax.Array], x: jax.Array) -> jax.Array:
        remaining = iter(parameters)
        y = NETWORKS[job.network](Layers(lambda *_: next(remaining), job), x)
        return y.reshape(len(y), -1, y.shape[-1]).astype(parameters[0].dtype)

    model = jk.accelerate(logits) if accelerated else logits

    def loss(parameters: list[jax.Array], x: jax.Array, labels: jax.Array) -> tuple[Any, Any]:
        y = model(parameters, x)
        own = labels[:, None, None] % y.shape[-1]
        return -jnp.take_along_axis(jax.nn.log_softmax(y), own, 2).mean(), y

    if job.training:
        return lambda *args: jax.grad(loss, has_aux=True)(*args)[::-1]
    return lambda parameters, x, _: (model(parameters, x), [])


def reference(job: Job, parameters: list[np.ndarray]) -> Outcome:
    """The plain network, in the next wider type."""
    dtype = "float64" if job.dtype == "float32" else "float32"
    with jax.enable_x64(dtype == "float64"), jax.default_matmul_precision("highest"):
        arrays = jax.tree.map(lambda a: jnp.asarray(a, dtype), (parameters, job.images()))
        return Outcome(*jax.device_get(jax.jit(function(job, False))(*arrays, job.labels())))


_prepared: dict[str, Callable[[float], float]] = {}


def prepare(name: str, job: Job, parameters: list[np.ndarray]) -> Outcome:
    """Compiles the step that `seconds` times."""
    run = function(job, accelerated=name in ("jkernels", "constant"))
    run = jk.accelerate(run) if name == "inside" else run
    state = constants = jax.device_put(parameters)
    if name == "constant":
        state, run = [], lambda _, *batch, run=run: run(constants, *batch)
    batch = jnp.asarray(job.images(), job.dtype), jnp.asarray(job.labels())

    # The rate is an argument, so that the timed program itself can show its gradients.
    @functools.partial(jax.jit, donate_argnums=0)
    def train(state: list[jax.Array], rate: jax.Array, *batch: jax.Array) -> Any:
        y, gradients = run(state, *batch)
        return y, [p - rate * g for p, g in zip(state, gradients, strict=True)]

    if job.training:
        step = train.lower(state, np.float32(0), *batch).compile()
        y, moved = jax.device_get(step(state, np.float32(2**20), *batch))
        gradients = [(p - q) / 2**20 for p, q in zip(parameters, moved, strict=True)]
        state, rate = jax.device_put(parameters), jnp.float32(RATE)
    else:
        step = jax.jit(run).lower(state, *batch).compile()
        y, gradients = jax.device_get(step(state, *batch))

    def once() -> Any:
        if not job.training:
            return step(state, *batch)
        y, state[:] = step(state, rate, *batch)
        return y, state

    _prepared[name] = lambda budget: median_seconds(lambda: jax.block_until_ready(once()), budget)
    use: Any = step.memory_analysis()
    held = use.argument_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes
    held += sum(array.nbytes for array in parameters) if name == "constant" else 0
    return Outcome(y, gradients, held + use.temp_size_in_bytes)


def seconds(name: str, budget: float) -> float:
    return _prepared[name](budget)
