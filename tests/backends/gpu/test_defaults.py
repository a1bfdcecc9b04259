"""The defaults compile for each kind of NVIDIA card, in little memory. Needs --assemble."""

import dataclasses
import functools
import itertools

import jax
import pytest

from tests.backends import accelerators as own
from tests.backends.gpu.cards import CARDS, mesh_of
from tests.cases import sweep

pytestmark = [pytest.mark.assemble, pytest.mark.optimised]

ONE, DATA, DATA_AND_MODEL = (1,), (2,), (2, 2)
SLACK = 2**20  # bytes, for partial sums where plain JAX needs next to nothing


def wide(layer):
    return dataclasses.replace(layer, dtype="float32")


QUICK = [
    (own.CONFORMER, "8.0", ONE),
    (own.CONFORMER, "10.0", DATA),
    (own.Layer(own.SEQUENCE, (64,)), "9.0", ONE),
    (wide(own.Layer(own.SEQUENCE, (7,))), "8.9", ONE),
    (wide(own.ATROUS), "8.9", DATA),
    (dataclasses.replace(own.MAMBA, state=True), "9.0", DATA),
    (wide(own.PACKED), "8.9", ONE),
    (own.MOBILENET, "8.0", DATA),
    (own.CONVNEXT, "9.0", DATA_AND_MODEL),
    (own.DENSE, "9.0", ONE),
    (own.RESNEXT, "9.0", DATA),
    (own.Layer(own.VOLUME, (3, 3, 3)), "10.0", ONE),
]
EVERY = itertools.product(
    [*own.LAYERS, *map(wide, own.LAYERS), *own.NETWORKS], CARDS, [ONE, DATA, DATA_AND_MODEL]
)
TRIALS = [*dict.fromkeys([*QUICK, *EVERY])]


@pytest.mark.parametrize(
    "trial", sweep(TRIALS, slice(len(QUICK))), ids=lambda t: "-".join(map(str, t))
)
def test_it_compiles_in_at_most_twice_plain_jax_s_memory(trial):
    program, capability, shape = trial
    types, known = program.types(mesh_of(capability, shape)), {}

    def memory(function):
        """Many of the programs are the same, and each is compiled once."""
        lowered = jax.jit(functools.partial(function)).lower(*types)
        if (text := lowered.as_text().partition("\n")[2]) not in known:
            known[text] = lowered.compile().memory_analysis().temp_size_in_bytes
        return known[text]

    ways = own.WAYS[isinstance(program, own.Network) :]
    for passes in (program.forward, program.step):
        allowed = 2 * memory(passes("plain")) + SLACK
        for way in ways:
            assert memory(passes(way)) <= allowed, f"{passes.__name__}, {way}"
