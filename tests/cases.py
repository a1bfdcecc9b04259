"""The case table that every backend runs, and the comparison with the float64 reference."""

import dataclasses
import functools
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jkernels as jk
from jkernels._core import activations, lowering
from jkernels._ops.conv import api
from tests.kernels import on_kernels

ACTIVATIONS = (None, *activations.NAMES)


class Named:
    """A dataclass that prints as the fields that are not at their defaults."""

    def __str__(self):
        fields = dataclasses.fields(self)
        changed = [f.name for f in fields if getattr(self, f.name) != f.default]
        return "-".join(f"{name}={getattr(self, name)}" for name in changed).replace(" ", "")

    def but(self, **changes):
        return dataclasses.replace(self, **changes)


@dataclasses.dataclass(frozen=True)
class Case(Named):
    shape: tuple  # of x, channels-last whatever the layout
    kernel: tuple
    stride: object = 1
    padding: object = "SAME"
    dilation: object = 1
    multiplier: int = 1
    layout: str = "channels_last"
    bias: bool = True
    activation: object = None
    clamp: object = None
    dtype: str = "float32"
    weight_dtype: object = None
    op: str = "depthwise_conv"
    groups: int = 1  # of conv and conv_transpose, whose y has `multiplier` channels in each group
    output_padding: object = 0

    @property
    def options(self):
        takes = getattr(jk, self.op).__kwdefaults__
        options = {name: getattr(self, name) for name in takes if hasattr(self, name)}
        return options | ({"precision": "highest"} if "precision" in takes else {})

    def expected(self, x, w, bias, **changes):
        return getattr(jk.reference, self.op)(x, w, bias, **self.options | changes)

    def expected_gradients(self, x, w, bias, dy):
        return getattr(jk.reference, f"{self.op}_backward")(dy, x, w, bias, **self.options)

    @property
    def types(self):
        """Of x, w and the bias."""
        batch, *sizes, channels = self.shape
        groups = channels if self.op == "depthwise_conv" else self.groups
        outputs, weight_dtype = groups * self.multiplier, self.weight_dtype or self.dtype
        inner, outer = channels // groups, outputs
        if self.op == "conv_transpose":
            inner, outer = self.multiplier, channels
        x, w = self.shape, (*self.kernel, inner, outer)
        if self.layout == "channels_first":
            x, w = (batch, channels, *sizes), (outer, inner, *self.kernel)
        like = jax.ShapeDtypeStruct
        bias = like((outputs,), weight_dtype) if self.bias else None
        return like(x, self.dtype), like(w, weight_dtype), bias

    def layer(self, **more):
        return functools.partial(getattr(jk, self.op), **self.options | more)

    def both_ways(self, **more):
        """From x, w, bias and dy to y and the gradients."""

        def function(x, w, bias, dy):
            y, pull_back = jax.vjp(self.layer(**more), x, w, bias)
            return y, pull_back(dy)

        return function

    def draw(self):
        """Seeded x, w, bias and dy."""
        random = np.random.default_rng(zlib.crc32(str(self).encode()))
        inputs = 1 if self.op == "depthwise_conv" else self.shape[-1] / self.groups

        def normal(shape, dtype, scale=1):
            return (scale * random.standard_normal(shape)).astype(jnp.dtype(dtype))

        scales = 1, 3 / (np.prod(self.kernel) * inputs) ** 0.5, 1
        x, w, bias = (
            None if t is None else normal(t.shape, t.dtype, s)
            for t, s in zip(self.types, scales, strict=True)
        )

        # Where rounding could put z on either side of a kink, the gradient has no one right value.
        z = self.expected(x, w, bias, clamp=None, activation=None)
        dy = normal(z.shape, self.dtype)
        for kink in activations.kinks(self.activation):
            dy[abs(z - kink) < 1e-4] = 0
        for bound in set(self.clamp or ()) - {None}:
            dy[abs(self.expected(x, w, bias, clamp=None) - bound) < 1e-4] = 0
        return x, w, bias, dy

    def problem(self, platform):
        """The forward pass as a kernel sees it."""
        found, prepare = [], functools.partial(api.prepare, getattr(jk, self.op), **self.options)
        jax.eval_shape(lambda *arrays: found.append(prepare(*arrays).op), *self.types)
        return lowering.describe(*found, "x", jax.typeof(self.types[0]), ("y",), platform)


