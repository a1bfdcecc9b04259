"""Where a traced program is going to run, as far as can be told before it is lowered."""

from collections.abc import Iterable
from typing import Any

import jax
from jax.extend import backend


def placement(arrays: Iterable[Any]) -> tuple[str, int]:
    """The platform that `jit` would compile for, and the number of devices."""
    devices = {backend.get_default_device()}
    for array in arrays:
        if isinstance(array, jax.core.Tracer) or not getattr(array, "committed", True):
            continue
        sharding = getattr(array, "sharding", None)
        if sharding and not isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
            devices = sharding.device_set
    device = next(iter(devices))
    platform = device.platform
    if platform == "gpu":
        platform = "cuda" if "cuda" in device.client.platform_version.lower() else "rocm"
    return platform, max(len(devices), jax.sharding.get_abstract_mesh().size)
