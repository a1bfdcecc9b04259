"""Causal convolution, over the state and the tokens laid end to end."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jkernels.reference import _epilogue
from jkernels.reference._epilogue import Array


def causal_conv1d(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    return_state: bool = False,
    **options: Any,
) -> Any:
    """`y`, or `(y, state)`."""
    op = _Causal(x, w, bias, **options)
    y = op.swap(_epilogue.forward(op.sums(), op.steps))
    return (y, op.swap(op.in_last_run(op.inputs[:, op.length :]))) if return_state else y


def causal_conv1d_backward(
    dy: Any,
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    return_state: bool = False,
    **options: Any,
) -> tuple[Array, Array, Array | None, Array | None]:
    """`(dx, dw, dbias, dstate)`. With `return_state`, `dy` may be a pair of cotangents."""
    op = _Causal(x, w, bias, **options)
    is_pair = return_state and len(dy) == 2 and np.ndim(dy[0]) == 3
    dy, dnew = dy if is_pair else (dy, None)
    dz, _ = _epilogue.backward(op.swap(dy), op.sums(), op.steps)
    dinputs, dw = np.zeros_like(op.inputs), np.zeros_like(op.w)
    for k, read, same_run in op.taps():
        terms = np.where(same_run, dz * op.w[k], 0)
        dinputs[:, read] += terms.reshape(*dinputs[:, read].shape, op.multiplier).sum(-1)
        dw[k] = np.where(same_run, dz * op.inputs[:, read].repeat(op.multiplier, -1), 0).sum((0, 1))
    if dnew is not None:
        dinputs[:, op.length :] += op.in_last_run(op.swap(dnew))
    return (
        op.swap(dinputs[:, op.history :]),
        (dw.T if op.first else dw).reshape(np.shape(w)),
        None if bias is None else dz.sum((0, 1)),
        None if options.get("state") is None else op.swap(dinputs[:, : op.history]),
    )


class _Causal:
    def __init__(
        self,
        x: ArrayLike,
        w: ArrayLike,
        bias: ArrayLike | None,
        *,
        dilation: Any = 1,
        activation: str | None = None,
        segment_ids: ArrayLike | None = None,
        state: ArrayLike | None = None,
        layout: str = "channels_last",
        implementation: str | None = None,
    ) -> None:
        self.first = {"channels_last": False, "channels_first": True}[layout.lower()]
        x, w = self.swap(x), np.asarray(w, np.float64)
        self.w = w.reshape(len(w), -1).T if self.first else w.reshape(len(w), -1)
        self.bias = np.asarray(0 if bias is None else bias, np.float64)
        self.steps, self.dilation = _epilogue.steps_of(activation, None), int(np.ravel(dilation)[0])
        batch, self.length, channels = x.shape
        self.history = (len(self.w) - 1) * self.dilation
        self.multiplier = self.w.shape[1] // channels
        past = np.zeros((batch, self.history, channels)) if state is None else self.swap(state)
        self.inputs = np.concatenate([past, x], 1)
        # Number the runs of each row. The state is part of run 0.
        self.runs = np.zeros((batch, self.history + self.length, 1), int)
        if segment_ids is not None:
            ids = np.asarray(segment_ids)
            self.runs[:, self.history + 1 :, 0] = np.cumsum(ids[:, 1:] != ids[:, :-1], 1)

    def swap(self, array: ArrayLike) -> Array:
        """To or from channels-last."""
        return np.asarray(array, np.float64).swapaxes(1, 2 if self.first else 1)

    def taps(self) -> Iterator[tuple[int, slice, np.ndarray]]:
        """Each tap, the inputs that it reads, and whether each lies in its token's run."""
        for k in range(len(self.w)):
            read = slice(k * self.dilation, k * self.dilation + self.length)
            yield k, read, self.runs[:, read] == self.runs[:, self.history :]

    def sums(self) -> Array:
        z = self.bias
        for k, read, same_run in self.taps():
            z = (
                z
                + np.where(same_run, self.inputs[:, read].repeat(self.multiplier, -1), 0)
                * self.w[k]
            )
        return z

    def in_last_run(self, recent: Array) -> Array:
        return np.where(self.runs[:, self.length :] == self.runs[:, -1:], recent, 0)
