"""Normalisations and pooling, in the ways that they are written, and their look-alikes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jkernels as jk
from jkernels._rewrite.explain import entries
from tests.cases import assert_close, sweep
from tests.plain import assert_trees_close, gradient
from tests.rewrite.test_programs import conv

pytestmark = pytest.mark.host

_random = np.random.default_rng(0)
X, G, B = (1 + _random.standard_normal(s, np.float32) for s in ((2, 16, 16, 16), 16, 16))
W = np.eye(16, dtype=np.float32)[None, None]


def taken(f, *args):
    """The normalisations and poolings, each with what is fused."""
    found = [e for e in entries(jk.accelerate(f), *args) if e.problem.op.name != "convolution"]
    assert all(e.backend == "cpu" for e in found)
    found = [e for e in found if e.problem.op.name != "moments"]
    return [" ".join([e.candidate.configuration.kernel.name, *e.fused]) for e in found]


def mean(x, axes=-1):
    return x.mean(axes, keepdims=True)


def as_flax(x, g, b, axes=-1, epsilon=1e-3):
    variance = jnp.maximum(0, mean(jnp.square(x), axes) - jnp.square(m := mean(x, axes)))
    return (x - m) * (lax.rsqrt(variance + epsilon) * g) + b


def as_keras(x, g, b):
    factor = lax.rsqrt(x.var(-1, keepdims=True) + 1e-3) * g
    return x * factor + (-mean(x) * factor + b)


def by_hand(x, g, b):
    centred = x - mean(x)
    return g * centred / jnp.sqrt(mean(centred**2) + 1e-3) + b


def grouped(x, g, b, shape=(2, 256, 4, 4), axes=(1, 3)):
    return as_flax(x.reshape(shape), 1, 0, axes).reshape(x.shape) * g + b


def repeated(x, g, b):
    own = x.reshape(2, 16, 16, 8, 2)
    m, v = (jnp.repeat(s((1, 2, 4)), 2, -1)[:, None, None] for s in (own.mean, own.var))
    return (x - m) * (lax.rsqrt(v + 1e-3) * g) + b


def in_two_stages(x, g, b):
    centred = x - x.mean((1, 2)).mean(0)
    return centred / jnp.sqrt((centred * centred).mean((1, 2)).mean(0) + 1e-3) * g + b


def statistics(x):
    return mean(x), lax.rsqrt(x.var(-1, keepdims=True) + 1e-3)


def window(taps, stride, padding="SAME", start=-np.inf, reduce=lax.max, **more):
    sizes = {"window_dimensions": (1, *taps, 1), "window_strides": (1, stride, stride, 1)}
    return lambda x, g, b: lax.reduce_window(x, start, reduce, **sizes, padding=padding, **more)


SPELLINGS = {
    "flax": (lambda *a: jax.nn.gelu(as_flax(*a)), ["norm scale bias gelu"]),
    "keras": (as_keras, ["norm scale bias"]),
    "by_hand": (by_hand, ["norm scale bias"]),
    "standardize": (lambda x, g, b: jax.nn.standardize(x) + x, ["norm residual"]),
    "mapped": (jax.vmap(jax.vmap(by_hand, (0, None, None)), (0, None, None)), ["norm scale bias"]),
    "instance": (functools.partial(as_flax, axes=(1, 2)), ["norm scale bias"]),
    "one_group": (functools.partial(as_flax, axes=(1, 2, 3)), ["norm scale bias"]),
    "groups": (lambda *a: jax.nn.silu(grouped(*a)), ["norm scale bias silu"]),
    "repeated": (repeated, ["norm scale bias"]),
    "interleaved_groups": (functools.partial(grouped, axes=(1, 2)), ["norm"]),
    "batch": (functools.partial(as_flax, axes=(0, 1, 2)), ["norm scale bias"]),
    "channels_first": (lambda x, g, b: as_flax(x, g[:, None, None], 0, (0, 2, 3)), ["norm scale"]),
    "rms": (lambda x, g, b: x * lax.rsqrt(mean(x * x) + 1e-3) * g, ["norm scale"]),
    "centred_rms": (lambda x, g, b: (x - mean(x)) * lax.rsqrt(mean(x**2) + 1e-3), []),
    "in_two_stages": (in_two_stages, ["norm scale bias"]),
    "unbiased": (lambda x, g, b: (x - mean(x)) / jnp.sqrt(x.var(-1, ddof=1)[..., None] + 1), []),
    "epsilon_outside": (lambda x, g, b: (x - mean(x)) / (x.std(-1, keepdims=True) + 0.1), []),
    "not_centred": (lambda x, g, b: x * statistics(x)[1], []),
    "other_mean": (lambda x, g, b: (x - mean(x, 2)) * statistics(x)[1], []),
    "misplaced": (lambda x, g, b: (x - x.mean(-1)[:, :, None]) * statistics(x)[1], []),
    "misplaced_square": (
        lambda x, g, b: (x - mean(x)) * lax.rsqrt((x * x).mean(-1)[:, None] - mean(x) ** 2 + 9),
        [],
    ),
    "scale_by_column": (lambda x, g, b: as_flax(x, g[:, None], b), []),
    "stopped": (lambda x, g, b: (x - lax.stop_gradient(mean(x))) * statistics(x)[1], []),
    "read_elsewhere": (lambda x, g, b: (x - (s := statistics(x))[0]) * s[1] * s[0], []),
    "max_pool": (window((3, 3), 2), ["max_pool"]),
    "sum_pool": (window((2, 3), 1, "VALID", 0.0, lax.add), ["sum_pool"]),
    "min_pool": (window((2, 2), 2, "VALID", np.inf, lax.min), []),
    "over_channels": (lambda x, g, b: lax.reduce_window(x, 0.0, lax.add, (1, 1, 1, 3)), []),
}


@pytest.mark.parametrize("name", sweep(SPELLINGS, slice(None, None, 2)))
def test_spellings(name):
    own, wanted = SPELLINGS[name]

    def f(x, g, b):
        return own(conv(x, W), g, b)

    assert taken(f, X, G, B) == wanted
    both = jax.jit(lambda f, *args: (f(*args), gradient(f)(*args)), static_argnums=0)
    expected = both(f, X, G, B)
    assert_trees_close(both(jk.accelerate(f), X, G, B), expected)
    assert_trees_close(jax.jit(jk.accelerate(gradient(f)))(X, G, B), expected[1])


@pytest.mark.parametrize("rounds", [True, False])
def test_16_bit_storage(rounds):
    def f(x):
        y = as_flax(conv(x, W.astype(x.dtype)).astype(np.float32), G, B)
        return y.astype(x.dtype) if rounds else y

    x = X.astype(jnp.bfloat16)
    wide = np.float64(x)
    expected = (wide - mean(wide)) / np.sqrt(wide.var(-1, keepdims=True) + 1e-3) * G + B
    found = jax.jit(jk.accelerate(f))(x)
    assert taken(f, x) == ["norm scale bias"]
    assert found.dtype == (x.dtype if rounds else np.float32)
    assert_close(found, expected)


@pytest.mark.optimised
def test_it_needs_no_more_memory_than_xla():
    def f(x):
        return conv(jax.nn.gelu(grouped(conv(x, W), G, B)), W[..., :8])

    use = jax.jit(jk.accelerate(f)).lower(X).compile().memory_analysis()
    assert use.temp_size_in_bytes < 1.5 * X.nbytes


def test_a_scale_that_a_layer_computes():
    def f(x, w):
        g = jk.pointwise_conv(x[:1, :1, :1], w)
        return as_flax(x, g, B)

    assert taken(f, X, W) == ["norm scale bias"]
    assert_trees_close(jax.jit(jk.accelerate(f))(X, W), f(X, W))


@pytest.mark.frameworks
@pytest.mark.nnx
def test_the_layers_of_each_library(monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    import equinox
    import keras
    from flax import linen, nnx

    def of_linen(module):
        return functools.partial(module.apply, module.init(jax.random.key(0), X))

    def built(layer):
        layer.build(X.shape)
        return layer

    def of_equinox(module):
        return lambda x: jax.vmap(module)(x.transpose(0, 3, 1, 2))

    def in_training(module):
        variables = module.init(jax.random.key(0), X)
        return lambda x: module.apply(variables, x, mutable=["batch_stats"])

    parts = nnx.split(nnx.BatchNorm(16, rngs=nnx.Rngs(0)))

    def nnx_batch_norm(x):
        module = nnx.merge(*parts, copy=True)
        return module(x), module.mean[...], module.var[...]

    def keras_batch_norm(x, layer=built(keras.layers.BatchNormalization())):  # noqa: B008
        variables = layer.trainable_variables, layer.non_trainable_variables
        return layer.stateless_call(*jax.tree.map(np.array, variables), x, training=True)

    stateful = equinox.nn.make_with_state(equinox.nn.BatchNorm)(16, "n", mode="batch")

    def equinox_batch_norm(x):
        module, state = stateful[0], jax.tree.map(jnp.array, stateful[1])
        each = jax.vmap(module, (0, None), (0, None), axis_name="n")
        y, state = each(x.transpose(0, 3, 1, 2), state)
        return y, state.get(module.batch_state_index)

    def by_pixel(module):
        return jax.vmap(jax.vmap(jax.vmap(module)))

    layers = {
        "norm scale bias": [
            *map(of_linen, (linen.LayerNorm(), linen.GroupNorm(4), linen.InstanceNorm())),
            nnx.LayerNorm(16, rngs=nnx.Rngs(0)),
            nnx.GroupNorm(16, 2, use_fast_variance=False, rngs=nnx.Rngs(0)),
            *map(by_pixel, (equinox.nn.LayerNorm(16), equinox.nn.RMSNorm(16))),
            of_equinox(equinox.nn.GroupNorm(4, 16)),
            *map(built, (keras.layers.LayerNormalization(), keras.layers.GroupNormalization(4))),
            in_training(linen.BatchNorm(use_running_average=False)),
            *(nnx_batch_norm, keras_batch_norm, equinox_batch_norm),
        ],
        "norm scale": [
            of_linen(linen.RMSNorm()),
            nnx.RMSNorm(16, rngs=nnx.Rngs(0)),
            built(keras.layers.RMSNormalization()),
        ],
        "max_pool": [
            functools.partial(linen.max_pool, window_shape=(2, 2)),
            keras.layers.MaxPooling2D(),
        ],
    }
    for wanted, layer in ((wanted, layer) for wanted, own in layers.items() for layer in own):

        def f(x, layer=layer):
            return layer(conv(x, W))

        def loss(x):
            y, *rest = jax.tree.leaves(f(x))
            return jnp.sin(y + np.arange(16)).sum(), (y, rest)

        step = jax.grad(loss, has_aux=True)
        assert taken(f, X) == [wanted], layer
        assert taken(step, X) == [wanted, wanted], layer
        assert_trees_close(jax.jit(jk.accelerate(step))(X), jax.jit(step)(X))
