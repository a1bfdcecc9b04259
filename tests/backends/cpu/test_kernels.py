"""The C++ kernels behind the FFI."""

import concurrent.futures
import functools
import itertools

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
import pytest

import jkernels as jk
from jkernels._backends.cpu import library
from jkernels._backends.cpu.dwconv import NHWC
from jkernels._backends.cpu.native import Request
from jkernels._core import activations
from tests.backends.cpu.cases import EDGES, LARGE, kernels_for, random_layers
from tests.cases import SHARED, Case, assert_close, check, check_on, sweep
from tests.kernels import backends, fixed, on_kernels

pytestmark = pytest.mark.host

FIRST = {"layout": "channels_first"}


def each_way(case):
    """What forces each kernel in each instruction set."""
    isas = tuple(library.load().isas)
    assert isas[-1:] == ("portable",), library.load().missing
    return [fixed(*way) for way in itertools.product(kernels_for(case.problem("cpu")), isas)]


@pytest.mark.parametrize(
    "case", sweep(SHARED[::2] + EDGES[::9] + LARGE[::2], slice(None, None, 2)), ids=str
)
def test_every_kernel_and_instruction_set(case):
    for way in each_way(case):
        check_on(case, "cpu", way)


@pytest.mark.parametrize(
    "case",
    [
        Case((1, 230, 230, 32), (3, 3), activation="relu6"),
        Case((1, 230, 230, 32), (3, 3), activation="relu6", **FIRST),
        Case((1, 230, 230, 32), (1, 1), op="pointwise_conv", multiplier=40, activation="relu6"),
    ],
    ids=str,
)
def test_arrays_so_large_that_the_backward_pass_prefetches(case):
    check(case, "cpu")


@pytest.mark.parametrize("case", sweep(random_layers(2, 40), slice(12)), ids=str)
def test_random_cases(case):
    check(case, "cpu")


@pytest.mark.parametrize("wanted", [0, 1, 2], ids=["dx", "dw", "dbias"])
@pytest.mark.parametrize("case", sweep(random_layers(5, 8), slice(3)), ids=str)
def test_each_gradient_alone(case, wanted):
    case = case.but(activation=None, clamp=None, bias=True, weight_dtype="float32")
    *operands, dy = case.draw()

    def gradient(own):
        return jax.vjp(lambda a: case.layer()(*operands[:wanted], a, *operands[wanted + 1 :]), own)[
            1
        ](dy)

    for kernel in kernels_for(case.problem("cpu")):
        (found,) = on_kernels(gradient, "cpu", fixed(kernel, library.load().best.name.decode()))(
            operands[wanted]
        )
        assert_close(found, case.expected_gradients(*operands, dy)[wanted])


@pytest.mark.parametrize(
    "case",
    [
        Case((2, 6, 19, 5), (3, 3), **FIRST),
        Case((2, 6, 19, 5), (5, 5), stride=2, **FIRST),
        Case((2, 9, 12, 5), (9, 3), dilation=2),
        Case((2, 6, 19, 20), (3, 3), op="conv", groups=5, multiplier=4),
        Case((2, 6, 19, 6), (3, 3), op="conv", groups=2, multiplier=2, **FIRST),
    ],
    ids=str,
)
def test_a_nan_stays_in_its_windows_group_and_image(case):
    x, w, bias, dy = case.draw()
    for array in (x, dy):
        array.reshape(2, -1)[0, [0, 18, 19, -1]] = np.nan
    y, (dx, *_) = case.expected(x, w, bias), case.expected_gradients(x, w, bias, dy)
    for way in each_way(case):
        found = on_kernels(case.both_ways(), "cpu", way)(x, w, bias, dy)
        assert_close(found[0], y)
        assert_close(found[1][0], dx)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_16_bit_number_is_read_exactly_and_rounded_to_nearest_even(dtype):
    x = np.arange(2**16, dtype=np.uint16).view(jnp.dtype(dtype)).reshape(1, -1, 16)
    with np.errstate(all="ignore"):
        x[abs(x.astype("f")) < 1e-30] = 0  # XLA's threads flush subnormal float32 to zero.
        case = Case(x.shape, (1,), dtype=dtype, weight_dtype="float32")
        for scale, way in itertools.product(np.float32([1, 1.5, 0.3]), each_way(case)):
            w = np.full((1, 1, 16), scale)
            y = on_kernels(case.layer(), "cpu", way)(x, w)
            expected = (x.astype("f") * scale).astype(x.dtype)
            np.testing.assert_array_equal(np.float32(y), np.float32(expected))


