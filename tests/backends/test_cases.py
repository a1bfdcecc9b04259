"""The case table, through the public function, on every backend that runs on this device."""

import functools

import jax
import pytest

from jkernels._backends.xla.fft import FFT
from tests.cases import GENERAL, SHARED, Case, check, check_on, random_cases, sweep
from tests.kernels import fixed, named

NARROW = [
    {"dtype": "bfloat16"},
    {"dtype": "float16"},
    {"dtype": "bfloat16", "weight_dtype": "float32"},
]


@pytest.mark.optimised
@pytest.mark.parametrize("case", SHARED, ids=str)
def test_shared_cases(case, implementation):
    check(case, implementation)


@pytest.mark.parametrize(
    "case", GENERAL + sweep(random_cases(1, 30, general=True), slice(3)), ids=str
)
@pytest.mark.parametrize("name", ["xla", pytest.param("cpu", marks=pytest.mark.host)])
def test_general_cases(case, name):
    check(case, name)


@pytest.mark.parametrize("types", NARROW, ids=str)
@pytest.mark.parametrize("case", SHARED[:3], ids=str)
def test_16_bit_types(case, types, implementation):
    if (implementation, types["dtype"]) == ("mosaic_tpu", "float16"):
        pytest.skip("the TPU kernels take no float16")
    check(case.but(**types), implementation)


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
    check_on(case, platform, functools.partial(named, "xla"))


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
    assert named("xla", case.problem("cuda")).kernel is FFT
    check_on(case, "cuda", fixed(FFT))
