"""A process for each framework, so that its threads and its allocator are its own."""

import argparse
import dataclasses
import importlib
import importlib.util
import os
import time
from typing import Any

import jax

from benchmarks.processes import Pool


@dataclasses.dataclass(frozen=True)
class Worker:
    """Calls the functions of a module of `benchmarks`, and raises what they raise."""

    module: str
    pool: Pool = dataclasses.field(default_factory=Pool)

    def __call__(self, function: str, *args: Any, **options: Any) -> Any:
        outcome: Any = self.pool.one(__name__, "_call", self.module, function, args, options)
        time.sleep(0.02)  # Its threads spin for a while before they sleep.
        if outcome.error:
            raise outcome.error
        return outcome.value

    def using(self, module: str) -> "Worker":
        """The same process."""
        return Worker(module, self.pool)


def _call(module: str, function: str, args: tuple, options: dict[str, Any]) -> Any:
    return getattr(importlib.import_module(f"benchmarks.{module}"), function)(*args, **options)


def set_environment() -> None:
    """What the frameworks' processes inherit."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The processes share the card.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Huge pages for PyTorch's tensors.
    os.environ.setdefault("TORCHINDUCTOR_FREEZING", "1")  # torch.compile folds and packs weights.


def start(
    parser: argparse.ArgumentParser, options: argparse.Namespace
) -> tuple[Worker, Worker, dict[str, Any]]:
    """The workers for JAX and PyTorch, and the facts about the run."""
    if options.torch and not importlib.util.find_spec("torch"):
        parser.error("--torch needs PyTorch: pip install torch")
    set_environment()
    jax.config.update("jax_platforms", "cpu")  # A TPU serves one process, which is a worker.
    in_jax, in_torch = Worker("with_jax"), Worker("with_torch")
    setup = in_jax("describe") | (in_torch("describe") if options.torch else {})
    if options.torch and setup["platform"] == "tpu":
        parser.error("--torch needs a CPU or a GPU, and JAX is on a TPU")
    setup["dtype"] = options.dtype or ("float32" if setup["platform"] == "cpu" else "bfloat16")
    return in_jax, in_torch, setup
