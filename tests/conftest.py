import os
from pathlib import Path

import jax
import pytest

# A test with one of these marks runs only under the flag of that name.
OPTIONAL = {
    "assemble": "compile for Hopper, with no card",
    "bochs": "run AVX-512 and AMX in an emulator",
    "build": "compile C++: under the sanitizer, for NEON, and to install",
    "cross": "build for macOS, Windows and Arm",
    "frameworks": "run Flax, Equinox, Keras and Qwix",
    "huge": "run tests that need 20 GiB",
    "libtpu": "compile for TPUs; only tests/compile-tpu may pass this",
    "peers": "compare with PyTorch and XNNPACK",
    "pretrained": "download and check ResNets",
    "sweep": "run the long sweeps of cases",
}


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run on a real Hopper card")
    parser.addoption("--tpu", action="store_true", help="run only the tests for a real TPU")
    for name, purpose in OPTIONAL.items():
        parser.addoption(f"--{name}", action="store_true", help=f"also {purpose}")


def pytest_configure(config):
    for name in OPTIONAL:
        config.addinivalue_line("markers", f"{name}: runs only under --{name}")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if config.option.assemble:  # The CUDA plugin's run-time libraries are not needed.
        os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    if config.option.libtpu and not _is_offline():
        raise pytest.UsageError("libtpu would query a cloud metadata server; run tests/compile-tpu")
    platforms = "cuda,cpu" if config.option.gpu else "tpu,cpu" if config.option.tpu else "cpu"
    jax.config.update("jax_platforms", platforms)
    jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture(autouse=True)
def optimisations(request):
    """Compiling takes most of a test's time, so XLA optimises only where a test asks it to."""
    config = request.config.option
    is_wanted = (
        config.gpu or config.tpu or config.libtpu or request.node.get_closest_marker("optimised")
    )
    jax.config.update("jax_disable_most_optimizations", not is_wanted)


def _is_offline():
    """Whether this is an empty network namespace, which has no routes."""
    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    return "TPU_SKIP_MDS_QUERY" in os.environ and not routes


def pytest_collection_modifyitems(config, items):
    unwanted = [name for name in OPTIONAL if not config.getoption(name)]
    unwanted.append("host" if config.option.gpu else "card")
    dropped = [
        item
        for item in items
        if any(map(item.get_closest_marker, unwanted))
        or bool(item.get_closest_marker("chip")) != config.option.tpu
    ]
    config.hook.pytest_deselected(items=dropped)
    items[:] = [item for item in items if item not in dropped]


KERNELS = [
    pytest.param("cpu", marks=pytest.mark.host),
    pytest.param("mosaic_gpu", marks=pytest.mark.card),
]


@pytest.fixture(params=["xla", *KERNELS, pytest.param("mosaic_tpu", marks=pytest.mark.chip)])
def implementation(request):
    """Each backend that runs on the device under test. A named backend never falls back."""
    return request.param


@pytest.fixture(params=KERNELS)
def kernel(request):
    return request.param


@pytest.fixture
def require():
    """Skips for want of a tool, except in CI, which installs them all."""

    def check(present, what):
        if not present:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")

    return check
