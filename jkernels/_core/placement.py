"""Where a program is going to run: its platform, its number of devices, and their kind."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
from jax.extend import backend


class Device(NamedTuple):
    """What is known of one. Ahead of time, with no such device at hand, that is only its kind."""

    kind: str = ""
    compute_capability: str | None = None
    cores: int | None = None
    shared_bytes: int | None = None  # the most that a block of threads may have


def devices_of(arrays: Iterable[Any]) -> list[Any]:
    """Those on which `jit` would run, given these arguments."""
    devices = {backend.get_default_device()}
    for array in arrays:
        if isinstance(array, jax.core.Tracer) or not getattr(array, "committed", True):
            continue
        sharding = getattr(array, "sharding", None)
        if sharding and not isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
            devices = sharding.device_set
    return sorted(devices, key=lambda own: (own.process_index != jax.process_index(), own.id))


def placement(arrays: Iterable[Any]) -> tuple[str, int]:
    """The platform that `jit` would compile for, and the number of devices."""
    arrays = list(arrays)
    devices = devices_of(arrays)
    # Under `jit`, an argument that was given a `NamedSharding` has that mesh in its type.
    meshes = [jax.typeof(a).sharding.mesh for a in arrays if isinstance(a, jax.core.Tracer)]
    meshes.append(jax.sharding.get_abstract_mesh())
    named = next((mesh.abstract_device for mesh in meshes if mesh.abstract_device), None)
    return platform_of(named or devices[0]), max(len(devices), meshes[-1].size)


def platform_of(device: Any) -> str:
    if device.platform != "gpu":
        return device.platform
    if isinstance(device, jax.sharding.AbstractDevice):
        return "rocm" if "AMD" in device.device_kind else "cuda"
    return "cuda" if "cuda" in device.client.platform_version.lower() else "rocm"


def target(platform: str, mesh: Any, client: Any = None) -> Device:
    """The kind of device that a mesh names; or else the default one, or the client's first.

    That is all that JAX tells a lowering rule. Only devices of this platform count.
    """
    named = mesh.abstract_device or jax.sharding.get_abstract_mesh().abstract_device
    if named and (named.platform == "cpu") != (platform == "cpu"):
        named = None
    for own in (backend.get_default_device(), *(client.local_devices() if client else ())):
        if platform_of(own) == platform and (not named or named.device_kind == own.device_kind):
            facts = ("compute_capability", "core_count", "shared_memory_per_block_optin")
            return Device(own.device_kind, *(getattr(own, fact, None) for fact in facts))
    return Device(named.device_kind, cores=named.num_cores) if named else Device()
