"""Attention, as `accelerate` finds it."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jkernels as jk
from jkernels._rewrite.explain import entries
from tests.cases import sweep
from tests.plain import assert_trees_close, gradient, loss

pytestmark = pytest.mark.host

_random = np.random.default_rng(0)
Q, K, V, BIAS = (
    _random.standard_normal(shape, np.float32) / 2
    for shape in ((2, 24, 4, 16), (2, 40, 4, 16), (2, 40, 4, 16), (1, 4, 24, 40))
)
MASK = _random.random((2, 1, 24, 40)) < 0.7
MASK[1, 0, 5] = False  # a row with nothing left
ARGS = Q, K, V


def scores_of(q, k):
    return jnp.einsum("nqhd,nkhd->nhqk", q, k)


def attend(q, k, v, before=lambda s: s / 4, softmax=jax.nn.softmax, after=lambda p: p):
    return jnp.einsum("nhqk,nkhd->nqhd", after(softmax(before(scores_of(q, k)))), v)


def by_hand(s, axis=-1):
    powers = jnp.exp(s - s.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def heads_first(q, k, v):
    q, k, v = (a.swapaxes(1, 2) for a in (q, k, v))
    return jax.nn.softmax(q @ k.mT * 0.3) @ v[..., :9]


def keys_first(q, k, v):
    weights = jax.nn.softmax(jnp.einsum("nkhd,nqhd->nkqh", k, q), 1)
    return jnp.einsum("nkhd,nkqh->dhnq", v, weights)


def over_planes(q, k, v):
    q, k, v = (a.reshape(2, 4, -1, 4, 16) for a in (q, k, v))
    weights = jax.nn.softmax(jnp.einsum("nyxhd,nijhd->nhyxij", q, k), (-2, -1))
    return jnp.einsum("nhyxij,nijhd->nyxhd", weights, v)


def one_head(q, k, v):
    return jax.nn.softmax(q @ k.T) @ v


def masked(fill):
    return lambda s: jnp.where(MASK, s, fill)


builtin = jax.nn.dot_product_attention
SPELLINGS = {
    "einsum": attend,
    "by hand": functools.partial(attend, softmax=by_hand),
    "heads first": heads_first,
    "keys first": keys_first,
    "planes": over_planes,
    "vmap": jax.vmap(jax.vmap(one_head, 1, 1)),
    "one head": lambda *a: one_head(*(jnp.tanh(x).reshape(-1, 16) for x in a)),
    "builtin": builtin,
    "causal": functools.partial(builtin, is_causal=True),
    "bias and mask": functools.partial(builtin, bias=BIAS, mask=MASK),
    "window": functools.partial(
        builtin, local_window_size=(3, 2), key_value_seq_lengths=np.int32([9, 40])
    ),
    "grouped queries": lambda q, k, v: builtin(q, k[:, :, :2], v[:, :, :2], BIAS, MASK),
    "one key head": lambda q, k, v: builtin(q, k[:, :, :1], v[:, :, :1]),
    "inverted mask": functools.partial(attend, before=lambda s: jnp.where(MASK[0, 0], -1e9, s)),
    "two biases": functools.partial(
        attend, before=lambda s: BIAS[0] + s + (MASK[:, :, :1] - 1.0) * 9
    ),
    "mask after": functools.partial(attend, before=masked(-1e9), after=masked(0.0)),
}


def titles(f, *args):
    return [entry.title.split(" of ")[0] for entry in entries(f, *args) if entry.backend == "cpu"]


def products_left(f, *args):
    return [entry.title for entry in entries(f, *args) if entry.title.startswith("product")]


def check(f, *args):
    assert titles(jk.accelerate(f), *args).count("attention") == 1
    assert_trees_close(jax.jit(jk.accelerate(f))(*args), jax.jit(f)(*args))
    expected = jax.jit(gradient(f))(*args)
    for step in (gradient(jk.accelerate(f)), jk.accelerate(gradient(f))):
        assert titles(step, *args) == ["attention", "attention backward"]
        assert not products_left(step, *args)
        assert_trees_close(jax.jit(step)(*args), expected)


@pytest.mark.parametrize("name", sweep(SPELLINGS, slice(None, None, 2)))
def test_each_spelling_in_both_passes(name):
    check(SPELLINGS[name], *ARGS)


@pytest.mark.parametrize(
    "shape", [(1, 4, 24, 40), (2, 1, 1, 40), (2, 4, 24, 1), (24, 40), ()], ids=str
)
def test_the_gradient_of_a_bias(shape):
    bias = np.asarray(_random.standard_normal(shape), np.float32)
    check(lambda bias, k, v: attend(Q, k, v, lambda s: s + bias), bias, K, V)


IN_BFLOAT16 = {
    **{name: SPELLINGS[name] for name in ("einsum", "by hand", "causal", "bias and mask")},
    "widened": functools.partial(
        attend, before=lambda s: s.astype(jnp.float32), after=lambda p: p.astype(jnp.bfloat16)
    ),
}


@pytest.mark.parametrize("name", sweep(IN_BFLOAT16, slice(None, None, 3)))
def test_bfloat16_is_as_accurate_as_plain_jax(name):
    f, args = IN_BFLOAT16[name], [jnp.asarray(a, jnp.bfloat16) for a in ARGS]
    exact = functools.partial(attend, before=lambda s: s) if name == "widened" else f

    def wide(g):
        return lambda *a: g(*a).astype(jnp.float32)

    for make in (wide, lambda g: gradient(wide(g))):
        right = jax.tree.leaves(jax.jit(make(exact))(*(a.astype(jnp.float32) for a in args)))
        plain = jax.tree.leaves(jax.jit(make(f))(*args))
        for step in (make(jk.accelerate(f)), jk.accelerate(make(f))):
            assert "attention" in titles(step, *args)
            assert not products_left(step, *args)
            for a, p, r in zip(jax.tree.leaves(jax.jit(step)(*args)), plain, right, strict=True):
                assert a.dtype == p.dtype
                assert np.linalg.norm(a - r) <= 1.05 * np.linalg.norm(p - r)


def test_a_bias_absorbs_the_scores_as_it_does_in_bfloat16():
    q, k, v = (jnp.asarray(a, jnp.bfloat16) for a in ARGS)
    bias = jnp.where(MASK, 0, -1e4).astype(q.dtype)
    f = jk.accelerate(functools.partial(attend, before=lambda s: s + bias))
    assert titles(f, q, k, v) == ["attention"]
    mean = np.float64(v)[1].mean(0)
    np.testing.assert_allclose(np.float64(jax.jit(f)(q, k, v))[1, 5], mean, rtol=2**-7, atol=1e-6)


@jax.custom_jvp
def straight_through(s):
    return by_hand(s)


straight_through.defjvps(lambda tangent, *_: tangent)

NEAR_MISSES = {
    "over the queries": {"softmax": functools.partial(jax.nn.softmax, axis=2)},
    "over the heads": {"softmax": functools.partial(by_hand, axis=1)},
    "over both": {"softmax": functools.partial(by_hand, axis=(2, 3))},
    "unshifted": {"softmax": lambda s: jnp.exp(s) / jnp.exp(s).sum(-1, keepdims=True)},
    "another sum": {
        "softmax": lambda s: (e := jnp.exp(s - s.max(3, keepdims=True))) / e.sum(2, keepdims=True)
    },
    "plus one": {
        "softmax": lambda s: (
            (e := jnp.exp(s - s.max(3, keepdims=True))) / (1 + e.sum(3, keepdims=True))
        )
    },
    "constant sum": {
        "softmax": lambda s: (
            (e := jnp.exp(s - s.max(3, keepdims=True)))
            / jax.lax.stop_gradient(e.sum(3, keepdims=True))
        )
    },
    "custom derivative": {"softmax": straight_through},
    "where": {"softmax": functools.partial(jax.nn.softmax, where=MASK)},
    "capped": {"before": lambda s: 5 * jnp.tanh(s / 5)},
    "reciprocal": {"before": lambda s: 1 / (s + 50)},
    "stopped": {"before": jax.lax.stop_gradient},
    "rounded": {"after": lambda p: p.astype(jnp.bfloat16).astype(p.dtype)},
    "dropout": {"after": lambda p: p * MASK / 0.7},
    "mixed heads": {"after": lambda p: p[:, ::-1]},
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left_alone(name):
    f = functools.partial(attend, **NEAR_MISSES[name])
    for own in (f, gradient(f)):
        assert "attention" not in titles(jk.accelerate(own), *ARGS)
        assert_trees_close(jax.jit(jk.accelerate(own))(*ARGS), jax.jit(own)(*ARGS))


@pytest.mark.parametrize("place", ["before", "after"])
def test_scores_that_are_read_elsewhere_are_left_alone(place):
    def f(q, k, v):
        seen = []
        return attend(q, k, v, **{place: lambda s: seen.append(s) or s}), seen

    assert "attention" not in titles(jk.accelerate(f), *ARGS)


def test_any_order_of_the_axes():
    """With all sizes alike, a mistaken axis would still fit."""
    q, k, v, bias = (_random.standard_normal((8,) * 4, np.float32) / 2 for _ in range(4))
    orders = [*itertools.permutations(range(4))]
    for _ in range(12):
        of_q, of_k, of_v, of_s, of_y = (
            "".join(letters[i] for i in orders[_random.integers(24)])
            for letters in ("nqhd", "nkhd", "nkhe", "nhqk", "nqhe")
        )

        def f(q, k, v, first=f"{of_q},{of_k}->{of_s}", last=f"{of_s},{of_v}->{of_y}"):
            scores = jnp.where(bias[:, :1] > -0.5, jnp.einsum(first, q, k) + bias[:1], -30.0)
            return jnp.einsum(last, jax.nn.softmax(scores, last.index("k")), v)

        assert titles(jk.accelerate(f), q, k, v) == ["attention"]
        assert_trees_close(jax.jit(jk.accelerate(f))(q, k, v), f(q, k, v))


@pytest.mark.parametrize("fill", [-np.inf, -1e9, float(np.finfo(np.float32).min)])
@pytest.mark.parametrize("place", range(3))
def test_masked_rows_and_values_that_are_not_finite_spread_as_they_do_without(fill, place):
    f, args = functools.partial(attend, before=masked(fill)), [a.copy() for a in ARGS]
    args[place][0, 3, 1, 2], args[place][1, 7, 2, 0] = np.nan, np.inf
    for own in (f, gradient(f)):
        found, expected = (jax.tree.leaves(jax.jit(g)(*args)) for g in (jk.accelerate(own), own))
        for a, e in zip(found, expected, strict=True):
            np.testing.assert_array_equal(np.isfinite(a), np.isfinite(e))
            assert_trees_close(*(np.where(np.isfinite(e), side, 0) for side in (a, e)))


def test_a_masked_key_has_no_effect():
    f, k, v = jax.jit(jk.accelerate(SPELLINGS["causal"])), K.copy(), V.copy()
    k[:, 10:], v[:, 10:] = 1e4, -1e30
    np.testing.assert_array_equal(f(Q, k, v)[:, :10], f(*ARGS)[:, :10])


def test_under_each_transform():
    def f(q, bias, mask):
        return builtin(q, K, V, bias, mask)

    def by_bias(g):
        return jax.grad(loss(g), (0, 1))

    qs, biases, masks = (np.stack([a, a[..., ::-1]]) for a in (Q, BIAS, MASK))
    transforms = [
        lambda g: jax.vmap(g, (0, None, None))(qs, BIAS, MASK),
        lambda g: jax.vmap(g, (None, 0, 0))(Q, biases, masks),
        lambda g: jax.vmap(by_bias(g), (0, None, None))(qs, BIAS, MASK),
        lambda g: jax.vmap(by_bias(g), (None, None, 0))(Q, BIAS, masks),
        lambda g: jax.jvp(lambda *a: g(*a, MASK), (Q, BIAS), (qs[1], biases[1])),
        lambda g: jax.vmap(jax.grad(loss(lambda q: by_bias(g)(q, BIAS, MASK)[0])))(qs),
        lambda g: by_bias(jax.checkpoint(g))(Q, BIAS, MASK),
    ]
    for transform in transforms:
        assert_trees_close(
            *(jax.jit(functools.partial(transform, g))() for g in (jk.accelerate(f), f))
        )


def test_training_holds_no_scores():
    x = jax.ShapeDtypeStruct((1, 2048, 2, 16), np.float32)
    for step in (gradient(jk.accelerate(builtin)), jk.accelerate(gradient(builtin))):
        use = jax.jit(step).lower(x, x, x).compile().memory_analysis()
        assert use.temp_size_in_bytes < 8 * 4 * x.size


@pytest.mark.frameworks
@pytest.mark.nnx
def test_the_layers_of_each_library(monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    import equinox
    import keras
    from flax import linen, nnx

    key, args = jax.random.key(0), [a.reshape(2, -1, 64) for a in ARGS]
    of_linen = linen.MultiHeadDotProductAttention(4)
    of_nnx = nnx.MultiHeadAttention(4, 64, decode=False, rngs=nnx.Rngs(0))
    of_equinox = jax.vmap(equinox.nn.MultiheadAttention(4, 64, key=key))
    layers = [
        functools.partial(of_linen.apply, of_linen.init(key, *args), mask=MASK),
        lambda *a: of_nnx(*a, mask=MASK),
        lambda *a: of_equinox(*a, MASK[:, 0]),
    ]
    for dropout in (0, 0.1):
        of_keras = keras.layers.MultiHeadAttention(4, 16, dropout=dropout)
        of_keras(*args)
        layers.append(functools.partial(of_keras, attention_mask=MASK[:, 0]))
    for f in layers:
        assert "attention" in titles(jk.accelerate(f), *args)
        assert "attention backward" in titles(jk.accelerate(gradient(f)), *args)
        for own in (f, gradient(f)):
            assert_trees_close(jax.jit(jk.accelerate(own))(*args), jax.jit(own)(*args))
