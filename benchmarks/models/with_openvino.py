"""The networks in OpenVINO, converted from PyTorch's."""

from collections.abc import Callable
from typing import Any

import numpy as np
import openvino

from benchmarks.models import with_torch
from benchmarks.models.job import Job, Outcome
from jkernels._tune.timing import median_seconds

_prepared: dict[str, Callable[[], Any]] = {}


def describe() -> dict[str, str]:
    return {"openvino": openvino.__version__.split("-")[0]}


def prepare(name: str, job: Job, parameters: list[np.ndarray]) -> Outcome:
    """Compiles the step that `seconds` times."""
    x, network = with_torch.images(job).contiguous(), with_torch.Network(job, parameters)
    model = openvino.convert_model(network, example_input=x, input=[list(x.shape)])
    precision = "bf16" if job.dtype == "bfloat16" else "f32"
    hints = {"INFERENCE_PRECISION_HINT": precision, "PERFORMANCE_HINT": "LATENCY"}
    request = openvino.compile_model(model, "CPU", hints).create_infer_request()
    request.set_input_tensor(openvino.Tensor(x.numpy()))
    _prepared[name] = lambda: request.infer(share_outputs=True)
    return Outcome(_prepared[name]()[0].copy(), [])


def seconds(name: str, budget: float) -> float:
    return median_seconds(_prepared[name], budget)
