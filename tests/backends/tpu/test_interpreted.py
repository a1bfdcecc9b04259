"""The TPU kernels in Pallas's interpreter. Unwritten memory reads as NaN, and an overrun raises."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jkernels as jk
from tests.backends.tpu.cases import FORCED, SEQUENCES, Tokens, forcing, pointwise
from tests.cases import ROUNDING, SHARED, Case, assert_close, check_on, sweep
from tests.kernels import named, on_kernels
from tests.sequences import Sequences, with_gradients

pytestmark = [
    pytest.mark.host,
    pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs JAX 0.11.2"),
]


@pytest.fixture(autouse=True)
def interpret():
    from jax.experimental.pallas import tpu as pltpu

    strict = pltpu.InterpretParams(uninitialized_memory="nan", out_of_bounds_reads="raise")
    with pltpu.force_tpu_interpret_mode(strict):
        yield
    pltpu.reset_tpu_interpret_mode_state()


default = functools.partial(named, "mosaic_tpu")


def run(function, *args, tile=None):
    """Calls a function with its ops on the kernels."""
    return on_kernels(function, "tpu", forcing(tile) if tile else default)(*args)


DTYPES = ("float32", "bfloat16")


@pytest.mark.parametrize(
    "case",
    sweep([c.but(dtype=DTYPES[i % 2]) for i, c in enumerate(SHARED)], slice(6, None, 3)),
    ids=str,
)
def test_shared_cases(case):
    check_on(case, "tpu", default)


@pytest.mark.parametrize("name", sweep(FORCED, slice(None, None, 2)))
def test_each_path(name):
    FORCED[name].check()


@pytest.mark.parametrize("case", SEQUENCES, ids=str)
def test_segments_state_and_decoding(case):
    case.assert_matches_reference(*run(lambda: with_gradients(jk.causal_conv1d, *case.draw())))


def test_a_nan_stays_in_its_window_and_its_segment_across_blocks():
    (x, w, bias, _), _, (dy, _) = Sequences((2, 40, 8), 5).draw()
    options = {"segment_ids": np.repeat([[0, 1, 0]] * 2, [17, 14, 9], 1)}
    x[0, [1, 15, 39], 3] = dy[1, [0, 33], 5] = np.nan

    def both_ways():
        y, pull_back = jax.vjp(lambda x: jk.causal_conv1d(x, w, bias, **options), x)
        return y, *pull_back(dy)

    y, dx = run(both_ways, tile=Tokens(1, 16, 16))
    assert (np.isnan(y).sum(), np.isnan(dx).sum()) == (5 + 2 + 1, 1 + 3)
    assert_close(y, jk.reference.causal_conv1d(x, w, bias, **options))
    assert_close(dx, jk.reference.causal_conv1d_backward(dy, x, w, bias, **options)[0])


@pytest.mark.parametrize(
    "case", [Case((2, 5, 9, 3), (3, 2), stride=2), pointwise((2, 3, 3, 3), 5)], ids=str
)
def test_a_nan_reaches_exactly_its_windows(case):
    x, w, bias, dy = case.draw()
    x[0, -1, -1, 1] = dy[0, -1, -1, 2] = np.nan
    assert_close(run(case.layer(clamp=(0, 6)), x, w, bias), case.expected(x, w, bias, clamp=(0, 6)))
    (dx,) = run(jax.linear_transpose(case.layer(w=w), x), dy)
    assert_close(dx, case.expected_gradients(x, w, bias, dy)[0])


@pytest.mark.parametrize(
    "case",
    [
        Case((1, 2, 3, 8), (2, 2), stride=(1, 2), activation="silu"),
        Case((1, 9, 8), (2,), padding="CAUSAL", activation="sigmoid"),
        pointwise((2, 3, 8), 5, activation="gelu_exact"),
    ],
    ids=str,
)
def test_a_weight_batch_and_a_weight_gradient_alone(case):
    def both_ways(x, w, bias, dy):
        y, pull_back = jax.vjp(lambda w: case.layer()(x, w, bias), w)
        return y, *pull_back(dy)

    arrays = [np.stack([array, array[..., ::-1]]) for array in case.draw()]
    y, dw = run(jax.vmap(both_ways), *arrays)
    for i, own in enumerate(zip(*arrays, strict=True)):
        assert_close(y[i], case.expected(*own[:3]))
        assert_close(dw[i], case.expected_gradients(*own)[1])


@pytest.mark.parametrize(("op", "taps"), [("depthwise_conv", 1), ("pointwise_conv", 2)])
def test_sums_are_wide(op, taps):
    x, w = np.ones((1, 1, 2400, 2), jnp.bfloat16), np.ones((1, 1, taps, 2), jnp.bfloat16)
    assert (run(getattr(jk, f"{op}_backward"), x, x, w)[1] == 2400).all()


def test_the_default_precision_rounds_factors_to_bfloat16_as_lax_does():
    x, w, _, _ = pointwise((1, 9, 20), 7).draw()
    y = run(jk.pointwise_conv, x, w)
    assert_close(y, jk.reference.pointwise_conv(x.astype(jnp.bfloat16), w.astype(jnp.bfloat16)))
    assert_close(y, jk.reference.pointwise_conv(x, w), slack=2 * ROUNDING["bfloat16"])
