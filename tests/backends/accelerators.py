"""Programs that a GPU or a TPU should run as plain JAX would, each written in three ways."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

import jkernels as jk
from benchmarks.models import with_jax
from benchmarks.models.job import Job
from jkernels._cli import plain
from tests.cases import Named

WAYS = ("directly", "accelerated", "with grad inside")


def _step(layer, way):
    """The forward pass with the gradients of all the float arrays."""
    layer = jk.accelerate(layer) if way == "accelerated" else layer

    def step(floats, others):
        def loss(floats):
            results = jax.tree.leaves(layer(**floats, **others))
            return sum(jnp.square(y.astype(jnp.float32)).sum() for y in results)

        return jax.value_and_grad(loss)(floats)

    return jk.accelerate(step) if way == "with grad inside" else step


@dataclasses.dataclass(frozen=True)
class Layer(Named):
    shape: tuple[int, ...]
    kernel: tuple[int, ...]
    op: str = "depthwise_conv"
    dtype: str = "bfloat16"
    per_group: int = 1
    multiplier: int = 1
    options: tuple = ()
    segments: bool = False
    state: bool = False

    def function(self, way):
        """`way` is one of WAYS, or "plain"."""
        options = dict(self.options)
        if self.op == "causal_conv1d":
            options["return_state"] = self.state
        elif self.op != "pointwise_conv":
            options.setdefault("padding", "SAME")
        if self.op in ("conv", "conv_transpose"):
            options["groups"] = self.shape[-1] // self.per_group
        return functools.partial(getattr(jk if way == "directly" else plain, self.op), **options)

    def step(self, way):
        return _step(self.function(way), way)

    def forward(self, way):
        f = self.function(way)
        f = f if way in ("directly", "plain") else jk.accelerate(f)
        return lambda floats, others: f(**floats, **others)

    def types(self, mesh):
        """The batch lies along "data", and the channels along "model" if the mesh has that."""
        model = "model" if "model" in mesh.shape else None

        def of(shape, first, dtype=self.dtype, last=model):
            spec = jax.P(*[first, *[None] * (len(shape) - 2), last][-len(shape) :])
            return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, spec))

        batch, length, *_ = self.shape
        outputs = self.shape[-1] * self.multiplier
        w = (*self.kernel, self.per_group, outputs)
        floats = {"x": of(self.shape, "data"), "w": of(w, None), "bias": of((outputs,), None)}
        if self.state:
            floats["state"] = of((batch, self.kernel[0] - 1, self.shape[-1]), "data")
        ids = {"segment_ids": of((batch, length), "data", "int32", None)}
        return floats, ids if self.segments else {}


@dataclasses.dataclass(frozen=True)
class Network(Named):
    name: str
    dtype: str = "bfloat16"

    def _job(self, training):
        return Job(self.name, 8, 64, self.dtype, training)

    def step(self, way):
        step = with_jax.function(self._job(True), accelerated=way == "accelerated")
        return jk.accelerate(step) if way == "with grad inside" else step

    def forward(self, way):
        return with_jax.function(self._job(False), accelerated=way != "plain")

    def types(self, mesh):
        def of(array, dtype, *spec):
            sharding = jax.NamedSharding(mesh, jax.P(*spec))
            return jax.ShapeDtypeStruct(array.shape, dtype, sharding=sharding)

        job = self._job(True)
        parameters = [of(array, "float32") for array in with_jax.draw(job)]
        return parameters, of(job.images(), self.dtype, "data"), of(job.labels(), "int32", "data")


SEQUENCE, PLANE, VOLUME = (8, 2048, 512), (32, 28, 28, 192), (4, 16, 28, 28, 64)
SILU = (("activation", "silu"),)

CONFORMER = Layer(SEQUENCE, (31,))
MAMBA = Layer(SEQUENCE, (4,), "causal_conv1d", options=SILU)
PACKED = dataclasses.replace(MAMBA, segments=True)
MOBILENET = Layer(PLANE, (3, 3), options=(("activation", "relu6"),))
ATROUS = Layer(PLANE, (3, 3), options=(("dilation", 2),))
CONVNEXT = Layer(PLANE, (7, 7))
DENSE = Layer(PLANE, (3, 3), "conv", per_group=192, options=SILU)
RESNEXT = Layer(PLANE, (3, 3), "conv", per_group=8)

LAYERS = [
    *(Layer(SEQUENCE, (taps,)) for taps in (3, 7, 31, 33, 64)),
    Layer(SEQUENCE, (3,), options=(("dilation", 8),)),
    MAMBA,
    PACKED,
    dataclasses.replace(MAMBA, state=True),
    dataclasses.replace(PACKED, state=True),
    Layer(SEQUENCE, (31,), "causal_conv1d", segments=True),
    Layer((8, 1, 512), (4,), "causal_conv1d", state=True),
    MOBILENET,
    ATROUS,
    CONVNEXT,
    Layer(PLANE, (8, 8), options=(("stride", 2),)),
    Layer(PLANE, (3, 3), multiplier=2),
    RESNEXT,
    DENSE,
    Layer(PLANE, (1, 1), "conv", per_group=192),
    Layer(PLANE, (), "pointwise_conv", per_group=192, options=SILU),
    Layer(PLANE, (4, 4), "conv_transpose", per_group=192, options=(("stride", 2), *SILU)),
    Layer(VOLUME, (3, 3, 3)),
    Layer(VOLUME, (4, 4, 4), "conv", per_group=16),
]
NETWORKS = [Network("mobilenet_v2"), Network("resnet_18")]
