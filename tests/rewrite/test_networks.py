"""Prepared weights, `Dense` layers and blocks, as `accelerate` finds them."""

import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jkernels as jk
from jkernels._backends.cpu import library
from jkernels._rewrite.explain import entries
from tests.plain import assert_trees_close, loss

pytestmark = pytest.mark.host

_random = np.random.default_rng(0)
X = _random.standard_normal((2, 14, 14, 16), np.float32)
SHAPES = {"up": (1, 1, 16, 96), "taps": (3, 3, 1, 96), "down": (1, 1, 96, 16), "row": (96,)}
P = {name: _random.standard_normal(shape, np.float32) / 4 for name, shape in SHAPES.items()}


def conv(x, w, stride=1, padding="SAME"):
    options = {"dimension_numbers": ("NHWC", "HWIO", "NHWC")}
    groups = x.shape[-1] // w.shape[2]
    return lax.conv_general_dilated(
        x, w, (stride,) * 2, padding, feature_group_count=groups, **options
    )


def expand(p, x):
    return jax.nn.silu(conv(x, p["up"]) * p["row"] + p["row"])


def filtered(p, x):
    return jax.nn.silu(conv(expand(p, x), p["taps"]) + p["row"])


def inverted(p, x):
    return x + conv(filtered(p, x), p["down"])


def padded_as_in_keras(p, x):
    y = jnp.pad(expand(p, x), ((0, 0), (0, 1), (0, 1), (0, 0)))
    return conv(jnp.tanh(conv(y, p["taps"], 2, "VALID")), p["down"])


def padded_with_ones(p, x):
    y = jnp.pad(expand(p, x), ((0, 0), (0, 1), (0, 1), (0, 0)), constant_values=1)
    return conv(y, p["taps"], 2, "VALID")


def excited(p, x):
    y = filtered(p, x)
    return x + conv(y * jax.nn.sigmoid(y.mean((1, 2), keepdims=True) * 4), p["down"])


def hidden_is_read_too(p, x):
    y = expand(p, x)
    return conv(conv(y, p["taps"]), p["down"]) + y[..., :16]


def perceptron(p, x):
    y = jax.nn.gelu(x.reshape(-1, 16) @ p["up"][0, 0] + p["row"])
    return x + (y @ p["down"][0, 0]).reshape(x.shape)


def of_our_own(p, x):
    y = jk.depthwise_conv(jk.pointwise_conv(x, p["up"], p["row"]), p["taps"], activation="gelu")
    return jk.pointwise_conv(y, p["down"])


def kernels(f, *args):
    return [e.candidate.configuration.kernel.name for e in entries(f, *args)]


def calls(f, *args):
    return jax.jit(f).lower(*args).compile().as_text().count('custom_call_target="jkernels')


