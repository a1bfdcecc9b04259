"""Each TPU kernel, with a tile that takes each of its paths.

They are small enough for the interpreter. The same table is compiled for a TPU, and run on one.
"""

from typing import NamedTuple

import jax
import numpy as np

from jkernels._backends.tpu.causal import Causal
from jkernels._backends.tpu.causal.plan import Tile as Tokens
from jkernels._backends.tpu.matmul import Matmul
from jkernels._backends.tpu.matmul.plan import Tile as Pixels
from jkernels._backends.tpu.stencil import Stencil
from jkernels._backends.tpu.stencil.plan import Tile
from jkernels._core import choice
from tests.cases import ACTIVATIONS, Case, assert_matches_reference
from tests.kernels import fixed, on_kernels
from tests.sequences import Sequences

KERNELS = {Tile: Stencil, Tokens: Causal, Pixels: Matmul}


def forcing(tile):
    return fixed(KERNELS[type(tile)](), tile=tile)


def own_candidate(problem):
    return next(c for c in choice.candidates(problem) if c.backend == "mosaic_tpu")


class Forced(NamedTuple):
    case: Case
    tile: object

    def both_ways(self):
        default = own_candidate(self.case.problem("tpu")).configuration
        assert type(default.kernel) is KERNELS[type(self.tile)]
        return on_kernels(self.case.both_ways(), "tpu", forcing(self.tile))

    def check(self):
        assert_matches_reference(self.case, *self.both_ways()(*self.case.draw()))


def pointwise(shape, outputs, **options):
    kernel = (1,) * (len(shape) - 2)
    return Case(shape, kernel, multiplier=outputs, op="pointwise_conv", **options)


BF16 = {"dtype": "bfloat16"}
MIXED = {"dtype": "bfloat16", "weight_dtype": "float32"}

FORCED = {
    "rows with a halo": Forced(
        Case((2, 11, 5, 130), (3, 3), activation="relu6", **BF16), Tile(1, 4, 8, 2, 8)
    ),
    "rows and columns, strided": Forced(
        Case((1, 13, 131, 3), (3, 3), stride=2, activation="silu", **MIXED), Tile(1, 3, 16, 3, 16)
    ),
    "a ragged block of images": Forced(
        Case((5, 2, 13, 7), (2, 3), activation="relu", weight_dtype="bfloat16"),
        Tile(2, 2, 16, 2, 8),
    ),
    "dilation": Forced(
        Case((1, 9, 9, 8), (3, 2), dilation=(4, 3), activation="tanh"), Tile(1, 2, 16, 2, 16)
    ),
    "outputs that read only padding": Forced(
        Case((1, 4, 3, 8), (2, 2), padding=((7, 6), (9, 0)), clamp=(-0.3, 0.7)), Tile(1, 2, 8, 2, 8)
    ),
    "a batch on the sublanes": Forced(
        Case((19, 5, 8), (4,), padding="VALID", activation="silu"), Tile(1, 2, 16, 2, 16)
    ),
    "a halo carried through blocks": Forced(
        Case((2, 75, 130), (4,), padding="CAUSAL", activation="silu", **BF16), Tokens(1, 32, 16)
    ),
    "a halo longer than a block": Forced(
        Case((1, 50, 3), (3,), padding="CAUSAL", dilation=9, activation="leaky_relu"),
        Tokens(1, 16, 16),
    ),
    "a ragged block of sequences": Forced(
        Case((3, 9, 8), (2,), padding="CAUSAL", activation="relu", **MIXED), Tokens(2, 16, 16)
    ),
    "whole blocks of pixels": Forced(
        pointwise((2, 32, 128), 128, bias=False, **BF16), Pixels(32, 128, 16)
    ),
    "ragged pixels and channels": Forced(
        pointwise((2, 5, 7, 130), 140, activation="gelu", **BF16), Pixels(32, 128, 16)
    ),
    "float32 products": Forced(pointwise((1, 21, 31), 63, activation="relu6"), Pixels(16, 128, 16)),
    "mixed products": Forced(
        pointwise((1, 9, 1), 7, clamp=(-0.3, 0.7), **MIXED), Pixels(16, 128, 16)
    ),
}

# These go through the public function, with the tiles that they get.
SEQUENCES = [
    Sequences((2, 140, 8), 4, activation="silu", packed=True, state=True, dtype="bfloat16"),
    Sequences((3, 9, 5), 3, dilation=2, packed=True, state=True),
    Sequences((9, 1, 8), 4, activation="silu", state=True),
]


def odd_cases(seed, count):
    """Seeded layers of each family, from tiny to too large for one block, or for any."""
    random, cases = np.random.default_rng(seed), []

    def pick(*choices):
        return choices[random.integers(len(choices))]

    def size(most):
        return int(most ** random.random() + 0.5)

    while len(cases) < count:
        options = {
            "bias": pick(True, False),
            "activation": pick(None, *ACTIVATIONS),
            **pick({}, BF16, BF16, MIXED),
        }
        batch, channels = size(40), size(600)
        match len(cases) % 4:
            case 0:
                shape = (batch, size(3000), size(9000))
                cases.append(pointwise(shape, size(9000), **options))
            case 1:
                options |= {"padding": "CAUSAL", "dilation": pick(1, 1, size(500))}
                cases.append(Case((batch, size(20_000), channels), (size(16),), **options))
            case _:
                rank = pick(1, 2, 2, 2)
                sizes = [size(1500 if rank == 2 else 50_000) for _ in range(rank)]
                kernel = tuple(random.integers(1, 8, rank).tolist())
                dilation = tuple(pick(1, 1, 1, size(40)) for _ in range(rank))
                padding = tuple(map(tuple, random.integers(-3, 10, (rank, 2)).tolist()))
                axes = zip(sizes, kernel, dilation, padding, strict=True)
                fits = all((taps - 1) * step < n + sum(pad) for n, taps, step, pad in axes)
                options |= {"stride": tuple(pick(1, 1, 2, 2, 3, 4) for _ in range(rank))}
                options |= {"dilation": dilation, "padding": padding if fits else "SAME"}
                cases.append(Case((batch, *sizes, channels), kernel, **options))
    return cases


def training(layer):
    def step(*operands):
        y, pull_back = jax.vjp(layer, *operands)
        return y, pull_back(y)

    return step
