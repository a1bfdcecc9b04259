"""The GPU that a program is being compiled for."""

import re
from typing import NamedTuple

import jax
from jax.extend import backend


class Gpu(NamedTuple):
    name: str
    generation: int | None  # the major compute capability, where it is known


def target() -> Gpu:
    abstract, real = jax.sharding.get_abstract_mesh().abstract_device, backend.get_default_device()
    name = real.device_kind if abstract is None else abstract.device_kind
    if name == real.device_kind and hasattr(real, "compute_capability"):
        return Gpu(name, int(real.compute_capability.split(".")[0]))
    # Lowering ahead of time, with no such card at hand.
    if re.search(r"\bG?H(100|200|800|20)\b", name):
        return Gpu(name, 9)
    return Gpu(name if name.startswith("NVIDIA") else "an unknown GPU", None)
