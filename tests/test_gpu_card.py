"""What only a real card can show: full-size layers, with the tiles that they get. Needs --gpu."""

import pytest

import jkernels as jk
from benchmarks import layers, with_jax, workload
from tests.cases import CPU_EDGES, check, random_cases
from tests.plain import W, X

pytestmark = pytest.mark.card


def test_the_kernel_is_the_default():
    assert "mosaic_gpu: Pallas kernel" in jk.explain(jk.depthwise_conv, X, W)


@pytest.mark.parametrize("layer", layers.parse("hopper", []), ids=lambda layer: layer.name)
def test_model_layers(layer):
    assert with_jax.implementation(layer, "bfloat16") == "mosaic_gpu"
    work = workload.draw(layer, "bfloat16")
    for step in ("fused", "training"):
        run, args = with_jax.prepare("jkernels", work, step)
        work.check(step, run(*args))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("case", CPU_EDGES[-8:] + random_cases(5, 20, general=False), ids=str)
def test_other_sizes(case, dtype):
    *sizes, channels = case.shape
    check(case.but(shape=(*sizes, -(-channels // 8) * 8), dtype=dtype), "mosaic_gpu")
