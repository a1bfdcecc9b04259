"""Programs that hold calls to the CPU kernels, and that another process loads."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.experimental import serialize_executable

import jkernels as jk
from tests.core import samples
from tests.plain import BIAS, XS, W, X, assert_trees_close, gradient, plain

pytestmark = pytest.mark.host

SAVED = Path(__file__).with_name("saved")
KERNELS = [
    jax.export.DisabledSafetyCheck.custom_call(f"jkernels_{name}_v1")
    for name in ("forward", "backward")
]


def in_a_new_process(code, *arguments, **env):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    options = {"cwd": Path(__file__).parents[2], "capture_output": True, "text": True}
    done = subprocess.run(command, env=os.environ | {"JAX_PLATFORMS": "cpu"} | env, **options)
    assert done.returncode == 0, done.stderr
    return done


LOAD = """
import pickle, sys, jax, jkernels
jax.config.update("jax_num_cpu_devices", 4)  # This raises if the import started a backend.
from jax.experimental.serialize_executable import deserialize_and_load
saved, args = pickle.load(open(sys.argv[1], "rb"))
run = deserialize_and_load(*saved, execution_devices=jax.devices()[:1])
pickle.dump(jax.device_get(run(*args)), open(sys.argv[1], "wb"))
"""


def test_importing_is_enough_to_load_an_executable(tmp_path):
    compiled = jax.jit(gradient(jk.accelerate(plain("silu")))).lower(X, W, BIAS).compile()
    assert "jkernels_backward" in compiled.as_text()
    saved = serialize_executable.serialize(compiled), (X, W, BIAS)
    (path := tmp_path / "saved").write_bytes(pickle.dumps(saved))
    in_a_new_process(LOAD, path)
    assert_trees_close(pickle.loads(path.read_bytes()), gradient(plain("silu"))(X, W, BIAS))


CACHED = """
import jax, jkernels as jk, numpy as np
jax.config.update("jax_num_cpu_devices", 2)
jax.monitoring.register_event_listener(lambda event, **_: print(event))
by_batch = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "data"), jax.P("data"))
x, w = jax.device_put(np.ones((4, 9, 9, 16), "f"), by_batch), np.ones((3, 3, 1, 16), "f")
step = jax.jit(jax.grad(lambda w, x: jk.depthwise_conv(x, w).sum())).lower(w, x).compile()
assert "jkernels_backward" in step.as_text() and (np.asarray(step(w, x)) == 4 * 7 * 7).all()
"""


def test_the_compilation_cache_hits_under_auto_axes(tmp_path):
    env = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    first, second = (in_a_new_process(CACHED, **env).stdout for _ in range(2))
    assert "cache_misses" in first and "cache_hits" in second and "cache_misses" not in second


def sample_program(x, w, bias):
    """saved/symbolic_batch.bin holds this, so it must not change."""
    y = plain("silu")(x, w, bias)
    numbers = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(y, w.swapaxes(2, 3), (2, 1), "SAME", None, None, numbers)


def exported(batch):
    f = gradient(jk.accelerate(sample_program, implementation="cpu"))
    x = jax.ShapeDtypeStruct((batch, *X.shape[1:]), X.dtype)
    return jax.export.export(jax.jit(f), disabled_checks=KERNELS)(x, W, BIAS)


@pytest.mark.parametrize("batch", [3, *jax.export.symbolic_shape("n")], ids=str)
def test_exporting_with_the_kernels(batch):
    found, x = exported(batch), np.concatenate(XS)[:3]
    assert "@jkernels_backward_v1" in found.mlir_module()
    assert_trees_close(found.call(x, W, BIAS), gradient(sample_program)(x, W, BIAS))


def test_a_program_of_version_1_still_runs():
    """It has a symbolic batch, and was made on JAX 0.10.2 for AVX-512."""
    found = jax.export.deserialize((SAVED / "symbolic_batch.bin").read_bytes())
    assert "@jkernels_forward_v1" in found.mlir_module()
    for x in (X, X[:1]):
        assert_trees_close(found.call(x, W, BIAS), gradient(sample_program)(x, W, BIAS))


@pytest.mark.parametrize("path", sorted(SAVED.glob("[0-9]_*.bin")), ids=lambda path: path.stem)
def test_each_sample_still_runs(path):
    function = getattr(samples, path.stem[2:].rpartition("_")[0])
    saved, args = jax.export.deserialize(path.read_bytes()), samples.ARGUMENTS[function]
    assert "@jkernels_" in saved.mlir_module()
    if function in (samples.casts, samples.pairs):  # A sum may round the other way.
        np.testing.assert_allclose(saved.call(*args), function(*args), rtol=2**-6, atol=2**-6)
    else:
        assert_trees_close(saved.call(*args), jax.jit(function)(*args))
