"""The reference itself, against lax and against finite differences, in float64."""

import jax
import numpy as np
import pytest
from jax import lax

import jkernels as jk
from tests.cases import random_cases

CASES = [case.but(dtype="float64", bias=True) for case in random_cases(4, 25, general=True)]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_forward_against_lax(case):
    if case.padding != "SAME":  # Cropping is at fault in some releases of XLA.
        case = case.but(padding=tuple((abs(low), abs(high)) for low, high in case.padding))
    x, w, bias, _ = case.draw()
    space, first = "DHW"[-len(case.kernel) :], case.layout == "channels_first"
    data, weights = (f"NC{space}", f"OI{space}") if first else (f"N{space}C", f"{space}IO")
    with jax.enable_x64():
        y = lax.conv_general_dilated(
            x,
            w,
            case.stride,
            case.padding,
            rhs_dilation=case.dilation,
            dimension_numbers=(data, weights, data),
            feature_group_count=case.shape[-1],
        )
        y += bias.reshape(-1, *[1] * len(space) * first)
        y = getattr(jax.nn, case.activation)(y) if case.activation else y
        y = np.asarray(y.clip(*case.clamp or ()))
    expected = jk.reference.depthwise_conv(x, w, bias, **case.options)
    np.testing.assert_allclose(expected, y, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_backward_against_finite_differences(case):
    *operands, dy = case.draw()
    gradients = jk.reference.depthwise_conv_backward(dy, *operands, **case.options)
    random, step = np.random.default_rng(0), 1e-6
    for index, gradient in enumerate(gradients):
        direction = random.standard_normal(gradient.shape)
        ends = []
        for sign in (1, -1):
            moved = list(operands)
            moved[index] = operands[index] + sign * step * direction
            ends.append(np.sum(dy * jk.reference.depthwise_conv(*moved, **case.options)))
        slope = (ends[0] - ends[1]) / (2 * step)
        assert np.sum(gradient * direction) == pytest.approx(slope, rel=1e-6, abs=1e-6)
