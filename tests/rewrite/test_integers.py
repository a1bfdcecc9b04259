"""Quantised layers, as `accelerate` finds them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jkernels as jk
from jkernels._rewrite.explain import entries
from tests.plain import assert_trees_close

pytestmark = pytest.mark.host

_random = np.random.default_rng(0)
X, W, MATRIX = (
    _random.integers(-128, 128, s, np.int8) for s in ((2, 9, 10, 24), (3, 3, 24, 24), (24, 40))
)
# With powers of two, no step rounds, so that the levels do not depend on a fused multiply-add.
SCALE = np.float32(2.0 ** _random.integers(-13, -10, 24))


def conv(x, w=W, stride=1, padding="SAME", numbers=("NHWC", "HWIO", "NHWC"), **options):
    options = {"dimension_numbers": numbers, "preferred_element_type": jnp.int32} | options
    return lax.conv_general_dilated(x, w, (stride,) * 2, padding, **options)


def einsum(formula, *operands):
    return jnp.einsum(formula, *operands, preferred_element_type=jnp.int32)


def centred(layer, x, zero=-77):
    return layer(x) - layer(jnp.broadcast_to(jnp.int8(zero), x.shape))


def floats(x):
    return conv(x) * SCALE + 0.25


def layers(f, *args):
    """Of each on a kernel: the type of its result, and its steps."""
    found = (e for e in entries(f, *args) if e.backend == "cpu" and e.title.startswith("integer"))
    return [" ".join([e.problem.op.result_dtype.name, *e.fused]) for e in found]


SPELLINGS = {
    "plain": (conv, "int32"),
    "unsigned": (lambda x: conv(x.view(jnp.uint8), W.view(np.uint8), 2), "int32"),
    "widened": (lambda x: conv(x.view(jnp.uint8).astype(int), jnp.asarray(W).astype(int)), "int32"),
    "depthwise": (lambda x: conv(x, W[:, :, :1], feature_group_count=24), "int32"),
    "grouped": (
        lambda x: conv(x, W[:, :, :8], feature_group_count=3, rhs_dilation=(2, 1)),
        "int32",
    ),
    "transposed": (lambda x: conv(x, padding=[(2, 1), (0, 3)], lhs_dilation=(2, 3)), "int32"),
    "channels-first": (lambda x: conv(x.transpose(0, 3, 2, 1), W.T, numbers=None), "int32"),
    "product": (lambda x: einsum("nhwc,cd->nhwd", x, MATRIX), "int32"),
    "product, mixed": (lambda x: einsum("dc,nhwc->ndhw", MATRIX.T, x.view(jnp.uint8)), "int32"),
    "products": (lambda x: einsum("nhwc,ncd->nhwd", x, np.stack([MATRIX, ~MATRIX])), "int32"),
    "zero point": (functools.partial(centred, conv), "int32"),
    "zero point of a product": (
        lambda x: centred(functools.partial(einsum, "cd,...c->...d", jnp.asarray(MATRIX)), x),
        "int32",
    ),
    "steps": (
        lambda x: jax.nn.relu(floats(x) + x.astype(float)),
        "float32 scale bias residual relu",
    ),
    "rounded": (lambda x: jnp.round(floats(x)).astype(jnp.int8), "int8 scale bias quantiser"),
    "rounded after relu": (
        lambda x: jnp.round(jax.nn.relu(floats(x)) / 0.5 + 9).clip(3, 200).astype(jnp.uint8),
        "uint8 scale bias relu quantiser",
    ),
    # These keep steps that no kernel takes.
    "away from zero": (lambda x: lax.round(floats(x)).astype(jnp.int8), "float32 scale bias"),
    "truncated": (lambda x: floats(x).astype(jnp.int8), "float32 scale bias"),
    "odd bound": (
        lambda x: jnp.minimum(jnp.round(floats(x)), 3.7).astype(jnp.int8),
        "float32 scale bias",
    ),
    "to 16 bits": (lambda x: conv(x).astype(jnp.bfloat16) * 2, "int32"),
    "dynamic": (
        lambda x: jnp.round((y := floats(x)) / y.max()).astype(jnp.int8),
        "float32 scale bias",
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_gives_the_same_bits(name):
    f, expected = SPELLINGS[name]
    assert layers(jk.accelerate(f), X) == [expected]
    np.testing.assert_array_equal(jax.jit(jk.accelerate(f))(X), jax.jit(f)(X), strict=True)


@pytest.mark.parametrize(("step", "result"), [(0.5, "int8"), (np.full(48, 0.5), "float32")])
def test_the_parts_of_a_concatenation_are_rounded_by_their_layers(step, result):
    def f(x):
        joined = jnp.concatenate([floats(x), x / 4], -1)
        return jnp.round(joined / np.float32(step) + 3).clip(-100, 127).astype(jnp.int8)

    assert [own.split()[0] for own in layers(jk.accelerate(f), X)] == [result]
    np.testing.assert_array_equal(jax.jit(jk.accelerate(f))(X), jax.jit(f)(X), strict=True)


NEAR_MISSES = {
    "8-bit sums": (lambda x: conv(x, preferred_element_type=None), 0),
    "wide operands": (lambda x: conv(x.astype(int) * 3, W.astype(np.int32)), 0),
    "another layer's zero point": (lambda x: conv(x) - conv(jnp.full_like(x, 3), ~W), 2),
    "another padding": (lambda x: conv(x) - conv(jnp.full_like(x, 3), padding=[(2, 0)] * 2), 2),
    "one for each image": (
        lambda x: conv(x) - conv(jnp.broadcast_to(x[:, :1, :1, :1], x.shape)),
        2,
    ),
    "reversed": (lambda x: conv(jnp.full_like(x, 3)) - conv(x), 2),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_keeps_its_bits(name):
    f, count = NEAR_MISSES[name]
    assert len(layers(jk.accelerate(f), X)) == count
    np.testing.assert_array_equal(jax.jit(jk.accelerate(f))(X), jax.jit(f)(X), strict=True)


def test_what_is_not_finite_is_rounded_as_it_is_without():
    def f(x, scale):
        return jnp.round(conv(x) * scale).clip(5, 99).astype(jnp.int8)

    scale = np.resize(np.float32([np.nan, np.inf, 1e30, 2**-10]), 24)
    assert layers(jk.accelerate(f), X, scale) == ["int8 scale quantiser"]
    np.testing.assert_array_equal(jax.jit(jk.accelerate(f))(X, scale), jax.jit(f)(X, scale))


def test_under_each_transform():
    def f(x, w, scale):
        hidden = jnp.round(centred(functools.partial(conv, w=w), x) * SCALE).astype(jnp.int8)
        return jnp.tanh(conv(hidden, w) * scale / 64)

    def by_scale(g):
        return jax.grad(lambda *a: g(*a).sum(), 2)

    xs, ws, scales = (np.stack([own, own[::-1]]) for own in (X, W, SCALE))
    transforms = [
        lambda g: jax.vmap(g, (0, None, None))(xs, W, SCALE),
        lambda g: jax.vmap(g, (None, 0, 0))(X, ws, scales),
        lambda g: by_scale(g)(X, W, SCALE),
        lambda g: jax.jvp(functools.partial(g, X, W), (SCALE,), (SCALE,)),
        lambda g: jax.export.export(jax.jit(g))(X, W, SCALE).call(X, W, SCALE),
    ]
    for transform in transforms:
        assert_trees_close(
            *(jax.jit(functools.partial(transform, g))() for g in (jk.accelerate(f), f))
        )
    assert_trees_close(jax.jit(jk.accelerate(by_scale(f)))(X, W, SCALE), by_scale(f)(X, W, SCALE))


def assert_within_a_few_levels(found, expected):
    """A fused multiply-add may move a value across the edge of a level."""
    assert np.linalg.norm(found - expected) < 1e-3 * np.linalg.norm(expected)


@pytest.mark.frameworks
@pytest.mark.parametrize("is_static", [True, False])
@pytest.mark.nnx
def test_qwix(is_static):
    import qwix
    from flax import linen

    class Network(linen.Module):
        @linen.compact
        def __call__(self, x):
            x = linen.relu(linen.Conv(32, (3, 3))(x))
            x = linen.relu(linen.Conv(32, (3, 3), 2, feature_group_count=32)(x))
            return linen.Dense(48)(linen.gelu(linen.Conv(64, (1, 1))(x)))

    names = "conv_general_dilated", "dot_general"
    rule = qwix.QuantizationRule(
        op_names=names, weight_qtype="int8", act_qtype="int8", act_static_scale=is_static
    )
    x, key = np.float32(X) / 50, jax.random.key(0)
    calibrating = qwix.quantize_model(Network(), qwix.QtProvider([rule]))
    trained = calibrating.init(key, x)
    _, found = calibrating.apply(trained, x, mutable="quant_stats")
    model = qwix.quantize_model(Network(), qwix.PtqProvider([rule]))
    like = jax.eval_shape(model.init, key, x)["params"]
    params = {"params": qwix.quantize_params(trained["params"], like, found.get("quant_stats", {}))}
    results = [own.split()[0] for own in layers(jk.accelerate(model.apply), params, x)]
    # Even a static `Dense` layer has a scale for each pixel, which is left to XLA.
    assert results == ["int8" if is_static else "float32"] * 2 + ["float32"] * 2
    assert_within_a_few_levels(
        *(jax.jit(f)(params, x) for f in (jk.accelerate(model.apply), model.apply))
    )


@pytest.mark.frameworks
def test_keras(monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    import keras

    x, dense = np.float32(X[0]) / 50, keras.layers.Dense(64, activation="relu")
    by_head = keras.layers.EinsumDense("abc,cde->abde", (10, 4, 16))
    model = keras.Sequential([keras.Input(x.shape[1:]), dense, by_head])
    model.quantize("int8")
    assert len(layers(jk.accelerate(model), x)) == 2
    assert_within_a_few_levels(
        *(own.predict(x, verbose=0) for own in (jk.accelerate(model), model))
    )
