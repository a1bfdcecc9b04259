import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jkernels as jk
from jkernels._cli import plain
from tests.cases import assert_close, sweep
from tests.plain import assert_trees_close
from tests.sequences import Sequences, random_sequences, with_gradients


def both_ways(function, operands, options, cotangents):
    return jax.jit(lambda operands: with_gradients(function, operands, options, cotangents))(
        operands
    )


def check(case, implementation):
    """jax.vjp of the op and its explicit backward function, against the reference."""
    (*rest, state), options, cotangents = case.draw()
    own = options | {"implementation": implementation}
    results, gradients = both_ways(jk.causal_conv1d, (*rest, state), own, cotangents)
    explicit = jk.causal_conv1d_backward(cotangents, *rest, state=state, **own)
    case.assert_matches_reference(results, gradients, explicit)
    return results, gradients


@pytest.mark.parametrize("case", sweep(random_sequences(2, 30), slice(8)), ids=str)
def test_random_cases(case):
    found = check(case, "xla" if case.shape[0] == 1 else None)
    if case.dtype == "float32":
        assert_trees_close(found, both_ways(plain.causal_conv1d, *case.draw()))


@pytest.mark.parametrize(("state", "packed"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("length", [1, 2, 30, 70])
def test_every_backend(length, state, packed, implementation):
    case = Sequences((2, length, 24), 4, activation="silu", state=state, packed=packed)
    check(case, implementation)


@pytest.mark.parametrize(
    "case",
    [
        Sequences((1, 90, 3), 70, packed=True, state=True),
        Sequences((1, 90, 3), 70, packed=True, layout="channels_first"),
        Sequences((3, 70, 3), 4, packed=True, state=True, activation="silu"),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", [None, "xla"])
def test_wide_kernels(case, name):
    check(case, name)


@pytest.mark.parametrize("layout", ["channels_last", "channels_first"])
@pytest.mark.parametrize("shape", [(2, 0, 8), (0, 5, 8)])
@pytest.mark.parametrize(("state", "packed"), [(False, False), (True, False), (True, True)])
def test_an_empty_chunk_or_batch(shape, layout, state, packed, implementation):
    case = Sequences(shape, 4, layout=layout, activation="silu", state=state, packed=packed)
    (_, new_state), _ = check(case, None if implementation == "xla" else implementation)
    if state:
        np.testing.assert_array_equal(new_state, case.draw()[0][3], strict=True)


def test_the_older_tap_of_a_single_token_has_no_gradient(implementation):
    x, w = np.ones((2, 1, 4), "f"), np.ones((2, 4), "f")
    _, dw, dbias, dstate = jk.causal_conv1d_backward(x, x, w, implementation=implementation)
    assert (dw.tolist(), dbias, dstate) == ([[0] * 4, [2] * 4], None, None)


def test_each_packed_run_is_as_if_alone():
    (x, w, bias, state), _, _ = Sequences((1, 8, 4), 4, state=True).draw()
    x[0, 3, 1] = np.nan
    f = functools.partial(jk.causal_conv1d, w=w, bias=bias, activation="silu", return_state=True)
    y, new_state = f(x, state=state, segment_ids=[[7, 3, 3, 3, 3, 3, 7, 7]])
    alone = [f(x[:, :1], state=state), f(x[:, 1:6]), f(x[:, 6:])]
    np.testing.assert_allclose(y, np.concatenate([y for y, _ in alone], 1), atol=1e-6)
    np.testing.assert_array_equal(new_state, alone[-1][1])
    assert np.isnan(y).sum() == 3


@pytest.mark.parametrize(
    ("case", "cuts"),
    [
        (Sequences((2, 90, 8), 4, activation="silu"), (1, 2, 2, 4, 75)),
        (Sequences((2, 20, 3), 3, dilation=4, layout="channels_first"), (3, 4, 15)),
        (Sequences((1, 20, 3), 4, packed=True), tuple(range(1, 20, 3))),
    ],
    ids=str,
)
def test_chunks_equal_one_call(case, cuts):
    operands, options, cotangents = case.but(state=True).draw()
    time = 2 if case.layout == "channels_first" else 1

    def in_chunks(x, w, bias, *, state, segment_ids, **options):
        ys = []
        for start, end in itertools.pairwise((0, *cuts, case.shape[1])):
            ids = None if segment_ids is None else segment_ids[:, start:end]
            if start and ids is not None and ids[0, 0] != segment_ids[0, start - 1]:
                state = jnp.zeros_like(state)  # The chunk starts a new sequence.
            chunk = jax.lax.slice_in_dim(x, start, end, axis=time)
            y, state = jk.causal_conv1d(chunk, w, bias, state=state, segment_ids=ids, **options)
            ys.append(y)
        return jnp.concatenate(ys, time), state

    whole = both_ways(jk.causal_conv1d, operands, options, cotangents)
    assert_trees_close(both_ways(in_chunks, operands, options, cotangents), whole)


@pytest.mark.optimised
@pytest.mark.parametrize("state_dtype", ["bfloat16", "float32"])
def test_decoding_with_a_donated_state(state_dtype):
    (x, w, bias, _), _, _ = Sequences((2, 6, 16), 4, dtype="bfloat16").draw()

    @functools.partial(jax.jit, donate_argnums=1)
    def step(token, state):
        return jk.causal_conv1d(token, w, bias, activation="silu", state=state, return_state=True)

    state, ys = jnp.zeros((2, 3, 16), state_dtype), []
    address = state.unsafe_buffer_pointer()
    for t in range(6):
        y, state = step(x[:, t : t + 1], state)
        ys.append(y)
    assert state.unsafe_buffer_pointer() == address
    assert_close(jnp.concatenate(ys, 1), jk.reference.causal_conv1d(x, w, bias, activation="silu"))


def test_transforms_of_packed_sequences():
    operands, options, _ = Sequences(
        (2, 9, 4), 3, activation="silu", state=True, packed=True
    ).draw()
    many_ids = np.stack([options["segment_ids"], options["segment_ids"][:, ::-1]])

    def results(function):
        def loss(x, w, bias, state, ids):
            y, state = function(x, w, bias, state=state, **options | {"segment_ids": ids})
            return jnp.sin(y).sum() + jnp.sin(state).sum()

        def second_order(ids):
            gradient = jax.grad(lambda *args: loss(*args, ids), range(4))
            return jax.jvp(gradient, operands, operands)

        return jax.jit(jax.vmap(second_order))(many_ids)

    assert_trees_close(results(jk.causal_conv1d), results(plain.causal_conv1d))


def test_a_cotangent_for_y_alone():
    (*rest, state), options, (dy, _) = Sequences((2, 5, 4), 3, state=True).draw()
    with_state = jk.causal_conv1d_backward(dy, *rest, state=state, **options)
    assert_trees_close(with_state, jk.causal_conv1d_backward(dy, *rest, state=state))
    expected = jk.reference.causal_conv1d_backward(dy, *rest, state=state)
    jax.tree.map(assert_close, with_state, expected)
