"""Layers that read their x from the arrays that it is made of."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jkernels as jk
from jkernels._rewrite.explain import entries
from tests.cases import sweep
from tests.kernels import epilogues
from tests.plain import assert_trees_close, gradient, loss

pytestmark = pytest.mark.host

_random = np.random.default_rng(0)
A, B, W = (
    _random.standard_normal(s, np.float32) for s in [(2, 12, 16, 48), (2, 12, 16, 20), 99999]
)
ARGS = A, B, W


def conv(x, w, taps=3, padding="SAME", outputs=32):
    rank, shape = x.ndim - 2, (*[taps] * (x.ndim - 2), x.shape[-1], outputs)
    w = w[: np.prod(shape)].reshape(shape).astype(x.dtype) / float(np.prod(shape[:-1])) ** 0.5
    numbers = [name.replace("*", "DHW"[:rank]) for name in ("N*C", "*IO", "N*C")]
    return lax.conv_general_dilated(x, w, [1] * rank, padding, dimension_numbers=tuple(numbers))


def join(*parts):
    return jnp.concatenate(parts, -1)


def pad(x, mode="reflect"):
    return jnp.pad(x, [(0, 0), *[(1, 1)] * (x.ndim - 2), (0, 0)], mode)


def stored_norm(x, w):
    mean, scale, bias = w[-3 * x.shape[-1] :].reshape(3, -1)
    return (x - mean) * scale + bias


def normalised(x, axes):
    centred = x - x.mean(axes, keepdims=True)
    return centred * lax.rsqrt(jnp.square(centred).mean(axes, keepdims=True) + 1e-3)


def shuffled(x, order=(0, 1, 3, 2, 4, 5), split=(2, 2, -1)):
    return x.reshape(2, 12, 16, *split).transpose(order).reshape(2, 24, 32, -1)


def dense_block(a, b, w):
    x = join(a, b)
    for _ in range(2):
        x = join(x, conv(jax.nn.relu(stored_norm(x, w)), w, 1))
    return conv(x, w, 1)


def split_block(a, b, w):
    left, right = jnp.split(a, 2, -1)
    return conv(join(left, right, conv(right, w)), w, 1)


def preactivated(a, b, w):
    return a + conv(pad(jax.nn.gelu(stored_norm(a, w)), "wrap"), w, 3, "VALID", 48)


def channels_first(a, b, w):
    def layer(x):
        x = jnp.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], "edge")
        return jnp.tanh(
            lax.conv(x, w[: 64 * x.shape[1] * 9].reshape(64, -1, 3, 3) / 24, (1, 1), "VALID")
        )

    x = layer(jnp.moveaxis(a, -1, 1))
    return layer(layer(jnp.concatenate([x, jnp.moveaxis(b, -1, 1)], 1)))


# Each with what its layers' sources do.
PROGRAMS = {
    "concatenation": (lambda a, b, w: conv(join(a, b, a), w), ["concatenation"]),
    "slice": (lambda a, b, w: conv(a[..., 5:42], w), ["slice"]),
    "slice of both": (lambda a, b, w: conv(join(a, b)[..., 40:], w, 1), ["concatenation slice"]),
    "dense block": (dense_block, ["concatenation bias scale bias relu"] * 2 + ["concatenation"]),
    "split block": (split_block, ["slice", "concatenation"]),
    "Dense": (lambda a, b, w: join(a, b) @ w[: 68 * 64].reshape(68, 64) / 8 + w[:64], None),
    "steps": (lambda a, b, w: conv(jax.nn.silu(a / (2 + jnp.sin(w[:48]))), w), ["divisor silu"]),
    "preactivated": (preactivated, ["resampling bias scale bias gelu"]),
    "reflect": (lambda a, b, w: conv(pad(a), w, 3, "VALID"), ["resampling"]),
    "padded twice": (
        lambda a, b, w: conv(pad(join(a, b), "edge"), w, 5),
        ["concatenation resampling"],
    ),
    "1D": (lambda a, b, w: conv(pad(a.reshape(2, -1, 48), "wrap"), w, 3, "VALID"), ["resampling"]),
    "3D": (lambda a, b, w: conv(pad(b.reshape(2, 3, 4, 16, 20)), w, 3, "VALID"), ["resampling"]),
    "upsampled": (
        lambda a, b, w: conv(
            join(jax.image.resize(jnp.sin(a[:, ::2, ::2]), A.shape, "nearest"), b), w
        ),
        ["concatenation resampling"],
    ),
    "shuffle": (lambda a, b, w: conv(jax.nn.relu(shuffled(join(a, a))), w), ["shuffle relu"]),
    "shuffle by channel": (
        lambda a, b, w: conv(pad(shuffled(join(a, a), (0, 1, 4, 2, 5, 3), (-1, 2, 2))), w),
        None,
    ),
    "batch norm": (
        lambda a, b, w: jnp.tanh(normalised(join(a, b), (0, 1, 2))),
        ["concatenation"] * 2,
    ),
    "instance norm": (lambda a, b, w: normalised(a[..., 8:], (1, 2)) * w[:40], ["slice"] * 2),
    "layer norm": (lambda a, b, w: normalised(join(b, a), -1), ["concatenation"]),
    "channels-first": (channels_first, ["resampling", "concatenation resampling", "resampling"]),
}


def sources(f, *args):
    return [e.fused[0][1:-1] for e in entries(f, *args) if e.fused and e.fused[0][0] == "("]


@pytest.mark.parametrize("name", sweep(PROGRAMS, slice(None, None, 2)))
def test_each_source_in_both_passes(name):
    f, expected = PROGRAMS[name]
    found = sources(jk.accelerate(f), *ARGS)
    assert found == expected if expected else found
    assert_trees_close(jax.jit(jk.accelerate(f))(*ARGS), jax.jit(f)(*ARGS))
    gradients = jax.jit(gradient(f))(*ARGS)
    assert len(sources(gradient(jk.accelerate(f)), *ARGS)) > len(found)
    for step in (gradient(jk.accelerate(f)), jk.accelerate(gradient(f))):
        assert_trees_close(jax.jit(step)(*ARGS), gradients)


def random_move(random, x, w):
    """x may have any rank, and its channels are last."""

    def pick(*choices):
        return choices[random.integers(len(choices))]

    axis, channels = random.integers(1, x.ndim - 1), x.shape[-1]
    cut, row = random.integers(channels // 2 + 1), w[:channels]
    amounts = [(0, 0), *random.integers(0, 4, (x.ndim - 2, 2)).tolist(), (0, 0)]
    shape = [*x.shape[:axis], x.shape[axis] + random.integers(-1, 9), *x.shape[axis + 1 :]]
    mode, method = (
        pick("reflect", "edge", "wrap", "symmetric", "constant"),
        pick("nearest", "linear"),
    )
    moves = [
        lambda: join(x, jnp.sin(x)),
        lambda: join(jnp.cos(x)[..., : cut + 1], x),
        lambda: join(*jnp.split(x, [cut], -1)[::-1]),
        lambda: x[..., cut:],
        lambda: x[:, 1:] if x.shape[1] > 4 else x,
        lambda: jnp.pad(x, amounts, mode),
        lambda: jax.image.resize(x, shape, method),
        lambda: x.repeat(2, axis),
        lambda: jnp.flip(x, axis),
        lambda: x.swapaxes(1, axis),
        lambda: x * row + 1,
        lambda: jax.nn.silu(x - row),
        lambda: x + jnp.tanh(x),
    ]
    return pick(*moves)()


@pytest.mark.parametrize("seed", sweep(range(300), slice(8)))
def test_random_moves_before_random_layers(seed):
    def f(x, w):
        random = np.random.default_rng(seed)
        for _ in range(2):
            for _ in range(random.integers(1, 5)):
                x = random_move(random, x, w)
            taps, kind = random.integers(1, 4), random.integers(5)
            if kind == 0:
                x = normalised(x, [-1, (0, 1), tuple(range(1, x.ndim - 1))][taps - 1])
            elif kind == 1:
                x = x @ w[: x.shape[-1] * 48].reshape(-1, 48) / 8 + w[:48]
            else:
                x = conv(
                    x,
                    w,
                    min(taps, 2) if x.ndim > 4 else taps,
                    ["SAME", "VALID"][kind % 2],
                    8 * kind,
                )
        return x

    shape = [(2, 96, 32), (2, 12, 16, 16), (1, 12, 16, 40), (3, 5, 4, 6, 16)][seed % 4]
    x, w = np.resize(A, shape), np.resize(W, 2**19)

    def both_passes(g):
        return jax.grad(lambda *args: (jnp.sin(y := g(*args)).mean(), y), (0, 1), has_aux=True)

    ours = jk.accelerate(both_passes(f)) if seed % 3 == 0 else both_passes(jk.accelerate(f))
    with jax.enable_x64():
        exact = jax.device_get(jax.jit(both_passes(f))(np.float64(x), np.float64(w)))
    results = jax.device_get([jax.jit(g)(x, w) for g in (ours, both_passes(f))])
    assert_trees_close(jax.jit(jk.accelerate(f))(x, w), results[1][1])
    for found, plain, right in zip(*map(jax.tree.leaves, (*results, exact)), strict=True):
        assert abs(found - right).max() <= max(
            3e-5 * abs(right).max(), 2 * abs(plain - right).max()
        )


def test_a_sharded_batch_a_loop_and_a_tuning():
    def f(a, b, w):
        def step(x, _):
            return jnp.tanh(conv(pad(join(x, b)), w, 3, "VALID", 48)), None

        return lax.scan(step, a, length=2)[0]

    expected, mesh = jax.jit(gradient(f))(*ARGS), jax.sharding.Mesh(jax.devices()[:2], "data")
    a, b = jax.device_put((A, B), jax.NamedSharding(mesh, jax.P("data")))
    step = jax.jit(gradient(jk.accelerate(f))).lower(a, b, W).compile()
    assert "part1=" in step.as_text()
    assert_trees_close(step(a, b, W), expected)
    tuning = jk.autotune(f, *ARGS, progress=False)
    assert len(tuning._entries) == 1
    assert "as tuned" in jk.explain(jk.accelerate(f, tuning=tuning), *ARGS)


def test_constant_weights():
    f = functools.partial(dense_block, w=W)
    assert len(sources(jk.accelerate(f), A, B)) == 3
    for own in (lambda g: g, lambda g: jax.grad(loss(g))):
        assert_trees_close(jax.jit(own(jk.accelerate(f)))(A, B), jax.jit(own(f))(A, B))


NEAR_MISSES = {
    "returned too": lambda a, b, w: conv(x := join(a, b), w) + x[..., :32] * jnp.sin(x).max(),
    "along the rows": lambda a, b, w: conv(jnp.concatenate([a, -a], 1), w),
    "strided": lambda a, b, w: conv(lax.slice_in_dim(a, 0, 48, 2, 3), w),
    "by pixel": lambda a, b, w: conv(a * b[..., :1], w),
    "by column": lambda a, b, w: conv(a * w[:16, None], w),
    "stopped": lambda a, b, w: conv(lax.stop_gradient(join(a, b)), w),
    "shuffled across": lambda a, b, w: conv(shuffled(join(a, a), (0, 1, 4, 2, 3, 5)), w),
    "not shuffled": lambda a, b, w: conv(shuffled(join(a, a), range(6)), w),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left_alone(name):
    f = NEAR_MISSES[name]
    assert not sources(jk.accelerate(f), *ARGS)
    assert_trees_close(*(jax.jit(gradient(g))(*ARGS) for g in (jk.accelerate(f), f)))


def test_the_padding_of_the_layer_stays_zero_after_the_steps():
    def f(a):
        return conv(a * 0 + 1, np.full_like(W, 432**0.5))

    assert sources(jk.accelerate(f), A) == ["scale bias"]
    np.testing.assert_allclose(
        jax.jit(jk.accelerate(f))(A)[0, :2, :2, 0], [[192, 288], [288, 432]], 1e-5
    )


def test_16_bit_steps_are_rounded_before_the_layer():
    def g(a, w):
        return conv((a + w[:48]).astype(a.dtype), jnp.ones_like(w), 1)

    a, w = jnp.ones(A.shape, jnp.bfloat16), np.full_like(W, 0.003)
    assert sources(jk.accelerate(g), a, w) == ["bias"]
    np.testing.assert_array_equal(jax.jit(jk.accelerate(g))(a, w), g(a, 0 * w))


def test_under_each_transform():
    def f(a, b, w):
        return normalised(join(b, preactivated(a, b, w), dense_block(a, b, w)), (1, 2))

    def linear(a, b):
        return conv(pad(join(a, b)), W)

    def by_all(g):
        return jax.grad(lambda *args: jnp.sin(g(*args)).mean(), (0, 1, 2))

    many = [np.stack([own, own[::-1]]) for own in ARGS]
    transforms = [
        (f, lambda g: jax.vmap(by_all(g), (0, None, None))(many[0], B, W)),
        (f, lambda g: jax.vmap(by_all(g), (None, None, 0))(A, B, many[2])),
        (f, lambda g: jax.jvp(g, ARGS, tuple(own[1] for own in many))),
        (f, lambda g: jax.grad(lambda b: loss(lambda *a: by_all(g)(*a)[2])(A, b, W))(B)),
        (f, lambda g: by_all(jax.checkpoint(g))(*ARGS)),
        (linear, lambda g: jax.linear_transpose(g, A, B)(g(A, B))),
    ]
    for own, transform in transforms:
        runs = (jax.jit(functools.partial(transform, g)) for g in (jk.accelerate(own), own))
        assert_trees_close(*(run() for run in runs))


def test_it_can_be_accelerated_again_and_exported():
    f = jk.accelerate(jk.accelerate(preactivated))
    expected = jax.jit(gradient(preactivated))(*ARGS)
    assert_trees_close(jax.jit(jk.accelerate(gradient(f)))(*ARGS), expected)
    assert_trees_close(jax.export.export(jax.jit(gradient(f)))(*ARGS).call(*ARGS), expected)


def test_training_stores_no_concatenation():
    def f(a, b, w):
        return conv(join(a, b), w)

    step = jax.jit(jax.grad(loss(jk.accelerate(f)), 2)).lower(*ARGS).compile()
    assert "[2,12,16,68]" not in step.as_text()


@pytest.mark.parametrize("taps", [1, 3])
def test_an_embedding_joins_the_epilogue(taps):
    def f(a, b, w):
        return jax.nn.relu(conv(a, w, taps, outputs=20) + w[:20] + b[:, :1, :1] + b)

    assert epilogues(jk.accelerate(f), *ARGS) == [("bias", "embedding", "residual", "clamp")]
    assert_trees_close(jax.export.export(jax.jit(jk.accelerate(f)))(*ARGS).call(*ARGS), f(*ARGS))
    many = np.stack([W, W[::-1]])
    for transform in (
        lambda g: g(*ARGS),
        lambda g: jax.vmap(gradient(g), (None, None, 0))(A, B, many),
    ):
        assert_trees_close(
            *(jax.jit(functools.partial(transform, g))() for g in (jk.accelerate(f), f))
        )


@pytest.mark.frameworks
@pytest.mark.parametrize("mode", ["REFLECT", "CIRCULAR"])
@pytest.mark.nnx
def test_the_padding_of_each_library(mode):
    import equinox
    from flax import linen, nnx

    key = jax.random.key(0)
    of_linen = linen.Conv(48, (3, 3), padding=mode)
    of_equinox = jax.vmap(equinox.nn.Conv2d(48, 48, 3, padding=1, padding_mode=mode, key=key))
    layers = [
        (functools.partial(of_linen.apply, of_linen.init(key, A)), A),
        (nnx.Conv(48, 48, (3, 3), padding=mode, rngs=nnx.Rngs(0)), A),
        (of_equinox, np.moveaxis(A, -1, 1)),
    ]
    for layer, x in layers:

        def f(x, layer=layer):
            return layer(jnp.tanh(layer(jnp.tanh(layer(x)))))

        assert sources(jk.accelerate(f), x) == ["resampling"] * 3
        assert_trees_close(*(jax.jit(jax.grad(loss(g)))(x) for g in (jk.accelerate(f), f)))
