"""The kernels for few channels, long filters and float64, and the functions that reach them."""

import functools
import itertools

import jax
import jax.numpy as jnp
import jax.scipy.signal
import numpy as np
import pytest

import jkernels as jk
from jkernels._backends.cpu import library
from jkernels._backends.cpu.fir import FFT, FIR
from jkernels._rewrite.explain import entries
from tests.backends.cpu.cases import FILTERS, random_layers
from tests.cases import Case, assert_close, check_on, random_op_cases, sweep
from tests.kernels import fixed, on_kernels

pytestmark = pytest.mark.host

LONG = Case((2, 6000, 1), (500,), padding="CAUSAL", bias=False)
TYPES = ("float32", "float64")


@pytest.fixture(autouse=True)
def x64():
    with jax.enable_x64():
        yield


def best(kernel):
    return fixed(kernel, library.load().best.name.decode())


@pytest.mark.parametrize("case", FILTERS, ids=str)
def test_filters_in_every_instruction_set(case):
    for kernel, isa in itertools.product((FIR, FFT), library.load().isas):
        if not kernel.unsupported(case.problem("cpu")):
            check_on(case, "cpu", fixed(kernel, isa))


@pytest.mark.parametrize(
    "case", sweep(random_op_cases(7, 20) + random_layers(8, 20), slice(None, None, 3)), ids=str
)
def test_any_layer_in_float64(case):
    check_on(case.but(dtype="float64"), "cpu", best(FIR))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("kernel", [FIR, FFT], ids=lambda kernel: kernel.name)
def test_what_is_not_finite_stays_in_its_windows(kernel, dtype):
    case = LONG.but(dtype=dtype)
    x, w, bias, dy = case.draw()
    x[0, 700], x[0, 3000], dy[0, 2000], dy[1, -1] = np.nan, np.inf, np.nan, -np.inf
    y, (dx, *_) = on_kernels(case.both_ways(), "cpu", best(kernel))(x, w, bias, dy)
    with np.errstate(invalid="ignore"):
        assert_close(y, case.expected(x, w, bias))
        assert_close(dx, case.expected_gradients(x, w, bias, dy)[0])


@pytest.mark.parametrize("dtype", TYPES)
def test_transforms_keep_a_quiet_passage_exact_beside_a_loud_one(dtype):
    case = LONG.but(dtype=dtype)
    x, w, *_ = case.draw()
    x[:, :1000] *= 1e12
    x[:, 2500:3500] = 0
    y, expected = on_kernels(case.layer(), "cpu", best(FFT))(x, w), case.expected(x, w, None)
    assert_close(y[:, 1500:], expected[:, 1500:])
    assert not y[:, 3000:3500].any()


def test_transforms_let_no_later_sample_into_a_causal_float32_output():
    x, w, *_ = LONG.draw()
    changed = np.concatenate([x[:, :3333], 1000 * x[:, 3333:]], 1)
    y, other = (on_kernels(LONG.layer(), "cpu", best(FFT))(own, w) for own in (x, changed))
    np.testing.assert_array_equal(y[:, :3333], other[:, :3333])


def kernels(function, *args):
    return [entry.candidate.configuration.kernel for entry in entries(function, *args)]


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    ("name", "mode", "taps"),
    [("convolve", "same", 4097), ("correlate", "valid", 2000), ("convolve", "full", 12)],
)
def test_the_filters_of_jax_numpy(name, mode, taps, dtype):
    random = np.random.default_rng(0)
    x, w = (random.standard_normal(size).astype(dtype) for size in (50_000, taps))
    function = jk.accelerate(functools.partial(getattr(jnp, name), mode=mode))
    (kernel,) = kernels(function, x, w)
    assert (kernel is FFT) == (taps > 1000)
    assert kernel.name in ("fft", "fir", "dwconv_nchw")
    assert_close(function(x, w), getattr(np, name)(np.float64(x), np.float64(w), mode))


def test_an_image_in_float64():
    random = np.random.default_rng(0)
    x, w = random.standard_normal((90, 100)), random.standard_normal((15, 9))
    function = jk.accelerate(functools.partial(jax.scipy.signal.convolve2d, mode="valid"))
    windows = np.lib.stride_tricks.sliding_window_view(x, w.shape)
    assert kernels(function, x, w) == [FIR]
    assert_close(function(x, w), np.einsum("hwij,ij->hw", windows, w[::-1, ::-1]))
