"""Fast convolution kernels for JAX."""

from jkernels import _backends as _backends
from jkernels import reference, testing
from jkernels._core.tuning import Tuning
from jkernels._ops.causal import causal_conv1d, causal_conv1d_backward
from jkernels._ops.conv.api import (
    conv,
    conv_backward,
    conv_transpose,
    conv_transpose_backward,
    depthwise_conv,
    depthwise_conv_backward,
    pointwise_conv,
    pointwise_conv_backward,
)
from jkernels._ops.elementwise import (
    add,
    add_backward,
    add_cyclic,
    add_cyclic_backward,
    multiply,
    multiply_backward,
)
from jkernels._rewrite import accelerate, conv_general_dilated
from jkernels._rewrite.report import explain
from jkernels._tune import autotune
from jkernels._version import __version__ as __version__

__all__ = [
    "Tuning",
    "accelerate",
    "add",
    "add_backward",
    "add_cyclic",
    "add_cyclic_backward",
    "autotune",
    "causal_conv1d",
    "causal_conv1d_backward",
    "conv",
    "conv_backward",
    "conv_general_dilated",
    "conv_transpose",
    "conv_transpose_backward",
    "depthwise_conv",
    "depthwise_conv_backward",
    "explain",
    "multiply",
    "multiply_backward",
    "pointwise_conv",
    "pointwise_conv_backward",
    "reference",
    "testing",
]