# Elementwise relative error: one rounding. Error relative to the largest element: the sums'.
ROUNDING = {"float64": 2.0**-53, "float32": 2.0**-24, "float16": 2.0**-11, "bfloat16": 2.0**-8}
SUMS = {"float64": 1e-13, "float32": 5e-6, "float16": 5e-6, "bfloat16": 5e-6}


def assert_close(actual, expected, *, slack=0.0, name=""):
    dtype = actual.dtype.name
    assert actual.shape == expected.shape, name
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    np.testing.assert_allclose(
        np.asarray(actual, np.float64),
        expected,
        rtol=ROUNDING[dtype],
        atol=(SUMS[dtype] + slack) * largest,
        err_msg=name,
    )


@functools.lru_cache(maxsize=1)
def _answers(case):
    x, w, bias, dy = case.draw()
    return (x, w, bias), case.expected(x, w, bias), case.expected_gradients(x, w, bias, dy)


def assert_matches_reference(case, y, gradients):
    (x, w, bias), expected_y, expected = _answers(case)
    assert y.dtype == x.dtype
    assert_close(y, expected_y, name="y")
    # The derivative is stored in x's type, and a GPU rounds its product with dy to that type too.
    slack = 2 * ROUNDING[case.dtype] if case.activation in activations.FUNCTIONS else 0
    for name, *three in zip(("dx", "dw", "dbias"), gradients, expected, (x, w, bias), strict=True):
        actual, wanted, operand = three
        if operand is None:
            assert actual is None
        else:
            assert actual.dtype == operand.dtype, name
            assert_close(actual, wanted, slack=slack, name=name)


def check(case, implementation):
    """Runs a case through the public function and `jax.vjp`."""
    both_ways = jax.jit(case.both_ways(implementation=implementation))
    assert_matches_reference(case, *both_ways(*case.draw()))


def check_on(case, platform, configure):
    """The same, with each pass run by `configure(problem)`."""
    assert_matches_reference(case, *on_kernels(case.both_ways(), platform, configure)(*case.draw()))


def sweep(cases, quick):
    """The cases as parameters, of which all but those that `quick` picks need --sweep."""
    picked = [*cases][quick]
    return [pytest.param(case, marks=() if case in picked else pytest.mark.sweep) for case in cases]


# Channels-last, 1D or 2D, up to 7 taps, strides 1 and 2: every backend takes these.
SHARED = [
    Case((2, 7, 9, 16), (3, 3), activation="relu6"),
    Case((1, 9, 8, 40), (3, 3), stride=2, bias=False),
    Case((1, 6, 5, 8), (5, 5), activation="silu"),
    Case((1, 7, 8, 24), (5, 5), stride=2, activation="hard_swish"),
    Case((1, 4, 5, 8), (7, 7), activation="gelu", clamp=(-0.1, 2.0)),
    Case((1, 9, 8, 8), (7, 7), stride=2, padding=3, activation="relu"),
    Case((1, 15, 6, 8), (3, 3), padding=((-2, 1), (-2, 1))),
    Case((1, 5, 7, 8), (3, 5), stride=(2, 1), padding=((4, 0), (1, -1)), clamp=(None, 0.5)),
    Case((1, 4, 6, 8), (2, 4), stride=(1, 2), padding="SAME_LOWER"),
    Case((1, 5, 5, 8), (1, 1), stride=2, padding="VALID"),
    Case((3, 1, 1, 8), (3, 3)),
    Case((2, 37, 16), (4,), padding="CAUSAL", activation="silu"),
    Case((2, 1, 8), (2,), padding="CAUSAL", bias=False),
    Case((1, 21, 8), (7,), stride=2, padding=(5, 9)),
]

