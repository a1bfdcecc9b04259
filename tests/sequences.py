"""Cases of causal_conv1d."""

import dataclasses
import zlib

import jax
import jax.numpy as jnp
import numpy as np

import jkernels as jk
from tests.cases import ROUNDING, Named, assert_close


@dataclasses.dataclass(frozen=True)
class Sequences(Named):
    shape: tuple  # batch, length, channels
    taps: int
    dilation: int = 1
    multiplier: int = 1
    layout: str = "channels_last"
    bias: bool = True
    activation: object = None
    state: bool = False
    packed: bool = False
    dtype: str = "float32"

    def draw(self):
        """Seeded (x, w, bias, state), the options, and the cotangents of y and the new state."""
        random = np.random.default_rng(zlib.crc32(str(self).encode()))
        (batch, length, channels), history = self.shape, (self.taps - 1) * self.dilation
        outputs, first = channels * self.multiplier, self.layout == "channels_first"

        def normal(*shape):
            array = random.standard_normal(shape).astype(jnp.dtype(self.dtype))
            return array.swapaxes(-1, -2) if first and len(shape) > 1 else array

        w = normal(self.taps, outputs)
        operands = (
            normal(batch, length, channels),
            w[:, None] if self.multiplier > 1 else w,
            normal(outputs) if self.bias else None,
            normal(batch, history, channels) if self.state else None,
        )
        # Ids come back after a break, and then start a new run.
        ids = np.cumsum(random.random((batch, length)) < 0.25, 1) % 2 if self.packed else None
        options = {name: getattr(self, name) for name in ("dilation", "activation", "layout")}
        options |= {"segment_ids": ids, "return_state": True}
        return operands, options, (normal(batch, length, outputs), normal(batch, history, channels))

    def assert_matches_reference(self, results, *gradients):
        (*rest, state), options, cotangents = self.draw()
        expected = jk.reference.causal_conv1d(*rest, state=state, **options)
        for actual, wanted in zip(results, expected, strict=True):
            assert actual.dtype == self.dtype
            assert_close(actual, wanted)
        # Rounded to x's type: the derivative, and an input's gradients by way of y and the state.
        slack = 2 * ROUNDING[self.dtype]
        expected = jk.reference.causal_conv1d_backward(cotangents, *rest, state=state, **options)
        for found in gradients:
            assert jax.tree.structure(found) == jax.tree.structure(expected)
            for actual, wanted in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
                assert actual.dtype == self.dtype
                assert_close(actual, wanted, slack=slack)


def with_gradients(function, operands, options, cotangents):
    results, pull_back = jax.vjp(
        lambda x, w, bias, state: function(x, w, bias, state=state, **options), *operands
    )
    return results, pull_back(cotangents)


def random_sequences(seed, count):
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    return [
        Sequences(
            (pick(1, 3), pick(1, 2, 7, 20, 70), pick(1, 5, 8)),
            taps=pick(1, 2, 3, 4, 4, 9),
            dilation=pick(1, 1, 3),
            multiplier=pick(1, 1, 1, 2),
            layout=pick("channels_last", "channels_first"),
            bias=pick(True, False),
            activation=pick(None, "silu"),
            state=pick(True, False),
            packed=pick(True, False),
            dtype=pick("float32", "float32", "bfloat16"),
        )
        for _ in range(count)
    ]
