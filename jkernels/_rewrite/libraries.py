"""Models of Equinox, Flax NNX and Keras, which stay models when they are accelerated.

The accelerated model has a subclass of its own, and shares the original's `__dict__`: the two are
one state, run in two ways. A library is imported only by its user, so one that is not in
`sys.modules` has no models.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import jax

from jkernels._core.tuning import Tuning
from jkernels._rewrite import rewrite, state

_MODELS = (("equinox", "Module"), ("flax.nnx", "Module"), ("keras", "Layer"))
_COMPILED_STEPS = ("train_function", "test_function", "predict_function")  # of a Keras model


def accelerated(fn: Callable[..., Any], implementation: str | None, tuning: Tuning | None) -> Any:
    if _is_instance(model := getattr(fn, "__self__", None), "keras", "Layer"):
        name = getattr(fn, "__name__", "")
        # `fit` and its like loop over batches in Python, and must not be traced.
        if getattr(model, name, None) == fn and hasattr(sys.modules["keras"].Model, name):
            return getattr(_as_model(model, implementation, tuning), name)
    if any(_is_instance(fn, *names) for names in _MODELS):
        return _as_model(fn, implementation, tuning)

    @functools.wraps(fn, updated=())
    def function(*args: Any, **kwargs: Any) -> Any:
        return _call(fn, implementation, tuning, args, kwargs)

    return function


def _call(
    fn: Callable[..., Any],
    implementation: str | None,
    tuning: Tuning | None,
    args: tuple,
    kwargs: dict,
) -> Any:
    config: Any = jax.config
    if config.jax_disable_jit or config.jax_debug_nans or config.jax_debug_infs:
        return fn(*args, **kwargs)  # These are for finding the operation at fault.
    stage = functools.partial(rewrite.run, implementation=implementation, tuning=tuning)
    return state.call(fn, args, kwargs, stage)


def _is_instance(value: Any, library: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(library), name, ()))


def _as_model(model: Any, implementation: str | None, tuning: Tuning | None = None) -> Any:
    base: Any = getattr(model, "_jkernels_base", None) or type(model)
    return _view(model, _subclass(base, implementation, tuning))


def _view(model: Any, kind: type) -> Any:
    found: Any = object.__new__(kind)
    object.__setattr__(found, "__dict__", vars(model))
    return found


@functools.cache
def _subclass(base: Any, implementation: str | None, tuning: Tuning | None) -> type:
    is_keras = issubclass(base, getattr(sys.modules.get("keras"), "Layer", ()))
    if is_keras and (backend := sys.modules["keras"].backend.backend()) != "jax":
        raise TypeError(
            f"this Keras model runs on {backend}; set KERAS_BACKEND=jax to accelerate it"
        )
    name = "call" if is_keras else "__call__"

    @functools.wraps(getattr(base, name))
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _call(getattr(base, name), implementation, tuning, (self, *args), kwargs)

    members = {
        name: forward,
        "_jkernels_base": base,
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__reduce_ex__": lambda self, _: (_as_model, (_view(self, base), implementation, tuning)),
    }
    if is_keras:  # It saves under the original's class, but must not use the original's steps.
        members |= {"__class__": property(lambda _: base)}
        members |= {
            step: _compiled_step(f"_jkernels_{implementation}_{tuning and hash(tuning)}_{step}")
            for step in _COMPILED_STEPS
        }
    return type(base)(base.__name__, (base,), members)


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