GENERAL = [
    Case((2, 9, 8, 4), (3, 3), stride=2, multiplier=2),
    Case((2, 9, 8, 4), (7, 7), stride=2, multiplier=2, layout="channels_first"),
    Case((2, 9, 8, 3), (3, 5), layout="channels_first", clamp=(0, 1)),
    Case((1, 12, 11, 3), (3, 3), dilation=(2, 12), activation="gelu"),
    Case((1, 13, 11, 3), (3, 4), stride=(2, 4), dilation=(2, 6)),
    Case((2, 3, 4), (1,), stride=3),
    Case((1, 70, 65, 2), (64, 64), stride=32, padding=16),
    Case((2, 2, 4), (2,), stride=5, padding=(3, 4)),
    Case((1, 3, 2), (2,), padding=(-5, 6)),
    Case((1, 8, 8, 2), (13, 13), activation="silu"),
    Case((1, 90, 2), (70,), dilation=2, padding="CAUSAL", layout="channels_first"),
    Case((1, 5000, 2), (3,)),
    Case((2, 4, 5, 6, 3), (3, 3, 3), stride=(1, 2, 2), activation="relu"),
    Case((1, 5, 4, 6, 2), (5, 5, 5), layout="channels_first", multiplier=3),
]


def random_cases(seed, count, *, general):
    """Seeded cases: of every kind, or of the kind in SHARED at any channel count."""
    random, cases = np.random.default_rng(seed), []

    def pick(*choices):
        return choices[random.integers(len(choices))]

    def integers(low, high, count):
        return tuple(random.integers(low, high + 1, count).tolist())

    while len(cases) < count:
        rank = pick(1, 2, 2, 3) if general else pick(1, 2, 2)
        sizes = integers(1, 9 if general else pick(4, 20, 70), rank)
        kernel = integers(1, 3 if rank == 3 else 7, rank)
        dilation = integers(1, 3 if general else 1, rank)
        padding = tuple(zip(integers(-2, 7, rank), integers(-2, 7, rank), strict=True))
        axes = zip(sizes, kernel, dilation, padding, strict=True)
        if any((taps - 1) * step >= size + sum(pad) for size, taps, step, pad in axes):
            continue
        channels = pick(1, 2, 5) if general else pick(1, 3, 4, 7, 8, 9, 15, 16, 17, 33, 70, 200)
        cases.append(
            Case(
                (pick(1, 2, 3), *sizes, channels),
                kernel,
                stride=integers(1, 3 if general else 2, rank),
                padding=pick(padding, padding, "SAME"),
                dilation=dilation,
                multiplier=pick(1, 2) if general else 1,
                layout=pick("channels_last", "channels_first") if general else "channels_last",
                bias=pick(True, False),
                activation=pick(None, *ACTIVATIONS),
                clamp=pick(None, None, (-0.2, 1.5), (0.5, None)),
                dtype=pick("float32", "bfloat16", "float16") if general else "float32",
            )
        )
    return cases


def random_op_cases(seed, count):
    """Seeded cases of conv, pointwise_conv and conv_transpose."""
    random, cases = np.random.default_rng(seed), []
    for case in random_cases(seed, 4 * count, general=True):
        op = ("conv", "conv_transpose", "conv", "pointwise_conv", "conv_transpose")[len(cases) % 5]
        groups, inputs, multiplier = random.integers(1, 4, 3).tolist()
        *sizes, _ = case.shape
        case = case.but(
            op=op, shape=(*sizes, groups * inputs), groups=groups, multiplier=multiplier
        )
        if op == "pointwise_conv":
            case = case.but(kernel=(1,) * len(case.kernel), groups=1)
        if op == "conv_transpose" and case.padding != "SAME":
            axes = zip(
                sizes[1:], case.kernel, case.stride, case.dilation, case.padding, strict=True
            )
            if any((n - 1) * s + (k - 1) * d < sum(pad) for n, k, s, d, pad in axes):
                continue
            case = case.but(output_padding=tuple(random.integers(case.stride).tolist()))
        cases.append(case)
    return cases[:count]
