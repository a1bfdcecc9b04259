"""The networks' steps in plain JAX, and through `accelerate`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jkernels as jk
from benchmarks.models import cores, profile
from benchmarks.models.jax_layers import Layers
from benchmarks.models.job import RATE, Job, Outcome
from benchmarks.models.networks import NETWORKS
from jkernels._tune.timing import median_seconds


def draw(job: Job) -> list[np.ndarray]:
    """Seeded parameters, channels-last."""
    job = dataclasses.replace(job, layout="channels_last")
    random, found = np.random.default_rng(1), []

    def take(shape: tuple[int, ...], mean: float, deviation: float, dtype: Any = np.float32) -> Any:
        values = random.normal(mean, deviation, shape)
        found.append((values.round().clip(-127, 127) if dtype is np.int8 else values).astype(dtype))
        return found[-1]

    jax.eval_shape(lambda x: NETWORKS[job.network](Layers(take, job), x), job.images())
    return found


def function(job: Job, accelerated: bool) -> Callable[..., Any]:
    """From parameters, images and labels to the logits; in training, also to the gradients."""

    def logits(parameters: list[jax.Array], x: jax.Array) -> jax.Array:
        remaining = iter(parameters)
        layers = Layers(lambda *_: next(remaining), job)
        return layers.logits(NETWORKS[job.network](layers, x)).astype(parameters[-1].dtype)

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
    job = dataclasses.replace(job, layout="channels_last")
    dtype = "float64" if job.float_dtype == "float32" else "float32"
    with jax.enable_x64(dtype == "float64"), jax.default_matmul_precision("highest"):
        arrays = jax.tree.map(lambda a: jnp.asarray(a, dtype), (parameters, job.images()))
        return Outcome(*jax.device_get(jax.jit(function(job, False))(*arrays, job.labels())))


_prepared: dict[str, tuple[Callable[[], Any], Any]] = {}  # what runs a step, and its program


def prepare(name: str, job: Job, parameters: list[np.ndarray]) -> Outcome:
    """Compiles the step that `seconds` times."""
    axes, images = ((-1, -2), (0, 1)), job.images()

    def arranged(arrays: list[Any], axes: tuple) -> list[Any]:
        is_first = job.layout == "channels_first"
        return [np.moveaxis(a, *axes).copy() if is_first and a.ndim > 1 else a for a in arrays]

    parameters = arranged(parameters, axes)
    images = np.moveaxis(images, -1, 1) if job.layout == "channels_first" else images
    run = function(job, accelerated=name in ("jkernels", "constant"))
    run = jk.accelerate(run) if name == "inside" else run
    state = constants = jax.device_put(parameters)
    if name == "constant":
        state, run = [], lambda _, *batch, run=run: run(constants, *batch)
    batch = jnp.asarray(images, job.float_dtype), jnp.asarray(job.labels())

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

    _prepared[name] = lambda: jax.block_until_ready(once()), step
    use: Any = step.memory_analysis()
    held = use.argument_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes
    held += sum(array.nbytes for array in parameters) if name == "constant" else 0
    return Outcome(y, arranged(gradients, axes[::-1]), held + use.temp_size_in_bytes)


def seconds(name: str, budget: float) -> float:
    return median_seconds(_prepared[name][0], budget)


def seconds_by_kernel(name: str) -> dict[str, float]:
    run, step = _prepared[name]
    return profile.seconds_by_name(run, step.as_text())


def simulated(name: str, threads: int, wake: float) -> cores.Scaling:
    return cores.simulated(_prepared[name][0], threads, wake)
