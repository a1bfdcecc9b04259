"""What `accelerate` fuses with a convolution, and what it must not."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jkernels as jk
from jkernels._core.activations import CLAMPS
from jkernels._core.epilogue import named_activation
from jkernels._rewrite.explain import entries
from tests.cases import ACTIVATIONS, assert_close
from tests.kernels import backends, epilogues
from tests.plain import BIAS, XS, W, X, assert_trees_close, gradient, plain

pytestmark = pytest.mark.host

conv = plain(None)
SCALE = np.linspace(-2, 2, 16, dtype=np.float32)


def fused(f, *args):
    """The steps of each convolution. Each is on a kernel, and none is left to lax."""
    assert set(backends(jk.accelerate(f), *args)) == {"cpu"}
    return [" ".join(steps) for steps in epilogues(jk.accelerate(f), *args)]


def assert_same_both_ways(f, *args):
    def both_ways(f):
        y, pull_back = jax.vjp(f, *args)
        return y, pull_back(jax.tree.map(lambda y: jnp.cos(np.arange(y.shape[-1])) + 0 * y, y))

    assert_trees_close(*jax.jit(lambda: (both_ways(jk.accelerate(f)), both_ways(f)))())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_bias_and_activation(activation, dtype):
    x, w, bias = (array.astype(jnp.dtype(dtype)) for array in (X, W, BIAS))
    wanted = [f"bias {'clamp' if activation in CLAMPS else activation or ''}".strip()]
    assert fused(plain(activation), x, w, bias) == wanted
    assert (
        fused(jax.vmap(plain(activation), (0, None, None)), XS.astype(x.dtype), w, bias) == wanted
    )
    expected = jk.reference.depthwise_conv(x, w, bias, padding="SAME", activation=activation)
    assert_close(jk.accelerate(plain(activation))(x, w, bias), expected)


@jax.custom_jvp
def straight_through(z):
    return jnp.maximum(z, 0)


straight_through.defjvps(lambda tangent, *_: tangent)

TAILS = {
    "batch_norm": (lambda z, b: jax.nn.relu6((z - b) * (b * SCALE) + b), "bias scale bias clamp"),
    "scalars": (lambda z, b: jax.nn.relu(1 + 2 * z / SCALE), "scale divisor bias clamp"),
    "two_biases": (lambda z, b: z + b - SCALE, "bias bias"),
    "no_bias": (lambda z, b: jax.nn.gelu(z), "gelu"),
    "silu_by_hand": (lambda z, b: jax.nn.sigmoid(z) * z, "silu"),
    "leaky": (lambda z, b: jax.nn.leaky_relu(z, 0.2), "leaky_relu"),
    "leaky_by_hand": (lambda z, b: jnp.where(z >= 0, z, z * 0.3), "leaky_relu"),
    "leaky_with_another_kink": (lambda z, b: jnp.where(z > 0, z, z * 0.3), ""),
    "in_a_jit": (jax.jit(lambda z, b: jnp.tanh(z + b)), "bias tanh"),
    "reshaped": (lambda z, b: jax.nn.relu(z[None].reshape(10, 6, 16) + b), "bias clamp"),
    "maximum": (lambda z, b: jnp.maximum(z, 0), "clamp"),
    "clip": (lambda z, b: jnp.clip(z, 0, 1), "clamp"),
    "clip_twice": (lambda z, b: jnp.maximum(jnp.clip(z, 0, 1), 0), "clamp"),
    "clip_to_a_point": (lambda z, b: jnp.clip(z, 0, 0), "clamp"),
    "clip_after_relu": (lambda z, b: jnp.minimum(jax.nn.relu(z), 1), "clamp"),
    "lax_clamp": (lambda z, b: jax.lax.clamp(0.0, z, 1.0), "clamp"),
    "bound_that_varies": (lambda z, b: jnp.maximum(z, b), ""),
    "residual": (lambda z, b: jax.nn.relu(z + b + X), "bias residual clamp"),
    "residual_reshaped": (lambda z, b: z.reshape(10, 6, 16) + X.reshape(10, 6, 16), "residual"),
    "residual_last": (lambda z, b: jax.nn.relu(z) + X, "clamp"),
    "straight_through": (lambda z, b: straight_through(z + b), "bias"),
    "sum_is_read_too": (lambda z, b: jax.nn.relu(z + b) + z, ""),
    "sum_is_returned": (lambda z, b: (jax.nn.relu(y := z + b), y), "bias"),
    "sigmoid_is_read_too": (lambda z, b: (s := jax.nn.sigmoid(z)) * z + s, ""),
    "subtracted_from": (lambda z, b: b - z, ""),
    "squared": (lambda z, b: z * z, ""),
    "for_each_column": (lambda z, b: z + b[:6, None], ""),
    "other_axis_of_16": (lambda z, b: z.reshape(16, 60) + b[:, None], ""),
    "broadcast_wider": (lambda z, b: z[None] + jnp.stack([b, b]).reshape(2, 1, 1, 1, 16), ""),
    "rounded_between": (lambda z, b: z.astype("int32").astype("float32") + b, ""),
    "batch_statistics": (lambda z, b: jax.nn.relu(z - z.mean((0, 1, 2))), ""),
}


@pytest.mark.parametrize("name", TAILS)
def test_tails(name):
    tail, wanted = TAILS[name]

    def f(x, w, bias):
        return tail(conv(x, w, None), bias)

    assert fused(f, X, W, BIAS) == [wanted]
    # An empty image puts z exactly on the kinks, where look-alikes differ.
    assert_same_both_ways(f, X * np.float32([1, 0]).reshape(2, 1, 1, 1), W, BIAS)


def test_two_convolutions_that_could_each_be_the_other_s_bias():
    def f(x, w, bias):
        return jax.nn.relu(conv(x, w, None) + conv(2 * x, w, bias))

    assert_same_both_ways(f, X[:1, :1, :1], W, BIAS)


@pytest.mark.parametrize("scale", [np.inf, 0, 1e38, np.nan])
@pytest.mark.parametrize("arithmetic", [jnp.multiply, jnp.divide])
def test_an_extreme_scale(arithmetic, scale):
    def f(x, s):
        return jax.nn.relu6(arithmetic(conv(x, 8 * W, None), s) + 1)

    s = np.full(16, scale, np.float32)
    assert fused(f, X, s) == [f"{'divisor' if arithmetic is jnp.divide else 'scale'} bias clamp"]
    np.testing.assert_allclose(jax.jit(jk.accelerate(f))(X, s), jax.jit(f)(X, s), rtol=1e-6)


@pytest.mark.parametrize(
    "layer",
    [
        jax.jit(lambda x, w: conv(x, w, None)),
        functools.partial(jk.depthwise_conv, padding="SAME"),
        functools.partial(jk.depthwise_conv, bias=SCALE, padding="SAME"),
        lambda x, w: jk.causal_conv1d(x[0], w[0], segment_ids=np.eye(5, 6, dtype=int)),
        jax.vmap(lambda x, w: jk.depthwise_conv(x[None], w, padding="SAME")[0], (0, None)),
    ],
    ids=["jit", "ours", "ours_with_a_bias", "packed", "mapped"],
)
def test_a_layer_in_a_jit_or_of_our_own(layer):
    def f(x, w, bias):
        return jax.nn.relu(layer(x, w) + bias)

    biases = 1 + ("bias" in getattr(layer, "keywords", ()))
    assert fused(f, X, W, BIAS) == ["bias " * biases + "clamp"]
    assert_same_both_ways(f, X, W, BIAS)


@pytest.mark.parametrize("activation", ["gelu", "gelu_exact", "leaky_relu", "relu6"])
def test_inside_shard_map(activation):
    specs = {"in_specs": (jax.P("n"), jax.P(), jax.P()), "out_specs": jax.P("n")}
    f = jax.shard_map(
        plain(activation), mesh=jax.make_mesh((2,), ("n",), (jax.sharding.AxisType.Auto,)), **specs
    )
    (steps,) = (e.problem.op.epilogue.steps for e in entries(jk.accelerate(f), X, W, BIAS))
    found, wanted = (dataclasses.astuple(s) for s in (steps[-1], named_activation(activation)))
    assert found == pytest.approx(wanted)


def in_training(formula):
    def f(x, w, bias):
        z = conv(x, w, bias)
        mean = z.mean((0, 1, 2))
        return jnp.tanh(formula(z, mean, jnp.sqrt(jnp.square(z).mean((0, 1, 2)) - mean**2), bias))

    return f


NORMALISATIONS = {
    "as_flax": lambda z, m, s, b: (z - m) * (SCALE / s) + b,
    "as_equinox": lambda z, m, s, b: (z - m) / s * b + b,
    "centred_is_read_too": lambda z, m, s, b: (c := z - m) / s + c,
}


@pytest.mark.parametrize("name", NORMALISATIONS)
def test_normalisation_in_training_keeps_no_centred_copy(name):
    f, args = in_training(NORMALISATIONS[name]), (X, W, BIAS)

    def keeps_one(f):
        """Whether a residual is centred z, or a multiple of it in each channel."""
        kept = jax.jit(lambda: jax.tree.leaves(jax.vjp(f, *args)[1]))()
        return any(a.shape == X.shape and np.abs(np.mean(a, (0, 1, 2))).max() < 1e-4 for a in kept)

    assert keeps_one(f)
    assert keeps_one(jk.accelerate(f)) == (name == "centred_is_read_too")
    assert_same_both_ways(f, *args)
    assert_same_both_ways(jax.grad(lambda *args: f(*args).mean(), 1), *args)


def test_normalisation_in_training_under_vmap_and_explicit_axes():
    f = in_training(NORMALISATIONS["as_flax"])
    assert_same_both_ways(jax.vmap(f, (0, None, None)), XS, W, BIAS)
    expected = gradient(f)(X, W, BIAS)
    with jax.set_mesh(jax.make_mesh((2, 2), ("n", "c"), (jax.sharding.AxisType.Explicit,) * 2)):
        x = jax.device_put(X, jax.P("n"))
        assert_trees_close(jax.jit(gradient(jk.accelerate(f)))(x, W, BIAS), expected)


def test_normalisation_in_float32_between_16_bit_layers():
    def f(x, w):
        return jax.nn.relu6((conv(x, w, None) * SCALE + BIAS).astype(x.dtype))

    x, w = X.astype(jnp.bfloat16), W.astype(jnp.bfloat16)
    assert fused(f, x, w) == ["scale bias clamp"]
    scaled = w.astype(np.float64) * SCALE
    expected = jk.reference.depthwise_conv(x, scaled, BIAS, padding="SAME", activation="relu6")
    assert_close(jk.accelerate(f)(x, w), expected)


def test_channels_first():
    def f(x, w, bias):
        z = jax.lax.conv(x, w, (1, 1), "SAME")
        return jax.nn.silu(z * SCALE[:, None, None] + bias[:, None, None])

    x = np.tile(XS.reshape(8, 16, 6, 5), 3)
    args = x, W.reshape(16, 1, 3, 3) * SCALE[:, None, None], BIAS
    assert fused(f, *args) == ["scale bias silu"]
    assert_same_both_ways(f, *args)
