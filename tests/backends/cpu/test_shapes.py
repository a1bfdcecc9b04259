"""Shapes that are easily slow: transposed layers, few channels, and mere matrix products."""

import itertools

import jax
import numpy as np
import pytest

import jkernels as jk
from benchmarks import check
from benchmarks.sweep import cases
from jkernels._backends.cpu import library
from jkernels._backends.cpu.igemm import IGEMM, IGEMM_LAST
from jkernels._backends.xla.matmul import BY_TAP
from jkernels._rewrite.explain import entries
from tests.backends.cpu.cases import FIRST, _conv
from tests.cases import Case, assert_close, check_on, sweep
from tests.cases import check as check_case
from tests.kernels import backends, fixed

pytestmark = pytest.mark.host


@pytest.mark.parametrize(
    "case",
    sweep([c for name in cases.SUITES for c in cases.parse(name)], slice(None, None, 3)),
    ids=str,
)
def test_the_suites_of_the_sweep_through_accelerate(case):
    with jax.enable_x64(case.dtype == "float64"):
        work, is_first = check.Work.of(case.layer, "training", case.dtype), "first" in case.layout

        @jax.jit
        def step(x, w, dy):
            y, pull_back = jax.vjp(jk.accelerate(case.in_lax), x, w)
            return y, *pull_back(dy)

        arrays = work.arrays(is_first)
        assert set(backends(step, **arrays)) == {"cpu"}
        for name, found in zip(work.expected, step(**arrays), strict=True):
            assert_close(found, work.whole(name, work.expected[name], is_first), name=name)


@pytest.mark.parametrize("implementation", ["cpu", "xla"])
@pytest.mark.parametrize("layout", ["channels_last", "channels_first"])
@pytest.mark.parametrize(
    "case",
    [
        _conv((3, 4, 5, 6), (4, 5), 1, 7, padding="VALID", activation="relu"),
        _conv((2, 9, 5, 3), (4, 5), 1, 7, padding="VALID"),
        _conv((2, 4, 9, 3), (4, 3), 1, 7, padding="VALID", stride=2),
        _conv((2, 1, 4, 1, 6), (1, 4, 1), 2, 3, padding="VALID"),
        Case((3, 1, 1, 6), (4, 5), op="conv_transpose", multiplier=2, padding="VALID"),
    ],
    ids=str,
)
def test_axes_that_the_kernel_covers(case, layout, implementation):
    check_case(case.but(layout=layout), implementation)


@pytest.mark.parametrize(
    "case",
    [
        _conv((1, 3001, 3), (6,), 1, 17, stride=5, dtype="bfloat16", **FIRST),
        _conv((2, 5000, 2), (3,), 1, 5, stride=2100, dtype="float16", **FIRST),
        _conv((2, 9, 14, 19), (3, 2), 1, 4, stride=3, dilation=2, dtype="float16", **FIRST),
    ],
    ids=str,
)
def test_large_strides_of_16_bit_planes(case):
    for isa in library.load().isas:
        check_on(case, "cpu", fixed(IGEMM, isa))


@pytest.mark.parametrize("layout", ["channels_last", "channels_first"])
def test_a_wide_float64_layer_is_a_product_for_each_tap(layout):
    case = _conv((2, 5, 4, 32), (3, 2), 1, 33, stride=(2, 1), dtype="float64", layout=layout)
    with jax.enable_x64():
        assert BY_TAP.name in jk.explain(case.layer(implementation="xla"), *case.types)
        check_case(case, "xla")


def test_a_channels_first_kernel_as_wide_as_its_input():
    case = _conv((2, 9, 50, 2), (4, 50), 1, 19, padding="VALID", activation="silu", **FIRST)
    for isa in library.load().isas:
        check_on(case, "cpu", fixed(IGEMM_LAST, isa))


@pytest.mark.parametrize(
    ("layout", "mapped"),
    [*itertools.product(["channels_last", "channels_first"], [(0, 0), (2, None), (None, 1)])],
    ids=str,
)
def test_many_filters_on_one_input_are_one_layer(layout, mapped):
    case = _conv((2, 7, 6, 3), (3, 2), 1, 2, activation="silu", layout=layout)
    (x, *own, dy), scales = case.draw(), np.float32([1, -2, 0.5])
    each = [
        [a if axis is None else s * a for s in scales] for a, axis in zip(own, mapped, strict=True)
    ]
    given = [
        a[0] if axis is None else np.stack(a, axis) for a, axis in zip(each, mapped, strict=True)
    ]
    bank = jax.vmap(case.layer(implementation="cpu"), (None, *mapped))
    if mapped[0] is not None:
        (entry,) = entries(bank, x, *given)
        assert (entry.problem.weight_batch, entry.problem.op.out_per_group) == (1, 6)

    y, pull_back = jax.vjp(bank, x, *given)
    assert_close(y, np.stack([case.expected(x, *pair) for pair in zip(*each, strict=True)]))
    parts = zip(
        *(case.expected_gradients(x, *pair, dy) for pair in zip(*each, strict=True)), strict=True
    )
    for found, own, axis in zip(pull_back(np.stack([dy] * 3)), parts, (None, *mapped), strict=True):
        assert_close(found, sum(own) if axis is None else np.stack(own, axis))
