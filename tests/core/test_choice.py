"""Which backend runs, what `explain` says of it, and that the two agree."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jkernels as jk
from jkernels._backends.cpu.dwconv import NCHW, NHWC
from jkernels._backends.cpu.fir import FFT, FIR
from jkernels._backends.cpu.igemm import IGEMM
from jkernels._core import choice
from jkernels._rewrite.explain import entries
from tests.cases import Case, check_on
from tests.plain import BIAS, W, X, gradient, ours, plain

pytestmark = pytest.mark.host

BASE = Case((2, 9, 9, 16), (3, 3))
DENSE = BASE.but(op="conv", multiplier=24)


def layer(case, **options):
    return case.layer(**options), *case.draw()[:3]


def calls_the_library(f, *args):
    return "@jkernels_forward" in jax.jit(f).lower(*args).as_text()


@pytest.mark.parametrize(
    ("case", "kernel"),
    [
        (Case((8, 28, 28, 192), (3, 3)), NHWC),
        (Case((8, 28, 28, 96), (3, 3), dilation=2, multiplier=2, dtype="bfloat16"), NHWC),
        (Case((8, 4, 4, 768), (7, 7), layout="channels_first"), NHWC),
        (Case((1, 2048, 1536), (4,), padding="CAUSAL", layout="channels_first"), NCHW),
        (Case((1, 512, 512, 3), (1, 21)), FIR),
        (Case((8, 28, 28, 32), (5, 5), dtype="float64"), FIR),
        (Case((1, 2**18, 1), (4097,)), FFT),
        (DENSE.but(shape=(4, 28, 28, 256), multiplier=512, stride=2), IGEMM),
        (DENSE.but(shape=(8, 56, 56, 24), kernel=(1, 1), layout="channels_first"), IGEMM),
    ],
    ids=lambda value: getattr(value, "name", str(value)),
)
def test_the_first_candidate_is_explained_and_lowered(case, kernel):
    """The cost model picks these with AVX2 and with AVX-512 alike."""
    f, args = case.layer(), case.types
    with jax.enable_x64():
        (entry,), first = entries(f, *args), next(choice.candidates(case.problem("cpu")))
        assert entry.candidate == first
        assert first.configuration.kernel is kernel
        assert str(first.configuration) in jk.explain(f, *args)
        assert f'layers = "{kernel.name} ' in jax.jit(f).lower(*args).as_text()


@pytest.mark.parametrize(
    "case", [BASE.but(stride=(1, 2**21)), BASE.but(stride=99, dtype="float64")], ids=str
)
def test_what_the_cpu_kernels_do_not_support(case):
    with jax.enable_x64():
        f, *args = layer(case)
        own = [c for c in choice.candidates(case.problem("cpu")) if c.backend == "cpu"]
        assert all(c.unsupported and not c.configuration for c in own)
        assert own[0].unsupported in jk.explain(f, *args)
        assert not calls_the_library(f, *args)
        with pytest.raises(
            ValueError, match=f"implementation='cpu' cannot run.*{own[0].unsupported}"
        ):
            f(*args, implementation="cpu")


def test_what_the_cpu_kernels_run_only_when_named():
    case = Case((2, 1, 16), (4,))
    found = list(choice.candidates(case.problem("cpu")))
    reason = next(c for c in found if c.backend == "cpu").not_preferred
    assert found[0].backend == "xla"
    assert reason in jk.explain(*layer(case))
    assert not calls_the_library(*layer(case))
    assert calls_the_library(*layer(case, implementation="cpu"))


@pytest.mark.parametrize("platform", ["cpu", "rocm"])
@pytest.mark.parametrize(
    "case",
    [BASE.but(layout="channels_first", activation="silu"), DENSE.but(kernel=(1, 1), groups=2)],
    ids=str,
)
def test_every_candidate_is_distinct_and_right(case, platform):
    found = [c.configuration for c in choice.candidates(case.problem(platform)) if c.configuration]
    assert len(set(found)) == len(set(map(str, found))) == len(found) > 1
    for configuration in found:
        check_on(case, platform, lambda _, own=configuration: own)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("mosaic_gpu", "runs on cuda, and this program is compiled for cpu"),
        ("mosaic_tpu", "runs on tpu, and this program is compiled for cpu"),
    ],
)
def test_a_kernel_for_another_platform(name, reason):
    f, *args = layer(BASE, implementation=name)
    with pytest.raises(ValueError, match=reason):
        f(*args)


def test_a_cached_jit_keeps_each_choice_apart():
    f = jax.jit(jk.depthwise_conv, static_argnames="implementation")
    for name in ("cpu", "xla", "cpu"):
        text = f.lower(X, W, implementation=name).as_text()
        assert ("jkernels_forward" in text) == (name == "cpu")


def test_the_xla_backend_takes_shifted_slices_on_a_cpu():
    f, *args = layer(BASE, implementation="xla")
    assert "stablehlo.convolution" not in jax.jit(gradient(f)).lower(*args).as_text()


def test_explain_looks_inside_and_lists_both_passes():
    def model(params, x, mode):
        assert mode == "train"
        step = jax.checkpoint(lambda x, _: (ours("relu", None)(x, params["w"], None), None))
        return plain(None)(jax.jit(lambda x: lax.scan(step, x, length=2)[0])(x), W, BIAS).sum()

    x = jax.ShapeDtypeStruct(X.shape, jnp.float32)
    found = entries(jax.grad(model), {"w": W}, x, "train")
    passes = {(e.problem and e.problem.op.step, e.backend) for e in found}
    assert passes == {("forward", "cpu"), ("backward", "cpu"), (None, "xla")}
    assert "depthwise backward" in jk.explain(jax.grad(model), {"w": W}, x, "train")


def test_a_call_is_named_after_its_layer_for_the_profiler():
    text = jax.jit(BASE.both_ways()).lower(*BASE.draw()).compile().as_text()
    for step in ("forward", "backward"):
        assert f"%depthwise_{step}_float32_2_9_9_16_kernel_3x3" in text


def test_explain_with_no_convolution():
    assert jk.explain(jnp.sin, X) == "No convolutions."
