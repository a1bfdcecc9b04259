"""Serves a pretrained ResNet in float32, bfloat16 and int8, and compares the three.

pip install ".[examples]"
python examples/resnet_in_three_types.py

It downloads timm's weights from Hugging Face. Qwix quantises them, and jkernels only runs them.
"""

import argparse
import functools
import statistics
import timeit
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import qwix
from flax import linen as nn
from flax.traverse_util import unflatten_dict
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from sklearn.datasets import load_sample_images

import jkernels as jk

# The blocks of each stage; and in a block, each layer's taps and its multiple of the stage's width.
ARCHITECTURES = {
    18: ((2, 2, 2, 2), ((3, 1), (3, 1))),
    50: ((3, 4, 6, 3), ((1, 1), (3, 1), (1, 4))),
}
SIDE, MEAN, DEVIATION = 224, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class ResNet(nn.Module):
    """An ordinary Flax model, with timm's names."""

    depth: int
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def unit(x: jax.Array, conv: str, norm: str, width: int, taps: int, stride: int) -> Any:
            options = {"use_bias": False, "dtype": self.dtype, "name": conv}
            x = nn.Conv(width, (taps, taps), stride, taps // 2, **options)(x)
            return nn.BatchNorm(use_running_average=True, dtype=self.dtype, name=norm)(x)

        x = nn.relu(unit(x, "conv1", "bn1", 64, 7, 2))
        x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        counts, layers = ARCHITECTURES[self.depth]
        for stage, count in enumerate(counts):
            for block in range(count):
                name, skip = f"layer{stage + 1}.{block}", x
                stride = 2 if stage and not block else 1
                for n, (taps, times) in enumerate(layers, 1):
                    width = times * 64 << stage
                    own = stride if taps == 3 and x.shape[1] == skip.shape[1] else 1
                    x = nn.relu(x) if n > 1 else x
                    x = unit(x, f"{name}.conv{n}", f"{name}.bn{n}", width, taps, own)
                if skip.shape != x.shape:
                    names = f"{name}.downsample.0", f"{name}.downsample.1"
                    skip = unit(skip, *names, width, 1, stride)
                x = nn.relu(x + skip)
        return nn.Dense(1000, dtype=self.dtype, name="fc")(x.mean((1, 2))).astype(jnp.float32)


def pretrained(depth: int) -> dict[str, Any]:
    stored = load_file(hf_hub_download(f"timm/resnet{depth}.a1_in1k", "model.safetensors"))
    found = {}
    for key, array in stored.items():
        layer, _, kind = key.rpartition(".")
        if array.ndim > 1:
            found["params", layer, "kernel"] = np.moveaxis(array, (0, 1), (-1, -2))
        elif kind in ("weight", "bias"):
            found["params", layer, kind.replace("weight", "scale")] = array
        elif kind.startswith("running_"):
            found["batch_stats", layer, kind.removeprefix("running_")] = array
    return jax.device_put(unflatten_dict(found))


def crops(count: int, seed: int) -> jax.Array:
    """Of scikit-learn's two photographs."""
    photographs, random = load_sample_images().images, np.random.default_rng(seed)

    def crop(image: np.ndarray) -> np.ndarray:
        top, left = (random.integers(size - SIDE) for size in image.shape[:2])
        return image[top : top + SIDE, left : left + SIDE]

    images = np.stack([crop(photographs[i % 2]) for i in range(count)])
    return jnp.asarray((images / 255 - MEAN) / DEVIATION, jnp.float32)


def quantised(model: ResNet, variables: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Its convolutions in int8, with ranges that are found once, on other crops."""
    rule = qwix.QuantizationRule(
        op_names=("conv_general_dilated",),
        weight_qtype="int8",
        act_qtype="int8",
        act_static_scale=True,
    )
    x, key = crops(16, seed=1), jax.random.key(0)
    calibrating = qwix.quantize_model(model, qwix.QtProvider([rule]))
    _, found = calibrating.apply(variables, x, mutable="quant_stats")
    serving = qwix.quantize_model(model, qwix.PtqProvider([rule]))
    like = jax.eval_shape(serving.init, key, x)["params"]
    params = qwix.quantize_params(variables["params"], like, found["quant_stats"])
    return serving, variables | {"params": params}


def versions(depth: int) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    variables = pretrained(depth)
    yield "float32", ResNet(depth), variables
    narrow = jax.tree.map(lambda a: a.astype(jnp.bfloat16) if a.ndim > 1 else a, variables)
    yield "bfloat16", ResNet(depth, jnp.bfloat16), narrow
    yield "int8", *quantised(ResNet(depth), variables)


def milliseconds(step: Callable[[jax.Array], jax.Array], x: jax.Array) -> float:
    times = timeit.repeat(lambda: step(x).block_until_ready(), number=1, repeat=11)
    return 1e3 * statistics.median(times)


def main() -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--depth", type=int, choices=ARCHITECTURES, default=50)
    parser.add_argument("--batch", type=int, default=8)
    options = parser.parse_args()
    if options.batch < 1:
        parser.error("--batch must be at least 1")

    x, exact, moves = crops(options.batch, seed=0), None, {}
    print("type      plain ms  jkernels ms  weights MiB  temporaries MiB  logits move  same class")
    for name, model, variables in versions(options.depth):
        plain = jax.jit(functools.partial(model.apply, variables))
        fast = jax.jit(functools.partial(jk.accelerate(model.apply), variables)).lower(x).compile()
        exact = plain(x) if exact is None else exact
        logits = fast(x)
        moves[name] = float(jnp.linalg.norm(logits - exact) / jnp.linalg.norm(exact - exact.mean()))
        weights = sum(array.nbytes for array in jax.tree.leaves(variables))
        use: Any = fast.memory_analysis()
        print(
            f"{name:8}{milliseconds(plain, x):10.1f}{milliseconds(fast, x):13.1f}"
            f"{weights / 2**20:13.1f}{use.temp_size_in_bytes / 2**20:17.1f}{moves[name]:13.1e}"
            f"{(logits.argmax(-1) == exact.argmax(-1)).sum():7} of {len(x)}"
        )
    return moves


if __name__ == "__main__":
    main()
