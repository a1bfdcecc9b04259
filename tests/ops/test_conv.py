"""conv, pointwise_conv and conv_transpose."""

import functools
import itertools

import jax
import numpy as np
import pytest
from jax import lax

import jkernels as jk
from jkernels._backends.xla.matmul import MATMUL
from jkernels._cli import plain
from tests.cases import (
    SHARED,
    Case,
    assert_matches_reference,
    check,
    check_on,
    random_op_cases,
    sweep,
)
from tests.kernels import named
from tests.plain import assert_trees_close, gradient

CASES = random_op_cases(6, 50)
GROUPED = Case((2, 7, 6, 6), (3, 3), op="conv", groups=2, multiplier=4, activation="silu")
TRANSPOSED = GROUPED.but(op="conv_transpose", stride=2, activation="relu6")
POINTWISE = Case((2, 5, 4, 6), (1, 1), op="pointwise_conv", multiplier=5, activation="gelu")


@pytest.mark.parametrize("case", sweep(CASES, slice(12)), ids=str)
@pytest.mark.parametrize("name", ["xla", pytest.param("cpu", marks=pytest.mark.host)])
def test_random_cases(case, name):
    check(case, name)


@pytest.mark.parametrize(
    "case", [*CASES[:15], *SHARED[:3], GROUPED.but(kernel=(1, 1), stride=2, padding=1)], ids=str
)
def test_three_independent_gradients_agree(case):
    case = case.but(dtype="float32")
    x, w, bias, dy = case.draw()

    def by_vjp(module):
        f = functools.partial(getattr(module, case.op), **case.options)
        return jax.jit(lambda *args: jax.vjp(f, *args)[1](dy))(x, w, bias)

    y = getattr(jk, case.op)(x, w, bias, **case.options)
    explicit = getattr(jk, f"{case.op}_backward")(dy, x, w, bias, **case.options)
    for gradients in (by_vjp(jk), by_vjp(plain), explicit):
        assert_matches_reference(case, y, gradients)


@pytest.mark.host
@pytest.mark.parametrize("case", [c for c in CASES[:25] if c.op != "conv_transpose"], ids=str)
def test_methods_that_xla_uses_on_accelerators(case):
    case = case.but(dtype="float32")
    check_on(case, "cuda", functools.partial(named, "xla"))


@pytest.mark.parametrize(
    "case",
    [
        Case((2, 7, 9, 16), (3, 3), op="conv", groups=16, activation="relu6"),
        Case((2, 4, 5, 16), (4, 4), op="conv_transpose", groups=16, stride=2, padding=1),
        Case((2, 4, 5, 16), (3, 3), op="conv_transpose", groups=16, stride=2, bias=False),
        Case((1, 9, 8), (5,), op="conv_transpose", groups=8, stride=2, padding=2, output_padding=1),
    ],
    ids=str,
)
def test_depthwise_shapes_run_on_every_backend(case, implementation):
    check(case, implementation)


def test_a_pointwise_shape_is_a_matrix_product():
    assert named("xla", POINTWISE.but(op="conv").problem("cpu")).kernel is MATMUL


@pytest.mark.host
def test_channels_first_pointwise_has_no_convolution_to_slow_a_scan():
    def layers(x, ws):
        layer = functools.partial(jk.conv, layout="channels_first", implementation="xla")
        return lax.scan(lambda x, w: (layer(x, w), None), x, ws)[0]

    shapes = (jax.ShapeDtypeStruct(s, "f") for s in ((1, 1024, 1000), (3, 1024, 1024, 1)))
    text = jax.jit(layers).lower(*shapes).as_text()
    assert "dot_general" in text
    assert "stablehlo.convolution" not in text


@pytest.mark.parametrize("layout", ["channels_last", "channels_first"])
def test_pointwise_weights_as_a_matrix(layout):
    case = POINTWISE.but(layout=layout)
    x, w, bias, dy = case.draw()
    y = jk.pointwise_conv(x, w.squeeze(), bias, **case.options)
    dx, dw, dbias = jk.pointwise_conv_backward(dy, x, w.squeeze(), bias, **case.options)
    assert dw.shape == w.squeeze().shape
    assert_matches_reference(case, y, (dx, dw.reshape(w.shape), dbias))


@pytest.mark.parametrize("channels", [1, 2, 3, 4, 5, 10, 15, 20])
def test_pointwise_on_ramps(channels):
    sizes = itertools.product((1, 2), (8, 9, 13, 17), (7, 13))
    operands = []
    for batch, width, outputs in sizes:
        x = np.arange(batch * width * channels, dtype="f").reshape(batch, width, channels) * 1e-3
        w = np.arange(channels * outputs, dtype="f")[::-1].reshape(channels, outputs) * 1e-3
        operands.append((x, w))
    given = jax.device_put(operands)
    results = jax.jit(lambda pairs: [jk.pointwise_conv(*p, precision="highest") for p in pairs])(
        given
    )
    for y, pair in zip(results, operands, strict=True):
        np.testing.assert_allclose(y, jk.reference.pointwise_conv(*pair), rtol=1e-5, atol=1e-7)
    jax.tree.map(np.testing.assert_array_equal, given, operands)


