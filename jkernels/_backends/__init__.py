"""The table of backends, by the name that `implementation=` takes."""

from jkernels._backends import cpu, gpu, tpu, xla
from jkernels._backends.xla.definition import DEFINITION

__all__ = ["BACKENDS", "DEFINITION"]

BACKENDS = {
    "xla": xla.BACKEND,
    "cpu": cpu.BACKEND,
    "mosaic_gpu": gpu.BACKEND,
    "mosaic_tpu": tpu.BACKEND,
}
