"""Each Hopper kernel, with a tile that takes each of its paths.

They are small enough for the interpreter. The same table is lowered for CUDA, and run on a card.
"""

import dataclasses
from typing import NamedTuple

from jkernels._backends.gpu.matmul import Matmul
from jkernels._backends.gpu.matmul.plan import Tile as Panels
from jkernels._backends.gpu.stencil import Stencil
from jkernels._backends.gpu.stencil.tile import Tile
from jkernels._backends.gpu.toeplitz import Toeplitz
from jkernels._core.kernel import Configuration
from tests.cases import Case, assert_matches_reference
from tests.kernels import named, on_kernels
from tests.sequences import Sequences

FIRST = "channels_first"


def default(interpret):
    """Configures each pass as `implementation="mosaic_gpu"` does, but for the interpreter."""

    def configure(problem):
        found = named("mosaic_gpu", problem)
        return dataclasses.replace(found, kernel=type(found.kernel)(interpret))

    return configure


def forcing(kind, tile, interpret=None):
    def configure(problem):
        is_one = kind is Toeplitz or (kind is Stencil and not tile.chunk)
        launches = 1 if is_one else len({"y", "dx", "dw"} & set(problem.results))
        return Configuration(kind(interpret), tile=(tile,) * launches)

    return configure


class Forced(NamedTuple):
    kind: type
    case: Case
    tile: object

    def both_ways(self, interpret=None):
        return on_kernels(self.case.both_ways(), "cuda", forcing(self.kind, self.tile, interpret))

    def check(self, interpret=None):
        assert_matches_reference(self.case, *self.both_ways(interpret)(*self.case.draw()))


def _stencil(shape, kernel, tile, dtype="bfloat16", **options):
    return Forced(Stencil, Case(shape, kernel, dtype=dtype, **options), tile)


def _toeplitz(shape, kernel, **options):
    return Forced(Toeplitz, Case(shape, kernel, **options), Tile(1, 1, 32, 1, 32, chunk=(1, 1, 9)))


def _pointwise(shape, outputs, tile, dtype="bfloat16", **options):
    kernel = (1,) * (len(shape) - 2)
    case = Case(shape, kernel, multiplier=outputs, op="pointwise_conv", dtype=dtype, **options)
    return Forced(Matmul, case, tile)


FORCED = {
    "steps and stages": _stencil(
        (5, 2, 3, 8), (3, 3), Tile(2, 1, 32, 1, 4, 2), "float32", activation="relu6"
    ),
    "pairs of channels": _stencil((3, 1, 5, 8), (3, 3), Tile(1, 2, 64, 2, 2), activation="gelu"),
    "eight teams": _stencil((1, 3, 17, 40), (3, 3), Tile(2, 2, 32, 2), "float16", stride=2),
    "wider weights": _stencil(
        (2, 9, 136), (3,), Tile(1, 2, 128, 4, 2, 2), weight_dtype="float32", clamp=(-0.3, 0.7)
    ),
    "narrower weights": _stencil(
        (1, 2, 3, 4), (3, 3), Tile(2, 1, 32, 1), "float32", weight_dtype="bfloat16"
    ),
    "dbias outside the windows": _stencil(
        (1, 2, 3, 8), (2, 2), Tile(2, 1, 32, 1), padding=2, activation="relu"
    ),
    "a ragged chunk of a sequence": _stencil(
        (1, 14, 8), (11,), Tile(1, 2, 32, 1, 2, 2, (1, 1, 4)), padding="CAUSAL", activation="silu"
    ),
    "chunks of rows, strided": _stencil(
        (1, 4, 4, 8), (9, 2), Tile(2, 2, 128, 1, 2, 2, (1, 2, 2)), stride=2
    ),
    "dilation": _stencil(
        (1, 4, 7, 8), (3, 2), Tile(2, 2, 32, 1, 2), dilation=(2, 3), activation="sigmoid"
    ),
    "phases": _stencil(
        (1, 7, 4, 8), (3, 3), Tile(2, 2, 64, 1, 3, 2, phased=True), dilation=3, activation="relu"
    ),
    "a folded sequence": _stencil(
        (1, 32, 8), (2,), Tile(2, 4, 32, 1), dilation=16, padding="CAUSAL"
    ),
    "channels first": _stencil(
        (2, 3, 5, 5), (3, 3), Tile(2, 1, 32, 2, 2), layout=FIRST, activation="relu6"
    ),
    "channels first, in chunks": _stencil(
        (1, 7, 3), (5,), Tile(1, 1, 32, 1, 2, 1, (1, 1, 3)), "float32", layout=FIRST, multiplier=2
    ),
    "54 channels": _stencil((1, 2, 4, 54), (3, 3), Tile(2, 1, 32, 1), activation="hard_swish"),
    "3D": _stencil(
        (1, 3, 2, 3, 8),
        (3, 2, 2),
        Tile(1, 1, 32, 1, 4, 2),
        stride=(2, 1, 1),
        activation="leaky_relu",
    ),
    "a multiplier": _stencil(
        (1, 3, 4, 8), (2, 3), Tile(2, 2, 32, 1), multiplier=3, stride=2, activation="relu"
    ),
    "Toeplitz": _toeplitz((9, 2, 4, 2), (9, 9), dtype="bfloat16", activation="relu6"),
    "Toeplitz, channels first": _toeplitz(
        (1, 9, 18, 1), (9, 9), padding=((2, 6), (8, 1)), dtype="float16", layout=FIRST
    ),
    "whole panels": _pointwise((3, 64, 128), 64, Panels(64, 64, 2, 2, True), bias=False),
    "ragged panels": _pointwise((2, 5, 7, 72), 40, Panels(64, 128, 1, 1), activation="gelu"),
    "float32 terms": _pointwise(
        (1, 70, 68), 12, Panels(64, 64, 1, 1, True), "float32", activation="relu6"
    ),
    "mixed terms": _pointwise(
        (1, 9, 8), 16, Panels(128, 64), "float16", weight_dtype="float32", clamp=(-0.3, 0.7)
    ),
    "products, channels first": _pointwise(
        (3, 4, 6, 5), 7, Panels(64, 64, 2, 2, True), layout=FIRST, activation="silu"
    ),
}

# These go through the public function, with the tiles that they get.
SEQUENCES = [
    Sequences((2, 9, 8), 4, activation="silu", packed=True, state=True, dtype="bfloat16"),
    Sequences((1, 18, 3), 2, packed=True, state=True, layout=FIRST),
    Sequences((2, 1, 8), 4, activation="silu", state=True),
]
