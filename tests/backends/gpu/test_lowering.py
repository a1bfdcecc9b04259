"""Lowering for CUDA, and the choice of backend there. None of it needs a card."""

import contextlib
import functools
import re
import types
from typing import Any, NamedTuple

import jax
import numpy as np
import pytest
from jax.experimental.compute_on import compute_on

import jkernels as jk
from benchmarks import layers
from jkernels._backends.gpu import hopper
from jkernels._backends.gpu.device import Gpu
from jkernels._backends.gpu.hopper import ACTIVATIONS
from jkernels._backends.gpu.matmul import Matmul
from jkernels._backends.gpu.stencil import Stencil
from jkernels._backends.gpu.toeplitz import Toeplitz
from jkernels._core import choice, placement
from tests.backends.gpu.cases import FIRST, FORCED, SEQUENCES
from tests.cases import SHARED, Case, sweep
from tests.epilogues import Fused
from tests.plain import BIAS, WS, XS, W, gradient, ours
from tests.sequences import with_gradients

pytestmark = [
    pytest.mark.host,
    pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs JAX 0.11.2"),
]

BASE = Case((4, 8, 8, 32), (3, 3), dtype="bfloat16")
POINTWISE = BASE.but(kernel=(1, 1), multiplier=64, op="pointwise_conv")
LARGE = BASE.but(shape=(32, 56, 56, 128), kernel=(31, 31))


@contextlib.contextmanager
def on(card="NVIDIA H100 80GB HBM3"):
    device = jax.sharding.AbstractDevice(card, None, "cuda")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
        yield


def lowered(f, *args, platform="cuda"):
    return jax.jit(f).trace(*args).lower(lowering_platforms=(platform,)).as_text()


def kernels(f, *args):
    """How many Pallas kernels there are in `f`."""
    return lowered(f, *args).count("custom_call @mosaic_gpu")


def layer(case, **options):
    return case.layer(**options), *case.types


def own_candidate(case):
    return next(c for c in choice.candidates(case.problem("cuda")) if c.backend == "mosaic_gpu")


@pytest.mark.parametrize("name", sweep(FORCED, slice(1, None, 3)))
def test_each_path(name):
    forced = FORCED[name]
    assert kernels(forced.both_ways(), *forced.case.draw()) >= 2


@pytest.mark.parametrize("case", SEQUENCES, ids=str)
def test_segments_state_and_decoding(case):
    operands, options, cotangents = case.draw()
    options["implementation"] = "mosaic_gpu"
    assert (
        kernels(lambda *a: with_gradients(jk.causal_conv1d, a, options, cotangents), *operands) >= 2
    )


@pytest.mark.parametrize(
    "case",
    [
        *(case.but(dtype="bfloat16") for case in SHARED[6::2]),
        BASE.but(shape=(70_001, 4, 4, 16), dtype="float16", activation="relu6"),
        BASE.but(shape=(1, 4, 4, 70_000), dtype="float32", activation="gelu"),
    ],
    ids=str,
)
def test_a_training_step_is_two_kernels_and_no_pass_over_dy(case):
    f, *args = layer(case, implementation="mosaic_gpu")
    text = lowered(gradient(f), *args)
    assert text.count("custom_call @mosaic_gpu") == 2
    assert "stablehlo.select" not in text


def test_transforms_lower():
    f = ours("silu", "mosaic_gpu")
    with on():
        assert kernels(jax.vmap(gradient(f), (0, 0, None)), XS, WS, BIAS) == 2
        assert kernels(lambda *a: jax.jvp(f, a, a), XS[0], W, BIAS) == 3
        assert kernels(jax.grad(lambda *a: f(*a).sum(), 1), XS[0], W, BIAS) == 2


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_that_it_fuses_lowers(activation):
    f, *args = layer(BASE.but(activation=activation), implementation="mosaic_gpu")
    text = lowered(lambda *a: jax.vjp(f, *a), *args)
    assert text.count("custom_call @mosaic_gpu") == 1
    assert "stablehlo.multiply" not in text


@pytest.mark.parametrize(
    "name", ["channels first, in chunks", "phases", "Toeplitz", "ragged panels"]
)
def test_with_x64_enabled(name):
    with jax.enable_x64():
        assert kernels(FORCED[name].both_ways(), *FORCED[name].case.draw()) >= 2


@pytest.mark.parametrize(
    "case",
    [
        *(Case((8, 1001, c), (4,), dtype="bfloat16") for c in (32, 64, 128)),
        Case((64, 13, 16, 32), (3, 3)),
        Case((8, 11, 50, 32), (3, 3), dilation=4),
    ],
    ids=str,
)
def test_a_ragged_tile_is_never_stored_by_a_plain_copy(case):
    """Mosaic picks one for a tile that is one stretch of memory, and it overruns the next row."""
    assert "cp.async.bulk.global" not in lowered(*layer(case, implementation="mosaic_gpu"))


