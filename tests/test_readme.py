"""The README's first lines, on a model of each library that it names. Needs --frameworks."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.kernels import backends
from tests.plain import assert_trees_close

pytestmark = [pytest.mark.host, pytest.mark.frameworks]

README = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")
IMAGES = np.random.default_rng(0).standard_normal((2, 20, 20, 16), np.float32)
KEY = jax.random.key(0)


# Each gives a model, its parameters, and `apply(model, parameters, images)`.
def linen_model():
    from flax import linen

    layers = linen.Conv(32, (3, 3)), linen.relu, linen.Conv(32, (3, 3), feature_group_count=32)
    model = linen.Sequential(layers)
    return model, model.init(KEY, IMAGES), lambda model, params, x: model.apply(params, x)


def nnx_model():
    from flax import nnx

    rngs = nnx.Rngs(0)
    depthwise = nnx.Conv(32, 32, (3, 3), feature_group_count=32, rngs=rngs)
    model = nnx.Sequential(nnx.Conv(16, 32, (3, 3), rngs=rngs), nnx.relu, depthwise)
    return model, nnx.state(model), lambda m, params, x: nnx.merge(nnx.graphdef(m), params)(x)


def equinox_model():
    import equinox as eqx

    def apply(model, params, x):
        leaves = iter(params)
        own = jax.tree.map(lambda leaf: next(leaves) if eqx.is_array(leaf) else leaf, model)
        return jax.vmap(own)(jnp.moveaxis(x, -1, 1))

    depthwise = eqx.nn.Conv2d(32, 32, 3, groups=32, key=KEY)
    layers = eqx.nn.Conv2d(16, 32, 3, key=KEY), eqx.nn.Lambda(jax.nn.relu), depthwise
    model = eqx.nn.Sequential(layers)
    return model, [*filter(eqx.is_array, jax.tree.leaves(model))], apply


def keras_model():
    import keras

    layers = keras.layers.Conv2D(32, 3, activation="relu"), keras.layers.DepthwiseConv2D(3)
    model = keras.Sequential([keras.Input(IMAGES.shape[1:]), *layers])
    params = [variable.value for variable in model.trainable_variables]
    return model, params, lambda model, params, x: model.stateless_call(params, [], x)[0]


@pytest.mark.parametrize(
    "make",
    [linen_model, pytest.param(nnx_model, marks=pytest.mark.nnx), equinox_model, keras_model],
)
def test_its_first_lines_run_kernels_and_change_no_result(make, monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    model, params, apply = make()
    train_step = jax.grad(lambda params, x: jnp.sin(apply(model, params, x)).mean())
    names = {"model": model, "train_step": train_step}
    exec(re.search(r"(?s)```python\n(.*?)```", README)[1], names)

    def serve(params, x):
        return apply(names["model"], params, x)

    assert_trees_close(jax.jit(serve)(params, IMAGES), apply(model, params, IMAGES))
    assert_trees_close(names["step"](params, IMAGES), train_step(params, IMAGES))
    assert (
        {*backends(serve, params, IMAGES)} == {*backends(names["step"], params, IMAGES)} == {"cpu"}
    )
