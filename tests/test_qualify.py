"""`benchmarks/qualify`, for real on the CPU."""

import json

import jax
import pytest

from benchmarks.qualification import items, programs
from benchmarks.qualification import with_jax as in_jax
from benchmarks.qualification.main import Outcome, Results
from benchmarks.sweep import cases, with_jax
from jkernels._backends.cpu.choice import KERNELS
from jkernels._core import choice
from jkernels._core.placement import Device
from tests.test_benchmark import run

pytestmark = pytest.mark.host


def test_it_checks_then_times_and_resumes(tmp_path):
    def qualify():
        arguments = "9/2/3@4,float64 --no-torch --seconds 0.001 --output"
        done = run(*arguments.split(), tmp_path, module="benchmarks.qualification")
        assert done.returncode == 0, done.stderr
        return done.stdout

    text, path = qualify(), tmp_path / "qualify.jsonl"
    assert text.index("default: 3 right") < text.rindex("right on cpu: fir")
    assert "fft: 0 right" in text and "fir: 3 right" in text
    lines = path.read_text().split("\n")[1:]
    assert [json.loads(line)["item"]["task"] for line in lines[:6]] == ["check"] * 3 + ["time"] * 3
    assert [*tmp_path.iterdir()] == [path]

    path.write_text("\n".join(lines)[:-9])
    text = qualify()
    assert "right on" not in text and text.count(" us, ") == 1
    assert json.loads(path.read_text().split("\n")[-1])["item"] == json.loads(lines[-1])["item"]


def test_a_training_step_is_checked_against_plain_jax():
    item = items.Item("check", "dwconv_nhwc", "mobilenet@1,float32", "training")
    assert "cpu" in in_jax.check(item)
    program = programs.of(item)
    y, gradients = program.lax(*program.args)
    with pytest.raises(ArithmeticError, match="differs from plain JAX"):
        program.check((y, [1.01 * gradient for gradient in gradients]))


def test_on_a_card_only_the_pallas_kernels_are_checked_side_by_side():
    shared = [i for stage in items.stages("gpu", []) if not stage.is_alone for i in stage.items]
    assert {item.kernel for item in shared} == {"stencil", "Toeplitz", "matmul"}
    assert {(item.task, item.step) for item in shared} == {
        ("check", step) for step in ("fused", "backward", "scaled")
    }


def test_what_is_wrong_is_not_timed_and_another_set_up_starts_afresh(tmp_path):
    check, timing, *_ = (stage.items[0] for stage in items.stages("cpu", ["9/16/3@4"]))
    Results(tmp_path / "r", {"jax": "1"}).add(check, Outcome(failure="y is wrong"))
    results = Results(tmp_path / "r", {"jax": "1"})
    assert not results.is_due(check) and not results.is_due(timing)
    assert results.verdict("default", [check, timing]) == "default: 0 right, 1 FAILED"
    assert Results(tmp_path / "r", {"jax": "2"}).is_due(check)


@pytest.mark.parametrize(
    ("platform", "kind"), [("cpu", "cpu"), ("gpu", "NVIDIA H200"), ("tpu", "TPU v5p")]
)
def test_each_family_takes_its_layers(platform, kind):
    if platform != "cpu" and jax.__version_info__ < (0, 11, 2):
        pytest.skip("needs JAX 0.11.2")
    assert items.LAYERS["cpu"].keys() == {items.DEFAULT, *(kernel.name for kernel in KERNELS)}
    for kernel, words in items.LAYERS[platform].items():
        for case in (case for word in words.split() for case in cases.parse(word)):
            for problem in with_jax.problems(case, "forward") + with_jax.problems(case, "backward"):
                own = problem.replace(platform=platform.replace("gpu", "cuda"), device=Device(kind))
                if kernel == items.DEFAULT:
                    assert (choice.choose(own).backend == "xla") == (platform != "cpu"), case
                else:
                    able = (c for c in choice.tunable(own) if c.backend != "xla")
                    assert any(c.configuration.kernel.name == kernel for c in able), case