def test_a_copy_outside_a_single_plane_keeps_its_index():
    """dy has one plane. Without that index, its copies would have four, and read it for padding."""
    case = Case((2, 3, 33, 33, 64), (3, 3, 3), dilation=(1, 6, 6), padding=((0, 0), (6, 6), (6, 6)))
    f, *args = layer(case.but(dtype="bfloat16"), implementation="mosaic_gpu")
    dy = jax.eval_shape(f, *args)
    text = lowered(lambda dy, *args: jax.vjp(f, *args)[1](dy), dy, *args)
    ranks = set(re.findall(r"cp\.async\.bulk\.tensor\.(\d)d", text))
    assert "5" in ranks and "4" not in ranks


@pytest.mark.parametrize("name", ["steps and stages", "channels first, in chunks", "phases"])
def test_a_scale_and_a_residual_are_fused(name):
    fused = Fused(FORCED[name].case, ("scale", "bias", "residual", "silu"))
    text = lowered(fused.layer("mosaic_gpu"), fused.draw()[0])
    assert text.count("custom_call @mosaic_gpu") == 1
    assert "stablehlo.multiply" not in text


@pytest.mark.parametrize(
    "name", sweep(["28/256/29", "112/32/3", "L2048/1536/4c", "56/96/7", "33/2048/3d12"], slice(2))
)
def test_tiles_fit_the_shared_memory_of_the_card(name, monkeypatch):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    sizes, launch = [], plgpu.kernel

    def spy(*args, scratch_types, **options):
        arrays = [own for own in scratch_types.values() if hasattr(own, "dtype")]
        sizes.append(sum(np.prod(own.shape) * np.dtype(own.dtype).itemsize for own in arrays))
        return launch(*args, scratch_types=scratch_types, **options)

    monkeypatch.setattr(plgpu, "kernel", spy)
    (one,) = layers.parse(name, [32])
    case = Case((32, *one.sizes, one.channels), one.kernel, activation="silu", **one.options)
    with on("NVIDIA GeForce RTX 5090"):
        lowered(case.both_ways(implementation="mosaic_gpu"), *case.types, case.types[0])
    assert sizes and max(sizes) < 99 * 1024


class Card(NamedTuple):
    device_kind: str
    compute_capability: str
    client: Any
    platform: str = "gpu"
    core_count: int = 170
    shared_memory_per_block_optin: int = 101376


def test_the_limits_are_those_of_the_client_that_compiles():
    cuda = types.SimpleNamespace(platform_version="CUDA 13")
    cuda.local_devices = lambda: [Card("a new card", "12.0", cuda)]
    device = placement.target("cuda", jax.sharding.AbstractMesh((), ()), cuda)
    assert Gpu.of(device) == Gpu("a new card", 12, 170, 101376)


def test_lowering_on_a_rocm_host(monkeypatch):
    card = Card("AMD Instinct MI300X", "gfx942", types.SimpleNamespace(platform_version="rocm 7"))
    problem = BASE.problem("cuda")
    monkeypatch.setattr(placement.backend, "get_default_device", lambda: card)
    for platform in ("cuda", "rocm"):
        device = placement.target(platform, jax.sharding.AbstractMesh((), ()))
        assert choice.choose(problem.replace(platform=platform, device=device)).backend == "xla"
        assert Gpu.of(device).generation is None


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_a_layer_that_is_offloaded_to_the_host_needs_no_handler(platform):
    f, *args = layer(BASE)
    on_host = compute_on(f, compute_type="device_host", out_memory_spaces=jax.memory.Space.Device)
    assert "@jkernels_forward" not in lowered(on_host, *args, platform=platform)
    assert "@jkernels_forward" in lowered(on_host, *args, platform="cpu")


def test_a_16_bit_layer_with_a_bias_runs_lax_in_16_bits():
    f, *args = layer(POINTWISE.but(op="conv", kernel=(3, 3), activation="silu"))
    lines = [line for line in lowered(gradient(f), *args).splitlines() if ".convolution" in line]
    assert len(lines) == 3 and not any("f32" in line for line in lines)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_unaligned_tiles_use_no_matrix_moves(dtype):
    """They fault on a card, and neither the interpreter nor the compiler says so."""
    case = BASE.but(shape=(64, 14, 14, 64), layout=FIRST, dtype=dtype)
    text = lowered(*layer(case, implementation="mosaic_gpu"))
    assert "ldmatrix" not in text and "stmatrix" not in text
    assert "ldmatrix" in lowered(*layer(BASE.but(dtype="float32"), implementation="mosaic_gpu"))


def test_channels_first_transposes_only_the_weights():
    f, *args = layer(BASE.but(shape=(3, 7, 9, 32), layout=FIRST), implementation="mosaic_gpu")
    lines = lowered(gradient(f), *args).splitlines()
    assert not [line for line in lines if "stablehlo.transpose" in line and "x7x9x" in line]


