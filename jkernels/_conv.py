"""The public convolutions."""

from typing import Any

import jax
from jax.typing import ArrayLike

from jkernels import _autodiff, _operands, _options
from jkernels._call import Call
from jkernels._geometry import Kind
from jkernels._options import Clamp, Integers, Padding

Gradients = tuple[jax.Array, jax.Array, jax.Array | None]


def depthwise_conv(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: Integers = 1,
    padding: Padding = "VALID",
    dilation: Integers = 1,
    layout: str = "channels_last",
    activation: str | None = None,
    clamp: Clamp = None,
    implementation: str | None = None,
) -> jax.Array:
    """Cross-correlates each channel with its own filter, then adds bias, activates and clamps.

        z[n, p, o] = bias[o] + sum_k x[n, p*stride + k*dilation - low, o // M] * w[k, 0, o]
        y = clamp(activation(z))

    Args:
        x: `(N, *S, C)`, or `(N, C, *S)` channels-first, with 1 to 3 spatial axes.
        w: `(*K, 1, O)`, or `(O, 1, *K)` channels-first. `O` is a multiple `M` of `C`.
        bias: `(O,)`.
        stride: An integer, or one for each spatial axis.
        padding: `"VALID"`, `"SAME"`, `"SAME_LOWER"` or `"CAUSAL"`; an integer; or, for each axis,
            an integer or a `(low, high)` pair. A negative amount crops.
        dilation: An integer, or one for each spatial axis.
        layout: `"channels_last"` or `"channels_first"`.
        activation: `"relu"`, `"relu6"`, `"silu"` (or `"swish"`), `"gelu"` or `"hard_swish"`.
        clamp: `(low, high)`. Either may be `None`.
        implementation: `"xla"`, `"cpu"` or `"mosaic_gpu"` runs exactly that, or raises with the
            reason. `None` chooses, and `jkernels.explain` shows the choice.

    Returns:
        `y`, in the layout and type of `x`. Sums run in float32 or wider, and round once.
    """
    options = (stride, padding, dilation, layout, activation, clamp, implementation)
    return _autodiff.convolve(*_depthwise(x, w, bias, *options))


def depthwise_conv_backward(
    dy: ArrayLike,
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: Integers = 1,
    padding: Padding = "VALID",
    dilation: Integers = 1,
    layout: str = "channels_last",
    activation: str | None = None,
    clamp: Clamp = None,
    implementation: str | None = None,
) -> Gradients:
    """The gradients of `depthwise_conv`, given the cotangent `dy` and the same arguments.

    With `dz = dy * (slope of activation and clamp at z)` and `i = p*stride + k*dilation - low`:

        dx[n, i, c] = sum of dz[n, p, o] * w[k, 0, o] over the p, k that give i, and o // M == c
        dw[k, 0, o] = sum_{n, p} dz[n, p, o] * x[n, i, o // M]
        dbias[o]    = sum_{n, p} dz[n, p, o]

    With an activation or a clamp this runs the forward pass again, which `jax.grad` does not.

    Returns:
        `(dx, dw, dbias)`, each in its operand's type. `dbias` is `None` without a bias.
    """
    options = (stride, padding, dilation, layout, activation, clamp, implementation)
    return _gradients(dy, *_depthwise(x, w, bias, *options))


def _depthwise(
    x: Any,
    w: Any,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    layout: Any,
    activation: Any,
    clamp: Any,
    implementation: Any,
) -> tuple[Call, jax.Array, jax.Array, jax.Array | None]:
    x, w, bias = _operands.floats(x, w, bias)
    spec = _operands.depthwise_spec(
        x.shape, w.shape, stride=stride, padding=padding, dilation=dilation, layout=layout
    )
    _operands.check_bias(bias, spec.groups(Kind.X, x.shape) * spec.out_per_group)
    epilogue = _options.epilogue(activation, clamp)
    return Call(spec, epilogue, w.dtype, _options.implementation(implementation)), x, w, bias


def _gradients(
    dy: Any, call: Call, x: jax.Array, w: jax.Array, bias: jax.Array | None
) -> Gradients:
    shape = (x.shape[0], *call.spec.shape(Kind.Y, call.spec.groups(Kind.X, x.shape)))
    return _autodiff.gradients(call, _operands.cotangent(dy, shape, x.dtype), x, w, bias)
