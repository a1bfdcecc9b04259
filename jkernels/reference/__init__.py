"""Every op and gradient in plain float64 NumPy, sharing no code with the kernels.

The functions take the arguments of their namesakes in `jkernels`. They are written to be read, not
to be fast, and do not check their arguments.
"""

from jkernels.reference._causal import causal_conv1d, causal_conv1d_backward
from jkernels.reference._conv import conv, conv_backward, conv_transpose, conv_transpose_backward
from jkernels.reference._elementwise import (
    add,
    add_backward,
    add_cyclic,
    add_cyclic_backward,
    multiply,
    multiply_backward,
)

depthwise_conv = pointwise_conv = conv
depthwise_conv_backward = pointwise_conv_backward = conv_backward

__all__ = [
    "add",
    "add_backward",
    "add_cyclic",
    "add_cyclic_backward",
    "causal_conv1d",
    "causal_conv1d_backward",
    "conv",
    "conv_backward",
    "conv_transpose",
    "conv_transpose_backward",
    "depthwise_conv",
    "depthwise_conv_backward",
    "multiply",
    "multiply_backward",
    "pointwise_conv",
    "pointwise_conv_backward",
]
