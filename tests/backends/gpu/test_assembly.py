"""The whole way to Hopper machine code, with NVIDIA's compiler and no card. Needs --assemble."""

import functools
import re

import jax
import numpy as np
import pytest

import jkernels as jk
from benchmarks import layers
from tests.backends.gpu.cards import mesh_of
from tests.cases import Case
from tests.epilogues import Fused

pytestmark = [pytest.mark.assemble, pytest.mark.optimised]


@pytest.fixture(scope="module")
def card():
    return jax.NamedSharding(mesh_of("9.0"), jax.P())


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("56/144/3@64", "bfloat16", {"activation": "relu6"}),
        ("37/256/5s2@1", "float16", {"activation": "hard_swish"}),
        pytest.param("14/384/7@256", "bfloat16", {}, marks=pytest.mark.sweep),
        ("L4096/4096/4c@8", "bfloat16", {"activation": "silu", "segment_ids": True}),
        pytest.param("33/2048/3d12@16", "float32", {}, marks=pytest.mark.sweep),
        ("28/192/3s2@64", "bfloat16", {"layout": "channels_first"}),
        ("16x56x56/54/3@8", "bfloat16", {}),
        ("28/256/31@32", "bfloat16", {}),
        ("56:96>384@64", "bfloat16", {"activation": "gelu"}),
        ("14:576>96@64", "float32", {"precision": "highest"}),
    ],
    ids=str,
)
def test_a_training_step_assembles_without_spills_or_large_temporaries(
    name, dtype, options, card, capfd, monkeypatch
):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    (layer,) = layers.parse(name, [])
    op, options = getattr(jk, layer.op), layer.options | options
    if "segment_ids" in options:
        op, ids = jk.causal_conv1d, np.arange(layer.sizes[0]) // 99
        options = {"activation": "silu", "segment_ids": np.tile(ids, (layer.batch, 1))}

    def step(*args):
        f = functools.partial(op, **options, implementation="mosaic_gpu")
        y, pull_back = jax.vjp(f, *args)
        return y, pull_back, pull_back(y)

    x, w = layer.shapes(options.get("layout"))
    args = [jax.ShapeDtypeStruct(s, dtype, sharding=card) for s in (x, w, layer.w_shape[-1:])]
    memory = jax.jit(step).lower(*args).compile().memory_analysis()
    report = "".join(capfd.readouterr())
    assert set(re.findall(r"(\d+) bytes spill stores", report)) == {"0"}, report
    assert "Performance Loss" not in report
    assert memory.temp_size_in_bytes < layer.cost("forward", args[0].dtype.itemsize)[1] / 4


def test_a_fused_batch_normalisation_assembles_without_spills(card, capfd, monkeypatch):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    case = Case((2, 56, 56, 144), (3, 3), dtype="bfloat16")
    fused = Fused(case, ("bias", "scale", "bias", "relu6"))
    types = {
        n: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=card) for n, a in fused.draw()[0].items()
    }
    jax.jit(fused.layer("mosaic_gpu")).lower(types).compile()
    assert set(re.findall(r"(\d+) bytes spill stores", "".join(capfd.readouterr()))) == {"0"}
