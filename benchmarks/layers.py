"""The layers of real models, and the notation for them."""

import dataclasses
import math
import re
from typing import Any

import numpy as np

# side/channels/kernel, with s2 for stride 2.
MODELS = {
    "mobilenet_v2": "112/32/3 112/96/3s2 56/144/3 56/144/3s2 28/192/3 28/192/3s2 14/384/3 "
    "14/576/3 14/576/3s2 7/960/3",
    "mobilenet_v3": "112/16/3 56/72/5s2 28/120/5 14/200/3 14/184/3",
    "efficientnet_b0": "56/144/5s2 28/240/5 14/672/5 7/1152/5",
    "convnext_t": "56/96/7 28/192/7 14/384/7 7/768/7",
    "replknet_31b": "56/128/31 28/256/29 14/512/27 7/1024/13",
    "deeplab_v3": "32/1536/3d2 33/2048/3d12",
    "conformer": "L1024/512/31",
    "mamba": "L2048/1536/4c L4096/4096/4c L2048/8192/4c",
    "x3d_m": "16x56x56/54/3 16x14x14/216/3",
}
SMALL_KERNELS = ("mobilenet_v2", "mobilenet_v3", "efficientnet_b0", "convnext_t")
SUITES = MODELS | {
    "small_kernels": " ".join(MODELS[name] for name in SMALL_KERNELS),
    "neighbours": "96/40/3 75/88/3s2 47/130/3 19/512/3 10/1001/3 33/100/5 37/256/5s2 9/700/5 "
    "45/128/7 17/330/7",
    "hopper": "112/32/3@64 112/96/3s2@64 56/144/3@64 14/576/3@256 28/240/5@128 56/144/5s2@128 "
    "56/96/7@128 14/384/7@256",
    "all": " ".join(MODELS.values()),
    "pointwise": "112:16>96 56:24>144 56:144>24 14:576>96 7:160>960 56:24>72 14:80>200 28:40>240 "
    "7:1152>192 56:96>384 32:2048>256",
    "grouped": "56:128>128/3g32 28:256>256/3g32 14:512>512/3g32 7:1024>1024/3g32",
    "stems": "224:3>32/3s2 224:3>64/7s2 224:3>16/3s2",
}

# fused is forward with a bias and an activation. training is forward, then backward.
PASSES = ("forward", "fused", "backward", "training")

_NOTATION = re.compile(
    r"(L\d+|\d+(?:x\d+){0,2})(?:/(\d+)(?=/)|:(\d+)>(\d+))"
    r"(?:/(\d+(?:x\d+){0,2})(?:s(\d+))?(?:d(\d+))?([cv]?t?)(?(4)(?:g(\d+))?))?(?:@(\d+))?",
    re.IGNORECASE,
)


