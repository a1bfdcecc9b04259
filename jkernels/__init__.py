"""Fast convolution kernels for JAX."""

from jkernels import reference
from jkernels._conv import depthwise_conv, depthwise_conv_backward
from jkernels._explain import explain

__all__ = ["depthwise_conv", "depthwise_conv_backward", "explain", "reference"]
