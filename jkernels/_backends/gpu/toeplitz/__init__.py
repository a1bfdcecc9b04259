"""Large 2D depthwise kernels: y and dx by Toeplitz matrices, and dw by the stencil."""

import math
from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jkernels._backends.convolution import Problem
from jkernels._backends.gpu import device
from jkernels._backends.gpu.hopper import HopperKernel
from jkernels._backends.gpu.stencil import Stencil
from jkernels._backends.gpu.toeplitz.plan import IMAGES, PANEL, Plan
from jkernels._core import Arrays, Configuration

MIN_TAPS = 9  # a side
MAX_WIDTH = 128


class Toeplitz(HopperKernel):
    """Its only choice of tile is the stencil's, for dw."""

    name = "Toeplitz"

    def unsupported(self, problem: Problem) -> str | None:
        op = problem.op
        if op.rank != 2 or min(op.kernel) < MIN_TAPS or op.out_per_group > 1:
            return f"it takes only 2D kernels of {MIN_TAPS} or more a side, with a multiplier of 1"
        if problem.dtype.itemsize != 2 or op.weight_dtype != problem.dtype:
            return "it takes only an x and a w of one 16-bit type"
        if not all(axis.is_plain for axis in op.axes):
            return "it takes no stride, no dilation, no cropping and no padding beyond the kernel"
        plans = [_plan(problem, backward) for backward in (False, True)]
        if any(p.shared_bytes > p.gpu.shared_bytes or p.width > MAX_WIDTH for p in plans):
            return "its matrices and planes must fit in shared memory"
        if IMAGES * max(math.prod(problem.shape(name)[2:]) for name in "xy") >= device.MAX_INDEX:
            return "its offsets within a group of images are 32-bit"
        return device.lacks_wgmma(problem.device) or Stencil().unsupported(problem)

    def configurations(self, problem: Problem) -> Iterable[Configuration]:
        if "dw" not in problem.results:
            return [Configuration(self)]
        return [
            Configuration(self, tile=c.tile) for c in Stencil().configurations(_for_dw(problem))
        ]

    def run(self, problem: Problem, configuration: Configuration, arrays: Arrays) -> Arrays:
        from jkernels._backends.gpu.toeplitz import kernel  # Pallas is slow to import.

        backward, found = problem.op.is_backward, {}
        if "dw" in problem.results:
            found = Stencil(self.interpret).run(_for_dw(problem), configuration, arrays)
        if "w" not in arrays:
            return found
        source, target = ("dy", "dx") if backward else ("x", "y")
        plan, names = _plan(problem, backward), {"source": source, "bias": "bias", "saved": "saved"}
        own = {"taps": _padded_taps(plan, arrays["w"], backward)} | {
            role: lax.collapse(arrays[name], 0, 2) for role, name in names.items() if name in arrays
        }
        results = 1 + ("derivative" in problem.results)
        found |= kernel.launch(plan, problem.op.epilogue.nonlinearity, own, results, self.interpret)
        return {target: found.pop("target"), **found}


def microseconds(problem: Problem) -> float:
    """An estimate for the forward pass."""
    return _plan(problem, backward=False).microseconds


def _for_dw(problem: Problem) -> Problem:
    return problem.replace(results=tuple(name for name in problem.results if name != "dx"))


def _plan(problem: Problem, backward: bool) -> Plan:
    rows, columns = (axis.transposed if backward else axis for axis in problem.op.axes)
    sizes = problem.weight_batch, problem.batch, problem.groups
    return Plan(rows, columns, *sizes, problem.op.channels_first, device.Gpu.of(problem.device))


def _padded_taps(plan: Plan, w: Array, backward: bool) -> Array:
    w = w if plan.channels_first else jnp.moveaxis(w, -1, 1)
    w = w.reshape(-1, plan.h_axis.taps, plan.w_axis.taps)
    w = w[:, ::-1, ::-1] if backward else w
    w = jnp.pad(w, ((0, 0), (0, plan.matrices - plan.h_axis.taps), (0, 1)))
    taps = np.arange(plan.pitch + PANEL) - (plan.pitch - 1 - plan.base - plan.w_axis.low)
    return w[..., np.where((taps >= 0) & (taps < plan.w_axis.taps), taps, plan.w_axis.taps)]
