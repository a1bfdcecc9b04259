"""The sweep's layers: drawn from a seed, or of the kinds that are easily slow."""

import math
import random
from typing import Any, NamedTuple

from benchmarks import check, layers
from benchmarks.layers import Layer
from jkernels._cli import plain

SUITES = {
    "transposed": "1:40>1/24vt@150,first 16:256>128/4s2t@8 8:128>32/32s16t@1 "
    "32:128>64/4s2t@4,first L200:256>128/16s8t@1,first L1000:64>1/32s16vt@4,first",
    "few_channels": "256/3/1x11@4 256/3/11x1@4 1080x1920/3/1x21@1 1080x1920/3/21x1@1 "
    "L48000/2/129@4 L48000/2/1025@4 512:3>1@8 L48000/1/401s16@4",
    "products": "60x300:1>100/4x300v@64,first 7:64>64/7v@256,first 1:960>240@256,first "
    "7:512>512/3@1,first",
    "signals": "512/1/15@1,float64 L262144/1/4097@1",
}

# What keeps one call under a second or so, in `lax` too.
MIN_WORK, MAX_PRODUCTS, MAX_ELEMENTS, MAX_LAX_PRODUCTS = 2e6, 3e8, 3e6, 1.5e9


class Case(NamedTuple):
    layer: Layer
    layout: str
    dtype: str

    def __str__(self) -> str:
        marks = ["first"] * (self.layout == "channels_first")
        marks += [self.dtype] * (self.dtype != "float32")
        return ",".join([f"{self.layer.name}@{self.layer.batch}", *marks])

    def in_lax(self, x: Any, w: Any) -> Any:
        """Always `lax.conv_general_dilated`, even where a matrix product would do."""
        name = self.layer.op.removeprefix("pointwise_")
        return getattr(plain, name)(x, w, **self.layer.options, layout=self.layout)


def parse(word: str) -> list[Case]:
    """A suite or a layer, then perhaps `,first` for its layout and its type after a comma."""
    name, *marks = word.lower().split(",")
    if name in SUITES:
        return [case for own in SUITES[name].split() for case in parse(",".join([own, *marks]))]
    if unknown := set(marks) - {"first", *check.ALL_TOLERANCES}:
        raise ValueError(f"{unknown.pop()!r} in {word!r} is neither 'first' nor a float type")
    layout = "channels_first" if "first" in marks else "channels_last"
    dtype = next((mark for mark in marks if mark != "first"), "float32")
    return [Case(layer, layout, dtype) for layer in layers.parse(word.split(",")[0], [1])]


def draw(seed: int, count: int) -> list[Case]:
    source, found = random.Random(seed), list[Case]()
    while len(found) < count:
        # The kind is drawn first, so that those which seldom fit the limits are no rarer.
        rank = source.choice([1, 1, 2, 2, 2, 2, 3])
        family = source.choice(["dense"] * 3 + ["pointwise", "depthwise", "grouped", "few", "few"])
        kind = rank, family, source.random() < 0.3
        while not (case := _fitting(_word(source, *kind))):
            pass
        found.append(case)
    return found


def _word(source: random.Random, rank: int, family: str, transposed: bool) -> str:
    def between(low: int, high: int) -> int:
        return round(math.exp(source.uniform(math.log(low), math.log(high))))

    def channels(low: int, high: int) -> int:
        count = between(low, high)
        return source.choice([count, 2 ** round(math.log2(count)), -(-count // 8) * 8])

    side = between(1, {1: 200_000, 2: 700, 3: 64}[rank])
    sizes = [source.choice([side, between(-(-side // 2), 2 * side)]) for _ in range(rank)]
    most = {1: 2000 if family == "few" else 64, 2: 32, 3: 7}[rank]
    taps = 1 if family == "pointwise" else source.choice([3, 3, 5, between(2, 8), between(2, most)])
    kernel = [source.choice([taps] * 5 + [1]) for _ in range(rank)]
    stride = source.choice([1] * (2 if transposed else 7) + [2, 2, 2, 3, 4, between(2, 16)])
    dilation = source.choice([1] * 10 + [2, between(2, 12)]) if taps > 1 else 1
    groups, few = 1, source.randint(1, 4)
    inputs, outputs = channels(3, 1024), channels(3, 1024)
    if family == "depthwise":
        groups, outputs = inputs, inputs * source.choice([1, 1, 1, 2, 3])
    elif family == "grouped":
        groups, size = between(2, 32), channels(2, 64)
        inputs, outputs = groups * size, groups * source.choice([size, channels(1, 64)])
    elif family == "few":
        kinds = (few, few, few), (1, few, source.randint(1, 4)), (1, few, outputs), (1, inputs, few)
        groups, inputs, outputs = source.choice(kinds)
    word = "L" * (rank == 1) + "x".join(map(str, sizes)) + f":{inputs}>{outputs}/"
    word += "x".join(map(str, kernel if len(set(kernel)) > 1 else kernel[:1]))
    word += f"s{stride}" * (stride > 1) + f"d{dilation}" * (dilation > 1)
    word += source.choice(["", "", "v"]) + "t" * transposed + f"g{groups}" * (groups > 1)
    dtype = source.choice(["float32"] * 7 + ["bfloat16", "float16", "float64"])
    return f"{word}@{between(1, 128)}{source.choice(['', ',first'])},{dtype}"


def lax_products(layer: Layer) -> int:
    """In its worst pass, where it multiplies padding, inserted zeros, and each group by all."""
    pixels = max(math.prod(layer.sizes), math.prod(layer.out_sizes))
    return layer.batch * pixels * math.prod(layer.w_shape) * layer.all_groups


def _fitting(word: str) -> Case | None:
    try:
        ((layer, _, _),) = (case,) = parse(word)
    except ValueError:
        return None
    (flops, elements), weights = layer.cost("forward", 1), math.prod(layer.w_shape)
    is_large = flops / 2 > MAX_PRODUCTS or elements + weights > MAX_ELEMENTS
    is_small = flops == 0 or flops / 2 + 20 * (elements + weights) < MIN_WORK
    return None if is_large or is_small or lax_products(layer) > MAX_LAX_PRODUCTS else case
