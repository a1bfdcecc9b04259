"""`conv_general_dilated` against `lax`'s, in float64."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jkernels as jk
from tests.cases import assert_close, sweep
from tests.kernels import backends

pytestmark = pytest.mark.host

LAST = ("NHWC", "HWIO", "NHWC")


def normal(*shape, dtype="float32"):
    return np.random.default_rng(shape).standard_normal(shape).astype(jnp.dtype(dtype))


def random_call(seed):
    """Shapes and options, with the axes of all three arrays in any order."""
    random = np.random.default_rng(seed)
    rank, groups, inputs, outputs = map(int, random.choice([1, 2, 2, 3], 4))
    groups *= 2 if inputs == 1 else 1

    def each(*choices):
        return random.choice(choices, rank).tolist()

    steps, ones = each(1, 2, 2, 3), [1] * rank
    options = {
        "window_strides": ones if seed % 3 == 0 else steps,
        "lhs_dilation": steps if seed % 3 == 0 else ones,
        "rhs_dilation": each(1, 1, 2),
        "padding": list(zip(each(-1, 0, 1, 4), each(0, 1, 2), strict=True)),
        "batch_group_count" if seed % 4 == 1 else "feature_group_count": groups,
    }
    lhs = (2 * groups, inputs) if seed % 4 == 1 else (2, groups * inputs)
    specs = [tuple(random.permutation(rank + 2).tolist()) for _ in range(3)]
    sizes = (*lhs, *each(6, 7, 9)), (groups * outputs, inputs, *each(1, 2, 3))
    shapes = [np.take(s, np.argsort(spec)).tolist() for s, spec in zip(sizes, specs, strict=False)]
    return shapes, options | {"dimension_numbers": lax.ConvDimensionNumbers(*specs)}


def padded_first(lhs, rhs, *, padding, lhs_dilation, **options):
    """`lax`, clear of the fault in cropping and padding at once that older releases have."""
    edges = [(0, 0, 0)] * lhs.ndim
    spatial = options["dimension_numbers"].lhs_spec[2:]
    for axis, pair, step in zip(spatial, padding, lhs_dilation, strict=True):
        edges[axis] = (*pair, step - 1)
    lhs = lax.optimization_barrier(lax.pad(lhs, 0.0, edges))
    return lax.conv_general_dilated(lhs, rhs, padding="VALID", **options)


def with_gradients(f):
    def both_ways(lhs, rhs):
        y, pull_back = jax.vjp(f, lhs, rhs)
        return y, *pull_back(normal(*y.shape).astype(y.dtype))

    return both_ways


def in_float64(f, *arrays):
    with jax.enable_x64():
        return jax.device_get(jax.jit(f)(*(array.astype(np.float64) for array in arrays)))


@pytest.mark.parametrize("seed", sweep(range(24), slice(8)))
def test_any_dimension_numbers_and_both_gradients(seed):
    shapes, options = random_call(seed)
    arrays = [normal(*shape) for shape in shapes]
    expected = in_float64(with_gradients(functools.partial(padded_first, **options)), *arrays)
    ours = with_gradients(functools.partial(jk.conv_general_dilated, **options))
    # Here the gradients arrive as lax's own convolutions.
    outside = jk.accelerate(with_gradients(functools.partial(lax.conv_general_dilated, **options)))
    for found in jax.jit(lambda *arrays: (ours(*arrays), outside(*arrays)))(*arrays):
        jax.tree.map(assert_close, found, expected)


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        (((2, 8, 8, 16), (3, 3, 1, 16)), {"feature_group_count": 16}),
        (((2, 8, 8, 16), (3, 3, 1, 16)), {"feature_group_count": 16, "window_strides": (2, 2)}),
        (((2, 8, 8, 16), (3, 3, 4, 16)), {"feature_group_count": 4, "window_strides": (2, 1)}),
        (((2, 8, 8, 16), (1, 1, 16, 24)), {}),
        (((2, 1, 1, 16), (5, 5, 16, 24)), {"padding": [(4, 4)] * 2}),
        (
            ((2, 4, 4, 16), (3, 3, 1, 16)),
            {
                "feature_group_count": 16,
                "window_strides": (2, 2),
                "lhs_dilation": (3, 3),
                "padding": [(1, 1)] * 2,
            },
        ),
        (((2, 4, 4, 16), (4, 4, 16, 24)), {"lhs_dilation": (2, 2), "padding": [(2, 2)] * 2}),
    ],
    ids=str,
)
def test_the_kernels_take_all_three_passes(shapes, options):
    options = {"window_strides": (1, 1), "padding": "SAME", "dimension_numbers": LAST} | options
    arrays = [normal(*shape) for shape in shapes]
    plain = with_gradients(functools.partial(lax.conv_general_dilated, **options))
    ours = with_gradients(functools.partial(jk.conv_general_dilated, **options))
    expected = in_float64(plain, *arrays)
    for f in (ours, jk.accelerate(plain)):
        lowered = jax.jit(f).lower(*arrays)
        assert "stablehlo.convolution" not in lowered.as_text()
        assert "jkernels_backward" in lowered.as_text()
        jax.tree.map(assert_close, lowered.compile()(*arrays), expected)


@pytest.mark.parametrize("wanted", [None, "float32"])
def test_16_bit_types(wanted):
    arrays = normal(2, 8, 9, 9, dtype="bfloat16"), normal(8, 1, 3, 3, dtype="bfloat16")
    options = {"window_strides": [1, np.int64(2)], "padding": "same", "feature_group_count": 8}
    found = jk.conv_general_dilated(*arrays, **options, preferred_element_type=wanted)
    assert found.dtype == (wanted or "bfloat16")
    assert_close(found, in_float64(functools.partial(lax.conv_general_dilated, **options), *arrays))


@pytest.mark.parametrize(
    ("lhs", "rhs", "options", "reason"),
    [
        (normal(2, 3), normal(4, 3), {}, "1 to 3 spatial axes"),
        (normal(1, 2, 3, 3, 3, 3), normal(2, 2, 2, 2, 2, 2), {}, "1 to 3 spatial axes"),
        (normal(1, 2, 5, dtype="int32"), normal(2, 2, 3, dtype="int32"), {}, "only float32"),
        (normal(0, 2, 5), normal(2, 2, 3), {}, "empty"),
        (normal(1, 2, 2), normal(2, 2, 3), {}, "empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_left_to_lax(lhs, rhs, options, reason):
    rank = lhs.ndim - 2
    options = {"window_strides": [1] * rank, "padding": [(0, 0)] * rank} | options
    f = functools.partial(jk.conv_general_dilated, **options)
    assert backends(f, lhs, rhs) == ["lax"], reason
    expected = lax.conv_general_dilated(lhs, rhs, **options)
    np.testing.assert_array_equal(f(lhs, rhs), expected, strict=True)


def test_a_layer_that_xla_is_expected_to_run_faster():
    def f(x, w):
        return jk.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))

    with jax.enable_x64():
        types = [jax.ShapeDtypeStruct(s, "float64") for s in ((2, 9, 9, 512), (1, 3, 512, 640))]
        assert backends(f, *types) == ["xla"]
        assert "XLA is expected to be faster" in jk.explain(f, *types)


@pytest.mark.parametrize(
    "change",
    [
        {"rhs": normal(3, 3, 3, 8)},
        {"rhs": normal(3, 3, 4, 8, dtype="float16")},
        {"window_strides": (1,)},
        {"padding": "CAUSAL"},
        {"lhs_dilation": (2, 2)},
        {"feature_group_count": 3},
        {"dimension_numbers": ("NHWC", "HWIO", "NHC")},
    ],
    ids=lambda change: next(iter(change)),
)
def test_errors_are_those_of_lax(change):
    arguments = {"lhs": normal(1, 5, 5, 4), "rhs": normal(3, 3, 4, 8), "window_strides": (1, 1)}
    arguments |= {"padding": "SAME", "dimension_numbers": LAST} | change
    with pytest.raises((TypeError, ValueError, RuntimeError)) as expected:
        lax.conv_general_dilated(**arguments)
    with pytest.raises(expected.type) as found:
        jk.conv_general_dilated(**arguments)
    assert str(found.value) == str(expected.value)


def test_with_jit_disabled():
    arrays, options = (normal(1, 8, 5, 5), normal(8, 8, 3, 3)), ((1, 1), "SAME")
    with jax.disable_jit():
        found = jk.conv_general_dilated(*arrays, *options)
    assert_close(found, in_float64(lambda *a: lax.conv_general_dilated(*a, *options), *arrays))


def test_the_signature_is_that_of_lax():
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(f).parameters.values()]
        for f in (jk.conv_general_dilated, lax.conv_general_dilated)
    )
    assert ours == theirs
