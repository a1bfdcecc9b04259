"""The C++ kernels behind the FFI."""

import concurrent.futures

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
import pytest

import jkernels as jk
from jkernels._backends import cpu
from jkernels._backends.cpu import library
from tests.cases import CPU_EDGES, SHARED, Case, assert_close, check, check_backend, random_cases

pytestmark = pytest.mark.host


@pytest.mark.parametrize("case", SHARED + CPU_EDGES, ids=str)
def test_every_instruction_set(case):
    names = library.load().instruction_sets
    assert names[-2:] == ("portable", "scalar"), library.load().missing
    problem = case.problem("cpu")
    for name in names:
        check_backend(case, cpu, problem, {"instruction_set": name}, {"instruction_set": name})


@pytest.mark.parametrize("case", random_cases(2, 80, general=False), ids=str)
def test_random_cases(case):
    check(case, "cpu")


@pytest.mark.parametrize("activation", ["silu", "gelu", "hard_swish"])
def test_curves_over_their_whole_range(activation):
    x = np.concatenate([np.linspace(-12, 12, 1592), [-1e9, -200, -88, -87, 87, 88, 200, 1e9]])
    x, w = x.astype(np.float32).reshape(1, -1, 8), np.ones((1, 1, 8), np.float32)
    options = {"activation": activation, "implementation": "cpu"}
    for name, args in (("depthwise_conv", (x, w)), ("depthwise_conv_backward", (x**0, x, w))):
        actual = jax.tree.leaves(getattr(jk, name)(*args, **options))[0]
        expected = jax.tree.leaves(getattr(jk.reference, name)(*args, **options))[0]
        np.testing.assert_allclose(actual, expected, rtol=2e-6, atol=2e-6)


def test_calls_from_many_threads_and_parallel_branches():
    case = Case((2, 40, 40, 64), (3, 3))
    x, w, bias, _ = case.draw()

    @jax.jit
    def branches(x):
        options = case.options | {"implementation": "cpu"}
        return sum(jk.depthwise_conv(x, w * 2**i, bias * 2**i, **options) for i in range(6))

    expected = 63 * jk.reference.depthwise_conv(x, w, bias, **case.options)
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        for y in pool.map(lambda _: np.asarray(branches(x)), range(40)):
            assert_close(y, expected)


def test_no_temporary_copy_of_the_activations():
    case = Case((4, 28, 28, 32), (5, 5), stride=2, activation="relu6")
    x, w, bias, dy = case.draw()

    def step(x, w, bias, dy):
        options = case.options | {"implementation": "cpu"}
        y, pull_back = jax.vjp(lambda *a: jk.depthwise_conv(*a, **options), x, w, bias)
        return y, pull_back(dy)

    memory = jax.jit(step).lower(x, w, bias, dy).compile().memory_analysis()
    assert memory.temp_size_in_bytes < dy.nbytes / 8


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shape": np.array([1, 3, 16])}, "buffers do not match"),
        ({"shape": np.array([2**62, 8, 16])}, "buffers do not match"),
        ({"rows": np.array([7, 7, 9, 1, 1])}, "no kernel for these attributes"),
        ({"columns": np.array([9, 9, 3])}, "no kernel for these attributes"),
        ({"instruction_set": "mmx"}, "lacks that instruction set"),
    ],
)
def test_the_handler_checks_its_arguments(change, message):
    assert library.load().missing is None
    x, w, bias, _ = SHARED[0].draw()
    attributes = cpu.attributes(SHARED[0].problem("cpu"))
    attributes |= {"instruction_set": "scalar", "curve": np.int64(0)} | change
    types = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in (x.shape, (0,))]
    with pytest.raises(Exception, match=message):
        call = jax.ffi.ffi_call("jkernels_depthwise_forward", types)
        jax.block_until_ready(call(x, w, bias, **attributes))


def test_a_library_from_newer_headers_is_not_registered(monkeypatch):
    monkeypatch.setattr(jaxlib, "__version__", "0.9.12")
    monkeypatch.setattr(jax.ffi, "register_ffi_target", lambda *_, **__: pytest.fail("registered"))
    assert "newer than the running 0.9.12" in library.load.__wrapped__().missing


def test_a_library_that_will_not_load_is_reported(monkeypatch, tmp_path):
    broken = tmp_path / "libjkernels.so"
    broken.write_text("for another processor")
    monkeypatch.setattr(library, "_FILE", str(broken))
    assert "could not be loaded" in library.load.__wrapped__().missing