@pytest.mark.parametrize(
    ("f", "wanted", "count"),
    [
        (inverted, ["block"] * 3, 1),
        (padded_as_in_keras, ["block"] * 3, 1),
        (padded_with_ones, ["layer"] * 2, 2),
        (excited, ["block"] * 3, 2),
        (hidden_is_read_too, ["layer", "block", "block"], 2),
        (perceptron, ["block"] * 2, 1),
        (of_our_own, ["block"] * 3, 1),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_blocks(f, wanted, count):
    fast, expected = jk.accelerate(f), jax.jit(f)(P, X)
    assert [name if name == "block" else "layer" for name in kernels(fast, P, X)] == wanted
    assert calls(fast, P, X) == count
    assert_trees_close(jax.jit(fast)(P, X), expected)
    assert_trees_close(jax.jit(functools.partial(fast, P))(X), expected)
    assert_trees_close(*(jax.jit(jax.grad(loss(own), (0, 1)))(P, X) for own in (fast, f)))


def test_squeeze_and_excite_is_fused_on_both_sides():
    fused = [entry.fused for entry in entries(jk.accelerate(excited), P, X)]
    assert (fused[1][-1], fused[2][0]) == ("sums", "gate")


def two(array):
    return jnp.stack([array, array / -2])


def exported(f):
    return lambda *args: jax.export.export(jax.jit(f))(*args).call(*args)


TRANSFORMS = {
    "vmap_x": lambda f: lambda p, x: jax.vmap(f, (None, 0))(p, two(x)),
    "vmap_weights": lambda f: lambda p, x: jax.vmap(f, (0, None))(jax.tree.map(two, p), x),
    "vmap_row": lambda f: lambda p, x: jax.vmap(lambda r: f(P | {"row": r}, x))(two(p["row"])),
    "grad_with_constants": lambda f: lambda p, x: jax.grad(loss(functools.partial(f, P)))(x),
    "jvp_with_constants": lambda f: lambda p, x: jax.jvp(functools.partial(f, P), [x], [x]),
    "export": lambda f: lambda p, x: exported(functools.partial(f, P))(x),
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("f", [inverted, excited])
def test_transforms_of_a_block(f, name):
    assert_trees_close(*(jax.jit(TRANSFORMS[name](own))(P, X) for own in (jk.accelerate(f), f)))


def test_a_linear_block_can_be_transposed():
    def f(x):
        return conv(conv(conv(x, P["up"]), P["taps"]), P["down"])

    assert kernels(jk.accelerate(f), X) == ["block"] * 3
    assert_trees_close(*(jax.jit(jax.linear_transpose(g, X))(X) for g in (jk.accelerate(f), f)))


@pytest.mark.parametrize(
    "kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit], ids=str
)
@pytest.mark.parametrize("f", [excited, perceptron])
def test_a_sharded_batch_gathers_nothing(f, kind):
    mesh, expected = jax.make_mesh((2,), ("n",), (kind,)), f(P, X)
    x = jax.device_put(X, jax.NamedSharding(mesh, jax.P("n")))
    compiled = jax.jit(functools.partial(jk.accelerate(f), P)).lower(x).compile()
    assert "all-gather" not in compiled.as_text()
    assert mesh.explicit_axes or f is perceptron or "jkernels_block" in compiled.as_text()
    assert_trees_close(compiled(x), expected)


def test_a_block_in_bfloat16_is_as_accurate_as_plain_jax():
    """A dot product reads the hidden activations rounded, as plain JAX does."""
    p, x = jax.tree.map(lambda array: array.astype(jnp.bfloat16), (P, X))
    expected = inverted(*jax.tree.map(np.float32, (p, x)))
    found, plain = (
        jax.jit(functools.partial(f, p))(x) for f in (jk.accelerate(inverted), inverted)
    )
    assert np.linalg.norm(found - expected) <= np.linalg.norm(plain - expected)


def test_a_block_that_widens_bfloat16_rounds_once(monkeypatch):
    monkeypatch.setattr(library, "dots", lambda isa: [])
    jax.clear_caches()
    p, x = jax.tree.map(lambda array: array.astype(jnp.bfloat16), (P, X))
    expected = inverted(*jax.tree.map(np.float32, (p, x)))
    assert kernels(jk.accelerate(inverted), p, x) == ["block"] * 3
    found = jax.jit(functools.partial(jk.accelerate(inverted), p))(x)
    np.testing.assert_allclose(np.float32(found), expected, rtol=2**-8, atol=1e-5)


def panels(f, *args):
    return [bool(entry.problem.op.panel) for entry in entries(f, *args)]


@pytest.mark.parametrize(
    "layer",
    [
        lambda w, x: conv(x, w),
        lambda w, x: jax.jit(conv)(x, jnp.flip(w, 3).astype(np.float16).astype(np.float32)),
        lambda w, x: lax.conv(
            x.transpose(0, 3, 1, 2), jnp.transpose(w, (3, 2, 0, 1)), (2, 1), "SAME"
        ),
        lambda w, x: jnp.einsum("nhwi,oi->nhwo", x, w[0, 0].T),
        lambda w, x: jk.conv(x, w, activation="relu"),
    ],
    ids=["lax", "converted", "channels_first", "dense", "ours"],
)
def test_weights_are_prepared_only_if_they_are_constants(layer):
    w, fast = _random.standard_normal((3, 3, 16, 90), np.float32), jk.accelerate(layer)
    for constant in (
        functools.partial(fast, w),
        jk.accelerate(jax.jit(functools.partial(layer, w))),
    ):
        assert panels(constant, X) == [True]
        assert "KiB" in jk.explain(constant, X)
        assert_trees_close(jax.jit(constant)(X), layer(w, X))
    assert not any(panels(fast, w, X))


def packed_in(program):
    """The arrays of three axes that a jaxpr holds, at any depth."""
    held = [*getattr(program, "consts", ())]
    for eqn in program.eqns:
        held += [atom.val for atom in eqn.invars if hasattr(atom, "val")]
        held += packed_in(eqn.params["jaxpr"]) if "jaxpr" in eqn.params else []
    return [array for array in held if np.ndim(array) == 3]


@pytest.mark.parametrize("kind", [np.array, jnp.array])
def test_input_shapes_share_one_packed_copy_which_goes_with_them(kind):
    w = kind(_random.standard_normal((3, 3, 16, 90), np.float32))
    serve = jax.jit(jk.accelerate(lambda x: conv(x, w)))
    for x in (X, X[:1]):
        assert_trees_close(serve(x), conv(x, w))
    (first,), (second,) = (packed_in(serve.trace(x).jaxpr) for x in (X, X[:1]))
    assert first is second
    reference = weakref.ref(first)
    del serve, first, second
    gc.collect()
    assert reference() is None


def test_a_numpy_array_that_has_changed_is_packed_anew():
    w = _random.standard_normal((3, 3, 16, 90), np.float32)
    before = jax.jit(jk.accelerate(lambda x: conv(x, w)))
    y = before(X).block_until_ready()
    w[2, 1, 7, 45] += 1
    assert_trees_close(jax.jit(jk.accelerate(lambda x: conv(x, w)))(X), conv(X, w))
    np.testing.assert_array_equal(before(X), y)


def test_without_jit_changed_weights_are_seen_and_nothing_is_compiled_again(caplog):
    w = P["up"].copy()
    fast = jk.accelerate(lambda x: conv(x, w) * 2)
    first = np.asarray(fast(X))
    w *= -1
    with jax.log_compiles():
        second = fast(X)
    assert "Compiling" not in caplog.text
    assert_trees_close(second, -first)


@pytest.mark.parametrize(
    ("f", "count"),
    [
        (lambda x, w: jax.nn.relu(x @ w), 1),
        (lambda x, w: x @ w, 0),
        (lambda x, w: jax.nn.relu(x.reshape(1, -1) @ jnp.tile(w, (392, 1))), 0),
        (lambda x, w: jax.nn.relu(x[0, 0, :2] @ w), 0),
        (lambda x, w: jax.nn.relu(jnp.einsum("nihw,io->nhwo", x.transpose(0, 3, 1, 2), w)), 1),
        (lambda x, w: jax.nn.relu(jnp.dot(x, w, precision="BF16_BF16_F32")), 0),
    ],
    ids=["tail", "bare", "one_row", "small", "another_axis", "algorithm"],
)
def test_a_dense_layer_is_taken_only_where_that_gains(f, count):
    assert len(entries(jk.accelerate(f), X, P["up"][0, 0])) == count
