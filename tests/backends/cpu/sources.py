"""Single calls that resample or that gather their x, with their float64 answers."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jkernels._backends.cpu.resample import RESAMPLE
from jkernels._core import Epilogue
from jkernels._core.epilogue import named_activation
from jkernels._ops.resample import Resample, Sampling
from jkernels._ops.source import Concatenation, Part, Shuffle
from jkernels.reference import _epilogue as reference
from tests.backends.cpu.between import Normalised
from tests.backends.cpu.cases import FIRST, _conv, _pointwise
from tests.backends.cpu.inference import Layer, Trial
from tests.cases import Named


def _matrix(kind, size, out_size):
    if kind == "linear":
        distances = np.abs(np.linspace(0, size - 1, out_size)[:, None] - np.arange(size))
        return np.float32(np.maximum(1 - distances / max(size / out_size, 1), 0))
    if kind == "nearest":
        return np.eye(size)[np.arange(out_size) * size // out_size]
    low = (out_size - size) // 2
    return np.eye(size)[np.pad(np.arange(size), (low, out_size - size - low), kind)]


def _sampling(matrix):
    return Sampling.of(*matrix.shape[::-1], *np.nonzero(matrix), matrix[matrix != 0])


def _times(matrices, x, first_axis=1):
    for axis, matrix in enumerate(matrices, first_axis):
        x = np.moveaxis(np.tensordot(matrix, x, (1, axis)), 0, axis)
    return x


@dataclasses.dataclass(frozen=True)
class Resampled(Named):
    shape: tuple
    sizes: tuple
    kind: str
    dtype: str = "float32"
    channels_first: bool = False
    step: str = "forward"

    def trial(self, panel):
        first, random = 1 + self.channels_first, np.random.default_rng(0)
        pairs = zip(self.shape[first:], self.sizes, strict=False)
        matrices = [_matrix(self.kind, *pair) for pair in pairs]
        x = random.standard_normal(self.shape)
        if self.step == "backward":
            x, matrices = np.cos(_times(matrices, x, first)), [own.T for own in matrices]
        x = x.astype(jnp.dtype(self.dtype))
        dense = tuple(range(len(matrices))) if self.kind == "linear" else ()
        if dense and len(x) > 2:
            x[-1].flat[5] = np.nan
        op = Resample(tuple(map(_sampling, matrices)), self.channels_first, dense)
        return Trial(RESAMPLE, op, {"x": x}, {"y": _times(matrices, np.float64(x), first)})


@dataclasses.dataclass(frozen=True)
class Piece:
    channels: int
    kind: str = ""  # of resampling; or "shuffle" or "shuffle by channel"
    before: int = 0  # channels that it leaves out

    def draw(self, leading, pixels, dtype, random):
        """Its part, its array, and what it gives."""
        count, rank = self.before + self.channels, len(pixels)
        taken = range(self.before, count)
        if "shuffle" in self.kind:
            y = random.standard_normal((*leading, *pixels, count)).astype(dtype)
            phases = [y[:, *(slice(i, None, 2) for i in own)] for own in np.ndindex(*[2] * rank)]
            by_channel = self.kind != "shuffle"
            x = np.stack(phases, -1 if by_channel else -2).reshape(*phases[0].shape[:-1], -1)
            return Part(x.shape[1:], taken, Shuffle((2,) * rank, by_channel)), x, y[..., taken]
        sizes = [max(n // 2 if self.kind == "nearest" else n - 3, 1) for n in pixels]
        matrices = [
            _matrix(self.kind, *own) for own in zip(sizes, pixels, strict=True) if self.kind
        ]
        x = random.standard_normal((*leading, *(sizes if self.kind else pixels), count)).astype(
            dtype
        )
        part = Part(x.shape[1:], taken, None, tuple(map(_sampling, matrices)))
        return part, x, _times(matrices, np.float64(x))[..., taken]


class _Patchy(NamedTuple):
    random: np.random.Generator

    def standard_normal(self, shape):
        values = self.random.standard_normal(shape)
        values[0, : shape[1] // 3, : shape[2] // 3], values[1, -1, -1] = 0, np.nan
        return values


@dataclasses.dataclass(frozen=True)
class Gathering(Named):
    """Another case, with an x that is made of pieces."""

    inner: object
    pieces: tuple
    steps: tuple = ()
    is_patchy: bool = False  # with zeros and a NaN, which Winograd leaves to the direct product

    def trial(self, panel):
        own, random = self.inner.trial(panel), np.random.default_rng(1)
        random = _Patchy(random) if self.is_patchy else random
        like, steps, arrays = own.arrays["x"], Epilogue(), {}
        drawn = [p.draw(like.shape[:1], like.shape[1:-1], like.dtype, random) for p in self.pieces]
        parts, stored, given = zip(*drawn, strict=True)
        x = np.float64(np.concatenate(given, -1))
        for name in self.steps:
            steps = steps.then(name if name in ("scale", "bias") else named_activation(name))
            if name in (
                "scale",
                "bias",
            ):  # Halves, so that the steps before an activation are exact.
                row = np.float32(random.integers(-4, 5, x.shape[-1]) / 2)
                arrays[f"source_{[*steps.operands][-1]}"] = row
                x = x * row if name == "scale" else x + row
            else:
                x = reference.forward(x, [(name, None)])
        own = self.inner.trial(panel, x.astype(like.dtype))
        op = own.op.replace(source=Concatenation(parts, steps, own.problem.groups))
        arrays = {f"part{i}": array for i, array in enumerate(stored)} | arrays
        return own._replace(
            op=op, arrays=arrays | {n: a for n, a in own.arrays.items() if n != "x"}
        )


@dataclasses.dataclass(frozen=True)
class Embedded(Named):
    """A layer that adds an embedding, and then applies an activation."""

    case: object
    algorithm: str

    def trial(self, panel):
        own = Layer(self.case, self.algorithm, ("bias",)).trial(panel)
        op = own.op.replace(
            epilogue=own.op.epilogue.then("embedding").then(named_activation("relu"))
        )
        shape = op.shape("embedding", "x", own.arrays["x"].shape)
        embedding = np.random.default_rng(1).standard_normal(shape).astype(own.arrays["x"].dtype)
        y = np.maximum(own.expected["y"] + np.float64(embedding), 0)
        return Trial(own.kernel, op, own.arrays | {"embedding": embedding}, {"y": y})


RESAMPLINGS = [
    case.but(step=step)
    for case in [
        Resampled((3, 14, 18, 70), (28, 36), "linear"),
        Resampled((3, 30, 41, 3), (9, 100), "linear", "bfloat16"),
        Resampled((2, 5, 20, 9), (33, 31), "linear", channels_first=True),
        Resampled((1, 4, 5, 6, 17), (8, 15, 7), "nearest", "float16"),
        Resampled((2, 20, 30, 8), (7, 9), "nearest"),
        Resampled((2, 1500, 7), (1507,), "wrap"),
        Resampled((2, 50, 600, 19), (56, 603), "reflect"),
        Resampled((1, 3, 2, 1), (11, 7), "edge", channels_first=True),
    ]
    for step in ("forward", "backward")
]

_MIXED = Piece(13), Piece(24, "nearest", 3), Piece(3, "reflect")
_STEPS = "bias", "scale", "bias", "relu"
GATHERINGS = [
    Gathering(Layer(case, algorithm, form=form), pieces, steps)
    for case, algorithms, pieces, steps in [
        (_conv((2, 18, 22, 40), (3, 3), 1, 33), "igemm winograd", _MIXED, _STEPS),
        (_conv((2, 12, 10, 40), (3, 3), 2, 8, stride=2), "igemm", _MIXED, ("scale", "silu")),
        (
            _conv((2, 18, 22, 48), (3, 3), 1, 20),
            "igemm winograd",
            (Piece(16, before=3), Piece(32, "nearest")),
            (),
        ),
        (
            _conv((2, 13, 30, 48), (3, 3), 2, 16, padding="VALID"),
            "igemm winograd",
            (Piece(48, "reflect", 1),),
            (),
        ),
        (
            _conv((2, 8, 12, 160), (3, 3), 1, 70),
            "igemm winograd",
            (Piece(96), Piece(64, "shuffle")),
            (),
        ),
        (
            _pointwise((3, 6, 9, 640), 99),
            "igemm",
            (Piece(128, "nearest"), Piece(512, before=5)),
            (),
        ),
        (_pointwise((3, 50, 76), 9), "igemm", (Piece(19),) * 4, ()),
        (_conv((3, 30, 31, 3), (7, 7), 1, 16, padding="VALID"), "igemm", (Piece(3, "wrap"),), ()),
        (
            _conv((1, 6, 8, 10, 9), (3, 3, 3), 1, 5),
            "igemm",
            (Piece(4, "shuffle"), Piece(5, "edge")),
            (),
        ),
        (
            _pointwise((2, 7, 7, 613), 40),
            "igemm",
            (Piece(101, before=7), *[Piece(32)] * 16),
            _STEPS,
        ),
        (
            _conv((1, 16, 20, 150), (3, 3), 1, 32, dtype="bfloat16"),
            "igemm winograd",
            (Piece(130, "shuffle by channel", 1), Piece(20)),
            _STEPS,
        ),
    ]
    for algorithm in algorithms.split()
    for form in ("forward", "prepared", "gradients")
    if form != "prepared" or case.groups == 1
] + [
    Gathering(case.but(step=step), pieces)
    for case, pieces in [
        (
            Normalised((1, 900, 45, 1, 1), ("scale", "bias", "relu")),
            (Piece(13, before=2), Piece(32)),
        ),
        (Normalised((2, 77, 8, 4, 1), ("silu",), "bfloat16"), (Piece(16), Piece(16, before=16))),
        (Normalised((2, 500, 3, 2, 1), ("bias",)), (Piece(1), Piece(5))),
    ]
    for step in ("forward", "backward", "moments")
]
GATHERINGS += [
    Gathering(Layer(_conv((3, 24, 28, 32), (3, 3), 1, 16), "winograd"), pieces, is_patchy=True)
    for pieces in ((Piece(16), Piece(16, "shuffle")), (Piece(13), Piece(19)))
]
EMBEDDINGS = [
    Embedded(_conv((3, 9, 10, 16), (3, 3), 1, 20), "winograd"),
    Embedded(_conv((5, 3, 3, 7), (2, 2), 1, 32, **FIRST), "igemm"),
    Embedded(_pointwise((9, 5, 30), 35, dtype="bfloat16"), "igemm"),
]
ALL = RESAMPLINGS + GATHERINGS + EMBEDDINGS