@pytest.mark.parametrize(
    ("card", "case", "is_default"),
    [
        ("NVIDIA H200", BASE, True),
        ("NVIDIA GH200 480GB", Case((2, 64, 128), (4,), padding="CAUSAL"), True),
        ("NVIDIA H200", Case((2, 64, 128), (31,)), True),
        ("NVIDIA H200", BASE.but(dilation=2), True),
        ("NVIDIA A100-SXM4-80GB", BASE, False),
        ("NVIDIA B200", BASE, False),
        *(
            ("NVIDIA H200", case, False)
            for case in (
                BASE.but(shape=(4, 8, 8, 8)),
                BASE.but(kernel=(1, 1)),
                BASE.but(shape=(4, 8, 8, 58)),
                BASE.but(dilation=12),
                BASE.but(layout=FIRST),
                BASE.but(multiplier=2),
                BASE.but(shape=(4, 8, 8, 8, 32), kernel=(3, 3, 3)),
                BASE.but(activation="gelu_exact"),
                LARGE,
                POINTWISE,
            )
        ),
    ],
    ids=str,
)
def test_the_default_once_the_stencil_is_qualified(card, case, is_default, monkeypatch):
    with on(card):
        assert choice.choose(case.problem("cuda")).backend == "xla"
        assert not is_default or "autotune" in choice.why_not_a_kernel(case.problem("cuda"))
        monkeypatch.setattr(hopper, "QUALIFIED", ("stencil",))
        assert choice.choose(case.problem("cuda")).backend == (
            "mosaic_gpu" if is_default else "xla"
        )
        own = own_candidate(case)
    assert own.configuration
    assert bool(own.not_preferred) != is_default


@pytest.mark.parametrize(
    ("case", "kind"),
    [
        (LARGE, Toeplitz),
        (LARGE.but(dtype="float32"), Stencil),
        (LARGE.but(weight_dtype="float32"), Stencil),
        (LARGE.but(shape=(32, 7, 7, 1024), kernel=(13, 13)), Stencil),
        (LARGE.but(shape=(32, 300, 300, 8)), Stencil),
        (POINTWISE, Matmul),
    ],
    ids=str,
)
def test_the_kernel_that_the_backend_takes(case, kind):
    assert type(own_candidate(case).configuration.kernel) is kind


@pytest.mark.parametrize("layout", ["channels_last", FIRST])
def test_every_depthwise_layer_of_the_models_is_taken(layout):
    for one in layers.parse("all", [32]):
        case = Case((32, *one.sizes, one.channels), one.w_shape[:-2], layout=layout, **one.options)
        assert own_candidate(case.but(dtype="bfloat16")).configuration


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (BASE.but(shape=(1, 2**31, 8), kernel=(3,)), "32-bit"),
        (BASE.but(shape=(1, 2**25, 128), kernel=(3,), layout=FIRST), "32-bit"),
        (BASE.but(multiplier=9), "multipliers up to 8"),
        (BASE.but(shape=(1, 99, 99, 8), stride=9), "no tile"),
        (POINTWISE.but(multiplier=58), "multiple of 8 bfloat16 output channels, and there are 58"),
        (POINTWISE.but(shape=(2, 7, 7, 8), layout=FIRST), "pixels in a plane, and there are 49"),
        (POINTWISE.but(op="conv", stride=2), "without stride and padding"),
        (POINTWISE.but(op="conv", kernel=(3, 3)), "only depthwise and ungrouped pointwise"),
    ],
    ids=str,
)
def test_what_is_unsupported(case, reason):
    with pytest.raises(ValueError, match=reason):
        kernels(*layer(case, implementation="mosaic_gpu"))


@pytest.mark.parametrize("case", [BASE, POINTWISE, LARGE], ids=str)
@pytest.mark.parametrize("implementation", [None, "mosaic_gpu"])
def test_an_empty_batch_launches_nothing(case, implementation):
    with on():
        assert kernels(*layer(case.but(shape=(0, 8, 8, 32)), implementation=implementation)) == 0


@pytest.mark.parametrize(("precision", "products"), [(None, 3), ("high", 3), ("highest", 6)])
def test_precision_sets_the_products_of_float32(precision, products, monkeypatch):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    calls, wgmma = [], plgpu.wgmma
    monkeypatch.setattr(plgpu, "wgmma", lambda *args: calls.append(wgmma(*args)))
    f = functools.partial(jk.pointwise_conv, precision=precision, implementation="mosaic_gpu")
    assert kernels(f, np.ones((1, 9, 8), "f"), np.ones((8, 8), "f")) == 1
    assert len(calls) == products


def test_an_old_jax_takes_xla(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    with on():
        assert kernels(*layer(BASE)) == 0
    with pytest.raises(ValueError, match=r"needs JAX 0\.11\.2"):
        kernels(*layer(BASE, implementation="mosaic_gpu"))
