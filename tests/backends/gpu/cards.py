"""NVIDIA cards that are only described, for which XLA can compile."""

import functools

import jax
import numpy as np
from jax.experimental import topologies

# Name, KiB of shared memory that a block may have, multiprocessors, and threads on each.
CARDS = {
    "8.0": ("NVIDIA A100-SXM4-80GB", 163, 108, 2048),
    "8.9": ("NVIDIA L4", 99, 58, 1536),
    "9.0": ("NVIDIA H100 80GB HBM3", 227, 132, 2048),
    "10.0": ("NVIDIA B200", 227, 148, 2048),
}


def _description(capability):
    name, shared, cores, threads = CARDS[capability]
    major, minor = capability.split(".")
    return f"""
    gpu_device_info {{
      threads_per_block_limit: 1024  threads_per_warp: 32  threads_per_core_limit: {threads}
      shared_memory_per_block: 49152  shared_memory_per_block_optin: {shared * 1024}
      shared_memory_per_core: {(shared + 1) * 1024}
      registers_per_core_limit: 65536  registers_per_block_limit: 65536
      core_count: {cores}  fpus_per_core: 128  clock_rate_ghz: 1.98
      cuda_compute_capability {{ major: {major}  minor: {minor} }}
      block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
      memory_bandwidth: 3352320000000  l2_cache_size: 52428800  device_memory_size: 84978434048
    }}
    platform_name: "CUDA"  dnn_version_info {{ major: 9 minor: 7 }}
    device_description_str: "{name}"
    """


@functools.cache
def mesh_of(capability, shape=(1,)):
    """Its Auto axes are "data" and then "model"."""
    jax.devices()  # loads the CUDA plugin
    topology = topologies.get_topology_desc(
        "cards", "cuda", target_config=_description(capability), topology=f"1x1x{np.prod(shape)}"
    )
    return jax.sharding.Mesh(np.reshape(topology.devices, shape), ("data", "model")[: len(shape)])
