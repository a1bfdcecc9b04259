"""Causal convolution of sequences, packed or not."""

import jax.numpy as jnp
from jax import Array, lax

from jkernels._backends.convolution import Problem
from jkernels._backends.tpu.causal.plan import MAX_HISTORY, Tile, choose
from jkernels._backends.tpu.convolution import TpuKernel
from jkernels._core import Arrays, Axis, Names


class Causal(TpuKernel):
    name = "causal"

    def unsupported(self, problem: Problem) -> str | None:
        if (history := problem.op.axes[0].extent - 1) > MAX_HISTORY:
            return (
                f"it carries up to {MAX_HISTORY} earlier tokens in VMEM, and this needs {history}"
            )
        return super().unsupported(problem)

    def tile(self, problem: Problem) -> Tile:
        return choose(problem.batch, problem.op.axes[0].size, problem.dtype.itemsize)

    def launch(self, problem: Problem, tile: Tile, arrays: Arrays, results: Names) -> Arrays:
        from jkernels._backends.tpu.causal import kernel  # Pallas is slow to import.

        (axis,), backward = problem.op.axes, problem.op.is_backward
        # A short packed x comes joined to its state, whose own outputs are found and then dropped.
        joined = axis.size - axis.out_size
        for name in ("source", "saved"):
            if backward and joined and name in arrays:
                arrays[name] = jnp.pad(arrays[name], ((0, 0), (0, 0), (joined, 0), (0, 0)))
        if problem.op.packed:
            own = jnp.pad(arrays.pop("segment_positions")[..., 0], ((0, 0), (0, 0), (joined, 0)))
            arrays["reach"] = _futures(axis, own) if backward else own
        found = kernel.run(problem, tile, arrays, results)
        return found if backward else {name: array[:, :, joined:] for name, array in found.items()}


def _futures(axis: Axis, positions: Array) -> Array:
    """The longest lag at which each token is still read: its position, with time reversed."""
    padded = jnp.pad(positions, ((0, 0), (0, 0), (0, axis.extent - 1)))
    futures = jnp.zeros_like(positions)
    for lag in range(axis.dilation, axis.extent, axis.dilation):
        later = lax.slice_in_dim(padded, lag, lag + axis.size, axis=2)
        futures = jnp.where(later >= lag, lag, futures)
    return futures
