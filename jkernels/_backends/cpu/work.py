"""The work that each kernel does in one pass, counted in the units that cost.py has rates for.

Products are multiply-adds of whole vectors, so idle lanes count, and so does any padding that is
multiplied. The counts follow the loops of csrc/, but only as far as ranking the kernels needs.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jkernels._backends.convolution import Problem
from jkernels._core import Axis, cdiv, round_up

Work = dict[str, float]


@dataclasses.dataclass(frozen=True)
class Line:
    """One axis, from the source to the target. Only dx has phases, and only y has a stride."""

    source: int
    target: int
    taps: int  # less those that only ever read padding
    stride: int
    phases: int
    dilation: int
    real: int  # pairs of a target and a tap that reads no padding

    @property
    def pairs(self) -> float:
        """With those that do."""
        return max(self.target * self.taps / self.phases, self.real)

    @property
    def cells(self) -> int:
        """The targets of one phase."""
        return cdiv(self.target, self.phases)

    @property
    def halo(self) -> int:
        return max(self.taps - 1, 0) * self.dilation // (self.stride * self.phases)


@functools.lru_cache(maxsize=1024)
def _line(a: Axis, is_backward: bool) -> Line:
    starts = np.arange(a.taps) * a.dilation - a.low
    first, end = (np.clip(cdiv(at - starts, a.stride), 0, a.out_size) for at in (0, a.size))
    taps, real = int((end > first).sum()), int((end - first).sum())
    if is_backward:
        return Line(a.out_size, a.size, taps, 1, a.stride, a.dilation, real)
    return Line(a.size, a.out_size, taps, a.stride, 1, a.dilation, real)


def is_prepared(problem: Problem) -> bool:
    """Whether `igemm` would find its weights packed."""
    is_constant = bool(problem.op.panel or problem.has_constant_weights)
    return is_constant and problem.groups == problem.weight_batch == 1


class Pass:
    """A convolution from x to y, or from dy to dx. A kernel finds dw with the loops of either."""

    def __init__(self, problem: Problem, is_backward: bool, lanes: int) -> None:
        op = problem.op
        self.lanes, self.groups = lanes, problem.groups
        self.images, self.is_backward = problem.weight_batch * problem.batch, is_backward
        self.sources, self.targets = (op.in_per_group, op.out_per_group)[:: 1 - 2 * is_backward]
        *self.outer, self.row = self.lines = [_line(a, is_backward) for a in op.axes]
        self.first, self.is_converted = op.channels_first, problem.dtype.itemsize == 2
        self.is_prepared = is_prepared(problem)
        self.kernel, self.each = math.prod(op.kernel), self.images * self.groups
        self.weights = (
            problem.weight_batch * self.groups * self.kernel * self.sources * self.targets
        )

    def all(self, field: str) -> float:
        return math.prod(getattr(line, field) for line in self.lines)

    def rows(self, field: str) -> float:
        return math.prod(getattr(line, field) for line in self.outer)

    def vectors(self, count: float) -> float:
        return math.ceil(count / self.lanes)

    def transposed(self, channels: int, array: str) -> float:
        """The vectors of one image, if it is channels-first and is transposed in squares."""
        pixels = int(self.all(array))
        if not self.first or 1 in (pixels, channels * self.groups):
            return 0
        return self.vectors(channels) * round_up(pixels, self.lanes)


def _igemm(p: Pass) -> Work:
    vectors, phases = p.vectors(p.targets), p.all("phases")
    merges = p.sources < 32 and p.groups == p.row.dilation == p.row.phases == 1
    merges &= p.row.taps <= p.row.source
    segments = p.each * p.all("pairs") / (max(p.row.taps, 1) if merges else 1)
    depth = p.each * p.sources * math.sqrt(p.all("real") * p.all("pairs"))  # Tiles skip some.
    written = p.each * p.all("target") * vectors
    is_scattered = p.first and phases > 1
    return {
        "products": depth * vectors,
        "broadcasts": depth,
        "segments": segments,
        "borders": merges * p.each * p.rows("pairs") * min(p.row.halo, p.row.target),
        "runs": segments / p.row.cells,
        "stores": written,
        "transposed": p.each * p.transposed(p.sources, "source") * min(phases, p.all("taps"))
        + p.each * p.transposed(p.targets, "target") * (not is_scattered),
        "scattered": is_scattered * p.each * p.all("target") * p.targets,
        "weights": p.weights / p.targets * vectors / (1 + p.is_prepared),
        "planar weights": (p.first and not p.is_prepared) * p.weights,
    }


def _igemm_dw(p: Pass) -> Work:
    work = _igemm(p)
    depth = p.each * p.sources * p.all("pairs")
    return work | {"products": depth * p.vectors(p.targets), "broadcasts": depth}


def _winograd(p: Pass) -> Work:
    tiles = p.each * math.prod(cdiv(line.target, 4) for line in p.lines)
    vectors = p.vectors(p.targets)
    return {
        "products": 36 * tiles * p.sources * vectors,
        "broadcasts": 36 * tiles * p.sources,
        "transforms": 36 * tiles * (p.vectors(p.sources) + vectors),
        "transposed": p.each
        * (p.transposed(p.sources, "source") + p.transposed(p.targets, "target")),
        "weights": p.weights / p.targets * vectors,
        "planar weights": (p.first and not p.is_prepared) * p.weights,
    }


def _gemm(p: Pass, result: str) -> Work:
    """Every pass is over the windows of y, in full."""
    depth, pixels = p.kernel * p.sources, p.all("target")
    if p.first and result != "dw":
        products = p.vectors(pixels) * depth * p.targets
    elif p.first or result == "dx":
        products = pixels * p.targets * p.vectors(depth)
    else:
        products = pixels * depth * p.vectors(p.targets)
    has_windows = p.kernel > 1 or p.all("source") != pixels
    is_copied = has_windows and (p.first or result == "dx")
    pieces = p.each * p.rows("real") * p.kernel / p.rows("taps") if p.rows("taps") else 0
    return {
        "products": p.each * products,
        "uncached products": p.each * products * (depth * p.targets > 2**17),
        "stores": p.each * pixels * p.vectors(p.targets),
        "pieces": is_copied * pieces,
        "planar pieces": is_copied * p.first * pieces * p.sources,
        "copied": is_copied * p.each * pixels * depth,
        "gathered": is_copied * p.first * (p.row.stride > 1) * p.each * pixels * depth,
        "padded": has_windows * p.each * p.kernel * p.vectors(p.sources),
        "staged": has_windows * p.each * p.all("source") * p.vectors(p.sources) * (not p.first),
        "weights": p.weights,
        "weights of each image": p.weights * p.images * (p.first or has_windows),
    }


def _dwconv_nhwc(p: Pass) -> Work:
    vectors = p.images * p.vectors(p.groups * p.targets)
    lines = vectors * p.sources * p.rows("real")
    is_square = p.sources == p.targets and p.lanes % p.sources == 0
    picked = (not is_square) * vectors * p.sources * p.all("source")
    is_narrow = p.groups * p.targets < p.lanes
    moved = p.images * p.transposed(p.groups * p.sources, "source")
    moved += p.images * p.transposed(p.groups * p.targets, "target")
    return {
        "products": lines * p.row.real,
        "segments": lines * cdiv(p.row.cells, 14) * min(p.row.taps, p.row.stride * p.row.phases),
        "unshared": lines * p.row.real * (p.row.dilation > 1 or p.sources > 1),
        "stores": vectors * p.all("target"),
        "ragged": is_narrow * p.images * (p.all("source") + p.all("target")),
        "picked": picked,
        "gathered": picked * (p.sources > 2 * p.targets),
        "transposed": moved,
        "uncached transposed": moved * (moved * p.lanes > 2**21 and p.all("source") >= 512),
        "weights": p.weights,
    }


def _dwconv_nchw(p: Pass) -> Work:
    planes, row = p.each * p.targets * p.sources, p.row
    products = planes * p.rows("real") * row.taps * p.vectors(row.cells)
    sources = planes * p.rows("source")
    return {
        "products": products,
        "unshared": products * (not p.outer or p.outer[-1].halo == 0 or p.outer[-1].dilation > 1),
        "segments": products / (min(p.outer[-1].real, 14) if p.outer and p.outer[-1].real else 14),
        "staged": sources * p.vectors(row.source),
        "gathered": (row.stride > 2) * sources * (row.source + 3 * p.lanes * row.stride),
        "scattered": (row.phases > 2)
        * p.each
        * p.targets
        * p.rows("target")
        * round_up(row.target, p.lanes * row.phases),
        "planes": planes,
        "weights": p.weights,
    }


def _dwconv_nchw_flat(p: Pass) -> Work:
    planes = p.each * p.targets * p.sources
    return {
        "products": planes * p.kernel * p.vectors(p.all("target")),
        "stores": p.each * p.targets * p.vectors(p.all("target")),
        "planes": planes * p.kernel,
        "weights": p.weights,
    }


def _fir(p: Pass) -> Work:
    outermost, *inner = p.lines
    cells = math.prod(line.cells + line.halo for line in inner)
    frame = cells * (outermost.cells + outermost.halo)
    wanted = min(cells * outermost.cells + 4 * p.lanes, frame)
    blocks = max(p.images * frame / 2048, min(p.images, 2))
    vectors = p.images * wanted / p.lanes + 4 * blocks
    terms = p.weights / p.kernel * p.all("taps")
    shared = max(p.outer[-1].halo / p.outer[-1].dilation if p.outer else 0, p.row.halo / p.lanes)
    places = math.prod(min(line.taps, line.stride) for line in p.outer) * p.row.stride
    sources = p.groups * p.sources * math.ceil(p.targets / max(min(16, 128 // p.all("phases")), 1))
    targets = p.groups * p.targets
    planes = sources * places + targets * p.all("phases")
    rows = p.images * (sources * p.rows("source") + targets * p.rows("target"))
    is_wide = max(p.sources, p.targets) * p.groups > 4 and not p.first
    return {
        "products": vectors * terms,
        "unshared": vectors * terms / (1 + shared),
        "reductions": blocks * terms,
        "staged": p.images * frame / p.lanes * planes,
        "transposed": p.images
        * frame
        / p.lanes
        * planes
        * (is_wide or p.row.stride * p.row.phases > 4),
        "rows": rows if p.first else rows / min(max(p.sources, p.targets) * p.groups, 16),
        "planes": p.images * planes * p.first,
        "weights": p.weights,
    }


def _fft(p: Pass) -> Work:
    samples = (p.images * p.row.target + 4 * p.kernel + 64) * p.groups * p.targets * (p.sources + 1)
    return {
        "butterflies": samples * math.log2(8 * p.kernel) / p.lanes,
        "samples": samples,
        "gathered": samples * (not p.first and p.groups * p.sources * p.targets > 1),
        "blocks": p.each * p.targets * (p.sources + 1) * (p.kernel + 64) / p.lanes,
    }


def _lax(p: Pass) -> Work:
    """It multiplies inserted zeros and padding, and copies the windows."""
    depth = p.each * p.all("target") * p.kernel * p.sources
    elements = p.each * (p.all("source") * p.sources + p.all("target") * p.targets)
    return {
        "products": depth * p.vectors(p.targets),
        "copied": depth,
        "segments": depth / p.sources,
        "elements": elements,
        "transposed": p.first * elements,
        "weights": p.weights,
    }


def _matmul(p: Pass) -> Work:
    pixels = p.each * min(p.all("source"), p.all("target"))
    is_planar = p.first and p.all("target") > 1
    elements = p.each * (p.all("source") * p.sources + p.all("target") * p.targets)
    return {
        "products": pixels * p.sources * p.vectors(p.targets),
        "elements": elements,
        "gathered": elements * (p.all("source") != p.all("target")),
        "weights": p.weights,
        "weights of each image": p.weights * p.images * is_planar,
    }


def _by_tap(p: Pass) -> Work:
    pixels = p.each * p.all("target") * p.kernel
    return {
        "products": pixels * p.sources * p.vectors(p.targets),
        "inputs": pixels * p.sources,
        "outputs": pixels * p.targets,
        "planar": p.first * pixels * (p.sources + p.targets),
        "weights": p.weights,
        "weights of each image": p.weights * p.images * p.first,
    }


def _slices(p: Pass) -> Work:
    return {"products": p.each * p.targets * p.all("target") * p.kernel}


class Loops(NamedTuple):
    table: str  # of rates
    work: Callable[[Pass], Work]
    is_backward: bool  # whether its loops are those from dy to dx


def _passes(name: str, count: Callable[[Pass], Work], is_dw_backward: bool) -> dict[str, Loops]:
    return {
        "y": Loops(name, count, False),
        "dx": Loops(name, count, True),
        "dw": Loops(f"{name} dw", count, is_dw_backward),
    }


LOOPS: dict[str, dict[str, Loops]] = {
    "dwconv_nhwc": _passes("dwconv_nhwc", _dwconv_nhwc, True),
    "dwconv_nchw": _passes("dwconv_nchw", _dwconv_nchw, True),
    "dwconv_nchw_flat": _passes("dwconv_nchw_flat", _dwconv_nchw_flat, True),
    "fir": _passes("fir", _fir, True),
    "fft": _passes("fft", _fft, True),
    "igemm": _passes("igemm", _igemm, False) | {"dw": Loops("igemm dw", _igemm_dw, False)},
    "winograd": _passes("winograd", _winograd, False),
    "gemm": {
        name: Loops(f"gemm {name}", functools.partial(_gemm, result=name), False)
        for name in ("y", "dx", "dw")
    },
    "lax.conv_general_dilated": _passes("lax", _lax, False),
    "matmul": _passes("matmul", _matmul, False),
    "a matmul for each tap": {
        name: Loops("by tap" + " backward" * (name != "y"), _by_tap, False)
        for name in ("y", "dx", "dw")
    },
    "shifted slices": {"y": Loops("slices", _slices, False)},
}