@pytest.mark.parametrize("case", [LARGE[2], LARGE[3], EDGES[11], *LARGE[-7:-1:2]], ids=str)
def test_a_weight_batch(case):
    case = case.but(activation=None, dtype="float32")
    x, w, bias, dy = case.draw()
    backward = functools.partial(
        getattr(jk, f"{case.op}_backward"), **case.options, implementation="cpu"
    )
    pairs = [np.stack([array, -2 * array]) for array in (dy, x, w, bias)]
    y = jax.vmap(functools.partial(getattr(jk, case.op), **case.options, implementation="cpu"))(
        *pairs[1:]
    )
    found = jax.vmap(backward)(*pairs)
    assert_close(y[1], case.expected(-2 * x, -2 * w, -2 * bias))
    for actual, expected, scale in zip(
        found, case.expected_gradients(x, w, bias, dy), (4, 4, -2), strict=True
    ):
        assert_close(actual, np.stack([expected, scale * expected]))


@pytest.mark.parametrize("activation", activations.FUNCTIONS)
def test_activations_over_their_whole_range(activation):
    x = np.concatenate([np.linspace(-12, 12, 1592), [-1e9, -200, -88, -87, 87, 88, 200, 1e9]])
    x, w = x.astype(np.float32).reshape(1, -1, 8), np.ones((1, 1, 8), np.float32)
    options = {"activation": activation, "implementation": "cpu"}
    for name, args in (("depthwise_conv", (x, w)), ("depthwise_conv_backward", (x**0, x, w))):
        actual = jax.tree.leaves(getattr(jk, name)(*args, **options))[0]
        expected = jax.tree.leaves(getattr(jk.reference, name)(*args, **options))[0]
        np.testing.assert_allclose(actual, expected, rtol=2e-6, atol=2e-6)


@pytest.mark.parametrize("case", [LARGE[0], LARGE[3], LARGE[9], LARGE[-3]], ids=str)
def test_calls_from_many_threads_and_parallel_branches(case):
    case = case.but(activation=None)
    x, w, bias, _ = case.draw()

    @jax.jit
    def branches(x):
        layer = functools.partial(getattr(jk, case.op), **case.options, implementation="cpu")
        return sum(layer(x, w * 2**i, bias * 2**i) for i in range(6))

    assert_close(first := branches(x), 63 * case.expected(x, w, bias))
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda _: np.array_equal(branches(x), first), range(40)))


@pytest.mark.optimised
@pytest.mark.parametrize("case", [LARGE[0], LARGE[8].but(**FIRST), LARGE[14], LARGE[15]], ids=str)
def test_no_temporary_copy_of_the_activations(case):
    x, w, bias, dy = case.draw()

    def step(x, w, bias, dy):
        options = case.options | {"implementation": "cpu"}
        y, pull_back = jax.vjp(lambda *a: getattr(jk, case.op)(*a, **options), x, w, bias)
        return y, pull_back(dy)

    memory = jax.jit(step).lower(x, w, bias, dy).compile().memory_analysis()
    assert memory.temp_size_in_bytes < dy.nbytes / 8


@pytest.mark.parametrize("activation", ["tanh", "sigmoid", "gelu_exact"])
def test_small_results_keep_their_relative_accuracy(activation):
    x = np.concatenate([np.geomspace(1e-30, 1, 400), -np.geomspace(1e-30, 6, 400)])
    x, w = x.astype(np.float32).reshape(1, -1, 8), np.ones((1, 1, 8), np.float32)
    y = jk.depthwise_conv(x, w, activation=activation, implementation="cpu")
    np.testing.assert_allclose(y, jk.reference.conv(x, w, activation=activation), rtol=2e-6)


