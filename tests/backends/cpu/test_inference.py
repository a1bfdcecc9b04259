"""The packed GEMM, Winograd, blocks, pooling and normalisation, behind the FFI."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jkernels as jk
from jkernels._backends.cpu import library
from jkernels._backends.cpu.call import call
from jkernels._backends.cpu.igemm import IGEMM, WINOGRAD
from jkernels._core import primitive
from jkernels._core.definition import DEFINITION
from jkernels._core.kernel import Configuration
from jkernels._rewrite.explain import entries
from tests.backends.cpu import attention, between, bfloat16, inference, integers, sources
from tests.backends.cpu.between import NORMS, POOLS
from tests.backends.cpu.inference import BLOCKS, IGEMMS, WINOGRADS
from tests.cases import Case, assert_close, sweep
from tests.kernels import fixed, on_kernels

pytestmark = pytest.mark.host

DENSE = Case((3, 20, 21, 32), (3, 3), op="conv", multiplier=32)


def run(trial, isa, transform=lambda f: f, tile=None):
    def function(*arrays):
        named = dict(zip(trial.arrays, arrays, strict=True))
        return primitive.bind(trial.op, (*trial.expected,), **named)

    return on_kernels(transform(function), "cpu", fixed(trial.kernel, isa, tile))(
        *trial.arrays.values()
    )


# The sanitizer's test runs all of them, outside XLA.
@pytest.mark.parametrize(
    "case",
    sweep(inference.ALL + between.ALL, slice(None, None, 11))
    + sweep(attention.ALL + sources.ALL, slice(None, None, 3)),
    ids=str,
)
def test_each_instruction_set(case):
    for name, isa in library.load().isas.items():
        trial = case.trial(isa.panel)
        trial.check(run(trial, name))


@pytest.mark.parametrize("case", integers.ALL, ids=str)
def test_integers_on_each_dot_product_and_by_definition(case):
    trial = case.trial(0)
    for own in (*trial.kernel.configurations(trial.problem), Configuration(DEFINITION)):
        trial.check(run(trial._replace(kernel=own.kernel), own.isa, tile=own.tile))


@pytest.mark.parametrize(
    "case", sweep(bfloat16.ALL, slice(None, None, 3)) + bfloat16.WIDENED, ids=str
)
def test_bfloat16_on_each_dot_product_and_widened(case):
    trial = case.trial(library.load().best.panel)
    for own in trial.kernel.configurations(trial.problem):
        if own.tile or own.isa == library.load().best.name.decode():
            trial.check(run(trial, own.isa, tile=own.tile))


def test_a_dot_product_runs_if_and_only_if_it_is_named():
    trial = bfloat16.Witness().trial(0)
    for own in trial.kernel.configurations(trial.problem):
        assert (run(trial, own.isa, tile=own.tile)["y"] == (0 if own.tile else 2**-14)).all()


@pytest.mark.parametrize("case", [IGEMMS[13], BLOCKS[3], bfloat16.LAYERS[17]], ids=str)
def test_weights_that_were_prepared_for_another_processor(case):
    trial = case.trial(24)
    trial.check(run(trial, "portable"))


@pytest.mark.parametrize(
    "case",
    [
        *IGEMMS[12:16:3],
        *WINOGRADS[8:12:3],
        *POOLS[2:4],
        *NORMS[:2],
        *NORMS[11:14],
        *NORMS[-3:],
        *sources.GATHERINGS[:14:3],
        *sources.GATHERINGS[2:14:3],
        sources.EMBEDDINGS[0],
        integers.Quantised((2, 9, 10, 34), 20, (3, 1, 1, 1, 1), kernel="winograd"),
    ],
    ids=str,
)
def test_a_weight_batch(case):
    trial = case.trial(0)

    def second(f):
        def mapped(*arrays):
            found = jax.vmap(f)(*(jnp.stack([jnp.flip(array), array]) for array in arrays))
            return {name: array[1] for name, array in found.items()}

        return mapped

    trial.check(run(trial, library.load().best.name.decode(), second))


@pytest.mark.parametrize("value", [np.nan, np.inf, 3e38])
def test_winograd_gives_what_is_not_finite_only_to_its_windows(value):
    x, w, bias, _ = DENSE.draw()
    x[1, [0, 7, 19], [5, 8, 20], 3] = value
    found, direct = (
        on_kernels(DENSE.layer(), "cpu", fixed(k, "portable"))(x, w / 9, bias)
        for k in (WINOGRAD, IGEMM)
    )
    np.testing.assert_array_equal(np.isfinite(found), np.isfinite(DENSE.expected(x, w / 9, bias)))
    np.testing.assert_array_equal(found[1], direct[1])
    assert not np.array_equal(found[0], direct[0]), "both ran the same kernel"
    assert_close(found[::2], DENSE.expected(x[::2], w / 9, bias))


def test_winograd_is_not_taken_where_rounding_matters():
    def kernel(**options):
        (entry,) = entries(DENSE.layer(**{"precision": None} | options), *DENSE.types)
        return entry.candidate.configuration.kernel

    assert kernel() is WINOGRAD
    assert {kernel(precision="highest"), kernel(padding=((2, 0), (1, 1)))} == {IGEMM}
    with jax.default_matmul_precision("highest"):
        assert kernel() is IGEMM


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_winograd_gives_what_is_not_finite_only_to_its_taps(value):
    x, w, _, dy = DENSE.draw()
    x[1, 0, 0, 3] = value

    def dw(x):
        return jax.vjp(lambda w: DENSE.layer()(x, w, None), w)[1](dy)[0]

    found, direct = (on_kernels(dw, "cpu", fixed(k, "portable"))(x) for k in (WINOGRAD, IGEMM))
    np.testing.assert_array_equal(found, direct)
    assert np.isfinite(found).sum() == found.size - 4 * 32


# JAX finds no gradient through a dilated window.
@pytest.mark.parametrize(
    "case",
    [
        c
        for c in between.ALL + sources.RESAMPLINGS + attention.ALL
        if c.step == "backward" and c.shape != (2, 5, 4, 3)
    ],
    ids=str,
)
def test_the_backward_formulas_are_jax_grad_of_the_definitions(case):
    trial = case.trial(0)
    trial.check(run(trial._replace(kernel=DEFINITION), None))


def test_new_weights_in_the_same_buffer_are_seen():
    x, w, bias, _ = DENSE.draw()
    step = jax.jit(lambda w: (jk.conv(x, w, bias, padding="SAME"), -w), donate_argnums=0)
    own = jnp.array(w)
    for sign in (1, -1, 1):
        y, own = step(own)
        assert_close(y, DENSE.expected(x, sign * w, bias))


def run_changed(trial, isa, layer=0, /, **changes):
    own = trial.kernel.request(trial.problem, Configuration(trial.kernel, isa), trial.arrays)
    kernel, words = own.layers[layer]
    own.layers[layer] = changes.pop("kernel", kernel), words | changes
    found = jax.jit(lambda: call("changed", own.handler, own.operands, own.types, own.text(isa)))()
    return {name.rpartition(".")[2]: np.asarray(array) for name, array in found.items()}


@pytest.mark.parametrize(
    ("layer", "changes", "message"),
    [
        (2, {"outputs": 7}, "do not match"),
        (0, {"outputs": 239}, "do not connect"),
        (1, {"batch": 2}, "do not connect"),
        (1, {"kernel": "fir"}, "do not make a block"),
        (2, {"channels_first": True}, "do not make a block"),
    ],
    ids=str,
)
def test_the_block_handler_checks_its_layers(layer, changes, message):
    best = library.load().best
    with pytest.raises(Exception, match=message):
        run_changed(BLOCKS[3].trial(best.panel), best.name.decode(), layer, **changes)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (integers.Quantised((1, 4, 4, 1821), 2, (3,)), "too long"),
        (integers.Quantised((1, 4, 4, 16), 2, (3,), types="int8 uint8 int32"), "int8 weights"),
        (integers.Quantised((1, 9, 9, 16), 2, (3, 2)), "no stride"),
    ],
    ids=str,
)
def test_winograd_declines_integers_that_it_cannot_sum_exactly(case, message):
    trial = case.but(kernel="winograd").trial(0)
    assert message in trial.kernel.unsupported(trial.problem)


def test_weights_that_were_packed_for_another_instruction_set_are_read():
    best = library.load().best
    trial = BLOCKS[3].trial(best.panel)
    for isa in library.load().isas:
        trial.check(run_changed(trial, best.name.decode(), isa=isa))
