import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import jkernels
from benchmarks import operators
from jkernels import _cli


@pytest.fixture
def run(capsys, monkeypatch):
    monkeypatch.setattr(_cli, "_SECONDS", 0.001)

    def command(line):
        try:
            status = _cli.main(line.split())
        except SystemExit as stop:
            status = stop.code
        return status, "".join(capsys.readouterr())

    return command


@pytest.mark.parametrize(
    "line",
    [
        "Depthwise 2,9,9,16 3,3,1,16 --padding SAME --stride 2 --bias --activation ReLU6",
        "conv 1x4x9x8 6x2x3x3 --layout channels-first --groups 2 --padding=-2:1,0:3 --clamp=-0.1:",
        "conv 1x9x4 3x4x2 --padding 2:0 --dilation 2 --dtype float64",
        "pointwise_conv 2x17x5 5x7 --dtype bfloat16 --activation gelu --bias",
        "conv_transpose 1x4x4x6 3x3x2x6 --stride 2,1 --output-padding 1,0 --padding 1 --bias",
        "causal_conv1d 2x20x8 4x8 --activation silu --state --segments 3 --bias",
        "add 2x3 3 scalar --dtype float16",
        "add_cyclic 11 5",
        "multiply 5x2x1x7 2x6x7",
    ],
)
def test_each_op_validates_with_its_gradients(line, run):
    status, text = run(f"{line} --backward")
    assert (status, text.splitlines()[-1]) == (0, "VALID"), text
    assert all(word in text for word in ("implementation:", "GFLOP/s", "GB/s", "plain JAX"))


def test_json_with_arrays_is_seeded(run):
    reports = [
        json.loads(run(f"multiply 2x3 3 --dtype int32 --json --print --seed {s}")[1])
        for s in (1, 1, 2)
    ]
    arrays = reports[0]["arrays"]
    assert arrays["y"][1][2] == arrays["a"][1][2] * arrays["b"][2]
    assert arrays == reports[1]["arrays"] != reports[2]["arrays"]
    assert reports[0]["speedup"] == reports[0]["plain_jax_seconds"] / reports[0]["seconds"]


def test_a_wrong_result_is_listed_and_not_timed(run, monkeypatch):
    monkeypatch.setattr(jkernels, "add", lambda a, b: a - b)
    status, text = run("add 4x5 5")
    assert (status, text.splitlines()[-1]) == (1, "INVALID")
    assert "[0, 0]: expected" in text
    assert "time:" not in text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("depthwise_conv 100000x9999x9999x64 3x3x1x64", "GiB of host memory"),
        ("multiply 1000000x1 1x1000000", "GiB of host memory"),
        ("conv 1x8x8x4 3x3x7x4", "w must have shape"),
        ("conv 1x8x8x4", "takes two shapes, x and w; got 1"),
        ("conv 1x8x-8x4 3x3x4x4", "invalid shape value"),
        ("conv 1x8x8x4 3x3x4x4 --implementation mosaic_gpu", "cannot run this convolution"),
        ("conv 1x8x8x4 3x3x4x4 --dtype int32", "only for add"),
        ("add 3 3 --stride 2", "add takes no --stride"),
        ("conv 1x8x4 3x4x4 --state", "conv takes no --state"),
        ("causal 1x0x4 4x4 --segments 2 --state", "at least one token"),
        ("depthwise 1x8x8x3 3x3x1x3 --stride 99999999999999999999", "must fit a 64-bit integer"),
        (f"add {'1x' * 66}1 1", "up to 64 axes"),
        ("subtract 3 3", "invalid choice"),
    ],
)
def test_requests_that_cannot_run(line, message, run):
    status, text = run(line)
    assert status == 2
    assert message in text


def test_a_limit_on_the_process_s_memory(run, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("resource"), "getrlimit", lambda _: (2**30, 2**30))
    status, text = run("depthwise 64x112x112x96 3x3x1x96")
    assert status == 2 and "there are 1.0" in text


@pytest.mark.parametrize("implementation", ["cpu", "xla"])
@pytest.mark.parametrize("options", ["--stride 100000", "--stride 100000 --padding 100000"])
def test_a_huge_stride_needs_no_memory(options, implementation, run):
    line = f"depthwise 1x8x8x3 3x3x1x3 {options} --backward --implementation {implementation}"
    status, text = run(line)
    assert status == 0 and text.endswith("\nVALID\n")


@pytest.mark.host
def test_info(run):
    status, text = run("info")
    rows = dict(re.split("  +", line, maxsplit=1) for line in text.splitlines())
    assert status == 0 and rows["jkernels"].startswith(jkernels.__version__)
    assert rows["backend cpu"] == rows["backend xla"] == "works"
    assert rows["backend mosaic_tpu"] == "JAX has no tpu device"


@pytest.mark.host
def test_python_dash_m():
    command = [sys.executable, "-m", "jkernels", "depthwise_conv", "1x8x8x8", "3x3x1x8", "--json"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, check=True)
    report = json.loads(done.stdout)
    assert (report["valid"], report["implementation"]) == (True, "cpu")


def test_every_op_has_a_row_in_the_benchmark():
    trials = [operators.trial(name, "float32", 1, None, "forward") for name in operators.OPERATORS]
    assert all(trial.flops > 0 for trial in trials)
    assert {f"{t.op}_backward" for t in trials} == {n for n in jkernels.__all__ if "backward" in n}
