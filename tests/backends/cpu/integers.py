"""Single calls to the kernels for 8-bit integers, with their exact answers."""

import dataclasses
import itertools

import numpy as np

from jkernels._backends.cpu.integer import DEPTHWISE, IGEMM, WINOGRAD
from jkernels._core import Axis, Epilogue
from jkernels._core.epilogue import named_activation
from jkernels._ops.conv.integer import IntegerConvolution, Quantiser
from jkernels.reference import _epilogue as reference
from tests.backends.cpu.inference import Trial
from tests.cases import Named, assert_close


class Exact(Trial):
    def check(self, found):
        y, expected = found["y"].reshape(self.expected["y"].shape), self.expected["y"]
        assert y.dtype == self.op.result_dtype
        (assert_close if y.dtype == np.float32 else np.testing.assert_array_equal)(y, expected)


def sums_of(x, w, axes, groups):
    """In float64, which holds them exactly."""
    for place, a in enumerate(axes, 1):
        padded = np.zeros((*x.shape[:place], a.padded_size, *x.shape[place + 1 :]))
        at = a.low + a.input_dilation * np.arange(a.size)
        is_inside = (at >= 0) & (at < a.padded_size)
        padded[*[slice(None)] * place, at[is_inside]] = x.compress(is_inside, place)
        x = padded
    total = 0
    for tap in itertools.product(*(range(a.taps) for a in axes)):
        cuts = (slice(k * a.dilation, None, a.stride) for k, a in zip(tap, axes, strict=True))
        window = x[:, *cuts][:, *(slice(a.out_size) for a in axes)]
        by_group = window.reshape(-1, groups, w.shape[-2]).swapaxes(0, 1)
        total += by_group @ np.float64(w[tap]).reshape(w.shape[-2], groups, -1).swapaxes(0, 1)
    return total.swapaxes(0, 1).reshape(*window.shape[:-1], -1)


@dataclasses.dataclass(frozen=True)
class Quantised(Named):
    shape: tuple
    outputs: int  # of each group
    window: tuple = (1,)  # taps, stride, dilation, padding and input dilation, for each axis alike
    groups: int = 1
    types: str = "int8 int8 int32"  # of x, w and y
    zero_point: int | None = None
    steps: tuple = ()
    data: str = "noise"
    kernel: str = "igemm"

    def trial(self, panel):
        random, (of_x, of_w, of_y) = np.random.default_rng(0), map(np.dtype, self.types.split())
        axes = tuple(Axis(size, *self.window) for size in self.shape[1:-1])
        inputs, channels = self.shape[-1] // self.groups, self.groups * self.outputs

        def draw(shape, dtype):
            limits = np.iinfo(dtype)
            if self.data == "noise":
                return random.integers(limits.min, limits.max, shape, dtype, endpoint=True)
            if self.data == "signs":  # Some tiles have those of a row of Winograd's transforms.
                sizes = np.array(shape) if shape is self.shape else np.array([1, 1, *shape[2:]])
                rows, columns = (
                    random.integers(2, size=np.where(np.arange(4) == n, 1, sizes)) for n in (1, 2)
                )
                return np.broadcast_to(
                    np.where(rows ^ columns, limits.min, limits.max), shape
                ).astype(dtype)
            extreme = max(limits.min, limits.max, key=abs)
            return np.where(random.random(shape) < 0.98, extreme, limits.max).astype(dtype)

        x, w = draw(self.shape, of_x), draw((*(a.taps for a in axes), inputs, channels), of_w)
        arrays, steps = {"x": x, "w": w}, Epilogue()
        if self.zero_point is not None:
            arrays["zero_point"] = np.array([self.zero_point], of_x)
        z = sums_of(np.float64(x) - (self.zero_point or 0), w, axes, self.groups)
        for name in self.steps:  # Powers of two keep them exact, and make ties.
            is_binary = name in ("scale", "bias", "residual")
            steps = steps.then(name if is_binary else named_activation(name))
            own = random.integers(-9, 9, z.shape if name == "residual" else channels)
            if is_binary:
                own = arrays[name] = np.float32(
                    2.0 ** (own % 3 - 12) if name == "scale" else own / 2
                )
            z = reference.forward(z, [(name, own if is_binary else None)])
        quantiser = None
        if of_y.itemsize == 1:
            quantiser = Quantiser(np.iinfo(of_y).min + 1, np.iinfo(of_y).max)
            arrays |= {"next_scale": np.float32([0.25]), "next_zero_point": np.float32([3])}
            z = np.round(4 * z + 3).clip(quantiser.low, quantiser.high)
        facts = of_w, of_y, self.zero_point is not None, quantiser
        op = IntegerConvolution(axes, inputs, self.outputs, *facts, epilogue=steps)
        y = z.astype(np.int64).astype(of_y) if of_y.kind in "iu" else z
        kernel = {"igemm": IGEMM, "winograd": WINOGRAD, "depthwise": DEPTHWISE}[self.kernel]
        return Exact(kernel, op, arrays, {"y": y})


