"""Convolution: general, depthwise, pointwise and transposed, and over sequences."""
