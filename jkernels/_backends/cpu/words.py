"""The text that describes a call to the library, as csrc/ffi/words.h reads it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jkernels._core import Axis, Cast, Epilogue

Words = dict[str, Any]  # A key that is true stands alone, and one that is false or None is absent.


def of_axes(axes: Sequence[Axis]) -> Words:
    return {
        name: ",".join(map(str, (a.size, a.out_size, a.taps, a.stride, a.dilation, a.low)))
        for name, a in zip(("width", "height", "depth"), reversed(axes), strict=False)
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
