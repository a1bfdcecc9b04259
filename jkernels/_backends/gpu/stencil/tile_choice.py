"""The tiles that a pass could run with, and the choice among them."""

import functools
import heapq
import itertools
import math
from collections.abc import Iterator

from jkernels._backends.gpu.device import MAX_COPY_SIDE, MAX_PARTIALS
from jkernels._backends.gpu.stencil import estimate
from jkernels._backends.gpu.stencil.span import dilation_phases
from jkernels._backends.gpu.stencil.tile import Pass, Plan, Tile
from jkernels._core import Axis, cdiv, round_up

# (channels, vec) by item size: the register layouts that have run on a card.
LAYOUTS = {2: ((32, 1), (32, 2), (64, 2), (128, 4)), 4: ((32, 1),)}
# With fewer teams, a thread has more of the row, and more padding can be skipped.
WIDE_LAYOUTS = ((64, 1), (128, 1))
MAX_REGISTERS = 200  # of 255: the estimate is rough, and a spill is ruinous
MAX_CODE = 2000  # unrolled instructions: some five seconds of compiling
MAX_CHUNK = 64  # taps

# The (rows, cols, channels, vec) that were timed on a card, by (computes dw, taps, stride). The
# estimate may be off by 15% either way, so another shape must promise more than both errors.
MEASURED = {
    (False, 4, 1): [(1, 16, 128, 4)],
    (False, 9, 1): [
        (8, 4, 32, 1),
        (8, 2, 32, 1),
        (8, 2, 64, 2),
        (8, 4, 64, 2),
        (7, 4, 64, 2),
        (4, 2, 64, 2),
    ],
    (False, 9, 2): [(4, 1, 32, 2)],
    (False, 25, 1): [(7, 4, 64, 2)],
    (False, 25, 2): [(4, 2, 64, 2)],
    (False, 31, 1): [(1, 32, 64, 2)],
    (False, 49, 1): [(8, 7, 32, 1), (7, 7, 32, 1), (7, 4, 32, 1)],
    (True, 4, 1): [(1, 16, 128, 4)],
    (True, 9, 1): [(8, 4, 32, 1), (8, 2, 32, 1), (8, 2, 64, 2), (7, 4, 64, 2)],
    (True, 9, 2): [(8, 4, 32, 1)],
    (True, 25, 1): [(7, 2, 64, 2)],
    (True, 25, 2): [(8, 2, 32, 2)],
    (True, 31, 1): [(1, 32, 32, 1)],
    (True, 49, 1): [(4, 7, 32, 1), (7, 4, 32, 1)],
}
UNMEASURED_PENALTY = 1.35


def exists(work: Pass) -> bool:
    return any(candidates(work))


@functools.lru_cache(maxsize=1024)
def ranked(work: Pass) -> list[Tile]:
    """The best few."""

    def cost(plan: Plan) -> float:
        doubt = 1 if _is_measured(plan) and plan.coverage <= 2 else UNMEASURED_PENALTY
        # No tile that was timed spent half its work on edges, so that is doubted too.
        return estimate.microseconds(plan) * doubt * max(plan.coverage / 2, 1)

    return [plan.tile for plan in heapq.nsmallest(8, candidates(work), key=cost)]


def candidates(work: Pass) -> Iterator[Plan]:
    h_axis = work.axes[1]
    # Even a sequence may need a second, empty row, to keep its tiles from overrunning.
    all_rows = [
        n
        for n in range(h_axis.input_dilation, 9, h_axis.input_dilation)
        if n < h_axis.out_size + 2 * h_axis.input_dilation
    ]
    can_phase = not work.measured and any(dilation_phases(axis) > 1 for axis in work.axes[:2])
    for (channels, vec), rows, chunk, phased in itertools.product(
        _layouts(work), all_rows, _chunks(work), (False, True)[: 1 + can_phase]
    ):
        tile = Tile(rows, 1, channels, vec, chunk=chunk, phased=phased)
        for cols in _cols(work, tile.teams):
            plan = Plan(work, tile._replace(cols=cols))
            if estimate.registers(plan) > MAX_REGISTERS:
                break
            is_short = _is_measured(plan) or estimate.code(plan) <= MAX_CODE
            if is_short and _fits_memory(plan := _scheduled(plan)):
                yield plan


