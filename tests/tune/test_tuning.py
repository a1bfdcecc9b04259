"""How a tuning is applied, and its file."""

import json
import os
import pickle
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jkernels as jk
from jkernels._core import choice
from jkernels._core.placement import Device
from jkernels._rewrite import explain, stage
from jkernels._tune import passes
from tests.plain import assert_trees_close
from tests.tune.programs import P, X, conv, depthwise, edited, forcing, kernels, loss

pytestmark = [pytest.mark.host, pytest.mark.filterwarnings("error:jkernels")]

SAMPLE = Path(__file__).with_name("tuning_1.json")


def in_a_loop(p, x):
    return lax.scan(lambda x, _: (jax.checkpoint(depthwise)(p, x), None), x, length=2)[0].sum()


@pytest.mark.parametrize("fn", [loss, in_a_loop])
@pytest.mark.parametrize("is_grad_inside", [False, True])
def test_it_reaches_both_passes(fn, is_grad_inside):
    def step(**tuning):
        if is_grad_inside:
            return jk.accelerate(jax.grad(fn), **tuning)
        return jax.grad(jk.accelerate(fn, **tuning))

    fast = step(tuning=forcing("cpu: fir", step(), P, X))
    assert set(kernels(fast, P, X)) == {"fir"}
    assert set(re.findall(r'layers = "(\w+)', jax.jit(fast).lower(P, X).as_text())) == {"fir"}
    assert_trees_close(jax.jit(fast)(P, X), jax.grad(fn)(P, X))
    assert "fir" not in kernels(step(), P, X)


def test_a_named_backend_and_an_export_come_first():
    tuning = forcing("cpu: fir", depthwise, P, X)
    named = jk.accelerate(depthwise, implementation="xla", tuning=tuning)
    assert kernels(named, P, X) == ["shifted slices"]
    exported = jax.export.export(jax.jit(jk.accelerate(depthwise, tuning=tuning)))(P, X)
    assert "custom_call @jkernels" not in exported.mlir_module()


@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs JAX 0.11.2")
@pytest.mark.parametrize(("platform", "backend"), [("cuda", "mosaic_gpu"), ("tpu", "mosaic_tpu")])
def test_it_brings_an_opt_in_kernel_into_use(platform, backend, monkeypatch):
    def layer(x, w, bias):
        return jax.nn.relu(conv(x, w) + bias)

    def calls(**tuning):
        traced = jax.jit(jk.accelerate(layer, **tuning)).trace(*args)
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        return text.count("stablehlo.custom_call"), text.count("stablehlo.convolution")

    for module in (explain, stage):
        monkeypatch.setattr(module, "placement", lambda _: (platform, 1))
    args = [jnp.ones(s, jnp.bfloat16) for s in ((2, 8, 8, 128), (1, 1, 128, 128), (128,))]
    tuning = forcing(backend, layer, *args)
    (entry,) = tuning._entries
    assert entry.step == "y, bias clamp(0,inf)"
    assert calls(tuning=tuning) == (1, 0)
    # Its choice holds even if the release that stored it had that as its default.
    assert calls(tuning=jk.Tuning([entry._replace(default=entry.choice)])) == (1, 0)
    assert calls() == calls(tuning=edited(tuning, choice=entry.default)) == (0, 1)


def dense(p, x):
    return conv(x, p["dense"], precision="highest")


@pytest.mark.parametrize(
    ("fn", "fields", "reason"),
    [
        (jax.grad(loss), {"device": "NVIDIA H200"}, "made on NVIDIA H200, and this is cpu"),
        (jax.grad(loss), {"choice": "cpu: fir, sse2"}, "'cpu: fir, sse2' is no candidate"),
        (depthwise, {"choice": "cpu: fft, portable"}, "no candidate"),
        (dense, {"choice": "cpu: winograd, portable"}, "no candidate"),
    ],
    ids=["device", "gone", "unsupported", "rounds too much"],
)
def test_an_entry_that_does_not_apply_gives_one_warning(fn, fields, reason):
    fast = jk.accelerate(fn, tuning=edited(forcing("cpu: fir", fn, P, X), **fields))
    with pytest.warns(UserWarning, match=reason) as said:
        found = jax.jit(fast).lower(P, X).as_text()
        assert kernels(fast, P, X) == kernels(jk.accelerate(fn), P, X)
    assert len(said) == 1
    assert found.count("custom_call") == jax.jit(jk.accelerate(fn)).lower(P, X).as_text().count(
        "custom_call"
    )


