"""The networks, written once over the layers that each framework supplies."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

CLASSES = 1000


class Layers(Protocol):
    """Each call takes the next parameters from a list."""

    def conv(
        self, x: Any, outputs: int, taps: int, stride: int, padding: int, groups: int, bias: bool
    ) -> Any: ...
    def upsample(self, x: Any, outputs: int) -> Any: ...  # a transposed 2x2 layer with stride 2
    def dense(self, x: Any, outputs: int) -> Any: ...
    def batch_norm(self, x: Any) -> Any: ...
    def layer_norm(self, x: Any) -> Any: ...
    def group_norm(self, x: Any, groups: int) -> Any: ...
    def scale(self, x: Any) -> Any: ...
    def activate(self, x: Any, name: str) -> Any: ...
    def max_pool(self, x: Any, taps: int, padding: int) -> Any: ...  # with stride 2
    def pool(self, x: Any) -> Any: ...
    def concatenate(self, a: Any, b: Any) -> Any: ...


def _unit(
    nn: Layers,
    x: Any,
    outputs: int,
    taps: int = 1,
    stride: int = 1,
    groups: int = 1,
    then: str = "",
) -> Any:
    y = nn.batch_norm(nn.conv(x, outputs, taps, stride, taps // 2, groups, bias=False))
    return nn.activate(y, then) if then else y


def inverted_residuals(
    stages: Sequence[tuple[int, ...]], activation: str, excites: bool, nn: Layers, x: Any
) -> Any:
    """A stage is its expansion, outputs, blocks, first stride and taps."""
    x, inputs = _unit(nn, x, 32, 3, 2, then=activation), 32
    for expansion, outputs, blocks, first_stride, taps in stages:
        for block in range(blocks):
            hidden = inputs * expansion
            y = _unit(nn, x, hidden, then=activation) if expansion > 1 else x
            y = _unit(nn, y, hidden, taps, 1 if block else first_stride, hidden, activation)
            if excites:
                gate = nn.activate(nn.conv(nn.pool(y), inputs // 4, 1, 1, 0, 1, True), activation)
                y = y * nn.activate(nn.conv(gate, hidden, 1, 1, 0, 1, True), "sigmoid")
            y = _unit(nn, y, outputs)
            x, inputs = x + y if block else y, outputs
    return nn.dense(nn.pool(_unit(nn, x, 1280, then=activation)), CLASSES)


def convnext_t(nn: Layers, x: Any) -> Any:
    for stage, (width, blocks) in enumerate(((96, 3), (192, 3), (384, 9), (768, 3))):
        if stage:
            x = nn.conv(nn.layer_norm(x), width, 2, 2, 0, 1, bias=True)
        else:
            x = nn.layer_norm(nn.conv(x, width, 4, 4, 0, 1, bias=True))
        for _ in range(blocks):
            y = nn.layer_norm(nn.conv(x, width, 7, 1, 3, width, bias=True))
            x = x + nn.scale(nn.dense(nn.activate(nn.dense(y, 4 * width), "gelu"), width))
    return nn.dense(nn.layer_norm(nn.pool(x)), CLASSES)


def resnet(depths: Sequence[int], expansion: int, nn: Layers, x: Any) -> Any:
    x, inputs = nn.max_pool(_unit(nn, x, 64, 7, 2, then="relu"), 3, 1), 64
    for stage, blocks in enumerate(depths):
        width = 64 << stage
        for block in range(blocks):
            stride, outputs = 2 if stage and not block else 1, width * expansion
            y = _unit(nn, x, width, then="relu") if expansion > 1 else x
            y = _unit(
                nn, _unit(nn, y, width, 3, stride, then="relu"), outputs, 1 if expansion > 1 else 3
            )
            skip = x if inputs == outputs else _unit(nn, x, outputs, 1, stride)
            x, inputs = nn.activate(y + skip, "relu"), outputs
    return nn.dense(nn.pool(x), CLASSES)


def unet(nn: Layers, x: Any) -> Any:
    def twice(x: Any, width: int) -> Any:
        return _unit(nn, _unit(nn, x, width, 3, then="relu"), width, 3, then="relu")

    widths, skips = (16, 32, 64, 128), []
    for width in widths:
        skips.append(twice(x, width))
        x = nn.max_pool(skips[-1], 2, 0)
    x = twice(x, 256)
    for width in reversed(widths):
        x = twice(nn.concatenate(skips.pop(), nn.upsample(x, width)), width)
    return nn.conv(x, 8, 1, 1, 0, 1, bias=True)


def speech(nn: Layers, x: Any) -> Any:
    """The feature encoder of wav2vec 2.0."""
    x = nn.activate(nn.group_norm(nn.conv(x, 512, 10, 5, 0, 1, bias=False), 512), "gelu_exact")
    for taps in (3, 3, 3, 3, 2, 2):
        x = nn.activate(nn.conv(x, 512, taps, 2, 0, 1, bias=False), "gelu_exact")
    return nn.dense(nn.layer_norm(x), 768)


_MOBILENET = (
    (1, 16, 1, 1, 3),
    (6, 24, 2, 2, 3),
    (6, 32, 3, 2, 3),
    (6, 64, 4, 2, 3),
    (6, 96, 3, 1, 3),
    (6, 160, 3, 2, 3),
    (6, 320, 1, 1, 3),
)
_EFFICIENTNET = (
    (1, 16, 1, 1, 3),
    (6, 24, 2, 2, 3),
    (6, 40, 2, 2, 5),
    (6, 80, 3, 2, 3),
    (6, 112, 3, 1, 5),
    (6, 192, 4, 2, 5),
    (6, 320, 1, 1, 3),
)

NETWORKS: dict[str, Callable[[Layers, Any], Any]] = {
    "mobilenet_v2": functools.partial(inverted_residuals, _MOBILENET, "relu6", False),
    "efficientnet_b0": functools.partial(inverted_residuals, _EFFICIENTNET, "silu", True),
    "convnext_t": convnext_t,
    "resnet_18": functools.partial(resnet, (2, 2, 2, 2), 1),
    "resnet_50": functools.partial(resnet, (3, 4, 6, 3), 4),
    "unet": unet,
    "speech": speech,
}
WITH_KINKS = ("mobilenet_v2", "resnet_18", "resnet_50", "unet")
