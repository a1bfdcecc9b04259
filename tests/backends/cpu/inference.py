"""Single calls to the packed GEMM, Winograd and blocks, with their float64 answers."""

import dataclasses
import functools
import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jkernels._backends.cpu.block import BLOCK
from jkernels._backends.cpu.igemm import IGEMM, WINOGRAD
from jkernels._core import lowering
from jkernels._ops.block import Block
from jkernels._ops.conv.passes import Backward
from tests.backends.cpu.cases import FIRST, _conv, _pointwise, random_layers
from tests.cases import Case, Named, assert_close
from tests.epilogues import Fused

TAILS = [
    ("bias", "scale", "bias", "relu6"),
    ("scale", "bias", "residual", "relu"),
    (),
    ("bias", "silu"),
    ("bias", "bias", "divisor", "bias", "scale", "residual", "gelu_exact"),
]


class Trial(NamedTuple):
    kernel: object
    op: object
    arrays: dict
    expected: dict

    @property
    def problem(self):
        name, array = next(iter(self.arrays.items()))
        return lowering.describe(self.op, name, jax.typeof(array), (*self.expected,), "cpu")

    def check(self, found):
        for name, expected in self.expected.items():
            assert_close(found[name].reshape(expected.shape), expected, name=name)


@dataclasses.dataclass(frozen=True)
class Layer(Named):
    case: Case
    algorithm: str
    steps: tuple = ()
    form: str = "forward"  # or "prepared"; or backward: "dx", "mirrored" or "gradients"

    def trial(self, panel, x=None):
        kernel, fused = (
            {"igemm": IGEMM, "winograd": WINOGRAD}[self.algorithm],
            Fused(self.case, self.steps),
        )
        op, (arrays, dy, y) = fused.op, _drawn(fused)
        if x is not None:
            y = fused.expected(arrays := arrays | {"x": x})
        if self.form not in ("forward", "prepared"):
            op = Backward(**{f.name: getattr(op, f.name) for f in dataclasses.fields(Backward)})
            op, x = op.replace(has_mirrored_weights=self.form == "mirrored"), arrays["x"]
            dx, dw, _ = fused.bare.expected_gradients(x, arrays["w"], None, dy)
            if self.form != "gradients":
                return Trial(kernel, op, {"dy": dy, "w": arrays["w"]}, {"dx": dx})
            dbias = np.float64(dy).sum(
                (0, *range(1 + op.channels_first, dy.ndim - 1 + op.channels_first))
            )
            return Trial(kernel, op, {"dy": dy, "x": x}, {"dw": dw, "dbias": dbias})
        return Trial(kernel, *_prepared(op, arrays, panel * (self.form == "prepared")), {"y": y})


@dataclasses.dataclass(frozen=True)
class WeightsFirst(Layer):
    """A channels-last layer whose w and dw are channels-first."""

    def trial(self, panel):
        def moved(arrays):
            own = arrays.keys() & {"w", "dw"}
            return arrays | {name: np.moveaxis(arrays[name], (-1, -2), (0, 1)) for name in own}

        kernel, op, arrays, expected = super().trial(panel)
        return Trial(kernel, op.replace(weights_first=True), moved(arrays), moved(expected))


@functools.lru_cache(maxsize=4)
def _drawn(fused):
    arrays, dy = fused.draw()
    return arrays, dy, fused.expected(arrays)


def _prepared(op, arrays, panel):
    if not panel:
        return op, arrays
    op, panels = op.replace(panel=panel, weights_first=False), op.packed_weights(arrays["w"], panel)
    return op, {name: a for name, a in arrays.items() if name != "w"} | {"panels": panels}


@dataclasses.dataclass(frozen=True)
class Joined(Named):
    """A layer is (outputs, taps, stride), where no outputs make it depthwise."""

    shape: tuple
    layers: tuple
    steps: tuple = TAILS[0]  # of each but the last
    last: tuple = TAILS[1]
    options: tuple = ()  # of the depthwise layer
    dtype: str = "float32"
    prepared: bool = False
    extra: str = ""  # "gate" or "sums"

    def trial(self, panel):
        random, rank = np.random.default_rng(0), len(self.shape) - 2
        arrays = {"x": random.standard_normal(self.shape).astype(jnp.dtype(self.dtype))}
        y, ops, groups = np.float64(arrays["x"]), [], []
        if self.extra == "gate":
            arrays["gate"] = random.random((len(y), y.shape[-1])).astype(jnp.dtype(self.dtype))
            y = y * np.float64(np.expand_dims(arrays["gate"], (*range(1, 1 + rank),)))
        for index, (outputs, taps, stride) in enumerate(self.layers):
            case = Case(y.shape, (taps,) * rank, stride=stride, dtype=self.dtype)
            case = (
                case.but(op="conv", multiplier=outputs)
                if outputs
                else case.but(**dict(self.options))
            )
            fused = Fused(case, self.last if index == len(self.layers) - 1 else self.steps)
            own = {name: a for name, a in fused.draw()[0].items() if name != "x"}
            groups.append(1 if outputs else y.shape[-1])
            y = fused.expected(own | {"x": y})
            op, own = _prepared(fused.op, own, panel * (self.prepared and outputs > 0))
            arrays |= {f"{index}.{name}": array for name, array in own.items()}
            ops.append(op)
        expected = {"y": y} | ({"sums": y.sum((1, 2))} if self.extra == "sums" else {})
        return Trial(BLOCK, Block((*ops,), (*groups,), self.extra == "gate"), arrays, expected)


