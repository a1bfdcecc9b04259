"""Cases for the C++ kernels: at the edges of their vectors, tiles and blocks, and at random."""

import dataclasses
import functools

import numpy as np

import jkernels as jk
from jkernels._backends.cpu import choice
from jkernels._backends.cpu.igemm import IGEMM, IGEMM_LAST, WINOGRAD
from jkernels._ops.conv import sequence
from tests.cases import ACTIVATIONS, Case

FIRST = {"layout": "channels_first"}


def _pointwise(shape, outputs, **options):
    return Case(shape, (1,) * (len(shape) - 2), multiplier=outputs, op="pointwise_conv", **options)


def _conv(shape, kernel, groups, outputs, **options):
    return Case(shape, kernel, multiplier=outputs, op="conv", groups=groups, **options)


EDGES = [
    *(Case((1, 3, 9, c), (3, 3), activation="relu6") for c in (1, 3, 4, 5, 7, 9, 15, 17, 31, 33)),
    *(
        Case((1, height, width, channels), (taps, taps), stride=stride, layout=layout)
        for taps, stride in ((3, 1), (3, 2), (5, 2), (7, 1))
        for side in (7, 8, 13, 14, 15, 17, 29, 57)
        for height, width, channels, layout in (
            (3, side, 16, "channels_last"),
            (side, side + 1, 2, "channels_first"),
        )
    ),
    *(_pointwise((1, rows, 5), count) for rows in (5, 13) for count in (3, 17, 33, 49, 65, 81)),
    *(_pointwise((2, count, 7), 9, **FIRST) for count in (3, 17, 64, 65, 81)),
    *(_conv((1, 4, 9, 5 * size), (3, 3), 5, size, stride=2) for size in (2, 4, 8, 16)),
    *(Case((2, 3, width, 3), (2, taps), **FIRST) for width in (1, 5, 16, 22) for taps in (3, 5, 7)),
    _conv((1, 9, 70, 3), (4, 4), 1, 5, stride=4, **FIRST),
    Case((1, 2, 2, 8), (3, 3), padding=40),
    Case((1, 2, 5, 3), (3, 3), padding=((200, 900), (1, 1)), **FIRST),
    _conv((1, 2, 2, 3), (3, 3), 1, 5, padding=((40, 0), (0, 3))),
    _conv((1, 90, 2, 3), (1, 1), 1, 5, stride=(50, 1), **FIRST),
]

# Few channels and long filters, in each way that they are woven into rows and split by a stride.
FILTERS = [
    case.but(dtype=dtype, activation="relu" if dtype == "float32" else None)
    for case, dtypes in [
        (Case((1, 3000, 1), (257,)), "float32 float64"),
        (Case((3, 700, 2), (129,), padding="CAUSAL"), "bfloat16 float64"),
        (Case((2, 20, 1), (300,), padding=299), "float32"),
        (_conv((2, 500, 3), (70,), 1, 2, padding="VALID", **FIRST), "float32 float64"),
        (Case((2, 4000, 1), (101,), stride=16), "float32 float64"),
        (Case((1, 70, 90, 3), (1, 11)), "float16 float64"),
        (Case((1, 90, 70, 4), (11, 3), stride=(1, 2)), "float32"),
        (Case((1, 60, 75, 1), (15, 15)), "float64"),
        (_conv((2, 30, 41, 3), (1, 1), 1, 1), "float32 float64"),
        (_conv((1, 5, 9, 11, 6), (2, 3, 3), 2, 19, stride=(1, 3, 2), dilation=2), "float64"),
    ]
    for dtype in dtypes.split()
]

# Each has several blocks and tasks.
LARGE = [
    Case((2, 57, 55, 40), (3, 3), activation="relu6"),
    Case((2, 30, 29, 200), (5, 5), stride=2, activation="silu", dtype="bfloat16"),
    Case((2, 15, 14, 256), (7, 7)),
    Case((2, 15, 14, 100), (7, 7), activation="gelu", **FIRST),
    Case((1, 19, 150, 36), (7, 7), activation="relu"),
    Case((1, 4, 3, 4100), (3, 3), activation="relu"),
    Case((2, 3000, 40), (4,), padding="CAUSAL", activation="silu"),
    Case((2, 9000, 3), (4,), padding="CAUSAL", activation="silu", **FIRST),
    Case((2, 112, 111, 19), (3, 3), stride=2, activation="relu6"),
    Case((1, 300, 530, 1), (3, 3), stride=2, activation="relu6"),
    Case((70, 5, 30, 2), (3, 3), dtype="float16", **FIRST),
    Case((1, 12, 33, 18), (31, 31)),
    Case((1, 33, 33, 70), (3, 3), dilation=12),
    Case((1, 9, 20, 30, 22), (3, 3, 3), activation="relu"),
    _conv((2, 30, 28, 72), (3, 3), 18, 4, activation="relu"),
    _conv((2, 61, 60, 3), (3, 3), 1, 32, stride=2, activation="relu6"),
    _conv((2, 61, 60, 3), (3, 3), 1, 32, stride=2, **FIRST),
    _conv((1, 5, 601, 2), (3, 3), 1, 9),
    _pointwise((3, 23, 23, 24), 144, activation="gelu"),
    _pointwise((1, 7, 7, 520), 390, activation="relu6"),
    _pointwise((2, 25, 25, 200), 128, dtype="bfloat16", **FIRST),
]


