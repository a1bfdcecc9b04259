"""A trained ResNet through `accelerate`, beside PyTorch. Needs --pretrained, and downloads it."""

import jax
import numpy as np
import pytest

from benchmarks.models import with_jax
from benchmarks.models.job import Job
from jkernels._rewrite.explain import entries
from tests.rewrite.test_model_libraries import example

pytestmark = [pytest.mark.host, pytest.mark.pretrained, pytest.mark.optimised]


def in_order(stored):
    """timm's tensors as benchmarks.models takes them."""
    units = [("conv1", "bn1")]
    for block in sorted({name[:8] for name in stored if name.startswith("layer")}):
        units += [(f"{block}.conv{n}", f"{block}.bn{n}") for n in (1, 2, 3)]
        units.append((f"{block}.downsample.0", f"{block}.downsample.1"))
    for conv, norm in units:
        if f"{conv}.weight" in stored:
            yield stored[f"{conv}.weight"].transpose(2, 3, 1, 0)
            yield from (
                stored[f"{norm}.{n}"] for n in ("running_mean", "running_var", "weight", "bias")
            )
    yield from (stored["fc.weight"].T, stored["fc.bias"])


@pytest.mark.parametrize("depth", [18, 50])
def test_logits(depth):
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    from benchmarks.models import with_torch

    stored = load_file(hf_hub_download(f"timm/resnet{depth}.a1_in1k", "model.safetensors"))
    job = Job(f"resnet_{depth}", 2, 224, "float32", training=False)
    parameters = [np.ascontiguousarray(array) for array in in_order(stored)]
    expected = with_torch.prepare("cpu", job, parameters).logits
    found = entries(with_jax.function(job, True), jax.device_put(parameters), job.images(), None)
    assert "winograd" in {entry.candidate.configuration.kernel.name for entry in found}
    for name in ("constant", "jkernels"):
        logits = with_jax.prepare(name, job, parameters).logits
        np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-5 * np.abs(expected).max())
        np.testing.assert_array_equal(logits.argmax(-1), expected.argmax(-1))


def test_the_example_in_three_types(monkeypatch):
    moves = example("resnet_in_three_types.py", monkeypatch, "--depth", "18", "--batch", "2")
    assert moves["float32"] < 1e-5 < moves["bfloat16"] < 0.05 < moves["int8"] < 0.3
