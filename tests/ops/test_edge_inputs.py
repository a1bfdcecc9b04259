"""Inputs of the kinds that have broken other libraries."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jkernels as jk
from tests.cases import ACTIVATIONS, Case, assert_close, check


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("taps", [(3, 3), (2, 7)])
@pytest.mark.parametrize("plane", [(1, 1), (4, 7), (9, 67)])
@pytest.mark.parametrize("name", ["xla", pytest.param("cpu", marks=pytest.mark.host)])
def test_channels_first_with_bias_and_clamp(plane, taps, stride, name):
    random = np.random.default_rng(0)
    x, w, bias = (random.random(s, np.float32) for s in ((1, 2, *plane), (2, 1, *taps), 2))
    padding = ((taps[0] - 1, 1), (2, taps[1] - 2))
    options = {"layout": "channels_first", "stride": stride, "padding": padding}
    z = jk.reference.depthwise_conv(x, w, bias, **options)
    for low, high in ((0, 255), (128, 255), (0, 128)):
        options["clamp"] = (z.min() + np.ptp(z) * low / 255, z.max() - np.ptp(z) * (1 - high / 255))
        expected = jk.reference.depthwise_conv(x, w, bias, **options)
        y = jk.depthwise_conv(x, w, bias, **options, implementation=name)
        np.testing.assert_allclose(y, expected, rtol=1e-5)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sums_are_wide(dtype):
    x, w = jnp.ones((4096, 1, 1, 8), dtype), jnp.ones((1, 1, 1, 8), dtype)
    _, dw, dbias = jk.depthwise_conv_backward(x, x, w, w.ravel())
    assert dw.ravel().tolist() == dbias.tolist() == [4096] * 8


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_non_finite_input_reaches_exactly_its_windows(activation, bad, implementation):
    channels = 20 if implementation == "mosaic_gpu" else 17
    case = Case((2, 6, 19, channels), (3, 3), activation=activation, clamp=(0, 6))
    x, w, bias, _ = case.draw()
    x[0, 0, 0, 0] = x[0, 3, 9, 5] = x[0, 5, 18, -1] = bad
    y = jk.depthwise_conv(x, abs(w), bias, **case.options, implementation=implementation)
    with np.errstate(invalid="ignore"):
        expected = jk.reference.depthwise_conv(x, abs(w), bias, **case.options)
    assert np.isnan(expected).sum() == (4 + 9 + 4 if np.isnan(bad) else 0)
    assert_close(y, expected)


def test_a_nan_cotangent_reaches_exactly_its_inputs(implementation):
    case = Case((2, 9, 19, 20), (3, 3), stride=2)
    x, w, bias, dy = case.draw()
    dy[0, 2, 4, 3] = dy[0, 4, 9, 19] = np.nan
    dx, _, _ = jk.depthwise_conv_backward(dy, x, w, **case.options, implementation=implementation)
    assert_close(dx, jk.reference.depthwise_conv_backward(dy, x, w, bias, **case.options)[0])


@pytest.mark.parametrize(
    ("epilogue", "derivatives"),
    [
        ({"activation": "relu"}, [0, 0, 1, 1, 1, 1]),
        ({"activation": "relu6"}, [0, 0, 1, 1, 0, 0]),
        ({"clamp": (1, 6)}, [0, 0, 0, 1, 0, 0]),
        ({"clamp": (1, 1)}, [0, 0, 0, 0, 0, 0]),
        ({"activation": "relu6", "clamp": (-5, 2)}, [0, 0, 1, 0, 0, 0]),
        ({"activation": "relu6", "clamp": (6.5, 9)}, [0, 0, 0, 0, 0, 0]),
    ],
    ids=str,
)
def test_the_gradient_at_a_bound_is_zero(epilogue, derivatives, implementation):
    x = np.float32([-1, 0, 1, 2, 6, 7]).repeat(8).reshape(1, 6, 8)
    w, options = np.ones((1, 1, 8), np.float32), epilogue | {"implementation": implementation}
    assert_close(jk.depthwise_conv(x, w, **options), jk.reference.depthwise_conv(x, w, **options))
    assert jk.depthwise_conv_backward(x**0, x, w, **options)[0][0, :, 0].tolist() == derivatives


def test_a_16_bit_output_that_rounds_onto_a_bound_keeps_its_gradient():
    x, w, bias = jnp.full((1, 4, 16), 6, "bfloat16"), jnp.ones((1, 1, 16)), jnp.full(16, -0.001)
    y, pull_back = jax.vjp(lambda x: jk.depthwise_conv(x, w, bias, activation="relu6"), x)
    assert (y == 6).all()
    assert (pull_back(jnp.ones_like(y))[0] == 1).all()


@pytest.mark.parametrize("layout", ["channels_last", "channels_first"])
@pytest.mark.parametrize(
    "case",
    [
        Case((0, 8, 8, 8), (3, 3)),
        Case((2, 0, 8, 8), (3, 3), padding=2),
        Case((2, 8, 0, 8), (3, 3), padding=2, op="conv", groups=2, multiplier=3),
        Case((2, 3, 0, 8), (1, 1), op="pointwise_conv", multiplier=8),
        Case((2, 0, 8), (3,), op="conv_transpose", stride=2, padding=0, multiplier=8),
        Case((2, 0, 8), (3,), op="conv_transpose", stride=2, multiplier=8),
        Case((2, 0, 8), (3,), padding="SAME", stride=2),
        Case((2, 0, 8), (3,), padding="CAUSAL"),
    ],
    ids=str,
)
def test_an_empty_axis(case, layout, implementation):
    check(
        case.but(layout=layout, activation="silu"),
        None if implementation == "xla" else implementation,
    )


def test_vmap_over_no_weights(implementation):
    def f(w):
        return jk.depthwise_conv(jnp.ones((2, 5, 8)), w, implementation=implementation)

    assert jax.vmap(f)(jnp.ones((0, 3, 1, 8))).shape == (0, 2, 3, 8)


def test_a_slice_of_a_wider_array(implementation):
    x, w, bias, _ = Case((1, 9, 514), (3,)).draw()
    args = x[..., 1:385], w[..., 1:385], bias[1:385]
    y = jk.depthwise_conv(*args, implementation=implementation)
    assert_close(y, jk.reference.depthwise_conv(*args))


@pytest.mark.parametrize("shape", [(65_536, 3, 4), (1, 3, 65_536)])
def test_more_than_a_grid_axis_holds(shape, implementation):
    check(Case(shape, (3,)), implementation)


def test_results_repeat_bit_for_bit_and_inputs_stay_as_they_were(implementation):
    case = Case((4, 2048, 64), (4,), padding="CAUSAL", activation="silu")
    x, w, bias, dy = map(jnp.asarray, case.draw())
    options = case.options | {"implementation": implementation}
    runs = [jk.depthwise_conv_backward(dy, x, w, bias, **options) for _ in range(20)]
    assert len({b"".join(np.asarray(array).tobytes() for array in run) for run in runs}) == 1
    for after, before in zip((x, w, bias, dy), case.draw(), strict=True):
        np.testing.assert_array_equal(after, before)


@pytest.mark.huge
def test_more_than_2_to_the_31_elements(kernel):
    case = Case((1, 64, 1024), (3,), stride=2, padding="VALID")
    (x, w, bias, _), repeats = case.draw(), 2**15 + 1

    @jax.jit
    def ends(x):
        whole = jnp.tile(x, (1, repeats, 1))
        y = jk.depthwise_conv(whole, w, bias, **case.options, implementation=kernel)
        return y[:, :31], y[:, -31:]

    for end in ends(x):
        assert_close(end, jk.reference.depthwise_conv(x, w, bias, **case.options))
