"""The text that describes a call to the library, as csrc/ffi/words.h reads it."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jkernels._core import Axis, Cast, Epilogue

Words = dict[str, Any]  # A key that is true stands alone, and one that is false or None is absent.


def by_axis(facts: Sequence[Any]) -> dict[str, Any]:
    return dict(zip(("width", "height", "depth"), reversed(facts), strict=False))


def of_list(numbers: np.ndarray) -> str:
    """Each whole number's step from the one before. Equal steps in a row are "step*count"."""
    steps = np.diff(numbers.astype(np.int64), prepend=0).tolist()
    runs = ((step, len([*alike])) for step, alike in itertools.groupby(steps))
    return ",".join(f"{step}*{count}" if count > 1 else str(step) for step, count in runs)


def of_parts(parts: Sequence[Any]) -> Words:
    """A part with x's own pixels needs no offsets for them."""
    found: Words = {}
    for index, part in enumerate(parts):
        size, first, step = math.prod(part.shape), part.channels.start, 1
        if part.shuffle or part.axes:
            *pixels, channels = part.offsets()
            found |= {f"part{index}_{name}": of_list(own) for name, own in by_axis(pixels).items()}
            first, step = channels[0], np.diff(channels).max(initial=1)
        found[f"part{index}_channels"] = f"{size},{first},{len(part.channels)},{step}"
    return found


def of_axes(axes: Sequence[Axis]) -> Words:
    return {
        name: ",".join(map(str, (a.size, a.out_size, a.taps, a.stride, a.dilation, a.low)))
        for name, a in by_axis(axes).items()
    }


def of_epilogue(epilogue: Epilogue) -> Words:
    activation, clamp = epilogue.nonlinearity.activation, epilogue.nonlinearity.clamp
    pairs = len(epilogue.affines())
    return {
        "pairs": pairs > 1 and pairs,
        "cast_before": next((s.dtype.name for s in epilogue.steps if isinstance(s, Cast)), None),
        "activation": activation and activation.name,
        "alpha": bits(activation.alpha) if activation and activation.alpha else None,
        "low": clamp.low != -math.inf and bits(clamp.low),
        "high": clamp.high != math.inf and bits(clamp.high),
    }


def bits(number: float) -> str:
    return f"{np.float32(number).view(np.uint32):x}"


def text(layers: Sequence[tuple[str, Words]], buffers: Mapping[str, Any]) -> str:
    """From each layer's kernel and words, and the dtypes of the operands and then the results.

    A buffer of a later layer has that layer's number and a dot before its name.
    """
    all_words = [dict(words) for _, words in layers]
    for index, (name, dtype) in enumerate(buffers.items()):
        number, _, own = name.rpartition(".")
        all_words[int(number or 0)][own] = f"{np.dtype(dtype).name}@{index}"
    return ";".join(
        " ".join([kernel, *(k if v is True else f"{k}={v}" for k, v in words.items() if v)])
        for (kernel, _), words in zip(layers, all_words, strict=True)
    )
