"""Lowering for a TPU, and the choice of backend and tile there. None of it needs libtpu."""

import functools

import jax
import numpy as np
import pytest

import jkernels as jk
from jkernels._backends.tpu import stencil
from jkernels._backends.tpu.convolution import ACTIVATIONS as FUSED
from jkernels._backends.tpu.device import VMEM_BYTES
from jkernels._core import choice
from tests.backends.tpu.cases import (
    FORCED,
    odd_cases,
    own_candidate,
    pointwise,
    training,
)
from tests.cases import Case

pytestmark = pytest.mark.host
recent = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs JAX 0.11.2")

BASE = Case((4, 8, 8, 32), (3, 3), dtype="bfloat16")


def kernels(function, *args):
    text = jax.jit(function).trace(*args).lower(lowering_platforms=("tpu",)).as_text()
    return text.count("custom_call @tpu_custom_call")


def test_xla_is_the_default():
    assert choice.choose(BASE.problem("tpu")).backend == "xla"
    assert kernels(training(jk.depthwise_conv), *BASE.types) == 0


@recent
@pytest.mark.parametrize(
    "name", ["rows and columns, strided", "a halo carried through blocks", "mixed products"]
)
def test_each_family_lowers(name):
    assert kernels(FORCED[name].both_ways(), *FORCED[name].case.draw()) == 2


@recent
@pytest.mark.parametrize("activation", FUSED)
def test_each_activation_that_it_fuses_lowers(activation):
    layer = BASE.layer(activation=activation, implementation="mosaic_tpu")
    assert kernels(training(layer), *BASE.types) == 2


@recent
def test_an_empty_batch_launches_nothing():
    layer = functools.partial(jk.depthwise_conv, implementation="mosaic_tpu")
    assert kernels(training(layer), *BASE.but(shape=(0, 8, 8, 32)).types) == 0


@recent
@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (BASE.but(multiplier=2), "no channel multiplier"),
        (BASE.but(shape=(1, 4, 4, 4, 8), kernel=(3, 3, 3)), "only 1D and 2D"),
        (BASE.but(op="conv"), "only 1D and 2D depthwise"),
        (BASE.but(op="conv", kernel=(1, 1), stride=2), "no stride or padding"),
        (BASE.but(dtype="float16"), "x is float16"),
        (BASE.but(kernel=(9, 9)), "up to 64 taps, and there are 81"),
        (BASE.but(stride=5), "strides up to 4, and this is 5"),
        (BASE.but(shape=(1, 999, 999, 8), dilation=200), "no tile and its halo fit in VMEM"),
        (Case((1, 9999, 8), (4,), padding="CAUSAL", dilation=999), "this needs 2997"),
        (pointwise((1, 512, 20_000), 8), "all 20000 input channels"),
        (pointwise((1, 512, 8), 8000), "all 8000 output channels"),
        (BASE.but(shape=(2**16, 2**8, 2**8, 8)), "32-bit"),
    ],
    ids=str,
)
def test_what_is_declined(case, reason):
    layer = functools.partial(getattr(jk, case.op), **case.options, implementation="mosaic_tpu")
    with pytest.raises(ValueError, match=f"implementation='mosaic_tpu' cannot run.*{reason}"):
        kernels(layer, *case.types)


@recent
def test_layouts_meshes_and_chips_that_are_declined():
    assert (
        "channels_last"
        in own_candidate(BASE.but(layout="channels_first").problem("tpu")).unsupported
    )
    assert (
        "Auto mesh axes"
        in own_candidate(BASE.problem("tpu").replace(auto_sharded=True)).unsupported
    )
    for chip, reason in (
        ("TPU v4", "it needs TPU v5 or later, and this is TPU v4"),
        ("TPU v5", None),
    ):
        mesh = jax.sharding.AbstractMesh(
            (), (), abstract_device=jax.sharding.AbstractDevice(chip, None, "tpu")
        )
        with jax.sharding.use_abstract_mesh(mesh):
            assert own_candidate(BASE.problem("tpu")).unsupported == reason


@recent
@pytest.mark.parametrize("backward", [False, True])
def test_each_tile_finds_its_window_in_its_staged_block(backward):
    """Tiles of images too large for the interpreter, followed through their coordinates."""
    problems = [case.problem("tpu") for case in odd_cases(1, 60) if len(case.kernel) == 2]
    plans = [stencil.plan_for(problem, backward) for problem in problems]
    assert sum(span.tiles > 1 for plan in plans for span in plan.spans) > 5
    for plan in plans:
        assert plan.vmem_bytes <= VMEM_BYTES
        for span in plan.spans:
            offsets = [
                o for phase in range(span.axis.input_dilation) for o in span.offsets(phase).values()
            ]
            reads = np.add.outer(np.arange(span.units) * span.axis.stride, offsets)
            for tile in range(span.tiles):
                staged, start = np.full(span.staged, -1), span.start(tile)
                assert 0 <= start <= span.axis.size + span.overhang - span.block
                held = np.arange(start, min(start + span.block, span.axis.size))
                staged[span.margin : span.margin + held.size] = held
                wanted = tile * span.units * span.axis.stride + reads
                wanted[(wanted < 0) | (wanted >= span.axis.size)] = -1
                assert (span.origin(tile) + reads >= 0).all()
                np.testing.assert_array_equal(staged[span.origin(tile) + reads], wanted)
