import os

import jax
import pytest


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run on a real Hopper card")
    parser.addoption(
        "--assemble", action="store_true", help="also compile for Hopper, with no card"
    )
    parser.addoption("--frameworks", action="store_true", help="also compare with PyTorch and Flax")
    parser.addoption("--huge", action="store_true", help="also run tests that need 20 GiB")


def pytest_configure(config):
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if config.option.assemble:  # The CUDA plugin's run-time libraries are not needed.
        os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    jax.config.update("jax_platforms", "cuda,cpu" if config.option.gpu else "cpu")
    jax.config.update("jax_num_cpu_devices", 4)


def pytest_collection_modifyitems(config, items):
    unwanted = [name for name in ("assemble", "frameworks", "huge") if not config.getoption(name)]
    unwanted.append("host" if config.option.gpu else "card")
    dropped = [item for item in items if any(map(item.get_closest_marker, unwanted))]
    config.hook.pytest_deselected(items=dropped)
    items[:] = [item for item in items if item not in dropped]


KERNELS = [
    pytest.param("cpu", marks=pytest.mark.host),
    pytest.param("mosaic_gpu", marks=pytest.mark.card),
]


@pytest.fixture(params=["xla", *KERNELS])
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
