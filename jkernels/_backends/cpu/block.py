"""The kernel of csrc/block/: inverted residuals, separable layers and pairs of `Dense` layers."""

import math
from collections.abc import Iterable
from typing import Any

from jkernels._backends.convolution import Problem as Layer
from jkernels._backends.cpu import choice
from jkernels._backends.cpu.convolution import ConvolutionKernel, is_nchw
from jkernels._backends.cpu.dwconv import NHWC
from jkernels._backends.cpu.igemm import IGEMM, is_bfloat16
from jkernels._backends.cpu.native import LibraryKernel, Request, result_types, with_bfloat16_dots
from jkernels._core import Arrays, Configuration
from jkernels._core.op import Problem

MIN_HIDDEN = 2**12  # elements
GAIN = 1.3  # from keeping what passes between the layers in cache

# By their letters: a pointwise layer, a depthwise one, and any other ungrouped convolution.
_SEQUENCES = ("pdp", "cdp", "pd", "cd", "dp", "pp")


def _letter(layer: Layer) -> str:
    op = layer.op
    kernel = _kernel(layer)
    if is_nchw(layer) or op.packed or kernel.unsupported(layer) or kernel.share(layer)[1]:
        return "?"
    if layer.groups > 1:
        return "d" if op.rank == 2 and op.in_per_group == op.out_per_group == 1 else "?"
    return "p" if all(a.taps == a.stride == 1 and a.low == a.high == 0 for a in op.axes) else "c"


def _kernel(layer: Layer) -> ConvolutionKernel:
    return NHWC if layer.groups > 1 else IGEMM


class Block(LibraryKernel):
    name = "block"

    def unsupported(self, problem: Problem[Any]) -> str | None:
        layers = problem.op.layers_of(problem)
        letters = "".join(map(_letter, layers))
        if problem.weight_batch > 1 or letters not in (
            ("p",) if problem.op.is_gated else _SEQUENCES
        ):
            return "it takes only an expansion, a depthwise layer and a projection, or two of them"
        if any("residual" in layer.op.epilogue.operands for layer in layers[:-1]):
            return "only its last layer may add a residual"
        if any("embedding" in layer.op.epilogue.operands for layer in layers):
            return "it adds no embedding"
        if "sums" in problem.results and (letters[-1] != "d" or problem.dtype.itemsize < 4):
            return "it finds sums only of a depthwise layer, in float32"
        return super().unsupported(problem)

    def not_preferred(self, problem: Problem[Any]) -> str | None:
        if problem.op.is_gated:
            return None
        first, *_, last = layers = problem.op.layers_of(problem)
        joined = sum(choice.nanoseconds(_kernel(layer), layer) for layer in layers)
        apart = sum(choice.nanoseconds(choice.kernels(layer)[0], layer) for layer in layers)
        if joined > GAIN * apart:
            return "one of its layers has a faster algorithm"
        *_, hidden = shape = first.shape("y")
        if math.prod(shape) < MIN_HIDDEN:
            return "what passes between its layers is small"
        if [*map(_letter, layers)] == ["p", "p"] and hidden < 2 * max(
            first.op.in_per_group, last.op.out_per_group
        ):
            return "what passes between its layers is no larger than its ends"
        return None

    def configurations(self, problem: Problem[Any]) -> Iterable[Configuration]:
        products = (layer for layer in problem.op.layers_of(problem) if layer.groups == 1)
        return with_bfloat16_dots(self, any(map(is_bfloat16, products)))

    def request(
        self, problem: Problem[Any], configuration: Configuration, arrays: Arrays
    ) -> Request:
        layers, operands = (
            problem.op.layers_of(problem),
            {n: arrays[n] for n in arrays if "." not in n},
        )
        for index, layer in enumerate(layers):
            own = problem.op.operands_of(index, arrays)
            layers[index], own = _kernel(layer).readable(layer, configuration, own)
            own = _kernel(layer).buffers(layers[index], own)
            operands |= {f"{index}.{name}": array for name, array in own.items()}
        types = {f"{len(layers) - 1}.{name}": own for name, own in result_types(problem).items()}
        described = [
            _kernel(layer).layer(layer, {}, configuration.tile if layer.groups == 1 else None)
            for layer in layers
        ]
        for _, words in described[:-1] if problem.op.casts else ():
            words["cast_after"] = problem.dtype.name
        return Request(operands, types, described)


BLOCK = Block()
