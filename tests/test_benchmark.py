import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks import check, layers, operators, signals, with_jax
from benchmarks.models.job import Job, Outcome
from benchmarks.models.main import measure
from benchmarks.models.networks import NETWORKS
from benchmarks.sweep import cases, fit
from jkernels._backends.cpu import cost
from jkernels._backends.xla import LAX
from tests.cases import sweep

pytestmark = pytest.mark.host


def run(*arguments, module="benchmarks"):
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)


def test_it_validates_times_and_reports(tmp_path):
    done = run("9/16/3s2", "L20/8/4c", "--batch", 4, "--seconds", 0.01, "--output", tmp_path)
    assert done.returncode == 0, done.stderr
    assert "VALID" in done.stdout
    assert "fastest" not in done.stdout
    rows = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert [(row["implementation"], *row["seconds"]) for row in rows] == [
        ("cpu", "jkernels", "lax")
    ] * 4
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("contender", "name", "layout"),
    [
        ("jkernels", "5:8>16", "channels_first"),
        ("lax", "5:8>16", "channels_last"),
        ("jkernels", "9:8>16/3s2g4", "channels_last"),
        ("slices", "9/4/3s2d2", "channels_first"),
        ("slices", "L9/4/3c", "channels_last"),
    ],
)
def test_each_contender_passes_the_check(contender, name, layout):
    for step in ("fused", "backward"):
        work = check.Work.of(*layers.parse(name, [4]), step, "float32", "gelu")
        assert with_jax.measure(contender, work, 0.001, layout=layout) > 0


def test_the_sweep_times_every_candidate_and_its_file_refits_the_model(tmp_path):
    arguments = "9:4>6/3s2t@2,FIRST --no-torch --seconds 0.001 --output"
    done = run(*arguments.split(), tmp_path, module="benchmarks.sweep")
    assert done.returncode == 0, done.stderr
    forward, backward = json.loads((tmp_path / "sweep.json").read_text())["rows"]
    assert [*forward["seconds"]] == ["jkernels", "lax"]
    assert [call["results"] for call in backward["calls"]] == [["y"], ["dw"]]
    assert {"fir", "igemm", LAX.name} < forward["calls"][0]["seconds"].keys()
    timed = fit.calls(tmp_path / "sweep.json")
    assert all(time > 0 for call in timed for _, time in call)
    # Measured times are noisy, so the fit is judged on times that some rates explain exactly.
    calls = [[(terms, cost.nanoseconds(terms)) for terms, _ in call] for call in timed]
    rates = fit.fit(calls)
    assert max(fit.regret(call, rates) for call in calls) < 1.2


def test_the_sweep_draws_the_same_layers_from_a_seed_and_can_name_them():
    drawn = cases.draw(7, 30)
    assert drawn == cases.draw(7, 30) != cases.draw(8, 30)
    assert [str(cases.parse(str(case))[0]) for case in drawn] == [*map(str, drawn)]


@pytest.mark.parametrize("name", ["convolve2d 3x3", "decimate 401/16", "256 filters 1x1"])
def test_a_filter_agrees_with_scipy(name):
    seconds = signals.measure(signals.FILTERS[name], "float32", 0.001, ["scipy"])
    assert seconds.keys() == {"jkernels", "scipy"}


def test_constant_weights_are_no_arguments():
    work = check.Work.of(*layers.parse("9:8>16/3", [4]), "fused", "float32")
    layer, (x,) = with_jax.prepare("jkernels", work, layout="channels_last", constant_weights=True)
    work.check(layer(x))


def test_a_whole_network(tmp_path):
    arguments = "--networks MobileNet_V2 --side 32 --batch 2 --passes inference --seconds 0.01"
    arguments += " --profile --threads 4"
    done = run(*arguments.split(), "--output", tmp_path, module="benchmarks.models")
    assert done.returncode == 0, done.stderr
    (row,) = json.loads((tmp_path / "models.json").read_text())["rows"]
    assert [*row["seconds"]] == ["jkernels", "constant", "jax"]
    assert "peer" not in done.stdout
    assert "block" in row["profile"] and any(name.startswith("XLA ") for name in row["profile"])
    assert [*row["scaling"][0].values()][:2] == [4, True]
    assert " simulated" in done.stdout
    assert row["errors"]["jkernels"][0] < 1e-5
    assert (tmp_path / "models.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("factor", [1.01, float("nan")])
def test_a_network_with_a_wrong_gradient_is_not_timed(factor):
    def worker(task, name=None, *_):
        return Outcome(np.ones(3), [np.ones(3) * (factor if name == "jkernels" else 1)])

    contenders = {name: (worker, name) for name in ("jkernels", "jax")}
    with pytest.raises(SystemExit, match="INVALID"):
        measure(Job("mobilenet_v2", 1, 32, "float32", training=True), contenders, 0.01)


def test_operators_scale_their_batch():
    trial = operators.trial("add", "float32", 8, "mosaic_gpu", "forward")
    assert trial.shapes == ((64, 56, 56, 96), (64, 56, 56, 96), (96,))


def test_a_mistyped_layer():
    done = run("mobilenet")
    assert done.returncode == 2
    assert "mobilenet_v2" in done.stderr


@pytest.mark.parametrize("wrong", [1.0, float("nan")])
def test_a_wrong_result_is_not_timed(wrong):
    work = check.Work.of(*layers.parse("5/4/3", [4]), "forward", "float32")
    y = work.expected["y"][[0, 1, 2, 0]]
    work.check([y])
    y[3, 0, 0, 0] += wrong
    with pytest.raises(ArithmeticError, match="y is wrong"):
        work.check([y])


def test_cost_counts_no_padding():
    (layer,) = layers.parse("3/5/3", [2])
    assert layer.cost("forward", 4) == (2 * 7 * 7 * 10, 4 * 18 * 10)


@pytest.mark.peers
@pytest.mark.parametrize("network", sweep([*NETWORKS], slice(1, None, 5)))
def test_a_network_is_the_same_in_pytorch(network):
    from benchmarks.models import with_jax, with_torch

    job = Job(network, 2, 32, "float32", training=False, layout="channels_first")
    parameters = with_jax.draw(job)
    peer = with_torch.prepare("cpu", job, parameters)
    assert with_jax.prepare("constant", job, parameters).errors(peer)[0] < 1e-5
