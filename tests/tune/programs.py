"""A small program with each kind of pass, and tunings that force a kernel."""

import jax
import numpy as np
from jax import lax

import jkernels as jk
from jkernels._core import choice
from jkernels._core.tuning import Entry
from jkernels._rewrite.explain import entries
from jkernels._tune import passes

_random = np.random.default_rng(0)
X = _random.standard_normal((2, 9, 9, 16), np.float32)
SHAPES = {"taps": (3, 3, 1, 16), "dense": (3, 3, 16, 8), "bias": (16,)}
P = {name: _random.standard_normal(shape, np.float32) / 4 for name, shape in SHAPES.items()}


def conv(x, w, stride=1, **options):
    numbers, groups = ("NHWC", "HWIO", "NHWC"), x.shape[-1] // w.shape[2]
    return lax.conv_general_dilated(
        x, w, (stride,) * 2, "SAME", None, None, numbers, groups, **options
    )


def depthwise(p, x):
    return jax.nn.silu(conv(x, p["taps"]) + p["bias"])


def loss(p, x):
    return (conv(depthwise(p, depthwise(p, x)), p["dense"], 2) ** 2).mean()


def forcing(name, fn, *args):
    """A tuning in which each pass has the first candidate whose name starts so."""
    found = []
    for problem, _ in passes(fn, *args):
        chosen = next(str(c) for c in choice.tunable(problem) if str(c).startswith(name))
        key = choice.device_name(problem), *choice.signature(problem)
        found.append(Entry(*key, str(choice.choose(problem)), 2e-3, chosen, 1e-3))
    return jk.Tuning(found)


def edited(tuning, **fields):
    return jk.Tuning(entry._replace(**fields) for entry in tuning._entries)


def kernels(fn, *args):
    return [entry.candidate.configuration.kernel.name for entry in entries(fn, *args)]
