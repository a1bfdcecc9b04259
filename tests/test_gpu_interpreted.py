"""The Hopper kernels in Pallas's interpreter, with races detected and stale memory read as NaN."""

import jax
import numpy as np
import pytest

import jkernels as jk
from jkernels._backends import gpu
from jkernels._backends.gpu.tile import Tile
from tests.cases import SHARED, Case, assert_close, check_backend

pytestmark = [
    pytest.mark.host,
    pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs JAX 0.11.2"),
]


@pytest.fixture
def interpret(capfd):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    yield {"interpret": plgpu.InterpretGPUParams(detect_races=True)}
    assert "RACE DETECTED" not in "".join(capfd.readouterr())


@pytest.mark.parametrize(
    "case",
    [
        case.but(dtype=("bfloat16", "float32", "float16")[index % 3])
        for index, case in enumerate(SHARED)
    ],
    ids=str,
)
def test_shared_cases(case, interpret):
    check_backend(case, gpu, case.problem("cuda"), interpret, interpret)


@pytest.mark.parametrize(
    ("case", "tile"),
    [
        (Case((5, 2, 3, 8), (3, 3), activation="relu6"), Tile(2, 1, 32, 1, images=4, stages=2)),
        (Case((3, 1, 5, 8), (3, 3), dtype="bfloat16"), Tile(1, 2, 64, 2, images=2, stages=1)),
        (Case((1, 3, 17, 40), (3, 3), stride=2, dtype="float16"), Tile(2, 2, 32, 2)),
        (
            Case((2, 9, 136), (3,), dtype="bfloat16", weight_dtype="float32", clamp=(-0.3, 0.7)),
            Tile(1, 2, 128, 4, images=2, stages=2),
        ),
        (Case((1, 2, 3, 4), (3, 3), weight_dtype="bfloat16"), Tile(2, 1, 32, 1)),
    ],
    ids=str,
)
def test_each_register_layout_and_ragged_batches(case, tile, interpret):
    launch = interpret | {"tile": tile}
    check_backend(case, gpu, case.problem("cuda"), launch, launch)


def test_sets_of_weights_and_single_gradients(interpret):
    case = Case((3, 2, 3, 8), (3, 3))
    problem, launch = (
        case.problem("cuda").replace(sets=2),
        interpret | {"tile": Tile(2, 1, 32, 1, 2, 2)},
    )
    x, w, bias, dy = (np.stack([array, array[::-1] + 1]) for array in case.draw())
    y, _ = gpu.forward(problem, x, w, bias, with_slope=False, **launch)
    dx, _, _ = gpu.backward(problem, dy, None, None, w, with_bias=False, **launch)
    _, dw, _ = gpu.backward(problem, dy, None, x, None, with_bias=False, **launch)
    for i in range(2):
        assert_close(y[i], jk.reference.depthwise_conv(x[i], w[i], bias[i], **case.options))
        expected = jk.reference.depthwise_conv_backward(dy[i], x[i], w[i], **case.options)
        assert_close(dx[i], expected[0])
        assert_close(dw[i], expected[1])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_nan_reaches_exactly_its_windows(dtype, interpret):
    case = Case((2, 4, 5, 8), (3, 3), clamp=(0, 6), dtype=dtype)
    x, w, bias, _ = case.draw()
    x[0, 3, 2, 7] = np.nan
    y, _ = gpu.forward(
        case.problem("cuda"), x[None], w[None], bias[None], with_slope=False, **interpret
    )
    assert_close(y[0], jk.reference.depthwise_conv(x, w, bias, **case.options))
