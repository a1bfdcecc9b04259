"""Causal depthwise convolution of sequences, packed or in chunks."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jkernels._ops import operands
from jkernels._ops import options as read
from jkernels._ops.conv import parallel, shapes
from jkernels._ops.conv.layer import Layer, with_defaults
from jkernels._ops.conv.passes import Forward

Array = jax.Array


def causal_conv1d(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    dilation: read.Integers = 1,
    activation: str | None = None,
    segment_ids: ArrayLike | None = None,
    state: ArrayLike | None = None,
    return_state: bool = False,
    layout: str = "channels_last",
    implementation: str | None = None,
) -> Any:
    """Convolves each channel over time, so that a token sees only itself and its past.

        z[n, t, c] = bias[c] + sum_k x[n, t - (K - 1 - k)*dilation, c] * w[k, c]
        y = activation(z)

    Before the first token, x continues into `state`, or zeros. Passing each call's state to the
    next gives the values and gradients of one long call; decoding is a call of length 1.

    Args:
        x: `(N, L, C)`, or `(N, C, L)` channels-first.
        w: `(K, C)`, or `(C, K)` channels-first, or the `w` of `depthwise_conv`. The last tap meets
            the current token.
        bias: `(C,)`.
        dilation: The distance between taps.
        activation: As in `conv`; usually `"silu"`.
        segment_ids: `(N, L)` integers. A token reads only its own run of equal ids. The incoming
            state belongs to a row's first run, and the returned state to its last.
        state: The previous `(K - 1)*dilation` inputs, oldest first, laid out like `x`.
        return_state: Whether to return the state for the next call too.
        layout: `"channels_last"` or `"channels_first"`.
        implementation: As in `conv`.

    Returns:
        `y`, or `(y, state)`. The new state has the old one's shape and type, so it can be donated.
    """
    return _prepare(**locals()).forward()


def causal_conv1d_backward(
    dy: Any, x: ArrayLike, w: ArrayLike, bias: ArrayLike | None = None, **options: Any
) -> tuple[Array, Array, Array | None, Array | None]:
    """The gradients of `causal_conv1d`, given the cotangent and the forward call's own arguments.

    With `dz = dy * activation'(z)`, `lag = (K - 1 - k)*dilation`, and only the terms whose two
    tokens lie in one run:

        dx[n, t, c] = sum_k dz[n, t + lag, c] * w[k, c]         and dstate, for t < 0
        dw[k, c]    = sum_{n, t} dz[n, t, c] * x[n, t - lag, c]
        dbias[c]    = sum_{n, t} dz[n, t, c]

    With `return_state=True`, `dy` may be the pair of cotangents of `(y, state)`. The second is
    added to the gradients of the inputs that the new state holds.

    Returns:
        `(dx, dw, dbias, dstate)`. The last two are `None` without a bias or a state.
    """
    options = with_defaults(causal_conv1d, options)
    layer = _prepare(x, w, bias, **options)
    if not options["return_state"]:
        return layer.backward(operands.array("dy", dy))
    is_pair = isinstance(dy, tuple | list) and len(dy) == 2 and getattr(dy[0], "ndim", 0) == 3
    dy, dstate = dy if is_pair else (dy, None)
    dstate = None if dstate is None else operands.array("the new state's cotangent", dstate)
    return layer.backward((operands.array("dy", dy), dstate))


def _prepare(x: Any, w: Any, bias: Any, **options: Any) -> Layer:
    x, w, bias = operands.floats(x, w, bias)
    if x.ndim != 3:
        raise ValueError(
            "x must be (batch, length, channels), or (batch, channels, length) in "
            f"layout='channels_first'; got shape {x.shape}. One token is a sequence of length 1"
        )
    op = shapes.match(x.shape, w.shape, options["layout"], shapes.causal)
    channels = op.groups("x", x.shape)
    operands.check_bias(bias, channels * op.out_per_group)
    (dilation,) = read.per_axis("dilation", options["dilation"], 1)
    history = (op.kernel[0] - 1) * dilation
    axis = dataclasses.replace(op.axes[0], dilation=dilation, low=history)
    state, ids = options["state"], options["segment_ids"]

    if state is not None:
        state = operands.array("state", state)
        state = state if jnp.issubdtype(state.dtype, jnp.floating) else state.astype(x.dtype)
        wanted = (x.shape[0], *op.arrange([history], channels))
        if state.shape != wanted:
            raise ValueError(
                f"state must have shape {wanted}: the previous (K - 1) * dilation = {history} "
                f"inputs, laid out like x; got {state.shape}"
            )
    if ids is not None:
        ids = operands.as_array("segment_ids", ids)
        if ids.dtype.kind not in "iub":
            raise TypeError(f"segment_ids must be integers; got {ids.dtype}")
        if ids.shape != (x.shape[0], axis.size):
            raise ValueError(
                f"segment_ids must have shape {(x.shape[0], axis.size)}, one id for each token; "
                f"got {ids.shape}"
            )
    op = op.replace(
        axes=(axis,),
        packed=ids is not None,
        written_as="slices",
        epilogue=read.epilogue(bias is not None, options["activation"], None),
        weight_dtype=w.dtype,
        implementation=read.implementation(options["implementation"]),
    )
    function = parallel.causal if options["return_state"] else _y
    return Layer(function, op, (x, w, bias, state), (ids,))


def _y(op: Forward, *arrays: Any) -> Array:
    return parallel.causal(op, *arrays)[0]
