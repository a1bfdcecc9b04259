"""The public convolutions, and their explicit backward formulas."""

from typing import Any

import jax
from jax import lax
from jax.typing import ArrayLike

from jkernels._ops import operands, options
from jkernels._ops.conv import parallel, shapes
from jkernels._ops.conv.layer import Layer, with_defaults
from jkernels._ops.options import Bounds, Integers, Padding

Gradients = tuple[jax.Array, jax.Array, jax.Array | None]


def conv(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: Integers = 1,
    padding: Padding = "VALID",
    dilation: Integers = 1,
    groups: int = 1,
    layout: str = "channels_last",
    activation: str | None = None,
    clamp: Bounds = None,
    precision: lax.PrecisionLike = None,
    implementation: str | None = None,
) -> jax.Array:
    """Cross-correlates x with w, then adds the bias, activates and clamps.

    With `i = p*stride + k*dilation - low`, and `c` the j-th input channel of o's group:

        z[n, p, o] = bias[o] + sum_{k, j} x[n, i, c] * w[k, j, o]
        y = clamp(activation(z))

    A depthwise or pointwise shape runs as `depthwise_conv` or `pointwise_conv` would.

    Args:
        x: `(N, *S, C)`, or `(N, C, *S)` channels-first, with 1 to 3 spatial axes.
        w: `(*K, C/groups, O)`, or `(O, C/groups, *K)` channels-first.
        bias: `(O,)`.
        stride: An integer, or one for each spatial axis.
        padding: `"VALID"`, `"SAME"`, `"SAME_LOWER"` or `"CAUSAL"`; an integer; or, for each axis,
            an integer or a `(low, high)` pair. A negative amount crops.
        dilation: An integer, or one for each spatial axis.
        groups: How many independent convolutions the channels are divided into.
        layout: `"channels_last"` or `"channels_first"`.
        activation: A name such as `"relu"`, `"silu"` or `"gelu"`. docs/operators.md lists them,
            as does the error for an unknown one.
        clamp: `(low, high)`. Either may be `None`.
        precision: As in `lax`. A depthwise shape always has full precision.
        implementation: `"xla"`, `"cpu"`, `"mosaic_gpu"` or `"mosaic_tpu"` runs exactly that, or
            raises with the reason. `None` chooses, and `jkernels.explain` shows the choice.

    Returns:
        `y`, in the layout and type of `x`. Sums run in float32 or wider, and round once.
    """
    return prepare(conv, **locals()).forward()


def conv_backward(
    dy: ArrayLike, x: ArrayLike, w: ArrayLike, bias: ArrayLike | None = None, **options: Any
) -> Gradients:
    """The gradients of `conv`, given the cotangent `dy` and the forward call's own arguments.

    With `dz = dy * (derivative of activation and clamp at z)`, and `i`, `c` and `j` as in `conv`:

        dx[n, i, c] = sum of dz[n, p, o] * w[k, j, o] over c's group of o, and the p, k that give i
        dw[k, j, o] = sum_{n, p} dz[n, p, o] * x[n, i, c]
        dbias[o]    = sum_{n, p} dz[n, p, o]

    With an activation or a clamp this runs the forward pass again, which `jax.grad` does not.

    Returns:
        `(dx, dw, dbias)`, each in its operand's type. `dbias` is `None` without a bias.
    """
    return _backward(conv, dy, x, w, bias, options)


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
    clamp: Bounds = None,
    implementation: str | None = None,
) -> jax.Array:
    """`conv` with one group for each input channel.

        z[n, p, o] = bias[o] + sum_k x[n, p*stride + k*dilation - low, o // M] * w[k, 0, o]

    `w` is `(*K, 1, O)`, or `(O, 1, *K)` channels-first, where `O` is `M` times x's channels.
    The options and the result are those of `conv`.
    """
    return prepare(depthwise_conv, **locals()).forward()


def depthwise_conv_backward(
    dy: ArrayLike, x: ArrayLike, w: ArrayLike, bias: ArrayLike | None = None, **options: Any
) -> Gradients:
    """`(dx, dw, dbias)` of `depthwise_conv`, with `dz` and `i` as in `conv_backward`.

    ```
    dx[n, i, c] = sum of dz[n, p, o] * w[k, 0, o] over o // M == c, and the p, k that give i
    dw[k, 0, o] = sum_{n, p} dz[n, p, o] * x[n, i, o // M]
    dbias[o]    = sum_{n, p} dz[n, p, o]
    ```
    """
    return _backward(depthwise_conv, dy, x, w, bias, options)


