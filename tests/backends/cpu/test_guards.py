"""Each output is as exact as its own direct sum, whatever the kernel and the data."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jkernels as jk
from jkernels._backends.cpu import library
from jkernels._backends.cpu.fir import FFT, FIR
from jkernels._backends.cpu.igemm import IGEMM, WINOGRAD
from tests import structured
from tests.backends.cpu.cases import kernels_for
from tests.backends.cpu.guards import DENSE, FFT_TRIALS, LONG, PLANES, WINOGRAD_TRIALS, Structured
from tests.backends.cpu.inference import TAILS
from tests.cases import Case, assert_close, sweep
from tests.epilogues import Fused
from tests.kernels import fixed, on_kernels

pytestmark = pytest.mark.host

ISAS = list(library.load().isas)


@pytest.fixture(autouse=True)
def x64():
    with jax.enable_x64():
        yield


@functools.cache
def _compiled(case, kernel, isa):
    return on_kernels(case.both_ways(), "cpu", fixed(kernel, isa))


def passes(case, kernel, *arrays, isa=None):
    """y, dx and dw."""
    y, (dx, dw, _) = _compiled(case, kernel, isa or ISAS[0])(*arrays)
    return jax.device_get((y, dx, dw))


@pytest.mark.parametrize("trial", sweep(WINOGRAD_TRIALS, slice(None, None, 3)), ids=str)
def test_winograd(trial):
    for isa in ISAS:
        trial.check(*passes(trial.case, WINOGRAD, *trial.arrays, isa=isa))


@pytest.mark.parametrize("trial", sweep(FFT_TRIALS, slice(None, None, 6)), ids=str)
def test_fourier_transforms(trial):
    for isa in ISAS:
        trial.check(*passes(trial.case, FFT, *trial.arrays, isa=isa))


@pytest.mark.parametrize("kind", ["gaussian", "rectified"])
@pytest.mark.parametrize(
    ("case", "kernel", "direct"),
    [*((case, WINOGRAD, IGEMM) for case in PLANES[:3]), (LONG, FFT, FIR)],
    ids=lambda value: getattr(value, "name", str(value)),
)
def test_the_guard_leaves_ordinary_data_to_the_transforms(case, kernel, direct, kind):
    """Else the tests above would only compare the direct sum with the reference."""
    arrays = Structured(case, x=kind).arrays
    pairs = zip(passes(case, kernel, *arrays), passes(case, direct, *arrays), strict=True)
    assert min((found != other).mean() for found, other in pairs) > 0.5


def test_one_huge_value_sends_only_its_own_tiles_to_the_direct_sum():
    arrays = Structured(DENSE, x="huge_1e9").arrays
    y, direct = (passes(DENSE, kernel, *arrays)[0] for kernel in (WINOGRAD, IGEMM))
    assert (y != direct).mean() > 0.5


@pytest.mark.parametrize("size", [1e2, 1e3, 1e4, 1e6, 1e20])
def test_a_huge_value_in_a_channel_that_is_small_beside_the_others(size):
    """Only the weights make it count, so the inputs alone do not show it."""
    x, w, _, dy = DENSE.draw()
    x[..., 0] *= 10 * size
    w[:, :, 0] /= 10 * size
    x[0, 9, 10, 1] = x[1, 0, 18, 2] = size
    for isa in ISAS:
        y, *_ = passes(DENSE, WINOGRAD, x, w, None, dy, isa=isa)
        magnitude = DENSE.expected(abs(x), abs(w), None)
        structured.assert_within(y, DENSE.expected(x, w, None), magnitude)


@pytest.mark.parametrize("channel", [0, 31])
def test_an_input_under_a_masked_tap_changes_nothing(channel):
    x, w, _, dy = DENSE.draw()
    w[2, :, channel] = 0
    changed = x.copy()
    changed[:, 10:, :, channel] *= -1.5
    y, other = (passes(DENSE, WINOGRAD, own, w, None, dy)[0] for own in (x, changed))
    np.testing.assert_array_equal(y[:, :10], other[:, :10])


def test_whole_numbers_in_only_some_channels():
    x, w, _, dy = DENSE.draw()
    x[..., 5], dy[..., 7] = x[..., 5] > 0, np.round(dy[..., 7])
    *_, dw = passes(DENSE, WINOGRAD, x, w, None, dy)
    np.testing.assert_array_equal(
        dw[..., 5, 7], DENSE.expected_gradients(x, w, None, dy)[1][..., 5, 7]
    )
    x, w[..., 40] = np.round(4 * x), np.round(20 * w[..., 40]) * 2 + 1
    y, *_ = passes(DENSE, WINOGRAD, x, w, None, dy)
    np.testing.assert_array_equal(y[..., 40], DENSE.expected(x, w, None)[..., 40])


@pytest.mark.parametrize("steps", TAILS, ids=str)
@pytest.mark.parametrize("case", PLANES[::3] + PLANES[4:], ids=str)
def test_tiles_that_are_summed_directly_get_every_step(case, steps):
    fused = Fused(case, steps)
    arrays, _ = fused.draw()
    arrays["x"] = Structured(case, x="quiet_half").arrays[0]
    both = jax.tree.map(lambda array: jnp.stack([jnp.flip(array), array]), arrays)
    y = on_kernels(jax.vmap(fused.layer()), "cpu", fixed(WINOGRAD, ISAS[0]))(both)
    assert_close(y[1], fused.expected(arrays))


@pytest.mark.parametrize("bits", [4, 20])
def test_a_long_filter_of_whole_numbers(bits):
    random = np.random.default_rng(0)
    x, w = (random.integers(-(2**bits), 2**bits, size) for size in (30_000, 4097))
    convolve = jk.accelerate(functools.partial(jnp.convolve, mode="same"))
    assert "fft" in jk.explain(convolve, 1.0 * x, 1.0 * w)
    np.testing.assert_array_equal(convolve(1.0 * x, 1.0 * w), np.convolve(x, w, "same"))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("place", [0, 450])
def test_taps_that_never_meet_a_huge_sample(place, dtype):
    """Most of them, which the fir kernel then sums; or only a few."""
    case = LONG.but(dtype=dtype, padding="VALID")
    x, w, _, dy = case.draw()
    x[1, place] = 1e20
    magnitude = case.expected_gradients(abs(x), w, None, abs(dy))[1]
    expected = case.expected_gradients(x, w, None, dy)[1]
    structured.assert_within(passes(case, FFT, x, w, None, dy)[2], expected, magnitude)


@pytest.mark.parametrize(
    "case",
    [
        Case((2, 9, 10, 4), (3, 3), multiplier=2, layout="channels_first"),
        Case((2, 9, 10, 4), (3, 5), op="conv", multiplier=3, stride=2, dtype="bfloat16"),
        Case((2, 5, 6, 7, 2), (2, 3, 3), dilation=2, layout="channels_first", dtype="float16"),
        Case((2, 90, 2), (20,), padding="VALID", dtype="float64"),
    ],
    ids=str,
)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_what_is_not_finite_in_x_reaches_only_the_taps_that_meet_it(case, value):
    x, w, _, dy = (case := case.but(bias=False)).draw()
    x.flat[0], x.flat[-1] = value, -value
    with np.errstate(invalid="ignore"):
        expected = case.expected_gradients(x, w, None, dy)[1]
    assert 0 < np.isfinite(expected).mean() < 1
    for kernel in kernels_for(case.problem("cpu")):
        assert_close(passes(case, kernel, x, w, None, dy)[2], expected, name=kernel.name)


@pytest.mark.parametrize("kernel", [WINOGRAD, IGEMM], ids=lambda kernel: kernel.name)
@pytest.mark.parametrize("trial", sweep(WINOGRAD_TRIALS[:60], slice(3, None, 19)), ids=str)
def test_channels_first_weights_of_a_channels_last_layer(trial, kernel):
    x, w, _, dy = trial.arrays
    op = trial.case.problem("cpu").op.replace(weights_first=True)

    def both_ways(x, w, dy):
        y, pull_back = jax.vjp(lambda x, w: op(x=x, w=jnp.moveaxis(w, (-1, -2), (0, 1))), x, w)
        return y, *pull_back(dy)

    trial.check(*on_kernels(both_ways, "cpu", fixed(kernel, ISAS[0]))(x, w, dy))
