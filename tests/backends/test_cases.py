"""The case table, through the public function, on every backend that runs on this device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jkernels as jk
from jkernels._backends import xla
from jkernels._backends.xla import LAX
from jkernels._backends.xla.fft import FFT
from jkernels._backends.xla.slices import SLICES
from tests.cases import (
    GENERAL,
    ROUNDING,
    SHARED,
    Case,
    assert_close,
    check,
    check_on,
    random_cases,
    sweep,
)
from tests.kernels import fixed, named, on_kernels

NARROW = [
    {"dtype": "bfloat16"},
    {"dtype": "float16"},
    {"dtype": "bfloat16", "weight_dtype": "float32"},
]


def rounded_once(case, platform):
    """With no epilogue, where that would follow an accelerator's 16-bit product."""
    is_narrow = case.dtype in ("bfloat16", "float16") and case.weight_dtype in (None, case.dtype)
    if (
        is_narrow
        and platform != "cpu"
        and named("xla", case.problem(platform)).kernel is not SLICES
    ):
        return case.but(bias=False, activation=None, clamp=None)
    return case


@pytest.mark.optimised
@pytest.mark.parametrize("case", SHARED, ids=str)
def test_shared_cases(case, implementation):
    check(case, implementation)


@pytest.mark.parametrize(
    "case",
    sweep(GENERAL, slice(None, None, 2)) + sweep(random_cases(1, 30, general=True), slice(3)),
    ids=str,
)
@pytest.mark.parametrize("name", ["xla", pytest.param("cpu", marks=pytest.mark.host)])
def test_general_cases(case, name):
    check(case, name)


@pytest.mark.parametrize("types", NARROW, ids=str)
@pytest.mark.parametrize("case", SHARED[:3], ids=str)
def test_16_bit_types(case, types, implementation):
    if (implementation, types["dtype"]) == ("mosaic_tpu", "float16"):
        pytest.skip("the TPU kernels take no float16")
    case, is_gpu = case.but(**types), jax.default_backend() == "gpu"
    platform = "cuda" if is_gpu else jax.default_backend()
    check(rounded_once(case, platform) if implementation == "xla" else case, implementation)


def test_weights_narrower_than_x(implementation):
    check(Case((2, 6, 5, 12), (3, 3), weight_dtype="bfloat16"), implementation)


@pytest.mark.parametrize("case", [SHARED[0], SHARED[4], GENERAL[1]], ids=str)
def test_float64(case):
    with jax.enable_x64():
        check(case.but(dtype="float64"), None)


def test_float32_with_x64_enabled(implementation):
    with jax.enable_x64():
        check(SHARED[0], implementation)


@pytest.mark.host
@pytest.mark.parametrize("platform", ["cuda", pytest.param("tpu", marks=pytest.mark.sweep)])
@pytest.mark.parametrize(
    "case",
    [*SHARED[::3], *GENERAL, *(case.but(**types) for case in SHARED[:3] for types in NARROW)],
    ids=str,
)
def test_methods_that_xla_uses_on_accelerators(case, platform):
    check_on(rounded_once(case, platform), platform, functools.partial(named, "xla"))


@pytest.mark.host
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_lax_on_an_accelerator_rounds_the_sums_and_then_y(dtype):
    case = Case((2, 7, 9, 16), (3, 3), op="conv", multiplier=8, activation="silu", dtype=dtype)
    (x, w, bias, dy), configure = case.draw(), functools.partial(named, "xla")
    y, gradients = on_kernels(case.both_ways(), "cuda", configure)(x, w, bias, dy)
    assert_close(y, case.expected(x, w, bias), slack=ROUNDING[dtype])
    for found, expected in zip(gradients, case.expected_gradients(x, w, bias, dy), strict=True):
        assert_close(found, expected, slack=2 * ROUNDING[dtype])


@pytest.mark.host
@pytest.mark.parametrize(
    "case",
    [
        Case((2, 9, 20, 3), (15, 17), activation="relu", dtype="bfloat16"),
        Case(
            (1, 6, 18, 2),
            (31, 16),
            padding=((30, 2), (0, 0)),
            layout="channels_first",
            dtype="float16",
        ),
    ],
    ids=str,
)
def test_fourier_transforms_for_large_kernels_on_a_gpu(case):
    assert FFT in xla.methods(case.problem("cuda"))[1:]
    check_on(case, "cuda", fixed(FFT))


@pytest.mark.host
def test_lax_on_an_accelerator_does_not_round_a_float32_bias():
    x, w = np.ones((1, 4, 4, 8), jnp.bfloat16), np.full((3, 3, 8, 8), 4, jnp.bfloat16)
    bias = np.full(8, 0.5 - 288, np.float32)  # bfloat16 would make it -288.
    y = on_kernels(jk.conv, "cuda", fixed(LAX))(x, w, bias)
    np.testing.assert_array_equal(y, np.full((1, 2, 2, 8), 0.5))
