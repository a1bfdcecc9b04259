"""Single calls to attention, forward and backward, with their float64 answers."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from jkernels._backends.cpu.attention import ATTENTION
from jkernels._ops.attention import Attention, ScoreStep
from jkernels._ops.backward import Backward
from tests.backends.cpu.inference import Trial
from tests.cases import Named

SOFTMAX, SCALE = ScoreStep("softmax"), ScoreStep("scale", 0.25)
LEAST = float(np.finfo(np.float32).min)


@dataclasses.dataclass(frozen=True)
class Attending(Named):
    shape: tuple  # batch, heads, queries, keys, width and the values' width
    steps: tuple = (SCALE, SOFTMAX)
    data: str = "noise"
    step: str = "forward"
    dtype: str = "float32"

    def trial(self, panel):
        random, (batch, heads, queries, keys, width, value_width) = (
            np.random.default_rng(0),
            self.shape,
        )
        op = Attention(queries, keys, width, value_width, self.steps)

        def draw(name):
            shape = *(batch,) * op.layout(name).batched, *op.own_shape(name, heads)
            if self.data == "waves":  # smooth and off centre, so that a few keys take each row
                return np.float32(0.5 + 2 * np.sin(np.arange(np.prod(shape)) / 7).reshape(shape))
            return random.standard_normal(shape, np.float32)

        arrays = {name: draw(name).astype(jnp.dtype(self.dtype)) for name in "xkv"}
        for index, step in enumerate(self.steps):
            if step.kind in ("bias", "mask"):
                own = arrays[f"operand{index}"] = draw(f"operand{index}")
            if step.kind == "mask":
                mask = arrays[f"operand{index}"] = own > own.mean()
                mask[..., 0] = True
                mask[..., 1:2, :] = step.number == -np.inf  # a row with nothing left
        dy = draw("y").astype(jnp.dtype(self.dtype))
        found = self._answers(arrays, dy)
        if self.step == "forward":
            return Trial(ATTENTION, op, arrays, {"y": found["y"]})
        del found["y"]
        return Trial(ATTENTION, Backward.of(op), arrays | {"dy": dy}, found)

    def _answers(self, arrays, dy):
        batch, heads, *_ = self.shape
        given = arrays["x"], arrays["k"], arrays["v"], dy
        q, k, v, dy = (
            np.float64(a).reshape(batch, a.shape[1], heads, -1).swapaxes(1, 2) for a in given
        )
        scores, found = q @ k.mT, {}
        for index, step in enumerate(self.steps):
            operand = arrays.get(f"operand{index}")
            if step.kind == "softmax":
                powers = np.exp(scores - scores.max(-1, keepdims=True))
                scores = weights = powers / powers.sum(-1, keepdims=True)
            elif step.kind == "mask":
                scores = np.where(operand, scores, step.number)
            elif step.kind == "bias":
                scores = scores + operand
            else:
                scores = scores * (step.number if step.kind == "scale" else 1 / step.number)
        gradient = dy @ v.mT
        for index, step in reversed([*enumerate(self.steps)]):
            operand = arrays.get(f"operand{index}")
            if step.kind == "softmax":
                gradient = weights * (gradient - (weights * gradient).sum(-1, keepdims=True))
            elif step.kind == "mask":
                gradient = gradient * operand
            elif step.kind == "bias":
                has_axes = step.has_batch, step.has_heads, step.has_queries
                axes = tuple(axis for axis, has in enumerate(has_axes) if not has)
                found[f"doperand{index}"] = gradient.sum(axes).reshape(operand.shape)
            else:
                gradient = gradient * (step.number if step.kind == "scale" else 1 / step.number)
        products = {
            "y": scores @ v,
            "dx": gradient @ k,
            "dk": gradient.mT @ q,
            "dv": scores.mT @ dy,
        }
        return {
            n: a.swapaxes(1, 2).reshape(batch, a.shape[2], -1) for n, a in products.items()
        } | found


def _bias(*has_axes):
    return ScoreStep("bias", 0, *has_axes)


def _mask(fill, *has_axes):
    return ScoreStep("mask", fill, *has_axes)


ALL = [
    case.but(step=step)
    for case in [
        Attending((2, 3, 49, 49, 32, 32)),
        Attending((1, 1, 1, 1, 1, 1)),
        Attending((1, 2, 301, 530, 20, 7), (ScoreStep("divisor", 3.0), SOFTMAX)),
        Attending((1, 1, 13, 9, 300, 270), (ScoreStep("scale", 2**-5), SOFTMAX)),
        Attending((2, 2, 130, 67, 8, 72), data="waves"),
        Attending(
            (3, 2, 17, 40, 16, 16),
            (SCALE, _bias(True, True, True), _mask(LEAST, False, False, True), SOFTMAX),
        ),
        Attending(
            (2, 3, 25, 33, 5, 9), (_mask(-np.inf, True, True, True), SCALE, SOFTMAX), "waves"
        ),
        Attending(
            (2, 2, 70, 21, 16, 8),
            (_mask(-1e9, True, False, True), SOFTMAX, _mask(0, True, False, False)),
        ),
        Attending(
            (2, 4, 9, 64, 4, 4),
            (SCALE, _bias(True, False, False), _bias(False, True, True), SOFTMAX),
        ),
    ]
    for step in ("forward", "backward")
]
