"""Lowering for CUDA, the choice of backend there, and the tile rule. None of it needs a card."""

import functools
import itertools
import math

import jax
import numpy as np
import pytest

import jkernels as jk
from jkernels._backends.gpu import tile_choice
from jkernels._backends.gpu.tile import Pass, Tile, Walk
from jkernels._geometry import Axis
from tests.cases import SHARED, Case
from tests.plain import BIAS, WS, XS, W, gradient, ours

pytestmark = pytest.mark.host
needs_pallas = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs JAX 0.11.2")

BASE = Case((4, 8, 8, 32), (3, 3), dtype="bfloat16")


def kernels(f, *args, card="NVIDIA H100 80GB HBM3"):
    """How many Pallas kernels there are in `f`, lowered for this card."""
    device = jax.sharding.AbstractDevice(card, None, "cuda")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
        text = jax.jit(f).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    return text.count("custom_call @mosaic_gpu")


def layer(case, **options):
    shapes = case.shape, (*case.kernel, 1, case.shape[-1]), case.shape[-1:]
    f = functools.partial(jk.depthwise_conv, **case.options, **options)
    return f, *(jax.ShapeDtypeStruct(shape, case.dtype) for shape in shapes)


@needs_pallas
@pytest.mark.parametrize(
    "case",
    [
        *(case.but(dtype="bfloat16") for case in SHARED),
        BASE.but(shape=(70_001, 4, 4, 16), dtype="float16", activation="relu6"),
        BASE.but(shape=(1, 4, 4, 70_000), dtype="float32", activation="gelu"),
    ],
    ids=str,
)
def test_a_training_step_lowers_to_two_kernels(case):
    f, *args = layer(case, implementation="mosaic_gpu")
    assert kernels(gradient(f), *args) == 2


@needs_pallas
def test_transforms_lower():
    f = ours("silu", None)
    assert kernels(jax.vmap(gradient(f), (0, 0, None)), XS, WS, BIAS) == 2
    assert kernels(lambda *a: jax.jvp(f, a, a), XS[0], W, BIAS) == 3
    assert kernels(jax.grad(lambda *a: f(*a).sum(), 1), XS[0], W, BIAS) == 2
    with jax.enable_x64():
        assert kernels(gradient(f), np.zeros((1001, 4, 4, 16), "f"), W, BIAS) == 2


@needs_pallas
@pytest.mark.parametrize(
    ("card", "case", "count"),
    [
        ("NVIDIA H200", BASE, 1),
        ("NVIDIA GH200 480GB", Case((2, 64, 128), (4,), padding="CAUSAL"), 1),
        ("NVIDIA A100-SXM4-80GB", BASE, 0),
        ("NVIDIA B200", BASE, 0),
        ("NVIDIA H200", BASE.but(kernel=(1, 1)), 0),
        ("NVIDIA H200", BASE.but(shape=(4, 8, 8, 8)), 0),
        ("NVIDIA H200", BASE.but(shape=(4, 8, 8, 58)), 0),
    ],
    ids=str,
)
def test_the_default(card, case, count):
    assert kernels(*layer(case), card=card) == count


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (BASE.but(shape=(4, 8, 8, 58)), "a multiple of 8 bfloat16 channels, and x has 58"),
        (BASE.but(shape=(1, 2**31, 8), kernel=(3,)), "32-bit"),
        (BASE.but(dilation=2), "no dilation"),
    ],
    ids=str,
)
def test_refusals(case, reason):
    with pytest.raises(ValueError, match=reason):
        kernels(*layer(case, implementation="mosaic_gpu"))


def test_an_old_jax_takes_xla(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    assert kernels(*layer(BASE)) == 0
    with pytest.raises(ValueError, match=r"needs JAX 0\.11\.2"):
        kernels(*layer(BASE, implementation="mosaic_gpu"))


def square_pass(side, channels, taps, stride, batch, backward, itemsize=2):
    axis = Axis(side, taps, stride, 1, taps // 2, taps // 2)
    walk = (Walk.backward if backward else Walk.forward)(axis)
    return Pass(walk, walk, 1, batch, channels, itemsize, correlates=backward)


# Times that the kernel's prototype took on an H200, in microseconds.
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


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("row", MEASURED, ids=lambda row: str(row[0]))
def test_the_estimate_matches_the_measurements(row, backward):
    work = square_pass(*row[0], backward)
    tile, microseconds = row[3:] if backward else row[1:3]
    estimate = tile_choice.microseconds(work, Tile(*tile))
    assert estimate == pytest.approx(microseconds, rel=0.2)
    assert tile_choice.microseconds(work, tile_choice.choose(work)) <= estimate


@pytest.mark.parametrize("backward", [False, True])
def test_every_size_gets_a_tile_that_wastes_little(backward):
    sizes = itertools.product((19, 33, 47, 75), (88, 200), (3, 5, 7), (1, 2), (32,))
    for sizes_of_one, itemsize in itertools.product(sizes, (2, 4)):
        work = square_pass(*sizes_of_one, backward, itemsize)
        tile = tile_choice.choose(work)
        covered = math.prod(work.grid(tile)[2:]) * tile.rows * tile.width * tile.channels
        assert covered <= 2.2 * work.down.targets * work.across.targets * work.channels, work
