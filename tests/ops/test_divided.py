"""Sequences, the channels of dense layers, and `accelerate`, on four virtual CPU devices."""

import math
import re

import jax
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jkernels as jk
from tests.cases import Case, assert_matches_reference
from tests.core.test_sharding import CHANNELS, SPECS, choose_as_on, count, mesh, place
from tests.kernels import backends, epilogues
from tests.plain import BIAS, W, X, assert_trees_close, gradient, plain
from tests.sequences import Sequences, with_gradients

pytestmark = [pytest.mark.host, pytest.mark.optimised]

EXPLICIT, AUTO = AxisType.Explicit, AxisType.Auto
FIRST = "channels_first"


def compiled_text(f, *args):
    compiled = jax.jit(f).lower(*args).compile()
    assert count(compiled.as_text(), "all-gather") == count(compiled.as_text(), "all-to-all") == 0
    return compiled(*args), compiled.as_text()


def largest_moved(text):
    shapes = re.findall(r"\[([\d,]*)\]\S* (?:collective-permute|all-gather)(?:-start)?\(", text)
    return max(math.prod(map(int, shape.split(","))) for shape in shapes)


@pytest.mark.parametrize(
    ("case", "axes", "kind"),
    [
        (Sequences((2, 104, 8), 4, activation="silu"), ("d", "m", None), EXPLICIT),
        (Sequences((2, 24, 8), 4, state=True, packed=True), (None, "d", "m"), EXPLICIT),
        (Sequences((3, 8, 8), 3, 3, state=True, packed=True), (None, ("d", "m"), None), EXPLICIT),
        (Sequences((1, 40, 4), 4, layout=FIRST, multiplier=2), (None, ("m", "d"), None), EXPLICIT),
        (Sequences((2, 104, 8), 4, state=True, packed=True), ("d", "m", None), AUTO),
    ],
    ids=str,
)
def test_a_sharded_sequence_exchanges_only_its_halo(case, axes, kind):
    (x, w, bias, state), options, (dy, dstate) = case.draw()
    ids, (batch, time, channels) = options.pop("segment_ids"), axes
    order = slice(None, None, -1 if case.layout == FIRST else 1)
    divided, whole = (P(batch, *(axis, channels)[order]) for axis in (time, None))
    specs = divided, P(*(None, channels)[order]), P(channels), whole, P(batch, time), divided, whole
    args = place(kind, specs, (x, w, bias, state, ids, dy, dstate))

    def step(*args):
        own = options | {"segment_ids": args[4]}
        return with_gradients(jk.causal_conv1d, args[:4], own, args[5:])

    with jax.set_mesh(mesh(kind)):
        compiled = jax.jit(step).lower(*args).compile()
        found, text = compiled(*args), compiled.as_text()
    case.assert_matches_reference(*found)
    # XLA's partitioner gathers the few tokens around a state.
    assert largest_moved(text) <= dstate.size * (1 if kind == EXPLICIT else 3)
    assert count(text, "all-gather") == 0 or kind == AUTO
    assert ("jkernels_backward" in text) == (kind == EXPLICIT)
    assert found[0][0].sharding.is_equivalent_to(args[0].sharding, 3)


def run_case(case, kind, *specs, implementation=None):
    def step(x, w, bias, dy):
        y, pull_back = jax.vjp(case.layer(implementation=implementation), x, w, bias)
        return y, pull_back(dy)

    found, text = compiled_text(step, *place(kind, specs, case.draw()))
    assert_matches_reference(case, *found)
    is_data_parallel = specs[0] == P("d") and not implementation
    assert ("jkernels_backward" in text) == (kind == EXPLICIT or is_data_parallel)
    return text


@pytest.mark.parametrize(
    "case",
    [
        Case((2, 104, 8), (4,), padding="CAUSAL", activation="silu"),
        Case((2, 24, 8), (3,), padding="CAUSAL", dilation=2, op="conv", multiplier=8),
    ],
    ids=str,
)
def test_causal_padding_exchanges_a_halo_too(case):
    text = run_case(case, EXPLICIT, P("d", "m"), P(), P(), P("d", "m"))
    assert count(text, "all-reduce") == 1


DENSE = Case((2, 5, 6, 16), (1, 1), op="pointwise_conv", multiplier=16, activation="gelu")
GROUPED = DENSE.but(op="conv", kernel=(3, 2), groups=4, multiplier=4)
BOTH, INNER = P("d", None, None, "m"), P(None, None, "m")


