"""The PyTorch contender, in the better of its two memory layouts."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from benchmarks.check import Work
from jkernels._tune.timing import median_seconds

_ACTIVATIONS = {
    "relu": functools.partial(functional.relu, inplace=True),
    "relu6": functools.partial(functional.relu6, inplace=True),
    "silu": functools.partial(functional.silu, inplace=True),
    "gelu": functools.partial(functional.gelu, approximate="tanh"),
    "gelu_exact": functional.gelu,
    "leaky_relu": functools.partial(functional.leaky_relu, inplace=True),
    "sigmoid": torch.sigmoid_,
    "tanh": torch.tanh_,
    "hard_swish": functools.partial(functional.hardswish, inplace=True),
}


def describe() -> dict[str, str]:
    return {"torch": torch.__version__}


def measure(device: str, work: Work, budget: float) -> float | None:
    is_cropped = work.layer.causal and work.layer.transposed  # PyTorch crops both ends.
    if is_cropped or work.trial.options.get("activation", "relu") not in _ACTIVATIONS:
        return None
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False
    return min(_measure(device, work, budget, last) for last in (True, False))


def _measure(device: str, work: Work, budget: float, channels_last: bool) -> float:
    layer, dtype = work.layer, getattr(torch, work.trial.dtype)
    arrays = {
        n: torch.from_numpy(a.astype("d")).to(device, dtype) for n, a in work.arrays(True).items()
    }

    def tensor(found: Any) -> Any:
        """A sequence becomes an image of one row, since only images can be channels-last."""
        found = found.unsqueeze(2) if layer.rank == 1 else found
        last = torch.channels_last_3d if layer.rank == 3 else torch.channels_last
        return found.contiguous(memory_format=last if channels_last else torch.contiguous_format)

    x, w, dy = (tensor(arrays[name]) for name in ("x", "w", "dy"))
    bias, padding = arrays.get("bias"), [low for low, _ in layer.padding]
    if layer.rank == 1:
        padding.insert(0, 0)
    axes, (*_, width) = len(padding), layer.out_sizes
    steps = [layer.stride] * axes, padding, [layer.dilation] * axes
    geometry = *steps, layer.transposed, [0] * axes, layer.all_groups
    activate = _ACTIVATIONS[work.trial.options.get("activation", "relu")]
    if layer.causal:  # PyTorch pads both ends, and the surplus outputs are dropped.
        surplus = torch.convolution(x, w, None, *geometry).shape[-1] - width
        dy = functional.pad(dy, (0, surplus))

    def forward(bias: Any = None) -> Any:
        y = torch.convolution(x, w, bias, *geometry)
        return y[..., :width] if layer.causal else y

    def backward() -> Any:
        """What autograd would call, without autograd's overhead."""
        return torch.ops.aten.convolution_backward(dy, x, w, None, *geometry, [True, True, False])[
            :2
        ]

    run: Callable[[], Any] = {
        "forward": lambda: (forward(),),
        "fused": lambda: (activate(forward(bias)),),
        "backward": backward,
        "training": lambda: (forward(), *backward()),
    }[work.step]
    with torch.inference_mode():
        results = [(t.squeeze(2) if layer.rank == 1 else t).double().cpu().numpy() for t in run()]
        work.check(results, channels_first=True)
        return median_seconds(run, budget) if device == "cpu" else _kernel_seconds(run)


def _kernel_seconds(run: Callable[[], Any], repeats: int = 10) -> float:
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(repeats):
            run()
        torch.cuda.synchronize()
    on_card = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    return sum(event.time_range.elapsed_us() for event in on_card) / repeats / 1e6
