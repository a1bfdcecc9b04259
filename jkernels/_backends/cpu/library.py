"""Finds the compiled kernels and registers them with XLA."""

import ctypes
import functools
import importlib.metadata
import itertools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jaxlib

# In the order of Type in csrc/runtime/arrays.h.
TYPES = (jnp.float32, jnp.bfloat16, jnp.float16, jnp.float64)

_FILE = "jkernels/_backends/cpu/libjkernels.so"
_HANDLERS = ("jkernels_forward", "jkernels_backward", "jkernels_block")
# XLA keeps an FFI version for twelve months, in which JAX makes four minor releases.
_SUPPORTED_MINORS = 4
_PREFERRED = 2  # of Support in csrc/ukernels/microkernels.h


def target(handler: str, is_partitioned: bool = False) -> str:
    """Saved programs hold this name. It takes every version of the attributes."""
    return f"{handler}{'_partitioned' * is_partitioned}_v1"


class Isa(ctypes.Structure):
    """The start of Microkernels in csrc/ukernels/microkernels.h. The numbers count floats."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        *((n, ctypes.c_int64) for n in ("lanes", "tile", "panel")),
    )


class Dot(ctypes.Structure):
    """The start of DotKernel there."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("kr", ctypes.c_int64),
        ("inputs", ctypes.c_int),
        ("takes_unsigned_weights", ctypes.c_bool),
        ("support", ctypes.CFUNCTYPE(ctypes.c_int)),
    )

    def takes(self, weights: Any) -> bool:
        if self.inputs == TYPES.index(jnp.bfloat16):
            return bool(weights == jnp.bfloat16)
        return bool(weights == jnp.int8 or (weights == jnp.uint8 and self.takes_unsigned_weights))

    @functools.cached_property
    def is_preferred(self) -> bool:
        """To widening, on this processor."""
        return bool(self.support() == _PREFERRED)


class Library(NamedTuple):
    """The instruction sets that can run here, the fastest first; or why there are none."""

    isas: Mapping[str, Isa] = {}
    missing: str | None = None

    @property
    def best(self) -> Isa:
        return next(iter(self.isas.values()))


def path() -> str | None:
    # An editable install, and a checkout that shadows an install, keep the library in
    # site-packages rather than beside this file.
    installs = importlib.metadata.distributions(name="jkernels")
    paths = [str(Path(__file__).parents[3] / _FILE), *(str(d.locate_file(_FILE)) for d in installs)]
    return next((own for own in paths if Path(own).exists()), None)


@functools.cache
def opened() -> ctypes.CDLL:
    return ctypes.CDLL(path())


@functools.cache
def load() -> Library:
    if path() is None:
        return Library(
            missing="its library was not built. Install jkernels with pip, with a C++17 compiler "
            "and without wheel.cmake=false"
        )
    try:
        library = opened()
    except OSError as error:
        return Library(missing=f"its library could not be loaded ({error})")
    library.jkernels_jaxlib_version.restype = ctypes.c_char_p
    built = library.jkernels_jaxlib_version().decode()
    # Registering handlers of an FFI version that XLA does not support breaks its whole CPU backend.
    major, minor, patch = oldest = _release(built)
    if (
        not oldest
        <= (running := _release(jaxlib.__version__))
        <= [major, minor + _SUPPORTED_MINORS, patch]
    ):
        age, advice = ("newer than", "jaxlib") if running < oldest else ("too old for", "jkernels")
        return Library(
            missing=f"its library was built against jaxlib {built}, which is {age} the "
            f"running {jaxlib.__version__}; upgrade {advice}"
        )
    stages = "instantiate", "execute"
    handler = {stage: jax.ffi.pycapsule(getattr(library, f"jkernels_{stage}")) for stage in stages}
    for name in _HANDLERS:
        for own in (target(name), target(name, is_partitioned=True)):
            jax.ffi.register_ffi_target(own, handler, platform="cpu")
        jax.ffi.register_ffi_target_as_batch_partitionable(target(name, is_partitioned=True))
    return Library({isa.name.decode(): isa for isa in _listed(library.jkernels_isa, Isa)})


@functools.cache
def dots(isa: str) -> list[Dot]:
    """The fastest first. This asks the system for AMX, so it waits until a narrow type is met."""
    return _listed(opened().jkernels_dot, Dot, ctypes.byref(load().isas[isa]))


def _listed(find: Any, kind: Any, *args: Any) -> list[Any]:
    """What `find(*args, index)` points to, up to the first null."""
    find.restype = ctypes.POINTER(kind)
    pointers = (find(*args, ctypes.c_size_t(index)) for index in itertools.count())
    return [pointer.contents for pointer in itertools.takewhile(bool, pointers)]


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
