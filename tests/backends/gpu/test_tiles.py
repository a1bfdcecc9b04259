"""The arithmetic of the Hopper kernels' tiles, and the choice among them. No kernel runs."""

import collections
import itertools

import numpy as np
import pytest

from jkernels._backends.gpu import pieces, stencil
from jkernels._backends.gpu.stencil import estimate, overlap, tile_choice
from jkernels._backends.gpu.stencil.span import Span, dilation_phases
from jkernels._backends.gpu.stencil.tile import Pass, Plan, Tile
from jkernels._core.geometry import Axis
from tests.cases import random_cases

UNIT = Axis(1, 1)


def random_spans(seed, count):
    random = np.random.default_rng(seed)
    while count:
        axis = Axis(*random.integers((1, 1, 1, 1, -3, -3), (30, 8, 4, 7, 20, 20)).tolist())
        if axis.out_size > 0:
            axis = (axis, axis.transposed)[random.integers(2)]
            run, taps = (axis.input_dilation * random.integers(1, 5, 2)).tolist()
            teams, gap = ((1, 1), (4, 1), (1, dilation_phases(axis)))[random.integers(3)]
            yield Span(axis, run, teams, min(taps, axis.taps), gap)
            count -= 1


def places(s):
    return itertools.product(range(s.tiles // s.phases), range(s.phases), range(s.chunks))


def test_a_transposed_axis_has_the_products_of_its_axis():
    def products(a):
        reads = (
            (divmod(a.position(o, k), a.input_dilation), o, k)
            for o, k in np.ndindex(a.out_size, a.taps)
        )
        return {(i, o, k) for (i, rest), o, k in reads if not rest and 0 <= i < a.size}

    for axis in (s.axis for s in random_spans(2, 300) if not s.axis.flipped):
        assert axis.transposed.out_size == axis.size
        assert products(axis.transposed) == {(o, i, k) for i, o, k in products(axis)}, axis


def test_tiles_make_each_product_exactly_once():
    for s in random_spans(0, 1000):
        axis, made = s.axis, collections.Counter()
        for (band, phase, chunk), team, p in itertools.product(
            places(s), range(s.teams), s.products
        ):
            assert team * s.period + p.source < s.reach <= s.halo, s
            source = s.first_source(band, phase, chunk) + (team * s.period + p.source) * s.gap
            target = s.first_target(band, phase) + (team * s.run + p.target) * s.gap
            tap = chunk * s.taps + p.tap
            if 0 <= source < axis.size and target < axis.out_size and tap < axis.taps:
                made[source * axis.input_dilation, target, tap] += 1
        needed = [
            (at, target, tap)
            for target, tap in np.ndindex(axis.out_size, axis.taps)
            if (at := axis.position(target, tap)) % axis.input_dilation == 0
            and 0 <= at // axis.input_dilation < axis.size
        ]
        assert made == collections.Counter(needed), s


def test_a_piece_fits_every_tile_and_the_pieces_cover_it():
    for s in random_spans(1, 1000):
        starts = np.array([s.first_source(*place) for place in places(s)])
        sources = starts[:, None] + s.gap * np.arange(s.reach)
        inside = ((sources >= 0) & (sources < s.axis.size)).sum(1)
        (cover,) = pieces.choose((overlap.of_sources(s),), (0,), 1, 2).covers
        assert cover.extent % cover.threads == 0, s
        assert cover.extent <= inside[inside > 0].min(initial=cover.extent), s
        assert cover.extent * cover.pieces >= inside.max(), s


def test_a_copy_of_one_row_never_lies_outside_an_array_of_one_row():
    """Mosaic would drop its index, and read the row instead of zeros."""
    padded = Span(Axis(1, 1, low=1, high=1), run=1, teams=1, taps=1, gap=1)
    assert (padded.reach, padded.halo) == (1, 2)


def test_taps_that_only_read_padding_are_skipped():
    whole_row = Span(Axis(14, 27, low=13, high=13), run=14, teams=1, taps=27, gap=1)
    assert len(whole_row.products) == 14 * 14


def square_pass(side, channels, taps, stride, batch, backward, itemsize=2, **options):
    axis = Axis(side, taps, stride, 1, taps // 2, taps // 2)
    axis = axis.transposed if backward else axis
    sizes = (1, batch, channels, itemsize)
    return Pass((UNIT, axis, axis), *sizes, backward=backward, computes_dw=backward, **options)


# The estimate's constants are fitted to these times of a prototype of the kernel, from CUPTI on an
# H200 with JAX 0.11.2, in bfloat16. A row is (side, channels, taps, stride, batch), and then the
# tile and its time in microseconds, forward and backward. lax took at least 1.3 times as long.
MEASURED = [
    ((112, 32, 3, 1, 64), (8, 4, 32, 1, 4, 2), 30, (8, 4, 32, 1, 8, 2), 49),
    ((112, 96, 3, 2, 64), (4, 1, 32, 2, 4, 2), 54, (8, 4, 32, 1, 8, 2), 107),
    ((56, 144, 3, 1, 64), (8, 2, 64, 2, 4, 2), 36, (8, 2, 64, 2, 8, 2), 58),
    ((14, 576, 3, 1, 256), (7, 4, 64, 2, 4, 2), 32, (7, 4, 64, 2, 8, 2), 62),
    ((28, 240, 5, 1, 128), (7, 4, 64, 2, 4, 2), 43, (7, 2, 64, 2, 8, 2), 100),
    ((56, 144, 5, 2, 128), (4, 2, 64, 2, 4, 2), 53, (8, 2, 32, 2, 8, 2), 109),
    ((56, 96, 7, 1, 128), (8, 7, 32, 1, 4, 2), 113, (4, 7, 32, 1, 16, 2), 247),
    ((14, 384, 7, 1, 256), (7, 4, 32, 1, 8, 2), 54, (7, 4, 32, 1, 16, 2), 158),
]
# These too were timed, and give tile_choice.MEASURED its other tiles and the default its classes.
#   layer, batch                     forward              backward             lax
#   56/144/3 in float32, 64          8,2,32,1,4,2     61  8,2,32,1,8,2     96  83 / 170
#   56/96/7 in float32, 128          7,7,32,1,4,1    143  4,7,32,1,16,1   286  715 / 9158
#   56/144/3, 1                      4,2,64,2,1,1    2.3                       4.2
#   L4096/4096/4c, 8                 1,16,128,4,1,1  127  1,16,128,4,8,2  197  4824 / 7897
#   L1024/512/31c, 32                1,32,64,2,4,2    36  1,32,32,1,16,2   56  1304 / 2322
#   32/1536/3d2, 16                  8,4,64,2,4,2     30                       1400


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("row", MEASURED, ids=lambda row: str(row[0]))
def test_the_estimate_matches_the_measurements(row, backward):
    work = square_pass(*row[0], backward, measured=True)
    tile, microseconds = row[3:] if backward else row[1:3]
    promised = estimate.microseconds(Plan(work, Tile(*tile)))
    assert promised == pytest.approx(microseconds, rel=0.2)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("row", MEASURED, ids=lambda row: str(row[0]))
def test_a_layer_that_was_timed_gets_a_tile_as_good_as_the_one_that_won(row, backward):
    """The chosen shape of tile is the winner's, or was timed too and has a level estimate."""
    work, winner = square_pass(*row[0], backward, measured=True), Tile(*row[3 if backward else 1])
    chosen = tile_choice.ranked(work)[0]
    assert chosen[:4] in tile_choice.MEASURED[backward, work.taps, row[0][3]]
    assert estimate.microseconds(Plan(work, chosen)) == pytest.approx(
        estimate.microseconds(Plan(work, winner)), rel=0.1
    )


@pytest.mark.parametrize("backward", [False, True])
def test_every_size_gets_a_tile_that_wastes_little(backward):
    sizes = itertools.product((19, 33, 47, 75), (88, 200), (3, 5, 7), (1, 2), (32,))
    for sizes_of_one, itemsize in itertools.product(sizes, (2, 4)):
        work = square_pass(*sizes_of_one, backward, itemsize, measured=True)
        assert Plan(work, tile_choice.ranked(work)[0]).coverage <= 2.2, work


@pytest.mark.parametrize("general", [False, True])
def test_random_layers_all_have_a_tile(general):
    for case in random_cases(8, 60, general=general):
        assert stencil.Stencil().unsupported(case.problem("cuda")) is None, case
