"""An op is its shapes and its definition. The core does the rest, with a kernel or without."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jkernels as jk
from jkernels._backends import cpu
from jkernels._core.epilogue import Activation, Epilogue
from jkernels._core.kernel import Kernel
from jkernels._core.op import Layout, Op
from jkernels._core.primitive import bind
from tests.core.test_sharding import count, mesh, place
from tests.kernels import backends
from tests.plain import assert_trees_close, gradient

pytestmark = pytest.mark.host


@dataclasses.dataclass(frozen=True)
class Pool(Op):
    """Each channel's mean over a sequence, with weights."""

    name = "mean"
    length: int

    def own_layout(self, name):
        sizes = (1,) if name == "y" else (self.length, 1)
        return Layout(sizes, -1, batched=name != "w")

    def definition(self, x, w):
        return {"y": (x * w[None]).mean(1)}


class Einsum(Kernel):
    name = "einsum"

    def fused_steps(self, epilogue):
        return 0

    def run(self, problem, configuration, arrays):
        return {"y": jnp.einsum("snlc,slc->snc", arrays["x"], arrays["w"]) / problem.op.length}


def ours(x, w, bias, **options):
    epilogue = Epilogue().then("bias").then(Activation("tanh"))
    return bind(Pool(len(w), epilogue=epilogue, **options), ("y",), x=x, w=w, bias=bias)["y"]


def plain(x, w, bias):
    return jnp.tanh((x * w).mean(-2) + bias)


ARGS = [np.random.default_rng(0).standard_normal(s, np.float32) for s in ((4, 5, 6), (5, 6), 6)]
TRANSFORMS = {
    "jit": lambda f: f,
    "grad": gradient,
    "jvp_of_grad": lambda f: lambda *a: jax.jvp(gradient(f), a, a),
    "vmap_x": lambda f: lambda x, *a: jax.vmap(f, (1, None, None))(jnp.stack([x, -x], 1), *a),
    "vmap_w": lambda f: (
        lambda x, w, b: jax.vmap(gradient(f), (None, 0, None))(x, jnp.stack([w, -w]), b)
    ),
}


@pytest.fixture(params=["xla", "cpu"])
def backend(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setitem(cpu.BACKEND.kernels, "mean", lambda problem: [Einsum()])
    return request.param


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name, backend):
    def f(*args):
        return ours(*args, implementation=backend)

    assert_trees_close(jax.jit(TRANSFORMS[name](f))(*ARGS), TRANSFORMS[name](plain)(*ARGS))


def test_a_linear_op_can_be_transposed():
    x, w, _ = ARGS
    (found,) = jax.linear_transpose(lambda x: bind(Pool(5), ("y",), x=x, w=w)["y"], x)(x[:, 0])
    assert_trees_close(found, x[:, :1] * w / 5)


def test_its_kernel_is_chosen_and_explained(backend):
    def f(*args):
        return ours(*args)

    assert backends(f, *ARGS) == [backend]
    assert ("dot_general" in jax.jit(f).lower(*ARGS).as_text()) == (backend == "cpu")
    assert Pool.name in jk.explain(f, *ARGS)


def test_a_backend_with_no_kernel_for_it():
    with pytest.raises(ValueError, match="it has no kernel for a mean"):
        ours(ARGS[0][:1], *ARGS[1:], implementation="cpu")


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=str)
def test_a_sharded_batch_and_channels_gather_nothing(kind):
    args = place(kind, (jax.P("d", None, "m"), jax.P(None, "m"), jax.P("m")), ARGS)
    with jax.set_mesh(mesh(kind)):
        for transform in (lambda f: f, gradient):
            compiled = jax.jit(transform(ours)).lower(*args).compile()
            assert count(compiled.as_text(), "all-gather") == 0
            assert_trees_close(compiled(*args), transform(plain)(*ARGS))
