"""A convolution with any list of steps, which no public function can ask for, and its reference."""

import dataclasses
import functools

import jax
import numpy as np

from jkernels._core import activations
from jkernels._core.epilogue import Activation, Clamp, Epilogue, named_activation
from jkernels._ops.conv import parallel
from jkernels.reference import _epilogue as reference
from tests.cases import ROUNDING, Case, assert_close

BINARY = ("scale", "divisor", "bias", "residual")


@dataclasses.dataclass(frozen=True)
class Fused:
    """A step is a kind of binary step, an activation's name, or a pair as the reference takes."""

    case: Case
    steps: tuple

    @functools.cached_property
    def bare(self):
        return self.case.but(bias=False, activation=None, clamp=None)

    @functools.cached_property
    def op(self):
        epilogue = Epilogue()
        for step in self.steps:
            if isinstance(step, tuple):
                step = Clamp(*step[1]) if step[0] == "clamp" else Activation(*step)
            epilogue = epilogue.then(named_activation(step) if step in activations.NAMES else step)
        return self.bare.problem("cpu").op.replace(epilogue=epilogue)

    def layer(self, implementation=None):
        """A function of the arrays by name."""
        op = self.op.replace(implementation=implementation)
        return lambda arrays: parallel.convolve(op, **arrays)

    def both_ways(self, implementation=None, moving=None):
        def function(arrays, dy):
            own = {name: arrays[name] for name in moving or arrays}
            y, pull_back = jax.vjp(lambda own: self.layer(implementation)(arrays | own), own)
            return y, *pull_back(dy)

        return function

    def draw(self):
        """The arrays by name, and dy, which is 0 where rounding could decide a derivative."""
        (x, w, _, dy), random = self.bare.draw(), np.random.default_rng(0)
        arrays, channels = {"x": x, "w": w}, dy.shape[self.op.channel_axis]
        for name, kind in self.op.epilogue.operands.items():
            values = random.standard_normal(dy.shape if kind == "residual" else channels)
            values += np.sign(values) * (kind == "divisor")
            arrays[name] = values.astype(x.dtype if kind == "residual" else w.dtype)
        z, steps = self.bare.expected(x, w, None), self._reference_steps(arrays)
        for kind, operand in steps:
            for kink in operand if kind == "clamp" else activations.kinks(kind):
                dy[abs(z - kink) < 1e-4] = 0
            z = reference.forward(z, [(kind, operand)])
        return arrays, dy

    def expected(self, arrays):
        z = self.bare.expected(arrays["x"], arrays["w"], None)
        return reference.forward(z, self._reference_steps(arrays))

    def assert_matches_reference(self, y, gradients):
        (arrays, dy), channel_axis = self.draw(), y.ndim + self.op.channel_axis
        z = self.bare.expected(arrays["x"], arrays["w"], None)
        dz, others = reference.backward(np.float64(dy), z, self._reference_steps(arrays))
        dx, dw, _ = self.bare.expected_gradients(arrays["x"], arrays["w"], None, dz)
        expected, pixels = {"x": dx, "w": dw}, tuple(set(range(y.ndim)) - {channel_axis})
        for (name, kind), gradient in zip(self.op.epilogue.operands.items(), others, strict=True):
            expected[name] = gradient if kind == "residual" else gradient.sum(pixels)
        assert y.dtype == self.case.dtype
        assert_close(y, self.expected(arrays), name="y")
        for name, gradient in gradients.items():
            assert gradient.dtype == arrays[name].dtype
            # The derivative is stored in x's type, and so is its product with dy and a scale.
            assert_close(gradient, expected[name], slack=2 * ROUNDING[y.dtype.name], name=name)

    def _reference_steps(self, arrays):
        names, ones = iter(self.op.epilogue.operands), [1] * (-1 - self.op.channel_axis)

        def operand(kind):
            array = arrays[next(names)]
            return array if kind == "residual" else array.reshape(-1, *ones)

        return [
            step if isinstance(step, tuple) else (step, operand(step) if step in BINARY else None)
            for step in self.steps
        ]