def call_the_handler(changes, has_parts=False):
    """Changes are to operands, to the kernel, or to its words."""
    assert library.load().missing is None
    (x, w, bias, _), problem = SHARED[0].draw(), SHARED[0].problem("cpu")
    arrays = {name: a for name, a in changes.items() if isinstance(a, np.ndarray)}
    operands, (kernel, words) = {"x": x, "w": w, "bias": bias} | arrays, NHWC.layer(problem, {})
    changes = {name: value for name, value in changes.items() if name not in arrays}
    layer = changes.pop("kernel", kernel), words | changes
    layers = Request(operands, {"y": (x.shape, x.dtype)}, [layer]).text("portable")
    handler = jax.ffi.ffi_call(
        library.target("jkernels_forward"), [jax.ShapeDtypeStruct(x.shape, jnp.float32)]
    )
    return jax.block_until_ready(handler(*operands.values(), layers=layers, has_parts=has_parts))


@pytest.mark.parametrize("isa", ["portable", "avx512", "avx2", "neon", "of a later release"])
def test_the_handler_runs_a_call_that_was_made_for_any_processor(isa):
    (y,) = call_the_handler({"isa": isa.replace(" ", "_")})
    assert_close(y, SHARED[0].expected(*SHARED[0].draw()[:3]))


def test_the_buffers_of_a_repeated_call_have_the_same_parts():
    with pytest.raises(Exception, match="different numbers of parts"):
        call_the_handler({}, has_parts=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"batch": 3}, "buffers do not match"),
        ({"batch": 2**62}, "out of range"),
        ({"batch": 2**39, "groups": 2**39}, "out of range"),
        ({"width": "9,9,5,1,1,1"}, "buffers do not match"),
        ({"x": np.zeros((2, 7, 9, 16), np.int32)}, "and x is int32"),
        ({"derivative": "float32@4"}, "buffer is missing"),
        ({"derivative": "float32@0"}, "buffers do not match"),
        ({"w": np.zeros(0, np.float32)}, "buffers do not match"),
        ({"scale": np.ones(16, np.float32)}, "buffer is missing"),
        ({"residual": np.ones(16, np.float32)}, "buffers do not match"),
        ({"segment_positions": np.zeros(3, np.int32)}, "buffers do not match"),
        ({"gate": np.ones(32, np.float32)}, "takes no gate"),
        ({"zero_point": 3}, "takes no zero_point"),
        ({"kernel": "im2col"}, "unknown kernel"),
        ({"kernel": "fft"}, "only sequences"),
        ({"kernel": "fir", "width": f"9,9,3,{2**19},1,1"}, "only strides"),
        ({"kernel": "dwconv_nchw"}, "only channels-first"),
        ({"kernel": "winograd", "width": "9,9,3,2,1,1"}, "only 3x3"),
        ({"kernel": "norm"}, "out of range"),
        ({"kernel": "max_pool"}, "takes no batch"),
        ({"activation": "mish"}, "unknown activation"),
        ({"width": "9,9,3,0,1,1"}, "out of range"),
        ({"width": f"9,9,3,1,1,{2**62}"}, "out of range"),
        ({"width": "9"}, "out of range"),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
def test_the_handler_checks_its_arguments(changes, message):
    with pytest.raises(Exception, match=message):
        call_the_handler(changes)


@pytest.mark.parametrize(("version", "age"), [("0.9.12", "newer than"), ("0.16.0", "too old for")])
def test_a_library_for_another_jaxlib_is_not_registered(version, age, monkeypatch):
    monkeypatch.setattr(jaxlib, "__version__", version)
    monkeypatch.setattr(jax.ffi, "register_ffi_target", lambda *_, **__: pytest.fail("registered"))
    monkeypatch.setattr(library, "load", library.load.__wrapped__)
    with pytest.warns(UserWarning, match=f"{age} the running {version}") as said:
        for case in SHARED[:2]:
            assert backends(case.layer(), *case.types) == ["xla"]
    assert len(said) == 1


def test_a_library_that_will_not_load_is_reported(monkeypatch, tmp_path):
    broken = tmp_path / "libjkernels.so"
    broken.write_text("for another processor")
    monkeypatch.setattr(library, "_FILE", str(broken))
    monkeypatch.setattr(library, "opened", library.opened.__wrapped__)
    assert "could not be loaded" in library.load.__wrapped__().missing
