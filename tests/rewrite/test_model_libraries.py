"""Unedited models of Flax and Equinox, and the examples. Needs --frameworks."""

import concurrent.futures
import copy
import functools
import pickle
import runpy
import sys
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jkernels as jk
from jkernels._rewrite import eager
from jkernels._rewrite.explain import entries
from tests.cases import sweep
from tests.kernels import backends, epilogues
from tests.plain import X, assert_trees_close

pytestmark = [pytest.mark.host, pytest.mark.frameworks, pytest.mark.optimised]


def sine_loss(y):
    return jnp.sin(y).sum()


@pytest.mark.parametrize("padding", ["SAME", "CIRCULAR"])
@pytest.mark.nnx
def test_the_drop_in_in_both_of_flax_s_layers(padding):
    from flax import linen, nnx

    def layers(**more):
        options = {"strides": 2, "padding": padding, "feature_group_count": 16, **more}
        old = linen.Conv(32, (3, 3), **options)
        variables = old.init(jax.random.key(0), X)
        new = nnx.Conv(16, 32, (3, 3), **options, rngs=nnx.Rngs(0))
        return jax.grad(lambda x: sine_loss(old.apply(variables, x) + new(x)))

    ours = layers(conv_general_dilated=jk.conv_general_dilated)
    assert backends(ours, X) == ["cpu"] * 4
    assert_trees_close(jax.jit(ours)(X), jax.jit(layers())(X))


@pytest.mark.parametrize("train", [True, False])
def test_linen(train):
    from flax import linen

    class Block(linen.Module):
        @linen.compact
        def __call__(self, x, train):
            x = linen.Conv(16, (3, 3), feature_group_count=16, use_bias=False)(x)
            x = linen.relu6(linen.BatchNorm(use_running_average=not train)(x))
            return linen.ConvTranspose(8, (2, 2), (2, 2))(linen.gelu(linen.Conv(24, (1, 1))(x)))

    variables = jax.jit(lambda: Block().init(jax.random.key(0), X, train))()

    def step(apply):
        def loss(variables):
            y, updates = apply(variables, X, train=train, mutable=["batch_stats"])
            return sine_loss(y), updates

        return jax.jit(jax.grad(loss, has_aux=True))(variables)

    fast = jk.accelerate(Block().apply)
    assert_trees_close(step(fast), step(Block().apply))
    found = epilogues(fast, variables, X, train=train, mutable=["batch_stats"])
    assert found == [() if train else ("bias", "scale", "bias", "clamp"), ("bias", "gelu"), ()]


def nnx_model():
    from flax import nnx

    rngs = nnx.Rngs(0)
    return nnx.Sequential(
        nnx.Conv(16, 16, (3, 3), feature_group_count=16, rngs=rngs),
        nnx.BatchNorm(16, rngs=rngs),
        nnx.Dropout(0.5, rngs=rngs),
        nnx.relu,
    )


@pytest.mark.parametrize(
    "how",
    sweep(
        ["module", "method", "argument", "around_grad", "around_jit", "partial"],
        slice(None, None, 2),
    ),
)
@pytest.mark.nnx
def test_nnx_keeps_its_statistics_and_random_streams(how):
    from flax import nnx

    def loss(model):
        return sine_loss(model(X))

    def results(speed_up):
        step = {
            "module": lambda model: speed_up(model)(X),
            "method": nnx.jit(lambda model: speed_up(model.__call__)(X)),
            "argument": nnx.jit(nnx.grad(speed_up(loss))),
            "around_grad": nnx.jit(lambda model: speed_up(nnx.grad(loss))(model)),
            "around_jit": speed_up(nnx.jit(loss)),
            "partial": lambda model: speed_up(functools.partial(loss, model))(),
        }[how]
        model = nnx_model()
        return step(model), step(model), nnx.state(model, nnx.BatchStat)

    assert_trees_close(results(jk.accelerate), results(lambda f: f))


@pytest.mark.nnx
def test_an_nnx_model_in_a_closure_may_be_read_but_not_changed():
    from flax import errors, nnx

    model = nnx_model()
    before = jax.device_get(nnx.state(model, nnx.BatchStat))
    with pytest.raises(errors.TraceContextError):
        jk.accelerate(lambda x: model(x))(X)
    assert_trees_close(nnx.state(model, nnx.BatchStat), before)
    model.eval()
    assert_trees_close(jk.accelerate(lambda x: model(x))(X), model(X))


@pytest.mark.nnx
def test_an_nnx_step_with_a_shared_layer_keeps_what_nnx_jit_keeps():
    import optax
    from flax import nnx

    def step(model, optimizer, average):
        loss, gradients = nnx.value_and_grad(lambda model: sine_loss(model(X)))(model)
        optimizer.update(model, gradients)
        average.update(values=loss)

    def trained(step):
        layers = nnx_model().layers
        model = nnx.Sequential(*layers, layers[0])
        given = model, nnx.Optimizer(model, optax.sgd(1e-3), wrt=nnx.Param), nnx.metrics.Average()
        jk.explain(step, *given)
        step(*given), step(*given)
        assert model.layers[0] is model.layers[-1]
        return nnx.state(given, nnx.Not(nnx.RngKey))

    assert_trees_close(trained(jk.accelerate(step)), trained(nnx.jit(step)))