@dataclasses.dataclass(frozen=True)
class Packed(Case):
    """A causal layer with segment ids. Without padding, x starts with the state."""

    @property
    def history(self):
        return (self.kernel[0] - 1) * self.dilation

    @property
    def early(self):
        return self.history * (self.padding == "VALID")

    @property
    def ids(self):
        shape = (self.shape[0], self.shape[1] - self.early)
        return np.cumsum(np.random.default_rng(0).random(shape) < np.linspace(0.5, 0, shape[1]), 1)

    def problem(self, platform):
        problem = super().problem(platform)
        return problem.replace(op=problem.op.replace(packed=True))

    @property
    def segment_positions(self):
        return np.asarray(sequence.segment_positions(np.int32(self.ids), self.history))

    def _reference(self, function, x, w, bias, **changes):
        state, x = np.split(x, [self.early], self._time)
        options = {name: getattr(self, name) for name in ("dilation", "activation", "layout")}
        options["activation"] = changes.get("activation", self.activation)
        return function(
            x, w, bias, state=state if self.early else None, segment_ids=self.ids, **options
        )

    @property
    def _time(self):
        return 2 if self.layout == "channels_first" else 1

    def expected(self, *arrays, **changes):
        return self._reference(jk.reference.causal_conv1d, *arrays, **changes)

    def expected_gradients(self, x, w, bias, dy):
        backward = functools.partial(jk.reference.causal_conv1d_backward, dy)
        dx, dw, dbias, dstate = self._reference(backward, x, w, bias)
        return np.concatenate([dstate, dx], self._time) if self.early else dx, dw, dbias


PACKED = [
    Packed(shape, (taps,), padding=padding, dilation=dilation, layout=layout, activation="silu")
    for shape, taps, dilation in (((2, 700, 19), 4, 1), ((3, 60, 3), 9, 3), ((2, 9, 40), 1, 1))
    for padding in ("CAUSAL", "VALID")
    for layout in ("channels_last", "channels_first")
]


def random_layers(seed, count):
    """Seeded depthwise, grouped, dense and pointwise layers, with every option."""
    random, cases = np.random.default_rng(seed), []

    def pick(*choices):
        return choices[random.integers(len(choices))]

    while len(cases) < count:
        rank = pick(1, 2, 2, 2, 3)
        longest = pick(*{1: (5, 40, 600), 2: (4, 20, 45), 3: (4, 12)}[rank])
        sizes = tuple(random.integers(1, longest + 1, rank).tolist())
        kernel = tuple(pick(1, 2, 3, 3, *(4, 5, 7, 9, 16) * (rank < 3)) for _ in sizes)
        dilation = tuple(pick(1, 1, 1, 1, 2, 3, 4) for _ in sizes)
        padding = tuple(tuple(random.integers(-2, 8, 2).tolist()) for _ in sizes)
        axes = zip(sizes, kernel, dilation, padding, strict=True)
        if any((taps - 1) * step >= size + sum(pad) for size, taps, step, pad in axes):
            padding = "SAME"
        channels = pick(1, 3, 4, 7, 8, 15, 16, 17, 33, 70)
        groups, inputs, outputs = pick(
            (channels, 1, 1),
            (channels, 1, 1),
            (min(channels, 17), pick(1, 2, 3, 4), pick(1, 2, 3, 4)),
            (pick(1, 1, 2), pick(1, 3, 5, 18), channels),
        )
        case = Case(
            (pick(1, 2, 3), *sizes, groups * inputs),
            kernel,
            stride=tuple(pick(1, 1, 1, 2, 2, 3, 4) for _ in sizes),
            padding=pick(padding, padding, "SAME"),
            dilation=dilation,
            multiplier=outputs,
            layout=pick("channels_last", "channels_first"),
            bias=pick(True, False),
            activation=pick(None, *ACTIVATIONS),
            clamp=pick(None, None, (-0.25, 1.5), (0.5, None)),
            dtype=pick("float32", "float32", "bfloat16", "float16"),
            op="conv",
            groups=groups,
        )
        if pick(*[False] * 5, True):
            case = case.but(kernel=(1,) * rank, stride=1, padding="VALID")
        cases.append(case)
    return cases


def kernels_for(problem):
    """The packed GEMM is not for depthwise layers. It has more cases in inference.py."""
    left_out = (IGEMM_LAST, *(IGEMM, WINOGRAD) * problem.op.is_depthwise)
    kernels = [kernel for kernel in choice.KERNELS if kernel not in left_out]
    return [k for k in kernels if not (k.unsupported(problem) or k.unsupported(k.view(problem)))]
