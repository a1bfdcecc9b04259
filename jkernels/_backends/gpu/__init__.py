"""The `mosaic_gpu` backend: Pallas kernels for NVIDIA Hopper."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jkernels._activation import Epilogue
from jkernels._backends.gpu import device, tile_choice
from jkernels._backends.gpu.tile import Pass, Tile, Walk
from jkernels._backends.problem import Array, Gradients, Outputs, Problem
from jkernels._geometry import Kind

_HOPPER = 9


def refusal(problem: Problem) -> str | None:
    if reason := problem.beyond_small_planes():
        return reason
    if problem.dtype == jnp.float64:
        return "it takes only bfloat16, float16 and float32, and x is float64"
    if problem.groups % (multiple := 16 // problem.dtype.itemsize):
        return (
            f"the copy engine needs a multiple of {multiple} {problem.dtype} channels, "
            f"and x has {problem.groups}"
        )
    images = problem.sets * problem.batch
    pixels = math.prod(max(a.size, a.out_size) for a in problem.spec.axes)
    reach = max(a.size + abs(a.low) + abs(a.high) for a in problem.spec.axes)
    if max(reach, problem.groups * 8, images * pixels * -(-problem.groups // 32)) >= 2**31 - 2**10:
        return "its coordinates and block numbers are 32-bit, and x is too large for them"
    if jax.__version_info__ < (0, 11, 2):
        return f"it needs JAX 0.11.2 or later, and this is {jax.__version__}"
    gpu = device.target()
    if gpu.generation is not None and gpu.generation < _HOPPER:
        return f"it needs compute capability 9.0 or later, which {gpu.name} lacks"
    return None


def reservation(problem: Problem) -> str | None:
    gpu = device.target()
    if gpu.generation != _HOPPER:
        return f"it is tuned for Hopper, and this is {gpu.name}"
    if min(problem.spec.kernel) < 3:
        return "its design has been measured only with kernels of 3 or more a side"
    if problem.groups < 16 or problem.spec.axes[-1].out_size < 4:
        return "with under 16 channels or 4 columns, most of its threads would idle"
    return None


def summary(problem: Problem) -> str:
    return "Pallas kernel"


def describe(problem: Problem, *, backward: bool, results: int, correlates: bool) -> Pass:
    down, across = map(Walk.backward if backward else Walk.forward, problem.spec.planar_axes)
    sizes = (problem.sets, problem.batch, problem.groups, problem.dtype.itemsize)
    return Pass(down, across, *sizes, results=results, correlates=correlates)


def forward(
    problem: Problem, x: Array, w: Array, bias: Array | None, *, with_slope: bool, **launch: Any
) -> Outputs:
    work = describe(problem, backward=False, results=1 + with_slope, correlates=False)
    found = _launch(work, problem.epilogue, x, w, bias, None, **launch)
    shape = problem.shape(Kind.Y)
    return found["target"].reshape(shape), found["slope"].reshape(shape) if with_slope else None


def backward(
    problem: Problem,
    dy: Array,
    gate: Array | None,
    x: Array | None,
    w: Array | None,
    *,
    with_bias: bool,
    **launch: Any,
) -> Gradients:
    dz = problem.epilogue.gated(gate, dy)
    dbias = dz.sum(range(1, dz.ndim - 1)) if with_bias else None
    if x is None and w is None:
        return None, None, dbias
    work = describe(problem, backward=True, results=int(w is not None), correlates=x is not None)
    found = _launch(
        work, Epilogue(), dy if gate is None else dz.astype(dy.dtype), w, None, x, **launch
    )
    dx = None if w is None else found["target"].reshape(problem.shape(Kind.X))
    if x is None:
        return dx, None, dbias
    dw = found["dw"].reshape(problem.sets, -1, work.taps, work.channels).sum(1)
    return dx, dw.reshape(problem.shape(Kind.W)), dbias


def _launch(
    work: Pass,
    epilogue: Epilogue,
    source: Array,
    w: Array | None,
    bias: Array | None,
    partner: Array | None,
    *,
    tile: Tile | None = None,
    interpret: Any = None,
) -> dict[str, Array]:
    from jkernels._backends.gpu import depthwise  # Pallas is slow to import.

    images, down, across = work.sets * work.batch, work.down, work.across
    arrays = {"source": source.reshape(images, down.sources, across.sources, work.channels)}
    for name, array in (("taps", w), ("bias", bias)):
        if array is not None:
            # A type narrower than x's might leave rows that the copy engine cannot address.
            dtype = array.dtype if array.dtype == source.dtype else jnp.float32
            arrays[name] = array.astype(dtype).reshape(-1, work.channels)
    if partner is not None:
        arrays["partner"] = partner.reshape(images, down.targets, across.targets, work.channels)
    return depthwise.launch(work, tile or tile_choice.choose(work), epilogue, arrays, interpret)
