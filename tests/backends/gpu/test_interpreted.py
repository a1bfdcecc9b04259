"""The Hopper kernels in Pallas's interpreter, with races detected and stale memory read as NaN."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jkernels as jk
from jkernels._backends.gpu import epilogue
from jkernels._backends.gpu.stencil import Stencil
from jkernels._backends.gpu.stencil.tile import Tile
from jkernels._core.epilogue import Activation, Nonlinearity
from tests.backends.gpu.cases import FIRST, FORCED, SEQUENCES, default, forcing
from tests.cases import SHARED, Case, assert_close, check_on, sweep
from tests.epilogues import Fused
from tests.kernels import on_kernels
from tests.sequences import Sequences, with_gradients

pytestmark = [
    pytest.mark.host,
    pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs JAX 0.11.2"),
]


@pytest.fixture
def interpret(capfd):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    yield plgpu.InterpretGPUParams(detect_races=True)
    assert "RACE DETECTED" not in "".join(capfd.readouterr())


@pytest.fixture
def run(interpret):
    """Calls a function with its ops on the interpreted kernels, or on the stencil with a tile."""

    def call(function, *args, tile=None):
        configure = forcing(Stencil, tile, interpret) if tile else default(interpret)
        return on_kernels(function, "cuda", configure)(*args)

    return call


EVERY_STEP = ("bias", "scale", "bias", "residual", "relu6")
DTYPES = ("bfloat16", "float32", "float16")


@pytest.mark.parametrize(
    "case",
    sweep([c.but(dtype=DTYPES[i % 3]) for i, c in enumerate(SHARED)], slice(6, None, 3)),
    ids=str,
)
def test_shared_cases(case, interpret):
    check_on(case, "cuda", default(interpret))


@pytest.mark.parametrize("name", sweep(FORCED, slice(None, None, 3)))
def test_each_path(name, interpret):
    FORCED[name].check(interpret)


@pytest.mark.parametrize("case", SEQUENCES, ids=str)
def test_segments_state_and_decoding(case, run):
    case.assert_matches_reference(*run(lambda: with_gradients(jk.causal_conv1d, *case.draw())))


def test_steps_that_it_does_not_fuse(run):
    fused = Fused(Case((1, 2, 3, 8), (2, 2), dtype="bfloat16"), ("residual", "bias", "tanh"))
    fused.assert_matches_reference(*run(fused.both_ways(), *fused.draw()))


@pytest.mark.parametrize(
    ("case", "steps", "tile"),
    [
        (Case((3, 2, 3, 8), (2, 2), dtype="bfloat16"), EVERY_STEP, Tile(2, 1, 32, 1, 3, 2)),
        (
            Case((1, 2, 3, 3), (2, 2), multiplier=2, layout=FIRST),
            ("scale", "residual", "silu"),
            None,
        ),
        (
            Case((1, 4, 2, 8), (3, 2), dilation=2),
            ("residual",),
            Tile(2, 1, 32, 1, 1, 2, (1, 1, 2), True),
        ),
        (Case((1, 7, 3), (5,), layout=FIRST), EVERY_STEP, Tile(1, 1, 32, 1, chunk=(1, 1, 3))),
    ],
    ids=str,
)
def test_the_stencil_fuses_a_scale_and_a_residual(case, steps, tile, run):
    fused = Fused(case, steps)
    arrays, _ = fused.draw()
    assert Stencil().fused_steps(fused.op.epilogue) == len(steps)
    both = jax.tree.map(lambda array: np.stack([array, -array]), arrays)
    y = run(jax.vmap(fused.layer()), both, tile=tile)
    assert_close(y[0], fused.expected(arrays))
    assert_close(y[1], fused.expected(jax.tree.map(np.negative, arrays)))


def test_a_nan_stays_in_its_window_and_its_segment(run):
    (x, w, bias, _), _, (dy, _) = Sequences((1, 16, 8), 5, packed=True).draw()
    options = {"segment_ids": np.repeat([[0, 1]], [12, 4], 1)}
    x[0, [1, 10], 3] = dy[0, 13, 5] = np.nan

    def both_ways():
        y, pull_back = jax.vjp(lambda x: jk.causal_conv1d(x, w, bias, **options), x)
        return y, *pull_back(dy)

    y, dx = run(both_ways, tile=Tile(1, 2, 32, 1, 2, 2, (1, 1, 3)))
    assert np.isnan(y).sum() == 5 + 2
    assert_close(y, jk.reference.causal_conv1d(x, w, bias, **options))
    assert_close(dx, jk.reference.causal_conv1d_backward(dy, x, w, bias, **options)[0])


@pytest.mark.parametrize("name", ["steps and stages", "channels first", "Toeplitz"])
def test_a_nan_reaches_exactly_its_windows(name, interpret):
    """These planes are no wider than the Toeplitz kernel's windows, which fills whole rows."""
    kind, case, tile = FORCED[name]
    x, w, bias, _ = case.draw()
    x[0, 1, 1, 1] = np.nan
    y = on_kernels(case.layer(), "cuda", forcing(kind, tile, interpret))(x, w, bias)
    assert_close(y, case.expected(x, w, bias))


@pytest.mark.parametrize(
    "case",
    [
        Case((1, 2, 3, 8), (2, 2)),
        Case((2, 3, 8), (1,), multiplier=8, op="pointwise_conv", dtype="bfloat16"),
    ],
    ids=str,
)
def test_a_weight_batch(case, run):
    arrays = [np.stack([array, array[..., ::-1]]) for array in case.draw()]
    y, gradients = run(jax.vmap(case.both_ways()), *arrays)
    for i, own in enumerate(zip(*arrays, strict=True)):
        assert_close(y[i], case.expected(*own[:3]))
        for actual, expected in zip(gradients, case.expected_gradients(*own), strict=True):
            assert_close(actual[i], expected)


def test_sums_are_wide(run):
    x, w = np.ones((1, 300, 8), jnp.bfloat16), np.ones((1, 1, 8), jnp.bfloat16)
    _, dw, _ = run(jk.depthwise_conv_backward, x, x, w, tile=Tile(1, 2, 32, 2, steps=32))
    assert (dw == 300).all()


def test_an_output_that_rounds_onto_a_bound_keeps_its_gradient(run):
    x, w = np.full((1, 1, 8), 6, jnp.bfloat16), np.full((1, 1, 8), 0.999, np.float32)
    case = Case(x.shape, (1,), activation="relu6")
    y, (dx, *_) = run(case.both_ways(), x, w, None, np.ones_like(x))
    assert (y == 6).all()
    assert (dx == 1).all()


@pytest.mark.parametrize("name", ["silu", "gelu", "sigmoid"])
def test_the_fast_sigmoid_far_from_zero(name):
    z = np.float32([-1e6, -200, -20, -5, -0.0, 1e-8, 5, 20, 200, 1e6]).reshape(1, 1, -1)
    w, finish = np.ones((1, 1, z.size)), Nonlinearity(Activation(name))
    y, derivative = epilogue.outputs(finish, z, z.dtype, with_derivative=True, paired=False)
    expected = jk.reference.depthwise_conv(z, w, activation=name)
    np.testing.assert_allclose(y, expected, rtol=1e-5, atol=1e-12)
    assert_close(derivative, jk.reference.depthwise_conv_backward(w, z, w, activation=name)[0])
