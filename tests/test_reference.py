"""The reference itself, against lax and against finite differences, in float64."""

import jax
import numpy as np
import pytest

import jkernels as jk
from jkernels._cli import plain
from tests.cases import random_cases, random_op_cases
from tests.sequences import random_sequences

CASES = [
    case.but(dtype="float64", bias=True)
    for case in random_cases(4, 15, general=True) + random_op_cases(5, 25)
]


def assert_slopes_match(function, operands, gradients, step=1e-6):
    """`function` returns a number. Checks its slope along a random direction in each operand."""
    random = np.random.default_rng(0)
    for index, gradient in enumerate(gradients):
        direction, ends = random.standard_normal(np.shape(operands[index])), []
        for sign in (1, -1):
            moved = list(operands)
            moved[index] = operands[index] + sign * step * direction
            ends.append(function(*moved))
        slope = (ends[0] - ends[1]) / (2 * step)
        assert np.sum(gradient * direction) == pytest.approx(slope, rel=1e-6, abs=1e-6)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_forward_against_lax(case):
    x, w, bias, _ = case.draw()
    with jax.enable_x64():
        y = jax.jit(lambda *args: getattr(plain, case.op)(*args, **case.options))(x, w, bias)
    np.testing.assert_allclose(case.expected(x, w, bias), y, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_backward_against_finite_differences(case):
    *operands, dy = case.draw()
    gradients = case.expected_gradients(*operands, dy)
    assert_slopes_match(lambda *args: np.sum(dy * case.expected(*args)), operands, gradients)


@pytest.mark.parametrize("case", random_sequences(1, 25), ids=str)
def test_causal_backward_against_finite_differences(case):
    case = case.but(dtype="float64", state=True, bias=True)
    operands, options, cotangents = case.draw()

    def total(x, w, bias, state):
        results = jk.reference.causal_conv1d(x, w, bias, state=state, **options)
        return sum(np.sum(a * b) for a, b in zip(results, cotangents, strict=True))

    *rest, state = operands
    gradients = jk.reference.causal_conv1d_backward(cotangents, *rest, state=state, **options)
    assert_slopes_match(total, operands, gradients)


@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        ("add", [(2, 1, 3), (4, 1), ()]),
        ("multiply", [(5, 2, 1, 7), (2, 6, 7)]),
        ("add_cyclic", [(3, 4), (5,)]),
        ("add_cyclic", [(3,), (2, 4)]),
    ],
)
def test_elementwise_backward_against_finite_differences(op, shapes):
    random, forward = np.random.default_rng(0), getattr(jk.reference, op)
    operands = [random.standard_normal(shape) for shape in shapes]
    dy = random.standard_normal(forward(*operands).shape)
    gradients = getattr(jk.reference, f"{op}_backward")(dy, *operands)
    assert_slopes_match(lambda *args: np.sum(dy * forward(*args)), operands, gradients)
