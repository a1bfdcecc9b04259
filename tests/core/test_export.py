"""An exported program holds nothing of jkernels, and takes any batch if that is symbolic."""

import functools

import jax
import numpy as np
import pytest

import jkernels as jk
from tests.cases import assert_close
from tests.ops.test_every_op import CALLS, forward_and_backward
from tests.plain import BIAS, XS, W, assert_trees_close, gradient, plain

pytestmark = pytest.mark.host

(BATCH,) = jax.export.symbolic_shape("n")


def batched(array, batch=BATCH):
    return jax.ShapeDtypeStruct((batch, *array.shape[1:]), jax.typeof(array).dtype)


@pytest.mark.parametrize("op", [op for op in CALLS if op != "causal_conv1d"])
def test_every_op_with_a_symbolic_batch(op):
    (x, *rest), _ = CALLS[op]
    step = jax.jit(functools.partial(forward_and_backward, jk, op))
    exported = jax.export.export(step, platforms=("cpu", "cuda", "tpu"))(batched(x), *rest)
    x = np.concatenate([x, -x[:1]])
    expected = forward_and_backward(jk.reference, op, x, *rest)
    jax.tree.map(assert_close, exported.call(x, *rest), expected)


def test_packed_sequences_with_a_state():
    (x, w), options = CALLS["causal_conv1d"]

    def step(module, x, options):
        y, state = module.causal_conv1d(x, w, return_state=True, **options)
        return y, state, module.causal_conv1d_backward(y, x, w, **options)

    export = jax.export.export(jax.jit(functools.partial(step, jk)))
    exported = export(*jax.tree.map(batched, (x, options)))
    jax.tree.map(assert_close, exported.call(x, options), step(jk.reference, x, options))


@pytest.mark.parametrize("batch", [8, BATCH], ids=str)
@pytest.mark.parametrize("side", [1, 5])
def test_an_accelerated_model_and_its_gradient(batch, side):
    x, layer = XS.reshape(8, 5, 6, 16)[:, :side], plain("relu6")
    expected = gradient(layer)(x, W, BIAS)
    forward, backward = (
        jax.export.export(jax.jit(jk.accelerate(f)))(batched(x, batch), W, BIAS)
        for f in (layer, gradient(layer))
    )
    assert "custom_call @jkernels" not in forward.mlir_module() + backward.mlir_module()
    assert_trees_close(gradient(forward.call)(x, W, BIAS), expected)
    assert_trees_close(backward.call(x, W, BIAS), expected)