def sample_program(p, x):
    """Stored files name its passes, so it must not change."""
    y = jk.causal_conv1d(x[:, 0], p["taps"][0], dilation=2, segment_ids=x[:, 0, :, 0] > 0)
    first = jk.conv(x, jnp.ones((4, 9, 1, 2)), layout="channels_first", precision="highest")
    up = jax.nn.leaky_relu(conv(x, lax.stop_gradient(jnp.ones((1, 1, 16, 96)))))
    return jax.grad(loss)(p, x), y, first, conv(up, jnp.ones((3, 3, 1, 96)))


def test_a_file_of_version_1_still_applies(monkeypatch):
    tuning = jk.Tuning.load(SAMPLE)
    wanted = {choice.signature(problem) for problem, _ in passes(sample_program, P, X)}
    unprepared = {(layer, step.replace(", prepared", "")) for layer, step in wanted}
    assert {(e.layer, e.step.replace(", prepared", "")) for e in tuning._entries} == unprepared
    assert "dropped" in str(tuning).splitlines()[-1]

    monkeypatch.setattr(choice, "device_name", lambda _: "cpu avx512")
    fast = jk.accelerate(sample_program, tuning=tuning)
    taken = [entry.candidate for entry in explain.entries(fast, P, X)]
    assert all(candidate.is_tuned for candidate in taken)
    assert {e.choice for e in tuning._entries} - {*map(str, taken)} == {"cpu: gemm, portable"}
    assert_trees_close(jax.jit(fast)(P, X), sample_program(P, X))


def test_a_device_has_its_instruction_set_in_its_name():
    ((problem, _),) = passes(depthwise, P, X)
    assert choice.device_name(problem) == f"cpu {choice.choose(problem).configuration.isa}"
    card = problem.replace(platform="cuda", device=Device("NVIDIA H200"))
    assert choice.device_name(card) == "NVIDIA H200"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_an_editor_saves_it(encoding, tmp_path):
    (path := tmp_path / "t.json").write_text(SAMPLE.read_text(), encoding, newline="\r\n")
    tuning = jk.Tuning.load(str(path))
    assert tuning == jk.Tuning.load(SAMPLE) == pickle.loads(pickle.dumps(tuning))
    tuning.save(path)
    assert path.read_text() == SAMPLE.read_text()


def _with_entry(**fields):
    return lambda content: content | {"entries": [content["entries"][0] | fields]}


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda content: json.dumps(content)[:200].encode(), "line 1 column"),
        (lambda _: b"", "Expecting value"),
        (lambda _: b"\x89PNG\r\n", "decode"),
        (lambda content: [content], '"version"'),
        (lambda content: content | {"version": "1"}, '"version"'),
        (lambda content: content | {"version": 2}, "version 2, and this reads 1; upgrade"),
        (lambda content: content | {"entries": {}}, '"entries" must be a list'),
        (lambda content: content | {"entries": [3]}, "entry 1 must be an object"),
        (lambda content: content | {"entries": [{}]}, 'entry 1 has no "device"'),
        (lambda content: content | {"entries": content["entries"][:1] * 2}, "entries 1 and 2"),
        (lambda content: content | {"dropped": [1]}, '"dropped"'),
        (_with_entry(choice={"rows": 99}), '"choice" of entry 1 must be a string'),
        (_with_entry(seconds=float("nan")), '"seconds" of entry 1 must be a time'),
    ],
)
def test_a_damaged_file(damage, cause, tmp_path):
    content, path = damage(json.loads(SAMPLE.read_text())), tmp_path / "t.json"
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    with pytest.raises(ValueError, match=f"t.json is not a valid tuning file: .*{cause}"):
        jk.Tuning.load(path)


def test_a_failed_save_loses_nothing(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "t.json").write_text("earlier")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*t\.json'"):
        jk.Tuning.load(SAMPLE).save(path)
    assert [own.read_text() for own in tmp_path.iterdir()] == ["earlier"]