@pytest.mark.parametrize(
    ("padding", "stride", "dilation"),
    [((0, 0), (1, 1), (1, 1)), ((2, 1), (2, 3), (1, 1)), ((1, 3), (1, 2), (3, 2))],
)
def test_nchw_with_kcrs(padding, stride, dilation):
    random = np.random.default_rng(0)
    x, w = (random.random(shape, np.float32) - 0.5 for shape in ((2, 32, 17, 14), (9, 32, 3, 5)))
    options = {
        "padding": padding,
        "stride": stride,
        "dilation": dilation,
        "layout": "channels_first",
    }
    y = jk.conv(x, w, **options, precision="highest")
    report = jk.testing.validate(y, jk.reference.conv(x, w, **options))
    assert report, report


@pytest.mark.parametrize("case", [GROUPED, TRANSPOSED, POINTWISE], ids=lambda case: case.op)
class TestEachOp:
    def test_empty_batch(self, case):
        check(case.but(shape=(0, *case.shape[1:])), None)

    def test_16_bit_x_with_float32_w(self, case):
        check(case.but(dtype="bfloat16", weight_dtype="float32"), None)

    def test_float64(self, case):
        with jax.enable_x64():
            check(case.but(dtype="float64"), None)

    @pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
    def test_sums_are_wide(self, case, dtype):
        case = case.but(shape=(4096, 1, 1, 2), activation=None, bias=False, dtype=dtype)
        x, w, _, dy = map(np.ones_like, case.draw())
        _, dw, _ = getattr(jk, f"{case.op}_backward")(dy, x, w, **case.options)
        assert dw.max() == 4096

    def test_a_nan_stays_in_its_image_and_its_group(self, case):
        x, w, bias, _ = case.draw()
        x[0, 2, 2, 0] = np.nan
        y = getattr(jk, case.op)(x, w, bias, **case.options)
        np.testing.assert_array_equal(np.isnan(y), np.isnan(case.expected(x, w, bias)))

    def test_transforms(self, case):
        operands = case.draw()[:3]

        def results(module, x, w, bias):
            f = gradient(functools.partial(getattr(module, case.op), **case.options))
            second_order = jax.vmap(lambda *a: jax.jvp(f, a, a), (None, 0, None))
            return jax.jit(second_order)(x, np.stack([w, -w]), bias)

        with jax.enable_x64():  # In float32, the second derivative of XLA's tanh is too rough.
            expected = jax.tree.map(np.float32, results(plain, *map(np.float64, operands)))
        assert_trees_close(results(jk, *operands), expected)


def test_transposed_same_gives_size_times_stride():
    for taps, stride, padding in itertools.product((1, 2, 5), (1, 3), ("SAME", "same_lower")):
        x, w = np.ones((1, 4, 1), "f"), np.arange(1, taps + 1, dtype="f").reshape(taps, 1, 1)
        forward = functools.partial(plain.conv, w=w, stride=stride, padding=padding)
        (expected,) = jax.vjp(forward, np.ones((1, 4 * stride, 1), "f"))[1](x)
        y = jk.conv_transpose(x, w, stride=stride, padding=padding)
        np.testing.assert_array_equal(y, expected, strict=True)


def test_the_transposed_gradient_at_a_bound_is_zero():
    x, w = np.float32([-1, 0, 1, 6, 7]).reshape(1, 5, 1), np.ones((1, 1, 1), "f")
    dx, _, _ = jk.conv_transpose_backward(x**0, x, w, clamp=(0, 6))
    assert dx.ravel().tolist() == [0, 0, 1, 0, 0]


@pytest.mark.parametrize("case", [GROUPED, POINTWISE], ids=lambda case: case.op)
def test_precision_reaches_xla(case):
    x, w, _, _ = case.draw()

    def lowered(precision, default=None):
        def f(x, w):
            with jax.default_matmul_precision(default):
                options = case.options | {"precision": precision, "implementation": "xla"}
                return getattr(jk, case.op)(x, w, **options)

        return jax.jit(f).lower(x, w).as_text()

    assert "HIGH" not in lowered(None)
    for spelling in ("Highest", "float32", lax.Precision.HIGHEST, ["default", "highest"]):
        assert "HIGHEST" in lowered(spelling)
    assert "HIGHEST" in lowered(None, default="highest")
