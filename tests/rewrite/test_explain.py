"""`explain` accounts for the whole program."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jkernels as jk
from benchmarks.models import with_jax
from benchmarks.models.job import Job
from tests.rewrite.test_networks import conv

pytestmark = pytest.mark.host

X, W, V = (
    jax.ShapeDtypeStruct(shape, "float32") for shape in ((1, 16, 16, 32), (3, 3, 32, 32), (32, 64))
)


def model(x, w, v):
    x = lax.scan(lambda x, _: (conv(x, w), None), conv(x, w), length=2)[0]
    tokens = jnp.sin(x.reshape(-1, 32))
    return tokens @ v, jnp.einsum("qd,kd->qk", tokens[None][0], tokens.astype("bfloat16") * 2)


def test_shares_counts_and_reasons():
    text = jk.explain(jk.accelerate(model), X, W, V)
    ours, left = text.split("Left to XLA")
    convolutions, products = 3 * 2 * 256 * 9 * 32 * 32, [2 * 256 * 32 * n for n in (256, 64)]
    share = convolutions / (convolutions + sum(products))
    assert ours.startswith(f"{share:.0%} of the arithmetic runs on kernels")
    assert [line.split()[1:3] for line in ours.splitlines() if "cpu:" in line] == [["3", "dense"]]
    assert (
        left.index("f32[256,32] with bf16[256,32]") < left.index("f32[32,64]") < left.index("sin")
    )
    assert "with no step to fuse" in left


def test_without_accelerate_it_says_what_would_be_taken():
    text = jk.explain(model, X, W, V)
    assert text.startswith("0% ")
    assert "jkernels.accelerate would take it" in text


def test_a_symbolic_batch_counts_as_one_image():
    (batch,) = jax.export.symbolic_shape("n")
    first = jk.explain(jk.conv, jax.ShapeDtypeStruct((batch, *X.shape[1:]), "float32"), W)
    assert (
        first.splitlines()[0].split(", of")[1]
        == jk.explain(jk.conv, X, W).split("\n")[0].split(", of")[1]
    )


def test_a_network_s_report_is_folded_and_fits_120_columns():
    job = Job("hybrid", 2, 64, "bfloat16", training=True)
    args = with_jax.draw(job), job.images().astype(jnp.bfloat16), job.labels()
    lines = jk.explain(with_jax.function(job, accelerated=True), *args).splitlines()
    unwrapped = "\n".join(lines).replace("\n    ", " ").splitlines()
    rows = [line for line in unwrapped if "% " in line]
    assert len(rows) == len(set(rows))
    assert sum(float(row.split("%")[0]) for row in rows[1:]) == pytest.approx(100, abs=2)
    assert max(map(len, lines)) <= 120


def test_an_operation_that_no_kernel_takes_is_listed():
    text = jk.explain(jk.accelerate(lambda x, w: jnp.fft.fft2(conv(x, w), axes=(1, 2))), X, W)
    assert text.split("Left to XLA")[1].splitlines()[2].split()[1:] == ["1", "fft"]