def _is_measured(plan: Plan) -> bool:
    work, w_axis = plan.work, plan.work.axes[2]
    tiles = MEASURED.get((work.computes_dw, work.taps, w_axis.stride * w_axis.input_dilation), [])
    return work.measured and plan.tile[:4] in tiles


def _layouts(work: Pass) -> list[tuple[int, int]]:
    # Past 5x5, taps for two channels take more registers than the saved loads are worth. A
    # multiplier's channels, and those that threads have transposed, allow no wider vectors.
    is_sequence = work.axes[0].out_size == work.axes[1].out_size == 1
    widest = 4 if is_sequence and not work.channels_first else 2 if work.taps <= 27 else 1
    layouts = [*LAYOUTS[work.itemsize], *(() if work.measured else WIDE_LAYOUTS)]
    return [
        (channels, vec)
        for channels, vec in layouts
        if vec <= (widest if work.multiplier == 1 else 1)
        and channels * work.multiplier <= MAX_COPY_SIDE
    ]


def _cols(work: Pass, teams: int) -> list[int]:
    w_axis, is_sequence = work.axes[2], work.axes[1].out_size == 1
    found = {1, 2, 4, 7, *(16, 32) * is_sequence}
    if not work.measured:
        whole = cdiv(w_axis.out_size, teams)
        parts = {cdiv(whole, cdiv(whole, most)) for most in (5, 8, 14, 28, 56)}
        found = {round_up(n, w_axis.input_dilation) for n in found | parts}
    return sorted(n for n in found if n % w_axis.input_dilation == 0)


def _chunks(work: Pass) -> Iterator[tuple[int, ...] | None]:
    """A chunk is a range of the flattened taps: it cuts one axis, and has later ones whole."""
    if work.taps <= MAX_CHUNK:
        yield None
    has_one_role = not (work.results and work.computes_dw)
    is_heavy = work.taps * work.multiplier > 27 or any(w.dilation > 1 for w in work.axes)
    if work.measured or not (has_one_role and is_heavy):
        return
    for index, axis in enumerate(work.axes):
        later = [w.taps for w in work.axes[index + 1 :]]
        for most in sorted(
            {1, *(limit // math.prod(later) for limit in (16, 32, MAX_CHUNK))} - {0}
        ):
            taps = _whole_sources(axis, cdiv(axis.taps, cdiv(axis.taps, most)))
            chunk = (*(_whole_sources(w, 1) for w in work.axes[:index]), taps, *later)
            if (
                taps < axis.taps
                and max(chunk[:index], default=1) == 1
                and taps * math.prod(later) <= MAX_CHUNK
            ):
                yield chunk


def _whole_sources(axis: Axis, taps: int) -> int:
    """At least so many taps, such that each chunk has the same products."""
    unit = axis.input_dilation // math.gcd(axis.input_dilation, axis.tap_step)
    return min(round_up(taps, unit), axis.taps)


def _scheduled(plan: Plan) -> Plan:
    """Enough steps to pay for loading the taps and adding up dw, while the grid fills the card."""
    work, steps = plan.work, 1
    if not plan.walks_chunks:
        most = (16 if work.taps > 25 else 8) if work.computes_dw else (4 if work.taps > 7 else 1)
        steps = max(min(most, math.prod(plan.grid) // (2 * work.gpu.multiprocessors)), 1)
    splits = cdiv(plan.places, steps)
    if work.computes_dw:
        sums = plan.chunks * (plan.taps + 1) * plan.grid[-1] * plan.tile.channels * work.multiplier
        splits = min(
            splits,
            max(int(MAX_PARTIALS * work.activation_bytes / (4 * work.weight_batch * sums)), 1),
        )
    single = Plan(work, plan.tile._replace(steps=cdiv(plan.places, splits)))
    if work.uses_tma and (single.tile.steps > 1 or plan.walks_chunks):
        double = Plan(work, single.tile._replace(stages=2))
        if 2 * double.shared_bytes <= work.gpu.shared_bytes:
            return double
    return single


def _fits_memory(plan: Plan) -> bool:
    sides = (*plan.source.sizes, *plan.target.sizes) if plan.work.uses_tma else (1,)
    fits = max(sides) <= MAX_COPY_SIDE and plan.shared_bytes <= plan.work.gpu.shared_bytes
    return fits and plan.copies_are_right