def pointwise_conv(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    layout: str = "channels_last",
    activation: str | None = None,
    clamp: Bounds = None,
    precision: lax.PrecisionLike = None,
    implementation: str | None = None,
) -> jax.Array:
    """`conv` with a kernel of one tap.

        z[n, p, o] = bias[o] + sum_c x[n, p, c] * w[c, o]

    `w` is `(C, O)`, or `(O, C)` channels-first, with or without kernel axes of size 1. The options
    and the result are those of `conv`.
    """
    return prepare(pointwise_conv, **locals()).forward()


def pointwise_conv_backward(
    dy: ArrayLike, x: ArrayLike, w: ArrayLike, bias: ArrayLike | None = None, **options: Any
) -> Gradients:
    """`(dx, dw, dbias)` of `pointwise_conv`, with `dz` as in `conv_backward`.

    ```
    dx[n, p, c] = sum_o dz[n, p, o] * w[c, o]
    dw[c, o]    = sum_{n, p} dz[n, p, o] * x[n, p, c]
    dbias[o]    = sum_{n, p} dz[n, p, o]
    ```
    """
    return _backward(pointwise_conv, dy, x, w, bias, options)


def conv_transpose(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    output_padding: Integers = 0,
    stride: Integers = 1,
    padding: Padding = "VALID",
    dilation: Integers = 1,
    groups: int = 1,
    layout: str = "channels_last",
    activation: str | None = None,
    clamp: Bounds = None,
    precision: lax.PrecisionLike = None,
    implementation: str | None = None,
) -> jax.Array:
    """The input gradient of `conv` with the same `w` and options, as in PyTorch and ONNX.

    With `i`, `c` and `j` as in `conv`:

        z[n, i, c] = bias[c] + sum of x[n, p, o] * w[k, j, o]
                     over c's group of o, and the p, k that give i
        y = clamp(activation(z))

    x has `O` channels and y has `C`, so `w` is `(*K, C/groups, O)`, or `(O, C/groups, *K)`
    channels-first. Each axis of y has `(size - 1)*stride + (K - 1)*dilation + 1 - low - high +
    output_padding` elements, or `size * stride` with `"SAME"`. `output_padding` extends the high
    end, and is less than the stride or the dilation. The other options are those of `conv`.
    """
    return prepare(conv_transpose, **locals()).forward()


def conv_transpose_backward(
    dy: ArrayLike, x: ArrayLike, w: ArrayLike, bias: ArrayLike | None = None, **options: Any
) -> Gradients:
    """`(dx, dw, dbias)` of `conv_transpose`, with `dz` as in `conv_backward`.

    ```
    dx[n, p, o] = sum_{k, j} dz[n, i, c] * w[k, j, o]
    dw[k, j, o] = sum_{n, p} dz[n, i, c] * x[n, p, o]
    dbias[c]    = sum_{n, i} dz[n, i, c]
    ```
    """
    return _backward(conv_transpose, dy, x, w, bias, options)


def prepare(function: Any, x: Any, w: Any, bias: Any, **given: Any) -> Layer:
    """Checks the arguments of one of the four functions above."""
    x, w, bias = operands.floats(x, w, bias)
    given = with_defaults(conv_transpose, given)
    groups = options.integer("groups", given["groups"], 1)
    rule = {
        conv: shapes.grouped(groups),
        depthwise_conv: shapes.depthwise,
        pointwise_conv: shapes.pointwise,
        conv_transpose: shapes.transposed(groups),
    }[function]
    op = shapes.match(x.shape, w.shape, given["layout"], rule, groups)
    movement = given["stride"], given["padding"], given["dilation"]
    if function is conv_transpose:
        op = shapes.slide_transposed(op, *movement, given["output_padding"])
        operands.check_bias(bias, groups * op.in_per_group)
    else:
        op = op if function is pointwise_conv else shapes.slide(op, *movement)
        operands.check_bias(bias, op.groups("x", x.shape) * op.out_per_group)
    op = op.replace(
        epilogue=options.epilogue(bias is not None, given["activation"], given["clamp"]),
        weight_dtype=w.dtype,
        implementation=options.implementation(given["implementation"]),
        precision=options.precision(given["precision"]),
        transposed=function is conv_transpose,
        written_as="matmul" if function is pointwise_conv else "lax",
    )
    return Layer(parallel.convolve, op, (x, w, bias))


def _backward(function: Any, dy: Any, x: Any, w: Any, bias: Any, given: Any) -> Gradients:
    layer = prepare(function, x, w, bias, **with_defaults(function, given))
    return layer.backward(operands.array("dy", dy))
