import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jkernels as jk
from jkernels._cli import plain
from tests.cases import assert_close

DTYPES = ["bool", "int8", "uint8", "int32", "bfloat16", "float16", "float32", "complex64"]


def test_cyclic_addition():
    y = jk.add_cyclic(np.arange(1, 12), [1, 2, 3, 4, 5])
    assert y.tolist() == [2, 4, 6, 8, 10, 7, 9, 11, 13, 15, 12]


def test_five_operands_add_from_left_to_right():
    assert (jk.add(*[np.full((3, 3), 3.0)] * 5) == 15).all()
    a, b, c, d, e = np.random.default_rng(0).standard_normal((5, 1000), np.float32)
    np.testing.assert_array_equal(jk.add(a, b, c, d, e), a + b + c + d + e)


@pytest.mark.optimised
@pytest.mark.parametrize("op", [jk.add, jk.add_cyclic, jk.multiply])
def test_a_donated_buffer_is_written_in_place(op):
    a, b = jnp.full((64, 64), 2.0) + 0, jnp.full(64, 2.0)
    address, in_place = a.unsafe_buffer_pointer(), jax.jit(op, donate_argnums=0)
    assert in_place.lower(a, b).compile().memory_analysis().temp_size_in_bytes == 0
    y = in_place(a, b)
    assert y.unsafe_buffer_pointer() == address
    assert (y == 4).all()


@pytest.mark.parametrize("dtype", ["float32", "int32"])
@pytest.mark.parametrize(
    ("a_shape", "b_shape", "db"),
    [
        ((2, 3), (3,), [5, 7, 9]),
        ((2, 2, 3), (3,), [22, 26, 30]),
        ((2, 2, 3, 3), (3, 3), range(58, 91, 4)),
        ((2, 3, 4), (3, 4), range(14, 37, 2)),
    ],
)
def test_multiply_backward_on_counting_numbers(a_shape, b_shape, db, dtype):
    a, b = (np.arange(1, np.prod(s) + 1, dtype=dtype).reshape(s) for s in (a_shape, b_shape))
    gradients = jk.multiply_backward(np.ones_like(a), a, b)
    np.testing.assert_array_equal(gradients[0], np.broadcast_to(b, a_shape), strict=True)
    np.testing.assert_array_equal(gradients[1], np.array(db, dtype).reshape(b_shape), strict=True)


BROADCASTS = [
    ((), ()),
    ((), (2, 3)),
    ((2, 3), (2, 3)),
    ((2, 1), (1, 3)),
    ((4, 2, 3), (3,)),
    ((5, 2, 1, 7), (2, 6, 7)),
    ((0, 3), (1, 3)),
]
CYCLES = [((11,), (5,)), ((4, 6), (2, 4)), ((3,), (2, 4)), ((), (2,)), ((2, 3), ()), ((0,), (0,))]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        *((op, shapes) for op in ("add", "multiply") for shapes in BROADCASTS),
        *(("add_cyclic", shapes) for shapes in CYCLES),
        ("add", [(3,)]),
        ("add", [(2, 1, 3), (4, 1), (), (3,)]),
    ],
    ids=str,
)
def test_three_independent_gradients_agree(op, shapes, dtype):
    random = np.random.default_rng(0)

    def normal(shape):
        return np.asarray(random.standard_normal(shape)).astype(jnp.dtype(dtype))

    operands = [normal(shape) for shape in shapes]
    y, pull_back = jax.vjp(getattr(jk, op), *operands)
    assert y.dtype == dtype
    assert_close(y, getattr(jk.reference, op)(*operands))
    dy = normal(y.shape)
    routes = [pull_back(dy), getattr(jk, f"{op}_backward")(dy, *operands)]
    if dtype == "float32":
        routes.append(jax.vjp(getattr(plain, op), *operands)[1](dy))
    expected = getattr(jk.reference, f"{op}_backward")(dy, *operands)
    for gradients in routes:
        for actual, wanted in zip(gradients, expected, strict=True):
            assert actual.dtype == dtype
            assert_close(actual, wanted)


@pytest.mark.parametrize("first", DTYPES)
def test_types_promote_as_in_jnp(first):
    a = jnp.array([0, 1, 5, 11]).astype(first)
    others = [jnp.array([3, 1, 0, 9]).astype(dtype) for dtype in DTYPES] + [2, 2.5, True, 1j]

    def results(add, add_cyclic, multiply):
        return jax.jit(lambda: [(add(a, b), add_cyclic(a, b), multiply(b, a)) for b in others])()

    expected = results(jnp.add, jnp.add, jnp.multiply)
    for pair in zip(
        *map(jax.tree.leaves, (results(jk.add, jk.add_cyclic, jk.multiply), expected)), strict=True
    ):
        np.testing.assert_array_equal(*pair, strict=True)


def test_python_numbers_stay_weak():
    assert (jk.add(1.0, 2) * jnp.ones(2, "bfloat16")).dtype == "bfloat16"


def test_narrow_floats_sum_in_float32():
    ones, one = jnp.ones((4096, 2), "bfloat16"), jnp.ones(2, "bfloat16")
    assert jk.add(256 * one, one, one).tolist() == [258, 258]
    for op in ("add", "add_cyclic", "multiply"):
        assert getattr(jk, f"{op}_backward")(ones, ones, one)[1].tolist() == [4096, 4096]
        assert jax.vjp(getattr(jk, op), ones, one)[1](ones)[1].tolist() == [4096, 4096]


def test_complex_gradients_follow_jax():
    a, b, dy = np.complex64([1 + 2j, 3 - 1j]), np.float32(2), np.complex64([1j, 2 + 1j])
    expected = jax.vjp(jnp.multiply, a, b)[1](dy)
    for module in (jk, jk.reference):
        for actual, wanted in zip(module.multiply_backward(dy, a, b), expected, strict=True):
            np.testing.assert_array_equal(actual, wanted)


def test_an_integer_operand_does_not_truncate_its_gradient():
    assert jk.multiply_backward([0.25, 0.5], [1, 2], 3)[1].tolist() == 1.25
