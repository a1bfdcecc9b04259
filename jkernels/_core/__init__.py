"""What every op gets: a primitive, `vmap`, derivatives, sharding, and the choice of a kernel.

The names here describe problems and kernels, and are all that a backend needs of it.
"""

# ruff: noqa: F401
from jkernels._core.epilogue import Activation, Cast, Epilogue, Nonlinearity, sum_dtype
from jkernels._core.geometry import Axis, cdiv, round_up
from jkernels._core.kernel import BACKENDS, Backend, Configuration, Kernel
from jkernels._core.op import Arrays, Names
from jkernels._core.placement import Device