_SAME, _STEPS = (3, 1, 1, 1, 1), ("scale", "bias", "residual", "relu")
_TYPES = "int8 int8", "uint8 int8", "int8 uint8", "uint8 uint8"
ALL = [
    *(Quantised((2, 7, 1201), 19, types=f"{own} int32", data="extremes") for own in _TYPES),
    *(Quantised((2, 5, 6, inputs), 70, _SAME) for inputs in (1, 3, 18, 64)),
    Quantised((1, 3, 140_001), 2, data="extremes"),  # whose sums wrap round
    Quantised((2, 9, 10, 300), 130, _SAME, zero_point=-128),
    Quantised(
        (3, 23, 21, 3), 16, (7, 2, 1, 3, 2), types="uint8 int8 int8", zero_point=131, steps=_STEPS
    ),
    Quantised((2, 6, 7, 30), 9, (2, 1, 3, 5, -1), 3, "int8 int8 uint8", 5, _STEPS),
    Quantised((1, 3, 4, 5, 9), 32, _SAME, types="int8 int8 float32", steps=_STEPS),
    Quantised((2, 400, 40), 33, types="uint8 uint8 float32", steps=("scale", "silu")),
    Quantised((2, 5, 6, 12), 17, (2, 1, 1, 2, 1, 3), types="int8 int8 float32", zero_point=7),
    *(
        case.but(kernel="winograd")
        for case in [
            # The largest sum that it takes, and the largest transforms.
            Quantised((1, 5, 6, 1820), 9, _SAME, 1, "uint8 int8 int32", data="extremes"),
            Quantised((2, 22, 21, 130), 24, _SAME, 1, "uint8 int8 int32", data="signs"),
            Quantised((2, 22, 21, 130), 24, _SAME, zero_point=127, data="signs"),
            Quantised((3, 1, 1, 1), 1, _SAME),
            Quantised((2, 9, 14, 33), 81, (3, 1, 1, 4, -1), zero_point=-128),
            Quantised((3, 30, 19, 32), 32, _SAME, 1, "uint8 int8 int8", 131, _STEPS),
            Quantised((1, 14, 14, 200), 96, (3,), 1, "int8 int8 float32", None, _STEPS),
            Quantised((2, 10, 9, 38), 17, _SAME, 2, "int8 int8 float32", 5, ("scale", "silu")),
        ]
    ),
    *(
        case.but(kernel="depthwise")
        for case in [
            *(
                Quantised((1, 16, 17, 5), 1, (16,), 5, f"{t} int32", data="extremes")
                for t in _TYPES
            ),
            Quantised((2, 9, 30, 43), 1, _SAME, 43, "int8 int8 int8", -3, _STEPS),
            Quantised((2, 11, 12, 32), 2, (5, 2, 1, 2, 2), 16, "uint8 int8 float32", 200, _STEPS),
            Quantised((2, 20, 17), 1, (4, 1, 1, 2, 2, 2), 17, zero_point=1),
        ]
    ),
]