@dataclasses.dataclass(frozen=True)
class Layer:
    name: str
    batch: int
    sizes: tuple[int, ...]
    channels: int
    kernel: tuple[int, ...]
    stride: int
    dilation: int
    causal: bool
    valid: bool  # whether it has no padding
    transposed: bool
    outputs: int | None = None  # the channels of y, unless the layer is depthwise
    groups: int = 1  # likewise

    @property
    def op(self) -> str:
        if self.transposed:
            return "conv_transpose"
        if not self.outputs:
            return "depthwise_conv"
        return "pointwise_conv" if max(*self.kernel, self.stride, self.groups) == 1 else "conv"

    @property
    def all_groups(self) -> int:
        return self.groups if self.outputs else self.channels

    @property
    def w_shape(self) -> tuple[int, ...]:
        inputs, outputs = (self.channels, self.outputs or self.channels)[:: 1 - 2 * self.transposed]
        return *self.kernel, inputs // self.all_groups, outputs

    def shapes(self, layout: str | None) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Of x and w."""
        *kernel, inputs, outputs = self.w_shape
        if layout == "channels_first":
            return (self.batch, self.channels, *self.sizes), (outputs, inputs, *kernel)
        return (self.batch, *self.sizes, self.channels), self.w_shape

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @property
    def reaches(self) -> list[int]:
        return [(taps - 1) * self.dilation for taps in self.kernel]

    @property
    def padding(self) -> list[tuple[int, int]]:
        if self.causal:
            return [(reach, 0) for reach in self.reaches]
        spare = (self.stride - 1) * self.transposed
        halves = (0 if self.valid else max(reach - spare, 0) // 2 for reach in self.reaches)
        return [(half, half) for half in halves]

    @property
    def out_sizes(self) -> tuple[int, ...]:
        lost = [reach - sum(pad) for reach, pad in zip(self.reaches, self.padding, strict=True)]
        pairs = zip(self.sizes, lost, strict=True)
        if self.transposed:
            return tuple((size - 1) * self.stride + 1 + more for size, more in pairs)
        return tuple((size - 1 - less) // self.stride + 1 for size, less in pairs)

    @property
    def options(self) -> dict[str, Any]:
        geometry = {"stride": self.stride, "padding": self.padding, "dilation": self.dilation}
        options = {"depthwise_conv": geometry, "pointwise_conv": {}}
        return options.get(self.op, geometry | {"groups": self.all_groups})

    def cost(self, step: str, itemsize: int) -> tuple[int, int]:
        """The floating-point operations that touch real data, and the fewest bytes moved."""
        products = math.prod(self.w_shape[-2:])
        sizes, counts = (self.sizes, self.out_sizes)[:: 1 - 2 * self.transposed]
        for size, count, taps, (low, _) in zip(
            sizes, counts, self.kernel, self.padding, strict=True
        ):
            starts = np.arange(taps) * self.dilation - low
            first, end = (np.clip(-((starts - at) // self.stride), 0, count) for at in (0, size))
            products *= int((end - first).sum())
        x = math.prod(self.sizes) * self.channels
        y = math.prod(self.out_sizes) * (self.outputs or self.channels)
        sums, elements = {"backward": (2, 2 * x + y), "training": (3, 3 * x + 2 * y)}.get(
            step, (1, x + y)
        )
        return 2 * sums * products * self.batch, elements * self.batch * itemsize


def parse(word: str, batches: list[int]) -> list[Layer]:
    """The layers of a suite, or one layer, at each batch size unless it names its own."""
    if word.lower() in SUITES:
        return [layer for name in SUITES[word.lower()].split() for layer in parse(name, batches)]
    match = _NOTATION.fullmatch(word)
    if not match or 0 in (int(number) for number in re.findall(r"\d+", word)):
        raise ValueError(
            f"{word!r} is neither a layer such as 56/144/3s2, 56:24>144 or 56:64>64/3g8, "
            f"nor one of {list(SUITES)}"
        )
    space, channels, inputs, outputs, taps, stride, dilation, marks, groups, batch = match.groups()
    if groups and (int(inputs) % int(groups) or int(outputs) % int(groups)):
        raise ValueError(f"the groups of {word!r} do not divide its channels")
    sizes, kernel = (tuple(map(int, re.findall(r"\d+", text))) for text in (space, taps or "1"))
    sizes *= 2 if space.isdigit() else 1
    kernel *= len(sizes) if len(kernel) == 1 else 1
    if len(kernel) != len(sizes):
        raise ValueError(f"the kernel of {word!r} must have one size, or one for each axis")
    rest: Any = (sizes, int(channels or inputs), kernel, int(stride or 1), int(dilation or 1))
    rest += tuple(mark in (marks or "").lower() for mark in "cvt")
    rest += (int(outputs), int(groups or 1)) if outputs else ()
    name, batches = word.split("@")[0], [int(batch)] if batch else batches
    found = [Layer(name, n, *rest) for n in batches]
    if min(found[0].out_sizes) < 1:
        raise ValueError(f"{word!r} has no output")
    return found
