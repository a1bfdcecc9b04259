"""Checks that a GPU and a TPU share."""

import jax
import numpy as np

import jkernels as jk
from benchmarks import check, with_jax
from tests.sequences import with_gradients


def check_sequences(case, implementation):
    operands, options, cotangents = case.draw()
    options["implementation"] = implementation
    case.assert_matches_reference(*with_gradients(jk.causal_conv1d, operands, options, cotangents))


def check_model_layer(layer, layout, implementation):
    """It is right, and the same bit for bit on each run."""
    for step in ("fused", "training"):
        work = check.Work.of(layer, step, "bfloat16")
        run, args = with_jax.prepare("jkernels", work, layout=layout, implementation=implementation)
        first = jax.device_get(run(*args))
        work.check(first, channels_first=layout == "channels_first")
        for _ in range(5):
            jax.tree.map(np.testing.assert_array_equal, jax.device_get(run(*args)), first)
