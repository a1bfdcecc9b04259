"""The backends, which enter the core's table under the names that `implementation=` takes."""

from jkernels._backends import cpu, gpu, tpu, xla
from jkernels._core import BACKENDS

__all__ = ["BACKENDS"]

BACKENDS.update(xla=xla.BACKEND, cpu=cpu.BACKEND, mosaic_gpu=gpu.BACKEND, mosaic_tpu=tpu.BACKEND)
