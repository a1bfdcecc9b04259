"""Channels-first networks run channels-last, and are transposed only at their ends."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jkernels as jk
from jkernels._core import choice
from jkernels._core.tuning import Entry
from jkernels._rewrite import explain, moves
from jkernels._rewrite.explain import entries
from jkernels._rewrite.fusing import layout
from jkernels._tune import passes
from tests.cases import sweep
from tests.plain import assert_trees_close

pytestmark = pytest.mark.host

_random = np.random.default_rng(0)
X = _random.standard_normal((2, 16, 14, 12), np.float32)
SHAPES = {"w": (16, 16, 3, 3), "up": (64, 16, 1, 1), "taps": (64, 1, 3, 3), "down": (16, 64, 1, 1)}
P = {name: _random.standard_normal(shape, np.float32) / 8 for name, shape in SHAPES.items()}
P |= {"row": _random.uniform(0.5, 1.5, (16, 1, 1)).astype(np.float32)}


def conv(x, w):
    groups = x.shape[1] // w.shape[1]
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", feature_group_count=groups)


def normalised(x, axes):
    centred = x - x.mean(axes, keepdims=True)
    return centred * lax.rsqrt(jnp.square(centred).mean(axes, keepdims=True) + 1e-3)


def pooled(x, start, reduce):
    return lax.reduce_window(x, start, reduce, (1, 1, 3, 2), (1, 1, 2, 2), "SAME")


def padded(x, mode):
    return jnp.pad(x, [(0, 0), (0, 0), (1, 2), (2, 0)], mode)


def gradient(f):
    return jax.grad(lambda *args: jnp.sin(f(*args)).mean() * 64, (0, 1))


def transpositions(f, *args):
    """Of arrays as large as a quarter of x, each as often as it runs. Weights have no batch."""
    sites = [site for site in explain.sites_of(f, args, {}) if site.node.name == "transpose"]
    large = (s for s in sites if not moves.is_reshape(s.node) and len(X) in s.node.inputs[0].shape)
    return sum(site.count for site in large if site.node.inputs[0].aval.size >= X.size // 4)


def is_all_last(f, *args):
    found = entries(f, *args)
    return all(e.backend == "cpu" and not e.problem.op.channels_last() for e in found)


@pytest.fixture
def always(monkeypatch):
    """The layers are small, so that the tests are quick, and then the costs are close."""
    monkeypatch.setattr(layout, "_gain", lambda graph, region: 1)


@jax.custom_jvp
def by_column(z):
    """Its value is elementwise, and its derivative is not."""
    return jnp.tanh(z)


by_column.defjvps(lambda tangent, *_: tangent * jnp.arange(tangent.shape[-1]))

STEPS = {
    "batch_norm": lambda p, z: jax.nn.relu(normalised(z, (0, 2, 3)) * p["row"] + p["row"]),
    "instance_norm": lambda p, z: normalised(z, (2, 3)),
    "layer_norm": lambda p, z: normalised(z, 1) * p["row"],
    "group_norm": lambda p, z: normalised(z.reshape(2, 4, -1), 2).reshape(z.shape) * p["row"],
    "max_pool": lambda p, z: pooled(z, -np.inf, lax.max),
    "average_pool": lambda p, z: pooled(z, 0.0, lax.add) / 6,
    "branches": lambda p, z: jax.nn.relu(jnp.concatenate([z[:, 5:], jnp.split(z, [5], 1)[0]], 1)),
    "gate": lambda p, z: z * jax.nn.sigmoid(z.mean((2, 3), keepdims=True)),
    "softplus": lambda p, z: jax.nn.softplus(z - z.max(1, keepdims=True)),
    "reflect": lambda p, z: padded(z, "reflect"),
    "edge": lambda p, z: padded(z, "edge")[:, :, ::-1, 1::2],
    "repeat": lambda p, z: jnp.tile(jnp.repeat(z, 2, 2), (1, 1, 1, 2)),
    "nearest": lambda p, z: jax.image.resize(z, (2, 16, 21, 24), "nearest"),
    "linear": lambda p, z: jnp.moveaxis(
        jnp.tanh(jnp.moveaxis(z, 1, -1) @ jnp.tile(p["w"], (8, 1, 1, 1))[..., 0, 0].T), -1, 1
    )[:, ::8],
    "transposed": lambda p, z: lax.conv_transpose(
        z, p["w"], (2, 2), "SAME", dimension_numbers=("NCHW", "OIHW", "NCHW")
    ),
}
BARRIERS = {
    "by_column": lambda p, z: by_column(z),
    "shuffled": lambda p, z: z.reshape(2, 4, 4, 14, 12).swapaxes(1, 2).reshape(z.shape),
    "sorted": lambda p, z: jnp.sort(z, 2),
    "other_axis": lambda p, z: z + z[:, :14].swapaxes(1, 2).mean(1, keepdims=True),
}


@pytest.mark.parametrize("name", sweep(STEPS | BARRIERS, slice(None, None, 2)))
def test_steps_between_two_layers(name, always):
    def f(p, x):
        return conv((STEPS | BARRIERS)[name](p, conv(x, p["w"]) * p["row"]), p["w"])

    fast = jk.accelerate(f)
    if name in STEPS:
        assert is_all_last(fast, P, X)
        assert transpositions(fast, P, X) == 2
    found = jax.jit(lambda *a: (fast(*a), gradient(fast)(*a), jk.accelerate(gradient(f))(*a)))(P, X)
    y, gradients = jax.jit(lambda *a: (f(*a), gradient(f)(*a)))(P, X)
    assert_trees_close(found, (y, gradients, gradients))


def inverted(p, x):
    y = jax.nn.silu(conv(jax.nn.silu(conv(x, p["up"])), p["taps"]))
    return x + conv(y, p["down"]) * p["row"]


def network(p, x):
    y = jax.nn.relu(normalised(conv(x, p["w"]), (0, 2, 3)) * p["row"])
    return inverted(p, jnp.tanh(conv(y, p["w"])))


def of_one_image(p, x):
    """As Equinox writes its layers."""
    for name in ("w", "up", "taps", "down"):
        x = jax.nn.silu(conv(x[None], p[name]) + p[name][:, :1, :1, 0])[0]
    return x


@pytest.mark.parametrize("f", [network, jax.vmap(of_one_image, (None, 0))], ids=["batch", "vmap"])
def test_by_default_a_network_is_transposed_once_each_way_in_each_pass(f):
    x = np.tile(X, (1, 1, 3, 3))
    assert "block" in jk.explain(jk.accelerate(f), P, x)
    assert transpositions(jk.accelerate(f), P, x) == 2
    for step in gradient(jk.accelerate(f)), jk.accelerate(gradient(f)):
        assert is_all_last(step, P, x)
        assert transpositions(step, P, x) <= 4
        assert_trees_close(jax.jit(step)(P, x), jax.jit(gradient(f))(P, x))


def test_weights_are_read_as_they_lie_or_are_prepared(always):
    fast = jk.accelerate(network)
    layers = [e.problem.op for e in entries(fast, P, X) if e.problem.op.name == "convolution"]
    assert [op.weights_first for op in layers] == [True] * 5
    assert "KiB of prepared" in jk.explain(lambda x: fast(P, x), X)
    assert_trees_close(jax.jit(lambda x: fast(P, x))(X), jax.jit(network)(P, X))


@pytest.mark.parametrize(
    ("x", "w"),
    [
        ((8, 96, 56, 56), (96, 1, 3, 3)),
        ((4, 193, 4, 5), (104, 193, 3, 3)),
        ((4, 2, 128, 128), (2, 2, 3, 3)),
    ],
    ids=["lone", "lone_and_small", "few_channels"],
)
def test_what_is_faster_as_it_is_stays(x, w):
    def f(x, w):
        return conv(x, w) if len(w) > 2 else conv(jnp.tanh(conv(x, w)), w)

    types = [jax.ShapeDtypeStruct(shape, "float32") for shape in (x, w)]
    assert all(entry.problem.op.channels_first for entry in entries(jk.accelerate(f), *types))


def test_a_scan_carries_its_state_channels_last(always):
    def f(p, x):
        def step(carry, rate):
            count, x = carry
            return (
                count + 1,
                x + rate * jnp.tanh(inverted(p, padded(x, "wrap"))[..., 3:, 2:]),
            ), rate

        return lax.scan(step, (0, conv(x, p["w"])), jnp.linspace(0.1, 0.5, 5))[0][1]

    fast = jk.accelerate(f)
    assert is_all_last(fast, P, X)
    assert transpositions(fast, P, X) == 2
    expected = jax.jit(gradient(f))(P, X)
    for step in gradient(fast), jk.accelerate(gradient(f)):
        assert transpositions(step, P, X) <= 4
        assert_trees_close(jax.jit(step)(P, X), expected)


def two(array):
    return jnp.stack([array, array / -2])


TRANSFORMS = {
    "vmap_weights": lambda f: gradient(
        lambda p, x: jax.vmap(f, (0, None))(jax.tree.map(two, p), x)
    ),
    "export": lambda f: lambda *args: jax.export.export(jax.jit(gradient(f)))(*args).call(*args),
    "jvp_of_grad": lambda f: lambda *args: jax.jvp(gradient(f), args, args),
    "per_example": lambda f: lambda p, x: jax.vmap(gradient(f), (None, 0))(p, two(x)),
}


@pytest.mark.parametrize("name", sweep(TRANSFORMS, slice(None, None, 2)))
def test_transforms_of_a_moved_network(name, always):
    def f(p, x):
        return lax.scan(lambda _, x: (None, inverted(p, conv(x, p["w"]))), None, two(x))[1].sum(0)

    assert any(entry.problem.op.x_first for entry in entries(jk.accelerate(f), P, X))
    assert_trees_close(*(jax.jit(TRANSFORMS[name](own))(P, X) for own in (jk.accelerate(f), f)))


@pytest.mark.parametrize("seed", sweep(range(100), slice(3)))
def test_seeded_chains_of_steps(seed, always):
    """None compares computed values, which XLA may find twice and round in two ways."""
    steps = [STEPS[name] for name in ("batch_norm", "layer_norm", "group_norm", "branches", "gate")]
    steps += [BARRIERS[name] for name in BARRIERS if name != "sorted"]
    steps += [STEPS["linear"], inverted, inverted]
    chosen = np.random.default_rng(seed).choice(len(steps), 4)

    def f(p, x):
        earlier = z = conv(x, p["w"])
        for index in chosen:
            z = (jax.jit if index % 2 else lambda f: f)(steps[index])(p, z)
        return conv(z, p["w"]) * earlier

    step = jk.accelerate(gradient(f)) if seed % 2 else gradient(jk.accelerate(f))
    assert_trees_close(jax.jit(step)(P, X), jax.jit(gradient(f))(P, X))


def test_a_tuning_of_channels_first_layers_keeps_its_choices(monkeypatch):
    monkeypatch.setattr(layout, "NEIGHBOUR_GAIN", 1e3)

    def f(p, x):
        return conv(jnp.tanh(conv(x, p["w"])), p["w"])

    ((problem, _),) = passes(conv, X, P["w"])
    problem = problem.replace(op=problem.op.replace(channels_first=True, weights_first=False))
    chosen = next(c for c in choice.tunable(problem) if c.configuration.kernel.name == "fir")
    entry = Entry(choice.device_name(problem), *choice.signature(problem), "", 0, str(chosen), 0)
    assert is_all_last(jk.accelerate(f), P, X)
    *_, last = entries(jk.accelerate(f, tuning=jk.Tuning([entry])), P, X)
    assert last.problem.op.channels_first and str(last.candidate) == str(chosen)


@pytest.mark.parametrize("how", ["auto", "shard_map"])
def test_a_sharded_batch_is_moved_and_gathers_nothing(how, always):
    mesh, f = jax.make_mesh((2,), ("n",), (jax.sharding.AxisType.Auto,)), inverted
    if how == "shard_map":
        f = jax.shard_map(f, mesh=mesh, in_specs=(jax.P(), jax.P("n")), out_specs=jax.P("n"))
    x, step = jax.device_put(X, jax.NamedSharding(mesh, jax.P("n"))), gradient(jk.accelerate(f))
    compiled = jax.jit(step).lower(P, x).compile()
    assert is_all_last(step, P, x)
    assert "all-gather" not in compiled.as_text()
    assert_trees_close(compiled(P, x), jax.jit(gradient(inverted))(P, X))
