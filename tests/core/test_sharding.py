"""Four virtual CPU devices in a 2x2 mesh, against the unsharded result."""

import functools
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jkernels as jk
from jkernels._backends import xla
from jkernels._core import parts
from tests.cases import assert_close
from tests.kernels import backends
from tests.ops.test_every_op import CALLS, forward_and_backward
from tests.plain import BIAS, XS, W, X, assert_trees_close, gradient, ours, plain

pytestmark = [pytest.mark.host, pytest.mark.optimised]

CHANNELS = P(None, None, None, "m")
SPECS = {
    "batch": (P("d"), P(), P()),
    "channels": (CHANNELS, CHANNELS, P("m")),
    "both": (P("d", None, None, "m"), CHANNELS, P("m")),
}


def mesh(kind):
    return jax.make_mesh((2, 2), ("d", "m"), axis_types=(kind, kind))


def place(kind, specs, args=(X, W, BIAS)):
    return [
        None if a is None else jax.device_put(a, jax.NamedSharding(mesh(kind), s))
        for a, s in zip(args, specs, strict=True)
    ]


def run(transform, args, f=None):
    """Checks the result, and returns the compiled program."""
    compiled = jax.jit(transform(f or ours("silu", None))).lower(*args).compile()
    assert_trees_close(compiled(*args), jax.jit(transform(plain("silu")))(*jax.device_get(args)))
    return compiled.as_text()


def choose_as_on(platform, monkeypatch):
    kernels = xla.BACKEND.kernels
    own = kernels["convolution"]
    monkeypatch.setitem(kernels, "convolution", lambda p: own(p.replace(platform=platform)))


def count(text, collective):
    return len(re.findall(rf" {collective}(?:-start)?\(", text))


@pytest.mark.parametrize("specs", SPECS)
def test_explicit_axes_keep_the_kernel(specs):
    with jax.set_mesh(mesh(AxisType.Explicit)):
        text = run(gradient, place(AxisType.Explicit, SPECS[specs]))
    assert "jkernels_backward" in text
    assert count(text, "all-gather") == 0
    assert count(text, "all-reduce") == (specs != "channels")


def test_explicit_axes_without_a_current_mesh():
    args = place(AxisType.Explicit, SPECS["both"])
    assert "jkernels_forward" in run(lambda f: f, args)
    assert_trees_close(ours("silu", None)(*args), plain("silu")(X, W, BIAS))


@pytest.mark.parametrize(
    ("transform", "specs", "x"),
    [
        (gradient, (P(None, None, "d"), P(), P()), X),
        (lambda f: jax.vmap(gradient(f), (0, None, None)), SPECS["batch"], XS),
        (lambda f: lambda *a: jax.jvp(gradient(f), a, a)[1], SPECS["both"], X),
        (lambda f: jax.grad(lambda *a: f(*a).sum(), 2), SPECS["both"], X),
    ],
    ids=["space", "per_example", "second_order", "bias_only"],
)
def test_explicit_axes_under_other_transforms(transform, specs, x):
    with jax.set_mesh(mesh(AxisType.Explicit)):
        assert 'custom_call_target="jkernels_' in run(
            transform, place(AxisType.Explicit, specs, (x, W, BIAS))
        )


@pytest.mark.parametrize("implementation", ["cpu", "xla"])
@pytest.mark.parametrize("check_vma", [True, False])
def test_inside_shard_map(check_vma, implementation):
    specs = SPECS["both"]
    f = jax.shard_map(
        ours("silu", implementation),
        mesh=mesh(AxisType.Auto),
        in_specs=specs,
        out_specs=specs[0],
        check_vma=check_vma,
    )
    assert count(run(gradient, place(AxisType.Auto, specs), f), "all-gather") == 0


@pytest.mark.parametrize("specs", ["channels", "both"])
def test_auto_axes_on_channels_take_xla_and_gather_nothing(specs):
    args = place(AxisType.Auto, SPECS[specs])
    text = run(gradient, args)
    assert 'custom_call_target="jkernels_' not in text
    assert count(text, "all-gather") == 0
    assert backends(ours("silu", None), *args) == ["xla"]


