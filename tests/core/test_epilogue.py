"""Lists of steps, fused by a kernel or applied by the core, forward and backward."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jkernels._backends.cpu import library
from jkernels._backends.cpu.dwconv import NHWC
from jkernels._core import activations
from jkernels._core.epilogue import Clamp, Epilogue
from tests.backends.cpu.cases import kernels_for
from tests.cases import Case, assert_close, check, sweep
from tests.core.test_sharding import mesh
from tests.epilogues import Fused
from tests.kernels import fixed, on_kernels
from tests.plain import assert_trees_close, plain

BASE = Case((2, 5, 11, 24), (3, 3))
EVERY_STEP = ("bias", "scale", "divisor", "bias", "residual", "gelu_exact", ("clamp", (-0.1, 2.0)))

# Each list, with how many of its steps the C++ kernels fuse.
LISTS = {
    ("scale",): 1,
    ("residual",): 1,
    ("scale", "bias", "relu6"): 3,
    ("bias", "residual", ("leaky_relu", 0.2)): 3,
    EVERY_STEP: 7,
    ("bias", "relu", "scale", "bias"): 2,
    ("bias", "bias", "tanh"): 3,
    ("divisor", "bias", "bias", "relu"): 4,
    ("residual", "scale", "sigmoid"): 1,
    ("silu", "residual", "residual", ("leaky_relu", -1.5)): 1,
    ("relu", "tanh"): 1,
}


def check_fused(fused, implementation, moving=None):
    found = jax.jit(fused.both_ways(implementation, moving))(*fused.draw())
    fused.assert_matches_reference(*found)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("activation", activations.NAMES)
def test_each_activation(activation, dtype, implementation):
    check(BASE.but(activation=activation, dtype=dtype), implementation)


@pytest.mark.parametrize("steps", sweep(LISTS, slice(None, None, 2)), ids=str)
def test_each_list(steps, implementation):
    fused = Fused(BASE, steps)
    assert NHWC.fused_steps(fused.op.epilogue) == LISTS[steps]
    check_fused(fused, implementation)
    # A scale with no gradient of its own stays in the kernel.
    check_fused(fused, implementation, [name for name in fused.draw()[0] if "scale" not in name])


@pytest.mark.parametrize("steps", [EVERY_STEP, ("bias", "relu", "scale", "bias")], ids=str)
def test_a_16_bit_result_is_rounded_once(steps, implementation):
    fused = Fused(BASE.but(dtype="bfloat16"), steps)
    arrays, _ = fused.draw()
    assert_close(jax.jit(fused.layer(implementation))(arrays), fused.expected(arrays))
    check_fused(fused, implementation)


@pytest.mark.host
@pytest.mark.parametrize(
    "case",
    [
        BASE.but(shape=(2, 5, 11, 19)),
        BASE.but(shape=(2, 5, 11, 3), layout="channels_first"),
        BASE.but(op="conv", groups=2, multiplier=9, dtype="float16", weight_dtype="float32"),
    ],
    ids=str,
)
def test_every_cpu_kernel_fuses_every_step(case):
    fused = Fused(case, EVERY_STEP)
    arrays, _ = fused.draw()
    for way in itertools.product(kernels_for(case.problem("cpu")), library.load().isas):
        assert_close(on_kernels(fused.layer(), "cpu", fixed(*way))(arrays), fused.expected(arrays))
    text = jax.jit(fused.layer("cpu")).lower(arrays).as_text()
    assert not any(f"stablehlo.{name}" in text for name in ("add", "multiply", "maximum"))


@pytest.mark.parametrize("scale", [np.inf, 1e38, 0.0])
def test_a_scale_is_applied_to_the_sums_and_not_to_the_weights(scale, implementation):
    fused = Fused(BASE, ("scale", "bias", "relu6"))
    arrays, dy = fused.draw()
    arrays |= {"w": 8 * arrays["w"], "scale": np.full(24, scale, np.float32)}

    def by_lax(x):
        return jax.nn.relu6(plain(None)(x, arrays["w"], None) * arrays["scale"] + arrays["bias"])

    y, found = jax.jit(fused.both_ways(implementation, ["x"]))(arrays, dy)
    expected, pull_back = jax.vjp(by_lax, arrays["x"])
    np.testing.assert_array_equal(y, expected)
    np.testing.assert_array_equal(found["x"], *pull_back(dy))


def by_lax(arrays):
    z = plain(None)(arrays["x"], arrays["w"], arrays["bias"]) * arrays["scale"] + arrays["bias1"]
    return jnp.tanh(z + arrays["residual"])


def gradient(f, names=None):
    def of(arrays):
        own = {name: arrays[name] for name in names or arrays}
        return jax.grad(lambda own: jnp.sin(f(arrays | own)).sum())(own)

    return of


def mapped(f, name):
    return lambda a: jax.vmap(lambda own: f(a | {name: own}))(jnp.stack([a[name], -a[name]]))


TRANSFORMS = {
    "jvp": lambda f: lambda a: jax.jvp(f, (a,), (a,)),
    "residual_alone": lambda f: gradient(f, ["residual"]),
    "jvp_of_grad": lambda f: lambda a: jax.jvp(gradient(f, ["x", "residual"]), (a,), (a,)),
    "vmap_scale": lambda f: mapped(gradient(f), "scale"),
    "vmap_residual": lambda f: gradient(mapped(f, "residual")),
}
SMOOTH = Fused(BASE, ("bias", "scale", "bias", "residual", "tanh"))


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name, kernel):
    arrays, transform = SMOOTH.draw()[0], TRANSFORMS[name]
    with jax.enable_x64():
        expected = jax.jit(transform(by_lax))(jax.tree.map(np.float64, arrays))
        expected = jax.tree.map(np.float32, expected)
    assert_trees_close(jax.jit(transform(SMOOTH.layer(kernel)))(arrays), expected)


@pytest.mark.host
@pytest.mark.parametrize(
    ("case", "axes"),
    [
        (BASE, ("d", None, None, "m")),
        (BASE.but(op="conv", multiplier=8), ("d", None, None, "m")),
        (Case((2, 12, 8), (3,), padding="CAUSAL"), ("d", "m", None)),
    ],
    ids=str,
)
def test_explicit_mesh_axes(case, axes):
    fused = Fused(case, EVERY_STEP)
    arrays, dy = fused.draw()
    with jax.set_mesh(mesh(jax.sharding.AxisType.Explicit)):
        arrays["x"] = jax.device_put(arrays["x"], jax.P(*axes))
        dy = jax.device_put(dy, jax.jit(fused.layer())(arrays).sharding)
        fused.assert_matches_reference(*jax.jit(fused.both_ways())(arrays, dy))


def test_adjacent_clamps_merge():
    assert Epilogue().then(Clamp(0, 6)).then(Clamp(7, 9)).steps == (Clamp(7, 7),)
    assert not Epilogue().then(Clamp())
