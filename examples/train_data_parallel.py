"""Data-parallel training in several processes on this computer, with an ordinary mesh.

python examples/train_data_parallel.py --processes 2
"""

import argparse
import multiprocessing
import socket
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np
import numpy.typing as npt
from jax import lax

import jkernels as jk

BATCH, SIDE, RATE = 12, 32, 0.05
SHAPES = [(3, 3, 3, 16), (3, 3, 1, 16), (1, 1, 16, 3)]

Weights = list[jax.Array]


def loss(weights: Weights, noisy: jax.Array, clean: jax.Array) -> jax.Array:
    """A small denoiser, in plain JAX."""
    y, numbers = noisy, ("NHWC", "HWIO", "NHWC")
    for index, w in enumerate(weights):
        y = jax.nn.silu(y) if index else y
        groups = y.shape[-1] // w.shape[2]
        y = lax.conv_general_dilated(y, w, (1, 1), "SAME", None, None, numbers, groups)
    return ((y - clean) ** 2).mean()


@jax.jit
def step(weights: Weights, noisy: jax.Array, clean: jax.Array) -> tuple[jax.Array, Weights]:
    value, gradients = jax.value_and_grad(jk.accelerate(loss))(weights, noisy, clean)
    return value, [w - RATE * dw for w, dw in zip(weights, gradients, strict=True)]


def train(address: str, processes: int, steps: int, rank: int) -> tuple[list[float], str]:
    """The losses, and the compiled step."""
    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(
        address,
        processes,
        rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    mesh, random = jax.sharding.Mesh(np.array(jax.devices()), "data"), np.random.default_rng(0)

    def placed(array: npt.NDArray, *axes: str) -> jax.Array:
        """Every process draws the same numbers, and keeps its own share."""
        sharding = jax.NamedSharding(mesh, jax.P(*axes))
        return jax.make_array_from_callback(array.shape, sharding, array.astype("f").__getitem__)

    weights = [placed(random.normal(0, np.prod(shape[:3]) ** -0.5, shape)) for shape in SHAPES]
    losses = []
    for _ in range(steps):
        clean = np.broadcast_to(random.normal(size=(BATCH, 1, 1, 3)), (BATCH, SIDE, SIDE, 3))
        batch = placed(random.normal(clean, 0.5), "data"), placed(clean, "data")
        value, weights = step(weights, *batch)
        losses.append(float(value))
    text = step.lower(weights, *batch).compile().as_text()
    jax.distributed.shutdown()
    return losses, text or ""


def launch(processes: int, steps: int) -> tuple[list[float], str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        running = [pool.submit(train, address, processes, steps, i) for i in range(processes)]
        return running[0].result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--processes", type=int, default=2, choices=(1, 2, 3, 4, 6))
    losses, text = launch(parser.parse_args().processes, steps=40)
    print(f"The loss fell from {losses[0]:.4f} to {losses[-1]:.4f}.")
    calls = text.count('custom_call_target="jkernels')
    print(f"Each process makes {calls} calls to kernels a step.")


if __name__ == "__main__":
    main()
