"""Single calls to pooling and normalisation, forward and backward, with their float64 answers."""

import dataclasses
import itertools

import jax.numpy as jnp
import numpy as np

from jkernels._backends.cpu import between
from jkernels._core import Axis, Epilogue
from jkernels._core.epilogue import named_activation
from jkernels._ops.backward import Backward
from jkernels._ops.norm import Norm
from jkernels._ops.pool import Pool
from jkernels.reference import _epilogue as reference
from tests.backends.cpu.inference import Trial
from tests.cases import Named


def _trial(op, arrays, expected):
    trial = Trial(None, op, arrays, expected)
    return trial._replace(kernel=between.kernels(trial.problem)[0])


@dataclasses.dataclass(frozen=True)
class Pooled(Named):
    shape: tuple
    window: tuple  # taps, stride, dilation and padding, for each axis alike
    is_max: bool = True
    dtype: str = "float32"
    step: str = "forward"

    def trial(self, panel):
        random, dtype = np.random.default_rng(0), jnp.dtype(self.dtype)
        x = random.standard_normal(self.shape).round(1).astype(dtype)  # with many ties
        x.reshape(-1)[[3, x.size // 2, -1]] = np.nan, np.inf, -np.inf
        x[0, ..., 1:2] = -np.inf
        axes = tuple(Axis(size, *self.window) for size in self.shape[1:-1])
        padding = [(0, 0), *((a.low, a.high) for a in axes), (0, 0)]
        padded = np.pad(np.float64(x), padding, constant_values=-np.inf if self.is_max else 0)

        def by_tap(array):
            for tap in itertools.product(*(range(a.taps) for a in axes)):
                cuts = (
                    slice(k * a.dilation, None, a.stride) for k, a in zip(tap, axes, strict=True)
                )
                yield array[:, *cuts][:, *(slice(a.out_size) for a in axes)]

        op, taps = Pool(axes, self.is_max), [*by_tap(padded)]
        if self.step == "forward":
            with np.errstate(invalid="ignore"):
                return _trial(op, {"x": x}, {"y": (np.max if self.is_max else np.sum)(taps, 0)})
        dy, dx = random.standard_normal(taps[0].shape).astype(dtype), np.zeros_like(padded)
        most, chosen = taps[0], np.zeros(dy.shape, int)
        for index, tap in enumerate(taps):
            most, chosen = np.where(most >= tap, most, tap), np.where(most >= tap, chosen, index)
        for index, own in enumerate(by_tap(dx)):
            own += np.float64(dy) * (chosen == index if self.is_max else 1)
        dx = dx[:, *(slice(a.low, a.low + a.size) for a in axes)]
        return _trial(Backward.of(op), {"x": x, "dy": dy}, {"dx": dx})


@dataclasses.dataclass(frozen=True)
class Normalised(Named):
    shape: tuple  # batch, pixels, groups, the channels of each, and the width
    steps: tuple = ("scale", "bias")
    dtype: str = "float32"
    is_centred: bool = True
    step: str = "forward"  # or "moments", "backward" or "parameters"

    def trial(self, panel, x=None):
        random, (batch, pixels, groups, size, width) = np.random.default_rng(0), self.shape
        epilogue, row = Epilogue(), (groups, size, 1)
        for name in self.steps:
            is_binary = name in ("scale", "bias", "residual")
            epilogue = epilogue.then(name if is_binary else named_activation(name))
        shapes = {"x": self.shape, "dy": self.shape}
        shapes |= {name: self.shape if name == "residual" else row for name in epilogue.operands}
        arrays = {
            name: ((name in ("x", "scale")) * 2 + random.standard_normal(shape)).astype(
                jnp.dtype(self.dtype)
            )
            for name, shape in shapes.items()
        }
        arrays |= {} if x is None else {"x": x.reshape(self.shape)}
        op = Norm(pixels, size, width, epsilon=0.01, is_centred=self.is_centred, epilogue=epilogue)
        found = self._answers({name: np.float64(array) for name, array in arrays.items()})
        if pixels * groups * width > 1 and self.step != "moments":
            arrays["moments"] = np.float32(found["moments"])

        def shaped(own, names):
            return {
                name: own[name].reshape(
                    *(batch,) * op.layout(name).batched, *op.own_shape(name, groups)
                )
                for name in names
            }

        if self.step == "moments":
            return _trial(op.moments, shaped(arrays, ["x"]), shaped(found, ["moments"]))
        if self.step == "forward":
            return _trial(
                op, shaped(arrays, [n for n in arrays if n != "dy"]), shaped(found, ["y"])
            )
        wanted = (
            ["dscale"]
            if self.step == "parameters"
            else [f"d{n}" for n in ("x", *epilogue.operands)]
        )
        op = Backward.of(op)
        return _trial(op, shaped(arrays, arrays), shaped(found, wanted))

    def _answers(self, given):
        def mean(values):
            return values.mean((1, 3, 4), keepdims=True)

        x, scale = given["x"], given.get("scale", 1)
        centred = x - mean(x) * self.is_centred
        factor = (mean(centred**2) + 0.01) ** -0.5
        u = centred * factor
        z = u * scale + given.get("bias", 0) + given.get("residual", 0)
        steps = [(name, None) for name in self.steps if name not in given]
        dz = reference.backward(given["dy"], z, steps)[0]
        du = dz * scale
        return {
            "moments": np.stack([mean(x) * self.is_centred, mean(centred**2)], 1)[:, :, 0, :, 0, 0],
            "y": reference.forward(z, steps),
            "dx": factor * (du - mean(du) * self.is_centred - u * mean(du * u)),
            "dscale": (dz * u).sum((0, 1, 4)),
            "dbias": dz.sum((0, 1, 4)),
            "dresidual": dz,
        }


def _then(*steps):
    return "scale", "bias", *steps


POOLS = [
    case.but(step=step)
    for case in [
        Pooled((2, 61, 40, 64), (3, 2, 1, 1, 1)),
        Pooled((1, 8, 9, 19), (2, 2), dtype="bfloat16"),
        Pooled((2, 5, 4, 3), (3, 1, 2, 6, 0)),
        Pooled((1, 30, 80, 70), (2, 5, 1, 0, 3)),
        Pooled((2, 3000, 24), (5, 3, 1, 2, 2), is_max=False),
        Pooled((2, 1, 1, 8), (3, 1, 1, 1, 1)),
        Pooled((2, 20, 23, 19), (9, 1, 1, 4, 4)),
        Pooled((1, 40, 41, 6), (20, 1, 1, 3, 16), dtype="bfloat16"),
        Pooled((2, 33, 30, 1), (7, 2, 1, 3, 3), is_max=False),
        Pooled((1, 9, 8, 11, 2), (5, 1, 1, 2, 2)),
        Pooled((2, 30, 50, 1), (2, 2)),
        Pooled((1, 4, 5, 6, 16), (2, 1, 1, 0, 1), is_max=False, dtype="float16"),
    ]
    for step in ("forward", "backward")
]
NORMS = [
    case.but(step=step)
    for case in [
        # Layer and RMS
        Normalised((300, 1, 1, 96, 1)),
        Normalised((5, 1, 1, 4099, 1), _then("gelu")),
        Normalised((70, 1, 1, 5, 1), _then("residual", "relu"), "bfloat16"),
        Normalised((90, 1, 1, 50, 1), ("scale",), is_centred=False),
        Normalised((1, 1, 1, 2**20 + 9, 1), ()),
        # Group and instance
        Normalised((2, 1500, 8, 4, 1), _then("silu")),
        Normalised((3, 49, 35, 1, 1), ("bias", "tanh")),
        Normalised((2, 1, 3, 7, 1), _then("relu"), "float16"),
        Normalised((1, 17, 1, 300, 1), _then("hard_swish"), is_centred=False),
        Normalised((3, 1, 4, 20, 49), _then("leaky_relu")),
        Normalised((2, 1001, 6, 1, 1), _then("residual", "gelu")),
        Normalised((3, 700, 1, 3, 1), _then("relu"), "bfloat16"),
        Normalised((2, 515, 1, 1, 1)),
        # Batch, in both layouts
        Normalised((1, 4803, 12, 1, 1), _then("relu")),
        Normalised((1, 9001, 24, 1, 1), _then("relu6")),
        Normalised((1, 98, 600, 1, 1), _then("residual", "gelu_exact"), "bfloat16"),
        Normalised((1, 5, 19, 1, 2501), _then("residual", "relu")),
        Normalised((1, 3, 70, 1, 9), _then("sigmoid"), "float16"),
    ]
    for step in ("forward", "backward", "moments", "parameters")
    if (step != "moments" or np.prod(case.shape[1:]) > case.shape[3])
    and (step != "parameters" or case.steps == _then() or "relu6" in case.steps)
]
ALL = POOLS + NORMS