def _in_turn(cases, algorithm):
    """Each form of each case, with the tails in turn."""
    tails = itertools.cycle(TAILS)
    return [
        Layer(case, algorithm, next(tails) if form in ("forward", "prepared") else (), form)
        for index, case in enumerate(cases)
        for form in ("forward", "prepared", "dx" if index % 3 else "mirrored", "gradients")
        if form != "prepared" or case.groups == 1
    ]


_WIDE = [case for case in random_layers(6, 70) if case.groups <= 2 and math.prod(case.shape) < 2e4]
IGEMMS = _in_turn(
    [
        *(_pointwise((1, rows, 5), count) for rows, count in ((1, 3), (5, 17), (7, 49), (13, 81))),
        _pointwise((1, 7, 7, 520), 400),
        _pointwise((3, 21, 23, 24), 144, dtype="bfloat16"),
        _pointwise((2, 9, 9, 300), 70, **FIRST),
        _conv((2, 41, 40, 3), (7, 7), 1, 32, stride=2),
        _conv((1, 9, 8, 130), (3, 3), 1, 80, stride=2),
        _conv((2, 9, 8, 70), (3, 3), 1, 130, stride=2, **FIRST),
        _conv((1, 9, 8, 12), (4, 4), 1, 9, stride=2, dtype="float16", **FIRST),
        _conv((1, 2, 2, 3), (3, 3), 1, 5, padding=((40, 0), (0, 3))),
        _conv((1, 33, 33, 5), (3, 3), 1, 8, dilation=60),
        _conv((3, 40, 41, 20), (3, 3), 1, 33),
        _conv((1, 90, 49), (41,), 1, 270),
        *_WIDE,
    ],
    "igemm",
)
WINOGRADS = _in_turn(
    [
        _conv((2, 1, 1, 3), (3, 3), 1, 5),
        _conv((1, 8, 4, 16), (3, 3), 1, 16),
        _conv((3, 7, 13, 33), (3, 3), 1, 81, padding=((0, 3), (-1, 2))),
        _conv((2, 45, 50, 16), (3, 3), 1, 80),
        _conv((1, 14, 14, 200), (3, 3), 1, 96, padding="VALID"),
        _conv((1, 5, 6, 270), (3, 3), 1, 17),
        _conv((2, 10, 9, 36), (3, 3), 2, 24, dtype="bfloat16"),
        _conv((2, 30, 19, 20), (3, 3), 1, 24, **FIRST),
    ],
    "winograd",
)


def _inverted(shape, hidden, outputs, taps=3, stride=1, **options):
    return Joined(shape, ((hidden, 1, 1), (0, taps, stride), (outputs, 1, 1)), **options)


BLOCKS = [
    case.but(prepared=prepared)
    for case in [
        _inverted((1, 1, 1, 3), 5, 2),
        _inverted((1, 7, 7, 40), 240, 48),
        _inverted((1, 14, 13, 24), 147, 21, 5, steps=TAILS[3], last=TAILS[4]),
        _inverted((2, 57, 30, 16), 96, 24, 3, 2, last=TAILS[2]),
        _inverted((5, 9, 10, 17), 70, 32, 5, 2, dtype="bfloat16"),
        _inverted((3, 12, 12, 8), 33, 16, 3, 3, options=(("padding", "VALID"), ("dilation", 2))),
        _inverted((2, 5, 6, 8), 32, 16, options=(("padding", ((5, 4), (-1, 6))),)),
        _inverted((2, 14, 14, 300), 330, 320),
        Joined((2, 45, 44, 3), ((32, 3, 2), (0, 3, 1), (16, 1, 1))),
        Joined((2, 20, 21, 75), ((0, 3, 2), (48, 1, 1))),
        Joined((1, 6, 6, 130), ((0, 7, 1), (9, 1, 1)), dtype="float16"),
        Joined((3, 30, 17, 16), ((100, 1, 1), (0, 5, 2)), last=TAILS[3], extra="sums"),
        Joined((1, 7, 7, 16), ((67, 1, 1), (0, 3, 1))),
        Joined((2, 260, 40), ((170, 1, 1), (40, 1, 1)), steps=("bias", "gelu")),
        Joined((1, 5, 5, 600), ((700, 1, 1), (530, 1, 1)), steps=("bias", "gelu")),
        Joined((3, 9, 9, 70), ((24, 1, 1),), extra="gate"),
        Joined((2, 30, 9), ((17, 1, 1),), extra="gate", dtype="bfloat16"),
    ]
    for prepared in (False, True)
]
_LAST = [own for own in IGEMMS + WINOGRADS if own.case.layout == "channels_last"]
_LAST = [own for own in _LAST if own.form != "prepared"]
WEIGHTS_FIRST = [WeightsFirst(own.case, own.algorithm, own.steps, own.form) for own in _LAST[::4]]
ALL = IGEMMS + WINOGRADS + BLOCKS + WEIGHTS_FIRST