@pytest.mark.parametrize("route", ["partitioner", "shard_map"])
@pytest.mark.parametrize(
    ("transform", "specs", "x", "sums"),
    [
        (gradient, SPECS["batch"], np.concatenate([X, -X]), 1),
        (gradient, (P(("m", "d")), P(), P()), np.concatenate([X, -X]), 1),
        (lambda f: jax.vmap(gradient(f), (0, None, None)), SPECS["batch"], XS, 0),
        (lambda f: jax.vmap(f, (0, None, None)), (P(None, "d"), P(), P()), XS[:3], 0),
    ],
    ids=["batch", "two axes", "per example", "inner axis"],
)
def test_a_batch_over_auto_axes_keeps_the_kernel(transform, specs, x, sums, route, monkeypatch):
    """The Pallas kernels' route runs here on the CPU's."""
    monkeypatch.setattr(parts, "PARTITIONED", ("cpu",) * (route == "partitioner"))
    jax.clear_caches()
    args = place(AxisType.Auto, specs, (x, W, BIAS))
    text = run(transform, args)
    assert 'custom_call_target="jkernels_' in text
    assert ("_partitioned" in text) == (route == "partitioner")
    assert [count(text, name) for name in ("all-gather", "all-to-all", "all-reduce")] == [
        0,
        0,
        sums,
    ]
    assert set(backends(transform(ours("silu", None)), *args)) == {"cpu"}


@pytest.mark.parametrize("way", ["in_shardings", "constraint"])
def test_an_ordinary_mesh_that_the_arguments_do_not_show(way):
    by_batch = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], "data"), P("data"))

    def step(x, *rest):
        x = jax.lax.with_sharding_constraint(x, by_batch) if way == "constraint" else x
        return gradient(jk.accelerate(plain("silu")))(x, *rest)

    options = {"in_shardings": (by_batch, None, None)} if way == "in_shardings" else {}
    compiled = jax.jit(step, **options).lower(X, W, BIAS).compile()
    assert "jkernels_backward_partitioned" in compiled.as_text()
    assert count(compiled.as_text(), "all-gather") == 0
    assert_trees_close(compiled(X, W, BIAS), gradient(plain("silu"))(X, W, BIAS))


@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs JAX 0.11.2")
@pytest.mark.parametrize(("platform", "name"), [("cuda", "mosaic_gpu"), ("tpu", "mosaic_tpu")])
def test_a_pallas_kernel_gets_one_device_s_share_of_an_auto_batch(platform, name):
    traced = jax.jit(gradient(ours("silu", name))).trace(*place(AxisType.Auto, SPECS["batch"]))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert text.count("sdy.manual_computation") == 2
    assert len(re.findall("custom_call @(mosaic_gpu|tpu_custom_call)", text)) == 2


@pytest.mark.parametrize(
    "specs",
    [
        *SPECS.values(),
        (P(("d", "m")), P(), P()),
        (P("d"), CHANNELS, P("m")),
        (P(None, None, "d"), P(), P()),
    ],
    ids=str,
)
def test_auto_axes_do_not_double_the_weight_gradient_of_lax(specs, monkeypatch):
    """Before JAX 0.12.1, XLA does so where two devices hold the same part of x."""
    choose_as_on("tpu", monkeypatch)
    jax.clear_caches()
    args = place(AxisType.Auto, specs, (np.concatenate([X, -X / 2]), W, BIAS))
    step = gradient(ours("silu", "xla"))
    run(gradient, args, ours("silu", "xla"))
    has_copies = len(jax.tree.leaves(tuple(specs[0]))) < 2 and jax.__version_info__ < (0, 12, 1)
    assert jax.jit(step).lower(*args).as_text().count("stablehlo.convolution") == 3 - has_copies


def test_a_named_kernel_runs_under_auto_axes():
    args = place(AxisType.Auto, SPECS["both"])
    assert "jkernels_backward" in run(gradient, args, ours("silu", "cpu"))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("op", CALLS)
def test_every_op_with_a_sharded_batch(op, kind):
    (x, *rest), _ = CALLS[op]
    with jax.set_mesh(mesh(kind)):
        step = jax.jit(functools.partial(forward_and_backward, jk, op))
        actual = step(jax.device_put(x, P("d")), *rest)
    jax.tree.map(assert_close, actual, forward_and_backward(jk.reference, op, x, *rest))
