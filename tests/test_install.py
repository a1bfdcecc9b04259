"""Installs outside the checkout: from an sdist's wheel, from a git URL, and with no compiler."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest

pytestmark = [pytest.mark.host, pytest.mark.build]

ROOT = Path(__file__).parents[1]

MAIN_JOB = """
import sys, jax, numpy as np, jkernels as jk
print(jk.__file__)
sys.stderr = sys.stdout
x, w = np.random.default_rng(0).random((2, 9, 9, 24)), np.linspace(-1, 1, 216).reshape(3, 3, 1, 24)
np.testing.assert_allclose(jk.depthwise_conv(x, w), jk.reference.depthwise_conv(x, w), atol=1e-5)
print(jax.jit(jk.depthwise_conv).lower(x, w).as_text())
print(jk.explain(jk.depthwise_conv, x, w))

def network(x, dense):
    for groups, taps in ((1, dense), (24, w), (1, dense[:1, :1])):
        numbers = "NHWC", "HWIO", "NHWC"
        y = jax.lax.conv_general_dilated(x, taps, (1, 1), "SAME", None, None, numbers, groups)
        x = jax.nn.silu(y)
    return x.mean((1, 2))

dense = np.sin(np.arange(9 * 24 * 24)).reshape(3, 3, 24, 24) / 9
fast = jax.jit(jk.accelerate(network))
np.testing.assert_allclose(fast(x, dense), network(x, dense), atol=1e-6)
lone, whole = jax.jit(jk.depthwise_conv).lower(x, w).as_text(), fast.lower(x, dense).as_text()
if "custom_call @jkernels_" in lone:
    assert "custom_call @jkernels_" in whole and "stablehlo.convolution" not in whole
else:
    assert "custom_call @jkernels_" not in whole
"""


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("CCACHE_BASEDIR", tempfile.gettempdir())  # for a cache that CI sets up
    folder = tmp_path / "source"
    shutil.copytree(ROOT / "jkernels", folder / "jkernels", ignore=shutil.ignore_patterns("*.so"))
    shutil.copytree(ROOT / "csrc", folder / "csrc")
    shutil.copytree(ROOT / ".ci", folder / ".ci")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


def output_after_install(tmp_path, *arguments, **env):
    target, libraries = tmp_path / "site", tmp_path / "libraries"
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", target]
    run(*pip, *arguments, env=os.environ | env)
    # Borrow this environment's JAX, but not its jkernels.
    libraries.mkdir()
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "jkernels" not in entry.name:
            (libraries / entry.name).symlink_to(entry)
    env = os.environ | {"PYTHONPATH": f"{target}{os.pathsep}{libraries}", "JAX_PLATFORMS": "cpu"}
    output = run(sys.executable, "-S", "-c", MAIN_JOB, cwd=target, env=env)
    assert output.startswith(str(target))
    command = (sys.executable, "-S", target / "bin" / "jkernels", "--help")
    assert run(*command, cwd=target, env=env).startswith("usage: jkernels")
    return output


def test_from_the_wheel_of_the_sdist(tmp_path, source, require, monkeypatch):
    monkeypatch.setenv("PATH", f"{sysconfig.get_path('scripts')}{os.pathsep}{os.environ['PATH']}")
    require(shutil.which("clang++"), "clang")  # Every other build of the library is by the default.
    monkeypatch.setenv("CXX", "clang++")
    run(source / ".ci" / "dist", tmp_path)
    shutil.rmtree(source)
    (_,), (wheel,) = tmp_path.glob("*.tar.gz"), tmp_path.glob("*-manylinux*.whl")
    assert "@jkernels_forward" in output_after_install(tmp_path / "wheel", wheel, CXX="absent")


def test_from_a_git_url(tmp_path, source):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "test"]):
        run(*git, *arguments)
    assert "@jkernels_forward" in output_after_install(tmp_path, f"git+{source.as_uri()}")


def test_a_failed_build_is_an_error_that_names_the_way_round(tmp_path, source):
    command = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, source]
    env = os.environ | {"CXX": "false"}
    failed = subprocess.run(command, env=env, capture_output=True, text=True)
    assert failed.returncode
    assert "-C wheel.cmake=false" in failed.stderr
    assert not [*tmp_path.glob("*.whl")]

    output = output_after_install(tmp_path, "-C", "wheel.cmake=false", source, CXX="false")
    assert "@jkernels_forward" not in output
    assert "C++17 compiler" in output
    assert output.count("UserWarning: jkernels runs on XLA") == 1
