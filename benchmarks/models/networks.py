"""The networks, written once over the layers that each framework supplies."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

CLASSES = 1000
EPISODE = 16  # frames


class Layers(Protocol):
    """Each call takes the next parameters from a list."""

    def conv(
        self, x: Any, outputs: int, taps: int, stride: int, padding: int, groups: int, bias: bool
    ) -> Any: ...
    def upsample(self, x: Any, outputs: int) -> Any: ...  # a transposed layer: 2 taps, stride 2
    def dense(self, x: Any, outputs: int) -> Any: ...
    def batch_norm(self, x: Any) -> Any: ...
    def layer_norm(self, x: Any) -> Any: ...
    def group_norm(self, x: Any, groups: int) -> Any: ...
    def scale(self, x: Any) -> Any: ...
    def activate(self, x: Any, name: str) -> Any: ...
    def max_pool(self, x: Any, taps: int, padding: int, stride: int = 2) -> Any: ...
    def average_pool(self, x: Any) -> Any: ...  # 2x2, with stride 2
    def pool(self, x: Any) -> Any: ...
    def concatenate(self, *parts: Any) -> Any: ...
    def split(self, x: Any, count: int) -> Sequence[Any]: ...  # the channels, evenly
    def reflect(self, x: Any, padding: int) -> Any: ...
    def resize(self, x: Any, method: str) -> Any: ...  # to twice the side: "nearest" or "bilinear"
    def add_positions(self, x: Any) -> Any: ...  # a learned vector for each token
    def attend(self, q: Any, k: Any, v: Any, heads: int) -> Any: ...  # among all the pixels
    def repeat(self, step: Callable[[Any], Any], x: Any, times: int) -> Any: ...  # as in recur
    def recur(self, cell: Callable[[Any, Any], Any], x: Any, steps: int, width: int) -> Any:
        """`cell(state, frame)` for each of the frames in x's channels, with the same parameters."""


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


def unet(widths: Sequence[int], nn: Layers, x: Any) -> Any:
    def twice(x: Any, width: int) -> Any:
        return _unit(nn, _unit(nn, x, width, 3, then="relu"), width, 3, then="relu")

    skips = []
    for width in widths:
        skips.append(twice(x, width))
        x = nn.max_pool(skips[-1], 2, 0)
    x = twice(x, 2 * widths[-1])
    for width in reversed(widths):
        x = twice(nn.concatenate(skips.pop(), nn.upsample(x, width)), width)
    return nn.conv(x, 8, 1, 1, 0, 1, bias=True)


def speech(nn: Layers, x: Any) -> Any:
    """The feature encoder of wav2vec 2.0."""
    x = nn.activate(nn.group_norm(nn.conv(x, 512, 10, 5, 0, 1, bias=False), 512), "gelu_exact")
    for taps in (3, 3, 3, 3, 2, 2):
        x = nn.activate(nn.conv(x, 512, taps, 2, 0, 1, bias=False), "gelu_exact")
    return nn.dense(nn.layer_norm(x), 768)