@pytest.mark.nnx
def test_threads_share_an_nnx_model_in_eval_mode():
    """None uses `nnx.jit`, which empties a model for a moment and so races even with itself."""
    model = nnx_model()
    model.eval()
    names, expected = set(vars(model)), model(X)
    ways = [jk.accelerate(model), model, functools.partial(jk.accelerate(lambda m, x: m(x)), model)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with concurrent.futures.ThreadPoolExecutor(16) as pool:
            found = list(pool.map(lambda way: way(X), ways * 20))
    finally:
        sys.setswitchinterval(interval)
    assert set(vars(model)) == names
    assert_trees_close([*found, model(X)], [expected] * 61)


@pytest.mark.parametrize("jitted", [False, True])
@pytest.mark.nnx
def test_nnx_keeps_changes_that_are_not_to_variables(jitted):
    from flax import nnx

    def f(model, x):
        model.eval()
        model.calls += 1
        model.extra = nnx.BatchStat(model(x))
        return model

    model, expected = nnx_model(), nnx_model()
    model.calls = 0
    expected.eval()
    assert (nnx.jit if jitted else lambda f: f)(jk.accelerate(f))(model, X) is model
    assert model.calls == 1
    assert_trees_close((model(X), model.extra[...]), (expected(X),) * 2)
    model.extra[...] = X  # It belongs to no trace.


@pytest.mark.nnx
def test_an_accelerated_nnx_model_trains_and_follows_the_original():
    import optax
    from flax import nnx

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: sine_loss(model(X)))(model))

    original, expected = nnx_model(), nnx_model()
    fast = jk.accelerate(original)
    for model in (fast, expected):
        step(model, nnx.Optimizer(model, optax.sgd(1e-3), wrt=nnx.Param))
    assert isinstance(fast, nnx.Sequential)
    assert_trees_close(*(nnx.state(m, (nnx.Param, nnx.BatchStat)) for m in (original, expected)))
    original.eval()
    expected.eval()
    assert (backends(nnx.clone(fast), X), backends(original, X)) == (["cpu"], ["lax"])
    assert_trees_close(copy.deepcopy(fast)(X), expected(X))


@pytest.mark.nnx
def test_nnx_inference_under_plain_jit():
    model = nnx_model()
    model.eval()
    assert epilogues(jk.accelerate(model), X) == [("bias", "bias", "scale", "bias", "clamp")]
    assert_trees_close(jax.jit(jk.accelerate(model))(X), model(X))


def test_equinox(tmp_path):
    import equinox as eqx

    first, second = jax.random.split(jax.random.key(0))
    model = eqx.nn.Sequential(
        [
            eqx.nn.Conv2d(16, 16, 3, padding=1, groups=16, key=first),
            eqx.nn.Lambda(jax.nn.silu),
            eqx.nn.ConvTranspose2d(16, 8, 3, stride=2, key=second),
        ]
    )
    x = np.moveaxis(X, -1, 1)

    def loss(model, x):
        return sine_loss(jax.vmap(model)(x))

    for f, args in ((jk.accelerate(loss), (model, x)), (jax.vmap(jk.accelerate(model)), (x,))):
        assert epilogues(f, *args) == [("bias", "silu"), ()]
    expected = eqx.filter_jit(eqx.filter_grad(loss))(model, x)
    assert_trees_close(eqx.filter_jit(eqx.filter_grad(jk.accelerate(loss)))(model, x), expected)
    assert_trees_close(jk.accelerate(eqx.filter_jit(eqx.filter_grad(loss)))(model, x), expected)

    fast = jk.accelerate(model)
    gradients = eqx.filter_jit(eqx.filter_grad(loss))(fast, x)
    assert_trees_close(gradients, expected)
    trained = eqx.apply_updates(fast, gradients)
    eqx.tree_serialise_leaves(tmp_path / "model.eqx", trained)
    loaded = eqx.tree_deserialise_leaves(tmp_path / "model.eqx", model)
    assert_trees_close(loaded.layers[0].weight, trained.layers[0].weight)
    assert backends(trained, x[0]) == ["cpu"] * 2
    assert backends(pickle.loads(pickle.dumps(jk.accelerate(model.layers[0]))), x[0]) == ["cpu"]


def example(name, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / name))["main"]()


def test_the_mobilenet_example_learns_the_same(monkeypatch):
    plain, fast = example("train_mobilenet.py", monkeypatch, "--steps", "31")
    np.testing.assert_allclose(fast, plain, rtol=1e-3)
    assert fast[-1] < 0.8 * fast[0]


def test_the_mamba_example_decodes_what_one_call_gives(monkeypatch):
    assert example("mamba_decode.py", monkeypatch, "--prompt", "64", "--channels", "32") < 1e-5


