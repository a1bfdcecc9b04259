"""Keras 3 on JAX. Needs --frameworks."""

import pickle
import weakref

import jax
import numpy as np
import pytest

import jkernels as jk
from jkernels._rewrite import constants
from jkernels._rewrite.explain import entries
from tests.kernels import backends
from tests.plain import X, assert_trees_close

pytestmark = [pytest.mark.host, pytest.mark.frameworks]

Y = np.arange(len(X))


@pytest.fixture
def keras(monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    import keras

    return keras


def small(keras, kind="functional", width=16):
    keras.utils.set_random_seed(0)
    own = keras.layers
    layers = [
        own.SeparableConv2D(width, 3, activity_regularizer="l2"),
        own.BatchNormalization(),
        own.Activation("gelu"),
        own.Dropout(0.3),
        own.GlobalAveragePooling2D(),
        own.Dense(2, activation="softmax"),
    ]

    class Subclassed(keras.Model):
        def __init__(self):
            super().__init__()
            self.body = keras.Sequential(layers)

        def call(self, x, training=None):
            return self.body(x, training=training)

    given = keras.Input(X.shape[1:])
    if kind == "functional":
        model = keras.Model(given, keras.Sequential(layers)(given))
    else:
        model = Subclassed() if kind == "subclassed" else keras.Sequential([given, *layers])
    model.compile("sgd", "sparse_categorical_crossentropy")
    return model


def fit(method):
    return method(X, Y, epochs=2, shuffle=False, verbose=0).history["loss"]


@pytest.mark.parametrize("kind", ["functional", "sequential", "subclassed"])
def test_it_trains_and_predicts_as_the_original_does(kind, keras):
    fast = jk.accelerate(original := small(keras, kind))
    losses = fit(fast.fit)
    expected = small(keras, kind)
    np.testing.assert_allclose(losses, fit(expected.fit), rtol=1e-5)
    assert isinstance(fast, type(original))
    assert_trees_close(original.get_weights(), expected.get_weights())
    assert_trees_close(fast.predict(X, verbose=0), expected.predict(X, verbose=0))
    assert original.predict_function is None
    assert_trees_close(fast(X, training=True), expected(X, training=True))
    assert_trees_close(fast.get_weights(), expected.get_weights())
    state = (
        [v.value for v in fast.trainable_variables],
        [v.value for v in fast.non_trainable_variables],
    )
    assert backends(fast.stateless_call, *state, X) == ["cpu"] * 2
    assert backends(original.stateless_call, *state, X) == ["lax"] * 2


@pytest.mark.parametrize("kind", ["functional", "sequential"])
def test_it_saves_as_the_original(kind, keras, tmp_path):
    fast = jk.accelerate(original := small(keras, kind))
    fast.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert type(loaded) is type(original)
    for copy in (loaded, pickle.loads(pickle.dumps(fast))):
        assert_trees_close(copy(X), fast(X))


def test_its_fit_may_be_accelerated(keras):
    model = small(keras)
    losses = fit(jk.accelerate(model.fit))
    np.testing.assert_allclose(losses, fit((expected := small(keras)).fit), rtol=1e-5)
    assert_trees_close(model.get_weights(), expected.get_weights())


def test_compiling_the_original_again_reaches_it(keras):
    fast = jk.accelerate(original := small(keras))
    fast.evaluate(X, Y, verbose=0)
    original.compile("sgd", "mse")
    assert fast.evaluate(X, Y, verbose=0) == pytest.approx(original.evaluate(X, Y, verbose=0))


def test_a_mask_reaches_the_loss(keras):
    model = keras.Sequential([keras.layers.Embedding(4, 8, mask_zero=True), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    data = np.array([[1, 2, 0, 0]]), np.float32([[[1], [2], [30], [40]]])
    expected = model.evaluate(*data, verbose=0)
    assert jk.accelerate(model).evaluate(*data, verbose=0) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["MobileNetV2", "EfficientNetV2B0", "ResNet50", "Xception"])
def test_every_normalisation_and_activation_after_a_convolution_is_fused(name, keras):
    with keras.StatelessScope(initialize_variables=False):  # The weights need no values.
        model = getattr(keras.applications, name)(weights=None)
    own = keras.layers

    def source(layer):
        """The convolution that it follows, by way of steps whose results nothing else reads."""
        for tensor in jax.tree.leaves(layer.input):
            before = tensor._keras_history.operation
            if len(before._outbound_nodes) == 1:
                if "Conv" in type(before).__name__:
                    return before
                if isinstance(before, own.BatchNormalization | own.Add) and (
                    found := source(before)
                ):
                    return found
        return None

    def following(kind):
        return sum(bool(source(layer)) for layer in model.layers if isinstance(layer, kind))

    variables = model.trainable_variables, model.non_trainable_variables
    state = [[jax.ShapeDtypeStruct(v.shape, v.dtype) for v in some] for some in variables]
    x = jax.ShapeDtypeStruct((1, *model.input_shape[1:]), "float32")
    found = entries(jk.accelerate(model).stateless_call, *state, x)
    assert {entry.backend for entry in found} == {"cpu"}
    epilogues = [entry.problem.op.epilogue for entry in found]
    inside = sum(
        getattr(layer, "activation", None) not in (None, keras.activations.linear)
        for layer in model.layers
        if "Conv" in type(layer).__name__
    )
    assert sum(bool(e.affines()) for e in epilogues) == following(own.BatchNormalization) > 30
    assert (
        sum(bool(e.nonlinearity) for e in epilogues)
        == following(own.Activation | own.ReLU) + inside
    )


def test_tuning_leaves_the_model_as_it_was(keras):
    model = small(keras)
    expected = model.predict(X, verbose=0)
    tuning = jk.autotune(model, X, training=True, progress=False)
    fast = jk.accelerate(model, tuning=tuning)
    assert "as tuned" in jk.explain(fast, X, training=True)
    assert_trees_close(fast.predict(X, verbose=0), expected)


def test_explain_shows_what_predict_runs(keras):
    fast = jk.accelerate(keras.Sequential([keras.Input(X.shape[1:]), keras.layers.Conv2D(64, 3)]))
    for text in jk.explain(fast, X), jk.explain(fast.predict, X, verbose=0):
        assert text.startswith("100% ")
        assert "prepared" in text


@pytest.fixture
def packings(monkeypatch):
    """A weak reference to each array that is prepared from now on."""
    found, share = [], constants.shared
    monkeypatch.setattr(
        constants, "shared", lambda a: found.append(weakref.ref(a := share(a))) or a
    )
    return found


@pytest.mark.parametrize("kind", ["functional", "subclassed"])
def test_predict_packs_the_weights_once_for_each_change(kind, keras, packings):
    model = small(keras, kind, width=256)
    fast = jk.accelerate(model)
    fast.predict(X, verbose=0)

    def halve_one():
        variable = next(v for v in model.variables if v.name == "pointwise_kernel")
        variable.assign(variable / 2)

    for change in (
        lambda: fit(fast.fit),
        lambda: fit(model.fit),
        lambda: model.train_on_batch(X, Y),
        lambda: model.set_weights([w + 0.125 for w in model.get_weights()]),
        halve_one,
    ):
        packings.clear()
        change()
        counts = []
        for _ in range(2):
            for found in fast.predict(X, verbose=0), fast.predict_on_batch(X):
                assert_trees_close(found, np.asarray(model(X)))
            counts.append(len(packings))
        assert counts[0] == counts[1] > 0


def test_new_weights_free_the_packed_ones_and_need_no_new_program(keras, packings, caplog):
    fast = jk.accelerate(small(keras, width=256))
    fast.predict(X, verbose=0)
    assert any(array() is not None for array in packings)
    fast.set_weights([w + 0.125 for w in fast.get_weights()])
    assert all(array() is None for array in packings)
    with jax.log_compiles():
        fast.predict(X, verbose=0)
    assert "Compiling" not in caplog.text


def test_predict_keeps_the_state_that_it_changes(keras):
    class AlwaysDropping(keras.layers.Dropout):
        def call(self, x):
            return super().call(x, training=True)

    def predictions(wrap):
        keras.utils.set_random_seed(0)
        layers = [keras.Input(X.shape[1:]), keras.layers.Conv2D(64, 3), AlwaysDropping(0.5)]
        model = wrap(keras.Sequential(layers))
        return [model.predict(X, batch_size=1, verbose=0) for _ in range(2)]

    first, second = found = predictions(jk.accelerate)
    assert not np.array_equal(first, second)
    assert_trees_close(found, predictions(lambda model: model))


def test_a_method_of_a_subclass(keras):
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.conv = keras.layers.Conv2D(16, 3, activation="relu")

        def encode(self, x):
            return self.conv(x)

        def remember(self, x):
            self.last = self.conv(x)

    expected = (model := Model()).encode(X)
    assert backends(jk.accelerate(model).encode, X) == ["cpu"]
    assert_trees_close(jax.jit(jk.accelerate(model).encode)(X), expected)
    step = jax.jit(lambda x: jk.accelerate(model).remember(x) or model.last)
    assert_trees_close(step(X), expected)
