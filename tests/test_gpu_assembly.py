"""The whole way to Hopper machine code, with NVIDIA's compiler and no card. Needs --assemble."""

import functools
import re

import jax
import pytest
from jax.experimental import topologies

import jkernels as jk
from benchmarks import layers

pytestmark = pytest.mark.assemble

H100 = """
gpu_device_info {
  threads_per_block_limit: 1024  threads_per_warp: 32  threads_per_core_limit: 2048
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98  cuda_compute_capability { major: 9 }
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000  l2_cache_size: 52428800  device_memory_size: 84978434048
}
platform_name: "CUDA"  dnn_version_info { major: 9 minor: 7 }  device_description_str: "NVIDIA H100"
"""


@pytest.fixture(scope="module")
def card():
    jax.devices()  # loads the CUDA plugin
    topology = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x1")
    return jax.NamedSharding(jax.sharding.Mesh(topology.devices, "card"), jax.P())


@pytest.mark.parametrize(
    ("name", "dtype", "activation"),
    [
        ("56/144/3@64", "bfloat16", "relu6"),
        ("75/88/3s2@67", "float16", "relu"),
        ("28/240/5@128", "bfloat16", "silu"),
        ("37/256/5s2@1", "float16", "hard_swish"),
        ("14/384/7@256", "bfloat16", None),
        ("17/96/7s2@33", "float32", "gelu"),
        ("L4096/4096/4c@8", "bfloat16", "silu"),
    ],
)
def test_a_training_step_assembles_without_spills(
    name, dtype, activation, card, capfd, monkeypatch
):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    (layer,) = layers.parse(name, [])
    options = layer.options | {"activation": activation, "implementation": "mosaic_gpu"}

    def step(*args):
        y, pull_back = jax.vjp(functools.partial(jk.depthwise_conv, **options), *args)
        return y, pull_back(y)

    channels = layer.channels
    shapes = (
        (layer.batch, *layer.sizes, channels),
        (*[layer.taps] * layer.rank, 1, channels),
        (channels,),
    )
    jax.jit(step).lower(*(jax.ShapeDtypeStruct(s, dtype, sharding=card) for s in shapes)).compile()
    report = "".join(capfd.readouterr())
    assert re.findall(r"(\d+) bytes spill stores", report) == ["0", "0"], report
