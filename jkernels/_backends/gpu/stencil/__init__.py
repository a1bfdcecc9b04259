"""Depthwise convolution of every kind, as a stencil on the ordinary cores."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp

from jkernels._backends.convolution import Problem
from jkernels._backends.gpu.device import MAX_COPY_SIDE, MAX_INDEX, Gpu, together
from jkernels._backends.gpu.hopper import ACTIVATIONS, HopperKernel
from jkernels._backends.gpu.stencil import estimate, tile_choice
from jkernels._backends.gpu.stencil.span import whole_taps
from jkernels._backends.gpu.stencil.tile import Pass, Plan
from jkernels._core import Arrays, Axis, Configuration, Epilogue, Names, cdiv

MAX_MULTIPLIER = MAX_COPY_SIDE // 32
_MIN_FOLD = 16  # columns


class Stencil(HopperKernel):
    name = "stencil"

    def unsupported(self, problem: Problem) -> str | None:
        op, weight_batch = problem.op, problem.weight_batch
        if (multiplier := op.out_per_group) > MAX_MULTIPLIER:
            return f"it takes channel multipliers up to {MAX_MULTIPLIER}, and this is {multiplier}"
        work = _pass(problem, ("y", "derivative"))
        pixels = math.prod(max(a.size, a.out_size) for a in op.axes)
        blocks = weight_batch * problem.batch * pixels * cdiv(problem.groups, 32)
        reach = max(a.size + 2 * (abs(a.low) + abs(a.high) + a.extent) for a in op.axes)
        # Threads that move a tile find its elements by 32-bit offsets from its corner.
        spanned = min(problem.groups, 128) if op.channels_first else problem.groups
        image = 0 if work.uses_tma else pixels * spanned * multiplier
        if max(blocks, reach, image, problem.groups * 8, weight_batch * work.taps) >= MAX_INDEX:
            return "its coordinates and block numbers are 32-bit, and x is too large for them"
        back = _pass(problem, ("dx", "dw", "dbias"), has_saved=True)
        if not all(map(tile_choice.exists, (work, *_apart(back)))):
            return "no tile for this kernel size, stride and multiplier fits in a block"
        return None

    def fused_steps(self, epilogue: Epilogue) -> int:
        kinds = "bias", "scale", "shift", "residual", "activation", "clamp"
        return epilogue.matching(kinds, ACTIVATIONS)

    def unmeasured(self, problem: Problem) -> str | None:
        if reason := _unmeasured(problem):
            return f"its design has not been measured on a card {reason}"
        if problem.groups < 16 or problem.op.axes[-1].out_size < 4:
            return "with under 16 channels or 4 columns, most of its threads would idle"
        return None

    def configurations(self, problem: Problem) -> Iterable[Configuration]:
        work = _pass(problem, problem.results, bool(problem.op.epilogue))
        launches = [work] if work.results and tile_choice.exists(work) else _apart(work)
        return [Configuration(self, tile=t) for t in together([*map(tile_choice.ranked, launches)])]

    def run(self, problem: Problem, configuration: Any, arrays: Arrays) -> Arrays:
        from jkernels._backends.gpu.stencil import buffers  # Pallas is slow to import.

        epilogue, target = problem.op.epilogue.nonlinearity, problem.results[0]
        for scale, shift in problem.op.epilogue.affines():  # Its "bias" then has three rows.
            assert scale, "it fuses no second bias in a row"
            arrays, zeros = dict(arrays), jnp.zeros_like(arrays[scale])
            later = arrays[scale], arrays.pop(shift) if shift else zeros
            rows = [row.astype(jnp.float32) for row in (arrays.get("bias", zeros), *later)]
            arrays["bias"] = jnp.stack(rows, 2 if problem.op.channels_first else 1)
        work, found = _pass(problem, problem.results, "saved" in arrays), Arrays()
        launches = [work] if len(configuration.tile) == 1 else _apart(work)
        for part, tile in zip(launches, configuration.tile, strict=True):
            found |= buffers.launch(Plan(part, tile), epilogue, arrays, self.interpret)
        return {target if name == "target" else name: array for name, array in found.items()}


def microseconds(problem: Problem) -> float:
    """An estimate for the forward pass."""
    work = _pass(problem, ("y",))
    return estimate.microseconds(Plan(work, tile_choice.ranked(work)[0]))


def _unmeasured(problem: Problem) -> str | None:
    op = problem.op
    is_dilated = any(a.extent != a.taps for a in op.axes)
    is_plain = all(a.stride == 1 for a in op.axes)
    dilated_by_2 = op.kernel == (3, 3) and is_plain and max(a.dilation for a in op.axes) == 2
    most = 31 if op.rank == 1 and is_plain else 7
    pixel_bytes = problem.groups * problem.dtype.itemsize
    limits = {
        "with segment_ids": op.packed,
        "in layout='channels_first'": op.channels_first,
        "in 3D": op.rank > 2,
        "with a channel multiplier": op.out_per_group > 1,
        "with channels that fill no multiple of 16 bytes": pixel_bytes % 16,
        f"with under 3 or over {most} taps a side": min(op.kernel) < 3 or max(op.kernel) > most,
        "with a stride above 2": any(a.stride > 2 for a in op.axes),
        "with this dilation": is_dilated and not dilated_by_2,
    }
    return next((reason for reason, broken in limits.items() if broken), None)


def _axes(problem: Problem) -> tuple[Axis, ...]:
    """Three spatial axes. A widely dilated sequence folds, with its phases as the columns."""
    op, a = problem.op, problem.op.axes[0]
    axes, d = op.axes, a.dilation
    can_fold = op.rank == 1 and a.stride == 1 and not op.packed
    if can_fold and d >= _MIN_FOLD and math.gcd(a.size, a.low, a.high, d) == d:
        axes = Axis(a.size // d, a.taps, low=a.low // d, high=a.high // d), Axis(d, 1)
    return *[Axis(1, 1)] * (3 - len(axes)), *axes


def _pass(problem: Problem, results: Names, has_saved: bool = False) -> Pass:
    op, backward = problem.op, "y" not in results
    axes = tuple(axis.transposed if backward else axis for axis in _axes(problem))
    return Pass(
        axes,
        problem.weight_batch,
        problem.batch,
        problem.groups,
        problem.dtype.itemsize,
        op.out_per_group,
        op.channels_first,
        op.packed,
        backward,
        results=len({"y", "derivative", "dx"} & set(results)),
        computes_dw="dw" in results,
        has_saved=backward and has_saved,
        sums_bias={"dw", "dbias"} <= set(results) and all(map(whole_taps, axes)),
        scaled=not backward and bool(op.epilogue.affines()),
        has_residual=not backward and "residual" in op.epilogue.operands,
        gpu=Gpu.of(problem.device),
        measured=not _unmeasured(problem),
    )


def _apart(work: Pass) -> list[Pass]:
    """dx and dw, each in a pass of its own."""
    dx = dataclasses.replace(work, computes_dw=False, sums_bias=False)
    return [*[dx] * work.results, *[dataclasses.replace(work, results=0)] * work.computes_dw]
