"""Training through `accelerate`: batch statistics, transforms, and `grad` inside it."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jkernels as jk
from jkernels._rewrite.explain import entries
from tests.cases import sweep
from tests.plain import assert_trees_close
from tests.rewrite.test_networks import conv

pytestmark = pytest.mark.host

_random = np.random.default_rng(0)
X = _random.standard_normal((4, 12, 12, 16), np.float32)
SHAPES = {"w": (3, 3, 16, 16), "taps": (3, 3, 1, 16), "up": (16, 64), "g": 16, "b": 16, "h": 16}
P = {name: _random.standard_normal(shape, np.float32) / 4 for name, shape in SHAPES.items()}
P |= {"g": P["g"] + 1, "down": P["up"].T.copy()}
PIXELS = (0, 1, 2)


def moments(x, mean=lambda x: x.mean(PIXELS)):
    x = x.astype(np.float32)
    return (m := mean(x)), jnp.maximum(0, mean(jnp.square(x)) - jnp.square(m))


def normalised(p, x, mean, variance):
    return ((x - mean) * (lax.rsqrt(variance + 1e-3) * p["g"]) + p["b"]).astype(x.dtype)


def norm(p, x):
    return normalised(p, x, *moments(x))


def max_pool(x):
    return lax.reduce_window(x, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")


def basic(p, x):
    return max_pool(jax.nn.silu(norm(p, conv(x, p["w"])) + x))


def running(p, x):
    z = conv(x, p["taps"])
    mean, variance = moments(z)
    kept = lax.stop_gradient(0.9 * p["h"] + 0.1 * mean + variance)
    return jax.nn.relu6(normalised(p, z, mean, variance)) * kept[::-1, None, None][:12]


def penalised(p, x):
    z = conv(x, p["w"])
    mean, variance = moments(z)
    return normalised(p, z, mean, variance) + (mean * variance).sum()


def scaled_by_its_mean(p, x):
    z = conv(x, p["w"])
    mean, variance = moments(z)
    return normalised(p | {"g": jnp.exp(mean)}, z, mean, variance)


def masked(p, x):
    z = conv(x, p["w"])
    return normalised(p, z, *moments(z, lambda z: z.mean(PIXELS, where=X > -1)))


def projected(p, x):
    other = {"g": p["h"], "b": p["g"]}
    return jax.nn.relu(norm(p, conv(x, p["w"])) + norm(other, conv(x, p["taps"])))


def preactivated(p, x):
    z = conv(x, p["taps"])
    return z + conv(jax.nn.relu(norm(p, z)), p["w"]) + jnp.tanh(norm(p, z * 2))


def twice(p, x):
    z = conv(x, p["taps"])
    return norm(p, z) * jax.nn.gelu(norm({"g": p["h"], "b": p["g"]}, z))


def perceptron(p, x):
    z = conv(x, p["taps"]) + p["h"]
    centred = z - z.mean(-1, keepdims=True)
    z = centred * lax.rsqrt(z.var(-1, keepdims=True) + 1e-3) * p["g"] + p["b"]
    return x + (jax.nn.gelu(z @ p["up"], approximate=False) @ p["down"] + p["h"])


def stopped(p, x):
    z = conv(x, p["w"])
    mean, variance = moments(z)
    return normalised(p, z, mean, lax.stop_gradient(variance))


def straight_through(p, x):
    rectify = jax.custom_jvp(lambda z: jnp.maximum(z, 0))
    rectify.defjvps(lambda t, *_: t)
    return rectify(norm(p, conv(x, p["w"])))


def clipped(p, x):
    return jnp.clip(norm(p, conv(x, p["w"])) * p["h"], -0.2, 0.3)


def loss(f):
    return lambda p, x: jnp.sin(f(p, x).astype(np.float32) + np.arange(16)).sum() / 8


def gradient(f):
    return jax.grad(loss(f), (0, 1))


def calls(f):
    found = entries(f, P, X)
    return collections.Counter(
        (e.title.split(" of ")[0], *e.fused) for e in found if e.backend == "cpu"
    )


def norms(f):
    return sum(count for key, count in calls(f).items() if key[0] == "normalisation backward")


@pytest.mark.parametrize(
    ("f", "outside", "inside"),
    [
        (basic, 1, 1),
        (running, 1, 1),
        (projected, 2, 2),
        (preactivated, 2, 2),
        (perceptron, 1, 1),
        (straight_through, 1, 1),
        (clipped, 1, 1),
        (twice, 2, 2),
        (penalised, 1, 0),
        (scaled_by_its_mean, 1, 0),
        (masked, 0, 0),
        (stopped, 0, 0),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_grad_outside_and_inside(f, outside, inside):
    expected, steps = (
        jax.jit(gradient(f))(P, X),
        (gradient(jk.accelerate(f)), jk.accelerate(gradient(f))),
    )
    for step in steps:
        assert_trees_close(jax.jit(step)(P, X), expected)
    assert [*map(norms, steps)] == [outside, inside]
    if inside == outside > 0:
        assert calls(steps[1]) == calls(steps[0])


def two(array):
    return jnp.stack([array, array / -2])


def along(f):
    return lambda p, x: jax.jvp(f, (p, x), (p, jnp.flip(x)))


def scanned(f):
    return lambda p, x: lax.scan(lambda _, own: (None, f(p, own)), None, two(x))[1]


TRANSFORMS = {
    "jvp": along,
    "vmap_x": lambda f: lambda p, x: jax.vmap(gradient(f), (None, 0))(p, two(x)),
    "vmap_weights": lambda f: gradient(
        lambda p, x: jax.vmap(f, (0, None))(jax.tree.map(two, p), x)
    ),
    "jvp_of_grad": lambda f: along(gradient(f)),
    "grad_of_grad": lambda f: gradient(lambda p, x: gradient(f)(p, x)[1]),
    "grad_of_jvp": lambda f: gradient(lambda p, x: along(f)(p, x)[1] / 8),
    "only_the_scale": lambda f: lambda p, x: jax.grad(lambda g: loss(f)(p | {"g": g}, x))(p["g"]),
    "checkpoint": lambda f: gradient(jax.checkpoint(f)),
    "scan": lambda f: gradient(scanned(f)),
}


@pytest.mark.parametrize("name", sweep(TRANSFORMS, slice(None, None, 2)))
def test_transforms(name):
    transform = TRANSFORMS[name]
    expected = jax.jit(transform(basic))(P, X)
    assert any(key[0] == "normalisation" for key in calls(transform(jk.accelerate(basic))))
    for own in transform(jk.accelerate(basic)), jk.accelerate(transform(basic)):
        assert_trees_close(jax.jit(own)(P, X), expected)


@pytest.mark.sweep
@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("f", [perceptron, penalised])
def test_transforms_of_other_layers(f, name):
    assert_trees_close(*(jax.jit(TRANSFORMS[name](own))(P, X) for own in (jk.accelerate(f), f)))


@pytest.mark.parametrize(
    "kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit], ids=str
)
def test_a_sharded_batch_gathers_nothing(kind):
    mesh = jax.make_mesh((2,), ("n",), (kind,))
    x, expected = jax.device_put(X, jax.NamedSharding(mesh, jax.P("n"))), gradient(projected)(P, X)
    steps = gradient(jk.accelerate(projected)), jk.accelerate(gradient(projected))
    # With Explicit axes, JAX cannot itself find the weight gradient of a `lax` convolution.
    for step in steps[: 1 + (not mesh.explicit_axes)]:
        with jax.set_mesh(mesh):
            compiled = jax.jit(step).lower(P, x).compile()
        assert "all-gather" not in compiled.as_text()
        assert_trees_close(compiled(P, x), expected)


@pytest.mark.parametrize("is_shared", [False, True])
def test_statistics_on_each_device(is_shared):
    def mean(z):
        return lax.pmean(z.mean(PIXELS), "n") if is_shared else z.mean(PIXELS)

    mesh = jax.make_mesh((2,), ("n",), (jax.sharding.AxisType.Auto,))

    on_each = functools.partial(jax.shard_map, mesh=mesh, in_specs=(jax.P(), jax.P("n")))

    def f(p, x):
        z = conv(x, p["w"])
        return jax.nn.relu(normalised(p, z, *moments(z, mean)))

    whole = on_each(f, out_specs=jax.P("n"))
    expected, inside = (
        jax.jit(gradient(whole))(P, X),
        on_each(gradient(f), out_specs=(jax.P(), jax.P("n"))),
    )
    for step in gradient(jk.accelerate(whole)), jk.accelerate(inside):
        assert norms(step) == (not is_shared)
        assert_trees_close(jax.jit(step)(P, X), expected)


@pytest.mark.parametrize("axes", [PIXELS, (-1,), (1, 2)], ids=str)
def test_a_mean_of_1000_with_a_deviation_of_1(axes):
    def f(x):
        z = conv(x, np.ones((1, 1, 1, 16), x.dtype))
        mean = z.mean(axes, keepdims=True)
        variance = jnp.maximum(0, jnp.square(z).mean(axes, keepdims=True) - jnp.square(mean))
        return (z - mean) * lax.rsqrt(variance + 1e-5)

    def both(f, x):
        y, pull_back = jax.vjp(f, x)
        return y, *pull_back(jnp.flip(X).astype(x.dtype))

    x = X + np.float32(1000)
    with jax.enable_x64():
        expected = jax.device_get(both(f, np.float64(x)))
    # A float32 mean of 1,000 is itself rounded by up to 3e-5. The user's formula errs by 0.1.
    for found, own in zip(both(jax.jit(jk.accelerate(f)), x), expected, strict=True):
        np.testing.assert_allclose(found, own, rtol=0, atol=5e-4)


def test_running_statistics_do_not_cancel():
    def f(x):
        z = conv(x, np.ones((1, 1, 1, 16), x.dtype))
        return normalised(P, z, *(own := moments(z))), own

    x = X + np.float32(1000)
    _, (mean, variance) = jax.jit(jk.accelerate(f))(x)
    np.testing.assert_allclose(mean, np.float64(x).mean(PIXELS), rtol=2e-7)
    np.testing.assert_allclose(variance, np.float64(x).var(PIXELS), rtol=5e-5)


@pytest.mark.optimised
def test_a_cotangent_that_is_the_input_itself():
    def f(z):
        centred = z - z.mean(1, keepdims=True)
        y = jax.nn.silu(centred * lax.rsqrt(z.var(1, keepdims=True) + 1e-3) * P["g"])
        return y

    def step(f, z):
        return jax.vjp(f, z)[1](z)

    fast, z = functools.partial(step, jk.accelerate(f)), X.reshape(1, -1, 16)
    assert "normalisation backward" in jk.explain(fast, z)
    assert_trees_close(jax.jit(fast, donate_argnums=0)(jnp.array(z)), step(f, z))


def test_16_bit_storage():
    def f(p, x):
        return jax.nn.silu(norm(p, conv(x, p["w"].astype(x.dtype))))

    x = X.astype(jnp.bfloat16)
    exact = jax.tree.leaves(gradient(f)(P, np.float32(x)))

    def error(step):
        found = jax.tree.leaves(jax.jit(step)(P, x))
        return np.linalg.norm(
            np.concatenate([np.float32(a) - b for a, b in zip(found, exact, strict=True)], None)
        )

    for step in gradient(jk.accelerate(f)), jk.accelerate(gradient(f)):
        assert [e.backend for e in entries(step, P, x)] == ["cpu"] * 5
        assert error(step) < 1.1 * error(gradient(f))


def test_the_gradient_of_narrowed_weights_is_narrowed_too():
    def f(w):
        return conv(jnp.sign(X).astype(jnp.bfloat16), w.astype(jnp.bfloat16)).astype(w.dtype).sum()

    for step in jax.grad(jk.accelerate(f)), jk.accelerate(jax.grad(f)):
        assert {e.problem.op.weight_dtype for e in entries(step, P["w"])} == {jnp.dtype("bfloat16")}
        np.testing.assert_array_equal(jax.jit(step)(P["w"]), jax.grad(f)(P["w"]))


@pytest.mark.optimised
def test_a_normalisation_keeps_only_its_input():
    def f(p, x):
        for _ in range(6):
            x = jax.nn.silu(norm(p, conv(x, p["taps"])))
        return x

    for step in gradient(jk.accelerate(f)), jk.accelerate(gradient(f)):
        assert (
            jax.jit(step).lower(P, X).compile().memory_analysis().temp_size_in_bytes < 13 * X.nbytes
        )
