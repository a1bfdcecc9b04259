"""What an item runs: a layer's pass, a layer with a scale and a residual, or a training step."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jkernels as jk
from benchmarks import with_jax
from benchmarks.check import Work
from benchmarks.models.jax_layers import Layers
from benchmarks.models.job import Job, Outcome
from benchmarks.models.networks import inverted_residuals
from benchmarks.qualification.items import Item
from benchmarks.sweep import cases

# The start of MobileNetV2. XLA takes minutes to tune all of it.
STAGES = (1, 16, 1, 1, 3), (6, 24, 2, 2, 3)
# From plain JAX in the same type, relative to the norm of all the gradients.
NETWORK_TOLERANCES = {"float32": 1e-3, "bfloat16": 5e-2}


class Program(NamedTuple):
    ours: Callable[..., Any]
    lax: Callable[..., Any]
    args: list[Any]
    check: Callable[[Any], None]  # raises ArithmeticError if a result is wrong
    work: Work | None = None  # if PyTorch can run it too


def of(item: Item) -> Program:
    if item.step == "training":
        return _network(item.case)
    ((layer, layout, dtype),) = cases.parse(item.case)
    with jax.enable_x64():
        work = Work.of(layer, "forward" if item.step == "scaled" else item.step, dtype)
    (ours, args), (lax, _) = (with_jax.prepare(n, work, layout=layout) for n in ("jkernels", "lax"))
    is_first = layout == "channels_first"
    if item.step == "scaled":
        return _scaled(ours, lax, args[0], work, is_first)
    return Program(ours, lax, args, lambda results: work.check(results, is_first), work)


def _scaled(ours: Any, lax: Any, arrays: dict[str, Any], work: Work, is_first: bool) -> Program:
    """With a batch normalisation's scale and shift, a residual and ReLU6. `dy` is the residual."""
    z = work.expected["y"]
    rows = np.random.default_rng(0).uniform([[-2], [0]], [[2], [1]], (2, z.shape[-1]))
    rows = rows.astype(arrays["x"].dtype)
    scale, shift, residual = (a.astype(z.dtype) for a in (*rows, work.trial.arrays["dy"]))
    work = work._replace(expected={"y": np.clip(z * scale + shift + residual, 0, 6)})

    def with_steps(layer: Callable[..., Any]) -> Callable[..., Any]:
        def run(arrays: dict[str, Any], rows: jax.Array) -> tuple[jax.Array]:
            scale, shift = rows.reshape(2, -1, *[1] * (work.layer.rank * is_first))
            return (jax.nn.relu6(layer(arrays)[0] * scale + shift + arrays["dy"]),)

        return run

    runs = jax.jit(jk.accelerate(with_steps(ours))), jax.jit(with_steps(lax))
    return Program(*runs, [arrays, jnp.asarray(rows)], lambda found: work.check(found, is_first))


def _network(case: str) -> Program:
    """`case` is "mobilenet@batch,type". SiLU stands in for ReLU6, whose kinks hide small errors."""
    batch, dtype = case.removeprefix("mobilenet@").split(",")
    job, random = Job("", int(batch), 224, dtype, training=True), np.random.default_rng(0)
    parameters, x = [], jnp.asarray(job.images(), dtype)

    def draw(shape: tuple[int, ...], mean: float, deviation: float) -> np.ndarray:
        parameters.append(random.normal(mean, deviation, shape).astype(np.float32))
        return parameters[-1]

    def logits(take: Callable[..., Any], x: jax.Array) -> jax.Array:
        return inverted_residuals(STAGES, "silu", False, Layers(take, job), x)

    def step(parameters: list[jax.Array], x: jax.Array) -> tuple[Any, Any]:
        def loss(parameters: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
            left = iter(parameters)
            y = logits(lambda *_: next(left), x).reshape(job.batch, -1).astype(jnp.float32)
            return -jax.nn.log_softmax(y)[np.arange(job.batch), job.labels()].mean(), y

        return jax.grad(loss, has_aux=True)(parameters)[::-1]

    jax.eval_shape(lambda x: logits(draw, x), x)
    lax, args = jax.jit(step), [jax.device_put(parameters), x]

    def check(results: Any) -> None:
        found, expected = (Outcome(*jax.device_get(own)) for own in (results, lax(*args)))
        if not all(error <= NETWORK_TOLERANCES[dtype] for error in found.errors(expected)):
            raise ArithmeticError(f"it differs from plain JAX by {found.errors(expected)}")

    return Program(jax.jit(jk.accelerate(step)), lax, args, check)
