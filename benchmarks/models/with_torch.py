"""The networks in PyTorch, channels-last, with the calls that torchvision's models make."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from benchmarks.models.job import INPUT_STEP, RATE, WEIGHT_STEPS, Job, Outcome
from benchmarks.models.networks import NETWORKS
from jkernels._tune.timing import median_seconds

_ACTIVATIONS = {
    "relu": functools.partial(functional.relu, inplace=True),
    "relu6": functools.partial(functional.relu6, inplace=True),
    "silu": functools.partial(functional.silu, inplace=True),
    "gelu": functools.partial(functional.gelu, approximate="tanh"),
    "gelu_exact": functional.gelu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


def _for_rank(name: str, x: Any) -> Any:
    return getattr(functional, f"{name}{x.ndim - 2}d")


class Layers:
    def __init__(self, parameters: list[Any], job: Job) -> None:
        self.parameters, self.job, self.training, self.taken = parameters, job, job.training, 0

    def take(self) -> Any:
        self.taken += 1
        return self.parameters[self.taken - 1]

    def conv(
        self, x: Any, outputs: int, taps: int, stride: int, padding: int, groups: int, bias: bool
    ) -> Any:
        w, function = self.take(), _for_rank("conv", x)
        if self.job.dtype == "int8":  # OpenVINO turns these into its int8 kernels.
            step = math.prod(w.shape[1:]) ** -0.5 / WEIGHT_STEPS
            steps, zeros = (
                torch.full([outputs], float(step)),
                torch.zeros(outputs, dtype=torch.int32),
            )
            x = torch.fake_quantize_per_tensor_affine(x, INPUT_STEP, 0, -128, 127)
            w = torch.fake_quantize_per_channel_affine(w * float(step), steps, zeros, 0, -127, 127)
        return function(x, w, self.take() if bias else None, stride, padding, 1, groups)

    def upsample(self, x: Any, outputs: int) -> Any:
        return _for_rank("conv_transpose", x)(x, self.take(), self.take(), 2)

    def dense(self, x: Any, outputs: int) -> Any:
        return functional.linear(x.movedim(1, -1), self.take(), self.take()).movedim(-1, 1)

    def batch_norm(self, x: Any) -> Any:
        stored = self.take(), self.take()
        mean, variance = (None, None) if self.training else stored
        return functional.batch_norm(x, mean, variance, self.take(), self.take(), self.training)

    def layer_norm(self, x: Any) -> Any:
        y = functional.layer_norm(x.movedim(1, -1), x.shape[1:2], self.take(), self.take())
        return y.movedim(-1, 1).to(x.dtype)

    def group_norm(self, x: Any, groups: int) -> Any:
        return functional.group_norm(x, groups, self.take(), self.take()).to(x.dtype)

    def scale(self, x: Any) -> Any:
        return x * self.take().to(x.dtype)[:, None, None]

    def activate(self, x: Any, name: str) -> Any:
        return _ACTIVATIONS[name](x)

    def max_pool(self, x: Any, taps: int, padding: int, stride: int = 2) -> Any:
        return _for_rank("max_pool", x)(x, taps, stride, padding)

    def average_pool(self, x: Any) -> Any:
        return functional.avg_pool2d(x, 2)

    def pool(self, x: Any) -> Any:
        return functional.adaptive_avg_pool2d(x, 1)

    def concatenate(self, *parts: Any) -> Any:
        return torch.cat(parts, 1)

    def split(self, x: Any, count: int) -> Any:
        return x.chunk(count, 1)

    def reflect(self, x: Any, padding: int) -> Any:
        return functional.pad(x, [padding] * 4, "reflect")

    def resize(self, x: Any, method: str) -> Any:
        return functional.interpolate(x, scale_factor=2, mode=method)

    def add_positions(self, x: Any) -> Any:
        return x + self.take().to(x.dtype)

    def attend(self, q: Any, k: Any, v: Any, heads: int) -> Any:
        tokens = (a.movedim(1, -1).flatten(1, -2).unflatten(-1, (heads, -1)) for a in (q, k, v))
        y = functional.scaled_dot_product_attention(*(a.transpose(1, 2) for a in tokens))
        return y.transpose(1, 2).reshape(q.movedim(1, -1).shape).movedim(-1, 1)

    def repeat(self, step: Callable[[Any], Any], x: Any, times: int) -> Any:
        first = self.taken
        for _ in range(times):
            self.taken = first
            x = step(x)
        return x

    def recur(self, cell: Callable[[Any, Any], Any], x: Any, steps: int, width: int) -> Any:
        state, first = x.new_zeros(x.shape[0], width, 1, 1), self.taken
        for frame in x.chunk(steps, 1):
            self.taken = first
            state = cell(state, frame.contiguous(memory_format=torch.channels_last))
        return state


class Network(torch.nn.Module):
    def __init__(self, job: Job, parameters: list[np.ndarray]) -> None:
        super().__init__()
        self.network, self.job = NETWORKS[job.network], job
        own = (np.moveaxis(a, (-1, -2), (0, 1)) if a.ndim > 1 else a for a in parameters)
        self.state = torch.nn.ParameterList(map(_tensor, own)).requires_grad_(job.training)

    def forward(self, x: Any) -> Any:
        y = self.network(Layers(list(self.state), self.job), x)
        return y.movedim(1, -1).flatten(1, -2).float()


def images(job: Job) -> Any:
    return _tensor(np.moveaxis(job.images(), -1, 1))


def _tensor(array: np.ndarray) -> Any:
    layouts = {4: torch.channels_last, 5: torch.channels_last_3d}
    layout = layouts.get(array.ndim, torch.contiguous_format)
    return torch.from_numpy(array).float().clone(memory_format=layout)


_prepared: dict[str, Callable[[], Any]] = {}


def prepare(name: str, job: Job, parameters: list[np.ndarray]) -> Outcome:
    """Sets up the step that `seconds` times. The name is a device, and perhaps "compiled"."""
    torch.backends.cudnn.benchmark = True
    device, *compiles = name.split()
    model = network = Network(job, parameters).to(device)
    x, labels = images(job).to(device), torch.from_numpy(job.labels()).long().to(device)
    optimizer = torch.optim.SGD(network.state, RATE, fused=True)
    if compiles:
        torch.compiler.reset()
        model = torch.compile(network, dynamic=False)

    def step() -> Any:
        narrow = torch.autocast(device, getattr(torch, job.dtype), enabled=job.dtype != "float32")
        with torch.set_grad_enabled(job.training), narrow:
            y = model(x)
        if job.training:
            optimizer.zero_grad()
            own = labels[:, None].expand(y.shape[:2]) % y.shape[-1]
            functional.cross_entropy(y.movedim(-1, 1), own).backward()
            optimizer.step()
        if device == "cuda":
            torch.cuda.synchronize()
        return y

    def gradient(parameter: Any) -> np.ndarray:
        found = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        return (found.movedim((0, 1), (-1, -2)) if found.ndim > 1 else found).cpu().numpy()

    _prepared[name] = step
    logits = step().detach().cpu().numpy()
    return Outcome(logits, [*map(gradient, network.state)] if job.training else [])


def seconds(name: str, budget: float) -> float:
    return median_seconds(_prepared[name], budget)