def densenet_121(nn: Layers, x: Any) -> Any:
    def preactivated(x: Any, outputs: int, taps: int) -> Any:
        return nn.conv(nn.activate(nn.batch_norm(x), "relu"), outputs, taps, 1, taps // 2, 1, False)

    x, width = nn.max_pool(_unit(nn, x, 64, 7, 2, then="relu"), 3, 1), 64
    for stage, layers in enumerate((6, 12, 24, 16)):
        if stage:
            width //= 2
            x = nn.average_pool(preactivated(x, width, 1))
        for _ in range(layers):
            x = nn.concatenate(x, preactivated(preactivated(x, 128, 1), 32, 3))
        width += 32 * layers
    return nn.dense(nn.pool(nn.activate(nn.batch_norm(x), "relu")), CLASSES)


def detector(nn: Layers, x: Any) -> Any:
    """In the manner of YOLOv8n: split blocks, pyramid pooling, and a neck that goes up and down."""
    unit = functools.partial(_unit, nn, then="silu")

    def block(x: Any, width: int, depth: int = 1) -> Any:
        parts = list(nn.split(unit(x, width), 2))
        for _ in range(depth):
            parts.append(parts[-1] + unit(unit(parts[-1], width // 2, 3), width // 2, 3))
        return unit(nn.concatenate(*parts), width)

    def head(x: Any) -> Any:
        return nn.conv(unit(unit(x, 64, 3), 64, 3), 144, 1, 1, 0, 1, True)

    x, levels = unit(x, 16, 3, 2), []
    for width, depth in ((32, 1), (64, 2), (128, 2), (256, 1)):
        x = block(unit(x, width, 3, 2), width, depth)
        levels.append(x)
    pooled = [unit(x, 128)]
    for _ in range(3):
        pooled.append(nn.max_pool(pooled[-1], 5, 2, stride=1))
    coarse = unit(nn.concatenate(*pooled), 256)
    middle = block(nn.concatenate(nn.resize(coarse, "nearest"), levels[2]), 128)
    fine = block(nn.concatenate(nn.resize(middle, "nearest"), levels[1]), 64)
    middle = block(nn.concatenate(unit(fine, 64, 3, 2), middle), 128)
    coarse = block(nn.concatenate(unit(middle, 128, 3, 2), coarse), 256)
    return nn.pool(head(fine)) + nn.pool(head(middle)) + nn.pool(head(coarse))


def _attention(nn: Layers, x: Any, width: int, heads: int) -> Any:
    q, k, v = (nn.dense(x, width) for _ in range(3))
    return nn.dense(nn.attend(q, k, v, heads), width)


def _transformer(nn: Layers, x: Any, width: int, heads: int) -> Any:
    x = x + _attention(nn, nn.layer_norm(x), width, heads)
    return x + nn.dense(nn.activate(nn.dense(nn.layer_norm(x), 4 * width), "gelu_exact"), width)


def diffusion(nn: Layers, x: Any) -> Any:
    """A denoiser of latents. Their mean stands in for the embedding of the time."""
    time = nn.activate(nn.dense(nn.pool(x), 256), "silu")

    def conv(x: Any, width: int, taps: int = 3, stride: int = 1) -> Any:
        return nn.conv(x, width, taps, stride, taps // 2, 1, True)

    def preactivated(x: Any, width: int) -> Any:
        return conv(nn.activate(nn.group_norm(x, 32), "silu"), width)

    def block(x: Any, width: int) -> Any:
        x = preactivated(preactivated(x, width) + nn.dense(time, width), width) + conv(x, width, 1)
        return x + _attention(nn, nn.group_norm(x, 32), width, 4) if width > 64 else x

    x, skips = conv(x, 64), []
    for width in (64, 128):
        skips.append(block(x, width))
        x = conv(skips[-1], width, stride=2)
    x = block(block(x, 256), 256)
    for width in (128, 64):
        x = block(nn.concatenate(conv(nn.resize(x, "nearest"), width), skips.pop()), width)
    return preactivated(x, 4)


def hybrid(nn: Layers, x: Any) -> Any:
    """Inverted residuals at the large planes, and transformer blocks at the small ones."""
    x = _unit(nn, x, 32, 3, 2, then="silu")
    for width in (48, 96):
        for stride in (2, 1):
            y = _unit(nn, x, 4 * width, then="silu")
            y = _unit(nn, _unit(nn, y, 4 * width, 3, stride, 4 * width, "silu"), width)
            x = y if stride > 1 else x + y
    for width, blocks in ((192, 3), (384, 2)):
        x = _unit(nn, x, width, 3, 2)
        for _ in range(blocks):
            x = _transformer(nn, x, width, width // 32)
    return nn.dense(nn.layer_norm(nn.pool(x)), CLASSES)


def whisper_tiny(nn: Layers, x: Any) -> Any:
    """Its encoder."""
    for stride in (1, 2):
        x = nn.activate(nn.conv(x, 384, 3, stride, 1, 1, True), "gelu_exact")
    x = nn.add_positions(x)
    for _ in range(4):
        x = _transformer(nn, x, 384, 6)
    return nn.layer_norm(x)


def image_to_image(nn: Layers, x: Any) -> Any:
    """As in style transfer: reflect padding, instance normalisation and bilinear resizing."""

    def unit(x: Any, width: int, taps: int = 3, stride: int = 1) -> Any:
        y = nn.conv(nn.reflect(x, taps // 2), width, taps, stride, 0, 1, False)
        return nn.group_norm(y, width)

    for width, taps, stride in ((16, 7, 1), (32, 3, 2), (64, 3, 2)):
        x = nn.activate(unit(x, width, taps, stride), "relu")
    for _ in range(4):
        x = x + unit(nn.activate(unit(x, 64), "relu"), 64)
    for width in (32, 16):
        x = nn.activate(unit(nn.resize(x, "bilinear"), width), "relu")
    return nn.conv(nn.reflect(x, 3), 3, 7, 1, 0, 1, True)


def agent(nn: Layers, x: Any) -> Any:
    """A recurrent policy, over an episode of frames."""

    def cell(state: Any, frame: Any) -> Any:
        for width, taps, stride in ((32, 8, 4), (64, 4, 2), (64, 3, 1)):
            frame = nn.activate(nn.conv(frame, width, taps, stride, 1, 1, True), "relu")
        return nn.activate(nn.dense(nn.concatenate(state, nn.pool(frame)), 256), "tanh")

    return nn.dense(nn.recur(cell, x, EPISODE, 256), 18)


def simulator(nn: Layers, x: Any) -> Any:
    """A learned solver of a PDE, over eight steps of time."""

    def step(fields: Any) -> Any:
        y = fields
        for _ in range(3):
            y = nn.activate(nn.conv(y, 32, 3, 1, 1, 1, True), "gelu")
        return fields + nn.scale(nn.conv(y, 4, 3, 1, 1, 1, True))

    return nn.repeat(step, x, 8)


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
    "unet": functools.partial(unet, (16, 32, 64, 128)),
    "unet_3d": functools.partial(unet, (16, 32, 64)),
    "speech": speech,
    "densenet_121": densenet_121,
    "detector": detector,
    "diffusion": diffusion,
    "hybrid": hybrid,
    "whisper_tiny": whisper_tiny,
    "image_to_image": image_to_image,
    "agent": agent,
    "simulator": simulator,
}
_WITHOUT_KINKS = (
    "efficientnet_b0",
    "convnext_t",
    "speech",
    "diffusion",
    "hybrid",
    "whisper_tiny",
    "simulator",
)
WITH_KINKS = tuple(name for name in NETWORKS if name not in _WITHOUT_KINKS)


def input_shape(network: str, side: int) -> tuple[int, ...]:
    """Channels-last. At a side of 224, each network has about its usual input."""

    def square(side: int, multiple: int, channels: int) -> tuple[int, ...]:
        return *[max(side // multiple, 1) * multiple] * 2, channels

    return {
        "unet": square(side, 16, 3),
        "unet_3d": (*[max(side // 40, 1) * 8] * 3, 1),
        "speech": (72 * side, 1),
        "detector": square(side * 10 // 7, 32, 3),
        "diffusion": square(side // 7, 4, 4),
        "whisper_tiny": (side * 1500 // 224 * 2, 80),
        "image_to_image": square(side, 4, 3),
        "simulator": square(side // 4, 1, 4),
        "agent": square(side * 3 // 8, 12, 4 * EPISODE),
    }.get(network, (side, side, 3))