def autoencoder(library):
    """With an x that is large enough to be traced with no `jit`."""
    import equinox as eqx
    from flax import nnx

    class Methods:
        def encode(self, x):
            return jax.nn.relu(self.first(x))

        def reconstruct(self, x):
            return self.second(self.encode(x))

        def label(self, x):
            return int(self.encode(x).argmax())

        def describe(self, x):
            return types.SimpleNamespace(code=self.encode(x))

    class OfEquinox(eqx.Module, Methods):
        first: eqx.nn.Conv2d
        second: eqx.nn.Conv2d

    class OfNnx(nnx.Module, Methods):
        def __init__(self, *layers):
            self.first, self.second = layers

    x = np.random.default_rng(0).standard_normal((16, 64, 64), np.float32)
    if library == "equinox":
        layers = [eqx.nn.Conv2d(16, 16, 3, key=jax.random.key(seed)) for seed in range(2)]
        return OfEquinox(*layers), x
    layers = [nnx.Conv(16, 16, (3, 3), rngs=nnx.Rngs(seed)) for seed in range(2)]
    return OfNnx(*layers), x.T[None]


@pytest.mark.parametrize("library", ["equinox", "nnx"])
@pytest.mark.nnx
def test_every_method_of_a_model(library, monkeypatch):
    model, x = autoencoder(library)
    fast = jk.accelerate(model)
    assert epilogues(fast.encode, x) == [("bias", "clamp")]
    assert backends(fast.reconstruct, x) == ["cpu"] * 2
    assert backends(model.encode, x) == ["lax"]
    assert fast.label(x) == model.label(x)
    assert_trees_close(jax.jit(lambda x: fast.describe(x).code)(x), model.encode(x))

    traced, evaluate = [], eager.evaluate
    monkeypatch.setattr(eager, "evaluate", lambda *args: traced.append(1) or evaluate(*args))
    assert_trees_close(fast.reconstruct(x), model.reconstruct(x))
    assert len(traced) == 1
    small = x[..., :9, :9] if library == "equinox" else x[:, :9, :9]
    np.testing.assert_array_equal(fast.reconstruct(small), model.reconstruct(small))
    assert len(traced) == 1


@pytest.mark.nnx
def test_a_large_eager_call_follows_its_model():
    model, x = nnx_model(), np.resize(X, (4, 32, 32, 16))
    fast, expected = jk.accelerate(model), nnx_model()
    for change in (
        lambda own: None,
        lambda own: own.eval(),
        lambda own: own.layers[0].kernel.set_value(-own.layers[0].kernel[...]),
        lambda own: setattr(own.layers[1], "epsilon", 0.5),
    ):
        change(model), change(expected)
        assert_trees_close(fast(x), expected(x))


def test_a_linen_module_stays_one():
    from flax import linen

    class Model(linen.Module):
        def setup(self):
            self.conv, self.norm = linen.Conv(16, (3, 3)), linen.BatchNorm(False)

        def encode(self, x):
            return linen.relu(self.conv(x))

        def __call__(self, x):
            return self.norm(self.encode(x))

    model, key = Model(), jax.random.key(0)
    fast, variables = jk.accelerate(model), model.init(key, X)
    assert isinstance(fast, Model)
    assert_trees_close(jax.jit(fast.init)(key, X), variables)
    steps = [functools.partial(own.apply, mutable=["batch_stats"]) for own in (fast, model)]
    assert backends(steps[0], variables, X) == ["cpu"]
    assert_trees_close(*(jax.jit(step)(variables, X) for step in steps))
    for method in ("encode", Model.encode, fast.encode):
        assert epilogues(fast.apply, variables, X, method=method) == [("bias", "clamp")]
    assert backends(fast.bind(variables).encode, X) == ["cpu"]


def test_an_equinox_network_runs_channels_last():
    import equinox as eqx

    nn, key = eqx.nn, jax.random.key(0)
    model = nn.Sequential(
        [
            nn.Conv2d(16, 32, 3, padding=1, key=key),
            nn.GroupNorm(4, 32),
            nn.Lambda(jax.nn.silu),
            nn.Conv2d(32, 32, 3, padding=1, padding_mode="CIRCULAR", key=key),
            nn.AvgPool2d(2, 2),
            nn.Conv2d(32, 32, 3, key=key),
            nn.Lambda(jnp.ravel),
            nn.MLP(32 * 10 * 10, 8, 64, 1, jnp.tanh, key=key),
        ]
    )
    x = np.random.default_rng(0).standard_normal((8, 16, 24, 24), np.float32)
    step = eqx.filter_grad(lambda model, x: sine_loss(jax.vmap(model)(x)))
    expected = eqx.filter_jit(step)(model, x)
    # With `grad` inside, the gradient of the padding is a call of its own.
    for f, own, count in (step, jk.accelerate(model), 11), (jk.accelerate(step), model, 12):
        found = [e for e in entries(f, own, x) if "pointwise" not in e.title]  # The MLP is small.
        assert [(e.backend, e.problem.op.channels_last()) for e in found] == [("cpu", None)] * count
        assert_trees_close(*map(jax.tree.leaves, (eqx.filter_jit(f)(own, x), expected)))
