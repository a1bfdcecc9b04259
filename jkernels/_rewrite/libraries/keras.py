"""Keras 3: its models' own loops, and the stateless scope that a traced call runs in."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jkernels._rewrite import steady, trace, trees
from jkernels._rewrite.stage import Stage
from jkernels._rewrite.target import Target

_COMPILED_STEPS = ("train_function", "test_function", "predict_function")


def model_of_loop(fn: Any) -> Any:
    """The model, if this is its `fit` or the like, which loops in Python and cannot be traced."""
    keras, model = sys.modules.get("keras"), getattr(fn, "__self__", None)
    if not keras or not isinstance(model, keras.Layer):
        return None
    name = getattr(fn, "__name__", "")
    return model if getattr(model, name, None) == fn and hasattr(keras.Model, name) else None


def as_predicted(fn: Any) -> Callable[..., Any]:
    """For a model's `predict`, what that calls on each batch."""
    if not getattr(fn, "__name__", "").startswith("predict") or not (model := model_of_loop(fn)):
        return fn
    options = "batch_size", "verbose", "steps", "callbacks"
    return lambda *args, **kwargs: model(*args, **{k: kwargs[k] for k in kwargs.keys() - options})


def refuse_new_arrays(model: Any, before: dict[str, Any]) -> None:
    """Call it inside a trace, with the attributes that the model had at its start."""
    changed = [value for name, value in vars(model).items() if value is not before.get(name)]
    if any(map(trees.is_tracer, jax.tree.leaves(changed))):
        raise TypeError("the method keeps an array in an attribute, which would outlive its trace")


def members(base: Any, stage: Stage, original: Callable[[Any], Any]) -> dict[str, Any]:
    """An accelerated model saves under the original's class, but has compiled steps of its own."""
    if (backend := sys.modules["keras"].backend.backend()) != "jax":
        raise TypeError(
            f"this Keras model runs on {backend}; set KERAS_BACKEND=jax to accelerate it"
        )

    def make_predict_function(self: Any, force: bool = False) -> None:
        if self.predict_function is None or force:
            base.make_predict_function(self, force)
            if _predicts_in_one_cpu_step(self):
                self.predict_function = _with_packed(self.predict_function, original(self), stage)

    found: dict[str, Any] = {"__class__": property(lambda _: base)}
    found |= {step: _compiled_step(f"_jkernels_{hash(stage)}_{step}") for step in _COMPILED_STEPS}
    if (
        getattr(base, "make_predict_function", None)
        is sys.modules["keras"].Model.make_predict_function
    ):
        found["make_predict_function"] = make_predict_function
    return found


def _predicts_in_one_cpu_step(model: Any) -> bool:
    keras = sys.modules["keras"]
    is_one_step = model.jit_compile and not model.run_eagerly and model.steps_per_execution == 1
    is_plain = keras.distribution.distribution() is None and not keras.config.is_nnx_enabled()
    return is_one_step and is_plain and jax.default_backend() == "cpu"


def _with_packed(function: Callable[..., Any], model: Any, stage: Stage) -> Callable[..., Any]:
    """A `predict_function` that packs the weights only when they have changed."""

    def step(state: Any, batch: Any) -> tuple[Any, Any]:
        outputs, non_trainable = model.predict_step(state, batch)
        return outputs, (state[0], non_trainable)

    run = steady.jit(step, Target("cpu", stage.implementation, stage.tuning))
    return lambda state, batches: (
        function(state, batches) if trace.is_debugging() else run(state, next(batches))
    )


def _compiled_step(key: str) -> property:
    """An attribute that `compile` clears, even if it is called on the original."""

    def get(model: Any) -> Any:
        settings, step = vars(model).get(key, (None, None))
        return step if settings is vars(model).get("_compile_config") else None

    def put(model: Any, step: Any) -> None:
        vars(model)[key] = vars(model).get("_compile_config"), step
        if step is None:
            vars(model).update(dict.fromkeys(_COMPILED_STEPS))

    return property(get, put)


class Changes(NamedTuple):
    values: list[Any]  # of the variables that were assigned
    losses: list[Any]
    masks: list[Any]  # of the call's arrays, beside which Keras keeps them


class Scope(contextlib.ExitStack):
    """Enter it outside the trace, since its end `initialises` the variables that were built."""

    def __init__(self, initialises: bool = True) -> None:
        super().__init__()
        self._masking: Any = sys.modules.get("keras.src.backend.common.masking")
        self._scope: Any = self._masking and _scope_class()(initialize_variables=initialises)

    def __enter__(self) -> "Scope":
        if self._scope:
            self.enter_context(self._scope)
            outer = self._scope.original_scope
            self._scope.collect_losses = outer.collect_losses if outer else True
            self._scope.losses = list(outer.losses) if outer else []
        return self

    def changes(self, arrays: list[Any]) -> Changes | None:
        """Call it inside the trace. The scope then holds no tracer."""
        if not (scope := self._scope):
            return None
        losses = [loss for loss in scope.losses if id(loss) in scope.layers]
        self._layers = [scope.layers[id(loss)] for loss in losses]
        for layer, loss in zip(self._layers, losses, strict=True):
            layer._loss_ids.discard(id(loss))
        values = [scope.state_mapping.pop(key) for key in scope.variables]
        scope.losses = []
        return Changes(values, losses, [self._masking.get_keras_mask(array) for array in arrays])

    def apply(self, changes: Changes | None, arrays: list[Any]) -> None:
        """Call it after the scope's end. Keras sends the changes to any scope that is round it."""
        if not changes:
            return
        for variable, value in zip(self._scope.variables.values(), changes.values, strict=True):
            variable.assign(value)
        for layer, loss in zip(self._layers, changes.losses, strict=True):
            layer.add_loss(loss)
        for array, mask in zip(arrays, changes.masks, strict=True):
            if mask is not None:
                self._masking.set_keras_mask(array, mask)


@functools.cache
def _scope_class() -> type:
    base: Any = sys.modules["keras"].StatelessScope

    class Collecting(base):
        """It reads through to the scope outside it, and knows whose each change is."""

        def __init__(self, **options: Any) -> None:
            super().__init__(**options)
            self.variables: dict[int, Any] = {}  # that were assigned, by their ids
            self.layers: dict[int, Any] = {}  # by the ids of their losses

        def get_current_value(self, variable: Any) -> Any:
            if (value := super().get_current_value(variable)) is not None:
                return value
            outer = self.original_scope
            return outer.get_current_value(variable) if outer else variable._value

        def add_update(self, update: tuple[Any, Any]) -> None:
            super().add_update(update)
            self.variables[id(update[0])] = update[0]

        def add_loss(self, loss: Any) -> None:
            super().add_loss(loss)
            frame: Any = inspect.currentframe()  # `Layer.add_loss` does not say whose it is.
            self.layers[id(loss)] = frame.f_back.f_locals["self"]

    return Collecting
