"""The whole way to TPU machine code, with the real compiler and no TPU. See tests/compile-tpu."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import topologies
from jax.sharding import AxisType

import jkernels as jk
from benchmarks import layers
from jkernels._backends.tpu.convolution import MAX_TAPS
from tests.backends.tpu.cases import (
    FORCED,
    SEQUENCES,
    odd_cases,
    own_candidate,
    pointwise,
    training,
)
from tests.cases import SHARED
from tests.plain import BIAS, XS, W, gradient, ours
from tests.sequences import Sequences, random_sequences, with_gradients

pytestmark = pytest.mark.libtpu
sweep = pytest.mark.sweep

CHIPS = ("v5e", "v6e")
DTYPES = ("bfloat16", "float32")
NAMED = {"implementation": "mosaic_tpu"}

ACTIVATIONS = {
    "mobilenet_v2": "relu6",
    "mobilenet_v3": "hard_swish",
    "efficientnet_b0": "silu",
    "mamba": "silu",
    "pointwise": "gelu",
}
LAYERS = {
    layer: ACTIVATIONS.get(suite)
    for suite in (*layers.MODELS, "pointwise")
    for layer in layers.parse(suite, [32])
}


@functools.cache
def devices(chip):
    return topologies.get_topology_desc(f"{chip}:2x2", "tpu").devices


def kernels(chip, function, *args):
    """Compiles for one chip, and counts the Pallas kernels in the result."""
    sharding = jax.sharding.SingleDeviceSharding(devices(chip)[0])
    types = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), args)
    return count(jax.jit(function).lower(*types).compile())


def count(compiled):
    return compiled.as_text().count('custom_call_target="tpu_custom_call"')


def on_chips(cases, quick):
    """Each case on each chip. The `quick` ones are outside the sweep, on the chips in turn."""
    turns = {case: CHIPS[index % 2] for index, case in enumerate(quick)}
    assert set(quick) <= set(cases)
    return [
        pytest.param(
            case, chip, marks=() if turns.get(case) == chip else sweep, id=f"{case}-{chip}"
        )
        for case in cases
        for chip in CHIPS
    ]


@pytest.mark.parametrize(
    ("name", "chip"),
    on_chips(
        [f"{layer.name},{dtype}" for layer in LAYERS for dtype in DTYPES],
        quick=[
            "112/96/3s2,bfloat16",
            "56/144/5s2,float32",
            "14/384/7,bfloat16",
            "L4096/4096/4c,bfloat16",
            "7:1152>192,float32",
            "56:24>144,bfloat16",
        ],
    ),
)
def test_model_layers(name, chip):
    name, dtype = name.split(",")
    (layer,) = layers.parse(name, [32])
    options = layer.options | NAMED | {"activation": LAYERS[layer]}
    if layer.outputs and dtype == "float32":
        options["precision"] = "highest"
    shapes = (*layer.shapes(None), layer.w_shape[-1:])
    step = training(functools.partial(getattr(jk, layer.op), **options))
    args = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    if layer.rank == 3 or math.prod(layer.kernel) > MAX_TAPS:
        with pytest.raises(ValueError, match=r"cannot run.*(1D and 2D|up to 64 taps)"):
            kernels(chip, step, *args)
    else:
        assert kernels(chip, step, *args) == 2


@pytest.mark.parametrize(
    ("case", "chip"),
    on_chips(
        [
            Sequences((8, length, channels), 4, activation="silu", dtype=dtype, **options)
            for length, options in (
                (1, {"state": True}),
                (4096, {"state": True, "packed": True}),
            )
            for channels in (1536, 4096, 8192)
            for dtype in DTYPES
        ]
        + SEQUENCES
        + [
            case.but(layout="channels_last", multiplier=1)
            for case in dict.fromkeys(random_sequences(7, 12))
        ],
        quick=SEQUENCES[::2],
    ),
)
def test_segments_state_and_decoding(case, chip):
    batch, length, channels = case.shape
    history = (case.taps - 1) * case.dilation

    def step(x, w, bias, state, ids):
        options = {"activation": case.activation, "dilation": case.dilation, "return_state": True}
        options |= NAMED | {"segment_ids": ids if case.packed else None}
        operands = (x, w, bias, state if case.state else None)
        return with_gradients(jk.causal_conv1d, operands, options, (x, state))

    shapes = (case.shape, (case.taps, channels), (channels,), (batch, history, channels))
    args = [jax.ShapeDtypeStruct(shape, case.dtype) for shape in shapes]
    assert kernels(chip, step, *args, jax.ShapeDtypeStruct((batch, length), jnp.int32)) >= 2


@pytest.mark.parametrize(("name", "chip"), on_chips(FORCED, quick=["rows and columns, strided"]))
def test_each_path(name, chip):
    assert kernels(chip, FORCED[name].both_ways(), *FORCED[name].case.draw()) == 2


ODD = odd_cases(0, 120)
# The most channels that fit the default limit on VMEM and the raised one, and a few more.
WIDEST = [
    pointwise((1, 4096, 256), outputs, activation="silu", dtype=dtype)
    for dtype, widths in (("bfloat16", (2943, 11135, 11137)), ("float32", (1407, 5503, 5505)))
    for outputs in widths
]


@pytest.mark.parametrize(("case", "chip"), on_chips(SHARED + ODD + WIDEST, quick=ODD[:4]))
def test_what_is_accepted_compiles(case, chip):
    step = training(functools.partial(getattr(jk, case.op), **case.options, **NAMED))
    if own_candidate(case.problem("tpu")).unsupported:
        with pytest.raises(ValueError, match=r"cannot run.*VMEM"):
            kernels(chip, step, *case.types)
    else:
        assert kernels(chip, step, *case.types) == 2


def test_sets_of_weights_with_x64_and_strict_promotion():
    per_example = jax.vmap(gradient(ours("relu6", "mosaic_tpu")), (0, None, None))
    with jax.enable_x64(), jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert kernels("v5e", per_example, XS, W, BIAS) == 2


@pytest.mark.parametrize("way", ["explicit axes", "shard_map"])
def test_four_chips_gather_nothing(way):
    kind = AxisType.Explicit if way == "explicit axes" else AxisType.Auto
    mesh = jax.sharding.Mesh(np.reshape(devices("v5e"), (2, 2)), ("n", "c"), axis_types=(kind,) * 2)
    specs = jax.P("n", None, None, "c"), jax.P(None, None, None, "c"), jax.P("c")
    layer = ours("relu", "mosaic_tpu")
    if way == "shard_map":
        layer = jax.shard_map(layer, mesh=mesh, in_specs=specs, out_specs=specs[0])
    args = [
        jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=jax.NamedSharding(mesh, spec))
        for shape, spec in zip(((4, 8, 8, 256), (3, 3, 1, 256), (256,)), specs, strict=True)
    ]
    compiled = jax.jit(training(layer)).lower(*args).compile()
    assert count(compiled) == 2
    assert "all-gather" not in compiled.as_text()


def _ones(*shapes):
    return [np.ones(shape, np.float32) for shape in shapes]


IMAGES = (2, 5, 6, 4)
OPS = {
    "conv": (_ones(IMAGES, (3, 3, 2, 6), 6), {"groups": 2, "stride": 2, "activation": "relu"}),
    "depthwise_conv": (_ones(IMAGES, (3, 3, 1, 8)), {"padding": (-1, 2), "activation": "gelu"}),
    "pointwise_conv": (_ones(IMAGES, (4, 3)), {"precision": "highest"}),
    "conv_transpose": (_ones(IMAGES, (3, 3, 2, 4), 2), {"stride": 2}),
    "causal_conv1d": (
        _ones((2, 5, 4), (3, 4)),
        {"state": np.ones((2, 2, 4), np.float32), "segment_ids": np.arange(10).reshape(2, 5) // 3},
    ),
    "add": (_ones(IMAGES, 4, (6, 1)), {}),
    "add_cyclic": (_ones(IMAGES, 7), {}),
    "multiply": (_ones(IMAGES, (6, 1)), {}),
}


def test_every_op_is_listed():
    assert {f"{op}_backward" for op in OPS} == {op for op in jk.__all__ if "_backward" in op}


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float32", marks=sweep)])
@pytest.mark.parametrize(("op", "chip"), on_chips(OPS, quick=OPS))
def test_every_op_through_xla_which_is_the_default(op, chip, dtype):
    args, options = OPS[op]

    def both_ways(*args):
        y = getattr(jk, op)(*args, **options)
        return y, getattr(jk, f"{op}_backward")(y, *args, **options)

    assert kernels(chip, both_ways, *(array.astype(jnp.dtype(dtype)) for array in args)) == 0


@pytest.mark.parametrize("chip", ["v5e", pytest.param("v6e", marks=sweep)])
def test_the_replacements_for_lax_through_xla(chip):
    options = {"window_strides": (1, 1), "padding": "SAME", "feature_group_count": 4}
    drop_in = functools.partial(jk.conv_general_dilated, **options)
    accelerated = jk.accelerate(functools.partial(jax.lax.conv_general_dilated, **options))
    for layer in (drop_in, accelerated):
        assert kernels(chip, training(layer), *_ones((2, 4, 5, 6), (4, 1, 3, 3))) == 0
