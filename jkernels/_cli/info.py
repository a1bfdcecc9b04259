"""`jkernels info`: what a bug report needs, and whether the kernels work here."""

import platform

import jax
import jaxlib
import numpy as np

import jkernels
from jkernels._backends import BACKENDS
from jkernels._backends.cpu import library
from jkernels._cli.trial import Trial
from jkernels._core.tuning import table
from jkernels._version import __version__


def text() -> str:
    kinds = [device.device_kind for device in jax.devices()]
    rows = [
        ("jkernels", f"{__version__}, in {jkernels.__path__[0]}"),
        ("jax", f"{jax.__version__}, with jaxlib {jaxlib.__version__}"),
        ("numpy", np.__version__),
        ("python", f"{platform.python_version()}, on {platform.platform()}"),
        ("devices", ", ".join(f"{kinds.count(kind)} x {kind}" for kind in dict.fromkeys(kinds))),
        ("instruction sets", ", ".join(library.load().isas) or "none"),
    ]
    return table(rows + [(f"backend {name}", _verdict(name)) for name in BACKENDS])


def _verdict(name: str) -> str:
    """From one small layer, on the first device of the backend's platform."""
    try:
        device = jax.local_devices(backend=BACKENDS[name].platform)[0]
    except RuntimeError:
        return f"JAX has no {BACKENDS[name].platform} device"
    trial = Trial("depthwise_conv", ((2, 8, 8, 128), (3, 3, 1, 128)), {"implementation": name})
    try:
        results = jax.jit(trial.function())(jax.device_put(trial.arrays, device))
        return "works" if all(trial.validate(results).values()) else "gives a WRONG result"
    except Exception as error:
        return f"does not work: {str(error).splitlines()[0]}"
