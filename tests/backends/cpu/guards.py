"""Layers whose data would spoil Winograd's transforms or Fourier's, with their float64 answers."""

import dataclasses
import functools
import itertools
import zlib

import jax.numpy as jnp
import numpy as np

from tests import structured
from tests.cases import Case, Named

DENSE = Case((2, 22, 19, 32), (3, 3), op="conv", multiplier=48, bias=False)
PLANES = [
    DENSE,
    DENSE.but(shape=(3, 13, 9, 70), multiplier=65),
    DENSE.but(shape=(1, 45, 50, 16), multiplier=16, padding="VALID"),
    DENSE.but(layout="channels_first", shape=(2, 17, 24, 20), padding=((3, 0), (-1, 4))),
    DENSE.but(groups=2, multiplier=24, dtype="bfloat16"),
]
LONG = Case((2, 6000, 1), (500,), padding="CAUSAL", bias=False)
SEQUENCES = [
    LONG,
    LONG.but(dtype="float64", padding="VALID"),
    LONG.but(shape=(3, 2500, 2), kernel=(300,), op="conv", multiplier=3, dtype="float64"),
]


@dataclasses.dataclass(frozen=True)
class Structured(Named):
    """The fields name kinds of data in tests/structured.py."""

    case: Case
    x: str = "gaussian"
    w: str = "gaussian"
    dy: str = "gaussian"

    @functools.cached_property
    def arrays(self):
        """x, w, no bias and dy."""
        random = np.random.default_rng(zlib.crc32(str(self).encode()))
        x, w, _, dy = self.case.but(layout="channels_last", dtype="float64").draw()
        x, dy = (structured.ACTIVATIONS[k](random, a) for k, a in ((self.x, x), (self.dy, dy)))
        w = structured.WEIGHTS[self.w](random, w)
        if self.case.layout == "channels_first":
            x, dy = np.moveaxis(x, -1, 1), np.moveaxis(dy, -1, 1)
            w = np.moveaxis(w, (-1, -2), (0, 1))
        x, w, dy = (np.ascontiguousarray(a, jnp.dtype(self.case.dtype)) for a in (x, w, dy))
        return x, w, None, dy

    def _answers(self, x, w, dy):
        return self.case.expected(x, w, None), *self.case.expected_gradients(x, w, None, dy)[:2]

    def check(self, y, dx, dw):
        x, w, _, dy = self.arrays
        expected, magnitudes = self._answers(x, w, dy), self._answers(abs(x), abs(w), abs(dy))
        pairs = (x, w), (dy, w), (x, dy)
        for name, found, wanted, magnitude, operands in zip(
            ("y", "dx", "dw"), (y, dx, dw), expected, magnitudes, pairs, strict=True
        ):
            found = np.asarray(found).reshape(wanted.shape)
            structured.assert_within(found, wanted, magnitude, name)
            if found.itemsize > 2 and all((a == np.round(a)).all() for a in operands):
                np.testing.assert_array_equal(found, wanted, err_msg=name)


_KINDS = [
    *({"x": kind} for kind in structured.ACTIVATIONS),
    *({"dy": kind} for kind in structured.ACTIVATIONS if kind != "gaussian"),
    *({"x": kind, "dy": kind} for kind in ("zero_background", "sparse", "quiet_half")),
    *({"x": "rectified", "dy": kind} for kind in ("huge_1e3", "huge_1e5")),
    *({"dy": "rectified", "x": kind} for kind in ("huge_1e3", "huge_1e5")),
    *({"x": "sparse", "dy": "scaled_pixels", "w": kind} for kind in structured.WEIGHTS),
    *({"x": "huge_1e5", "w": kind} for kind in ("masked", "last_output_masked", "blocks")),
    *({"x": kind, "dy": kind, "w": "signs"} for kind in ("bits", "whole")),
]
WINOGRAD_TRIALS = [Structured(c, **kinds) for c, kinds in itertools.product(PLANES, _KINDS)]
FFT_TRIALS = [Structured(c, **kinds) for c, kinds in itertools.product(SEQUENCES, _KINDS)]
