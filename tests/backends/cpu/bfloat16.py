"""Single calls in bfloat16, for the dot products: layers, their gradients, blocks and attention."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from tests.backends.cpu import attention, inference
from tests.backends.cpu.cases import FIRST, _conv, _pointwise
from tests.backends.cpu.guards import DENSE, WINOGRAD_TRIALS
from tests.backends.cpu.inference import Joined, Layer, Trial, WeightsFirst
from tests.backends.cpu.sources import Gathering, Piece
from tests.cases import ROUNDING, Named, assert_close


class Narrowed(Trial):
    """What passes between two products is rounded, as it is in plain JAX, and not in the answer."""

    def check(self, found):
        for name, expected in self.expected.items():
            own = found[name].reshape(expected.shape)
            assert_close(own, expected, slack=ROUNDING["bfloat16"], name=name)


@dataclasses.dataclass(frozen=True)
class Paired(Named):
    """Prepared weights are in pairs, where the inputs are even."""

    case: object

    def trial(self, panel):
        kernel, op, arrays, expected = self.case.trial(panel)
        if isinstance(self.case, attention.Attending):
            return Narrowed(kernel, op, arrays, expected)
        if not isinstance(self.case, Joined):
            return Trial(kernel, *_paired(op, arrays), expected)
        layers = []
        for index, layer in enumerate(op.layers):
            layer, own = _paired(layer, op.operands_of(index, arrays))
            arrays = arrays | {f"{index}.{name}": array for name, array in own.items()}
            layers.append(layer)
        return Narrowed(kernel, op.replace(layers=(*layers,)), arrays, expected)


@dataclasses.dataclass(frozen=True)
class Rounded(Named):
    """The weights are float32, and nearly half a step from the bfloat16 that they stand for."""

    case: Layer

    def trial(self, panel):
        kernel, op, arrays, expected = self.case.trial(panel)
        # One factor for all would only scale y, by less than its own rounding.
        signs = np.random.default_rng(0).choice([-1, 1], arrays["w"].shape)
        w = np.float32(np.float64(arrays["w"]) * (1 + signs * (2**-9 - 2**-16)))
        return Trial(kernel, op.replace(rounds_weights=True), arrays | {"w": w}, expected)


class Witness:
    """A call whose answer is 0 on a dot product, which rounds the gated x, and not if widened."""

    def trial(self, panel):
        kernel, op, arrays, expected = Joined(
            (1, 9, 2), ((16, 1, 1),), last=(), extra="gate", dtype="bfloat16"
        ).trial(panel)
        values = {"x": [1 + 2**-7, -1 - 2**-6], "gate": [1 + 2**-7, 1], "0.w": 1}
        arrays = {name: np.full_like(arrays[name], own) for name, own in values.items()}
        return Trial(kernel, op, arrays, {"y": np.zeros_like(expected["y"])})


def _paired(op, arrays):
    if not getattr(op, "panel", 0) or op.in_per_group % 2:
        return op, arrays
    panels = arrays["panels"].astype(jnp.bfloat16)
    lanes = np.stack([panels[:, ::2], panels[:, 1::2]], -1)
    return op.replace(is_paired=True), arrays | {"panels": lanes.reshape(*lanes.shape[:2], -1)}


_LAYERS = inference._in_turn(
    [
        case.but(dtype="bfloat16")
        for case in [
            *(_pointwise((1, rows, 6), count) for rows, count in ((1, 2), (5, 18), (13, 81))),
            _pointwise((1, 7, 7, 1100), 210),
            _pointwise((3, 21, 23, 24), 144),
            _pointwise((2, 9, 9, 300), 70, **FIRST),
            _conv((2, 21, 20, 3), (7, 7), 1, 32, stride=2),
            _conv((2, 11, 20, 2), (5, 5), 1, 2, **FIRST),
            _conv((1, 9, 8, 130), (3, 3), 1, 80, stride=2),
            _conv((2, 9, 8, 140), (3, 3), 1, 66, stride=2, **FIRST),
            _conv((2, 9, 8, 20), (3, 2), 2, 34, dilation=2),
            _conv((2, 6, 7, 36), (1, 1), 2, 6, **FIRST),
            _conv((1, 3, 4, 5, 16), (3, 3, 3), 1, 16, padding=((3, 0), (0, 1), (-1, 2))),
            _conv((3, 30, 31, 20), (3, 3), 1, 34),
        ]
    ],
    "igemm",
)
_LAST = [own for own in _LAYERS if own.case.layout == "channels_last" and own.form != "prepared"]
_BLOCKS = [
    *(own for own in inference.BLOCKS if own.extra != "sums"),
    Joined((3, 30, 17, 16), ((100, 1, 1), (0, 5, 2)), prepared=True),
]
_GATHERINGS = [
    Gathering(Layer(case.but(dtype="bfloat16"), "igemm", form=form), pieces, steps)
    for case, pieces, steps in [
        (_pointwise((2, 30, 9, 70), 20), (Piece(33), Piece(37, before=3)), ("scale", "relu")),
        (_conv((2, 10, 12, 64), (3, 3), 1, 34), (Piece(32, "nearest"), Piece(32)), ()),
    ]
    for form in ("forward", "prepared", "gradients")
]
STRUCTURED = [
    own.but(case=own.case.but(dtype="bfloat16")) for own in WINOGRAD_TRIALS if own.case == DENSE
]
LAYERS = [*map(Paired, _LAYERS)]
ALL = [
    *LAYERS,
    *(Paired(WeightsFirst(own.case, own.algorithm, own.steps, own.form)) for own in _LAST[::2]),
    *(Paired(own.but(dtype="bfloat16")) for own in _BLOCKS),
    *map(Paired, _GATHERINGS),
    *(Rounded(own) for own in _LAST if own.form == "forward"),
    *(Paired(own.but(dtype="bfloat16")) for own in attention.ALL),
]
WIDENED = [Rounded(Layer(_conv((2, 10, 9, 36), (3, 3), 1, 24, dtype="bfloat16"), "winograd"))]