@pytest.mark.parametrize(
    ("case", "kind", "specs"),
    [
        (DENSE, EXPLICIT, (P("d"), CHANNELS, P("m"), BOTH)),
        (DENSE, EXPLICIT, (BOTH, INNER, P(), P("d"))),
        (DENSE, AUTO, (BOTH, INNER, P(), P("d"))),
        (
            DENSE.but(op="conv", kernel=(3, 3), layout=FIRST, dtype="bfloat16", activation="relu"),
            EXPLICIT,
            (P(None, "d"), P("m", "d"), P("m"), P(None, "m")),
        ),
        (
            DENSE.but(op="conv_transpose", kernel=(2, 2), stride=2),
            EXPLICIT,
            (P(None, None, None, "d"), P(None, None, "m", "d"), P("m"), CHANNELS),
        ),
        (GROUPED, EXPLICIT, (BOTH, CHANNELS, P("m"), BOTH)),
        (GROUPED, AUTO, (BOTH, CHANNELS, P("m"), BOTH)),
        (GROUPED.but(stride=2, layout=FIRST), AUTO, (P("d"), P(), P(), P("d"))),
    ],
    ids=str,
)
def test_the_channels_of_dense_and_grouped_layers(case, kind, specs):
    run_case(case, kind, *specs)


def test_auto_axes_gather_no_depthwise_layer_with_an_accelerator_s_method(monkeypatch):
    choose_as_on("cuda", monkeypatch)
    case = Case((2, 5, 6, 8), (3, 3), stride=2)
    run_case(case, AUTO, BOTH, CHANNELS, P("m"), BOTH)
    run_case(case, AUTO, P("d"), P(), P(), P("d"), implementation="xla")


def test_weights_sharded_over_the_batch_s_axis_are_gathered():
    x, w, bias, _ = DENSE.draw()
    args = place(EXPLICIT, (P("d"), P(None, None, None, "d"), P("d")), (x, w, bias))
    assert_trees_close(
        jk.pointwise_conv(*args, **DENSE.options), jk.conv(x, w, bias, activation="gelu")
    )


def in_shard_map(f, **options):
    specs = SPECS["both"]
    return jax.shard_map(f, mesh=mesh(AUTO), in_specs=specs, out_specs=specs[0], **options)


def with_out_sharding(x, w, bias):
    options = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "feature_group_count": 16}
    return jax.nn.silu(
        lax.conv_general_dilated(x, w, (1, 1), "SAME", **options, out_sharding=BOTH) + bias
    )


@pytest.mark.parametrize(
    ("f", "kind", "specs", "on_kernels"),
    [
        (plain("silu"), EXPLICIT, "batch", True),
        (with_out_sharding, EXPLICIT, "both", True),
        (lambda *a: in_shard_map(plain("silu"))(*a), AUTO, "both", True),
        (lambda *a: in_shard_map(plain("silu"), check_vma=False)(*a), AUTO, "both", True),
        (plain("silu"), AUTO, "both", False),
        (plain("silu"), AUTO, "batch", True),
    ],
    ids=["explicit", "out_sharding", "shard_map", "unchecked", "auto", "auto batch"],
)
def test_accelerate(f, kind, specs, on_kernels):
    args, expected = place(kind, SPECS[specs]), gradient(plain("silu"))(X, W, BIAS)
    with jax.set_mesh(mesh(kind)):
        assert epilogues(jk.accelerate(f), *args) == [("bias", "silu")] * on_kernels
        for step in (gradient(jk.accelerate(f)), jk.accelerate(gradient(f))):
            found, text = compiled_text(step, *args)
            assert_trees_close(found, expected)
            assert ("jkernels_backward" in text) == on_kernels
            assert " convolution(" not in text
            assert count(text, "all-reduce") == 1


def test_accelerate_leaves_a_sharded_image_to_lax():
    args = place(EXPLICIT, (P(None, None, "d"), P(), P()))
    assert backends(jk.accelerate(plain(None)), *args) == ["lax"]


def test_a_halo_by_hand_inside_shard_map():
    (x, w, bias, _), *_ = Sequences((2, 16, 8), 4).draw()
    line = jax.make_mesh((4,), ("time",))

    @jax.jit
    @jax.shard_map(mesh=line, in_specs=P(None, "time"), out_specs=P(None, "time"))
    def layer(x):
        state = lax.ppermute(x[:, -3:], "time", [(i, i + 1) for i in range(3)])
        return jk.causal_conv1d(x, w, bias, state=state)

    found = layer(jax.device_put(x, jax.NamedSharding(line, P(None, "time"))))
    assert_trees_close(found, jk.reference.causal_conv1d(x, w, bias).astype(np.float32))
