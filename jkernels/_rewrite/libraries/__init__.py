"""Models of Equinox, Flax and Keras, which stay models when they are accelerated.

The accelerated model has a subclass of its own, and shares the original's `__dict__`: the two are
one state, run in two ways. A library is imported only by its user, so one that is not in
`sys.modules` has no models.
"""

import contextvars
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jkernels._rewrite import trace
from jkernels._rewrite.libraries import keras, state
from jkernels._rewrite.stage import Stage

MIN_EAGER_ELEMENTS = 2**16  # of the arguments. With fewer, tracing takes longer than it saves.
_MODELS = {"equinox": "Module", "flax.nnx": "Module", "flax.linen": "Module", "keras": "Layer"}
_traced_model = contextvars.ContextVar[Any]("the model whose method is being traced", default=None)


def is_model(value: Any) -> bool:
    return bool(_library(type(value)))


def accelerated(fn: Callable[..., Any], stage: Stage) -> Any:
    if model := keras.model_of_loop(fn):
        return getattr(_as_model(model, stage), fn.__name__)
    if is_model(fn):
        return _as_model(fn, stage)

    @functools.wraps(fn, updated=())
    def function(*args: Any, **kwargs: Any) -> Any:
        return _call(fn, args, kwargs, stage)

    return function


def _call(fn: Callable[..., Any], args: tuple, kwargs: dict, stage: Stage) -> Any:
    return fn(*args, **kwargs) if trace.is_debugging() else state.call(fn, args, kwargs, stage)


def _library(kind: type) -> str | None:
    bases = {name: getattr(sys.modules.get(name), base, ()) for name, base in _MODELS.items()}
    return next((name for name, base in bases.items() if issubclass(kind, base)), None)


def _as_model(model: Any, stage: Stage) -> Any:
    base: Any = getattr(type(model), "_jkernels_base", type(model))
    return _view(model, _subclass(base, stage))


def _view(model: Any, kind: type) -> Any:
    found: Any = object.__new__(kind)
    object.__setattr__(found, "__dict__", vars(model))
    return found


@functools.cache
def _subclass(base: Any, stage: Stage) -> type:
    library = _library(base)
    main = "call" if library == "keras" else "__call__"
    members: dict[str, Any] = {
        name: _method(base, name, stage, is_main=name == main) for name in _methods(base, main)
    }
    members |= {
        "_jkernels_base": base,
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__reduce_ex__": lambda self, _: (_as_model, (_view(self, base), stage)),
    }
    if library == "keras":
        members |= keras.members(base, stage, lambda model: _view(model, base))
    if library == "flax.linen":

        @functools.wraps(base.apply)
        def apply(self: Any, *args: Any, **kwargs: Any) -> Any:
            plain = _view(self, base).apply
            is_traced = trace.is_staged() or _repays_tracing((args[1:], kwargs), stage)
            return _call(plain, args, kwargs, stage) if is_traced else plain(*args, **kwargs)

        members["apply"] = apply
    return type(base)(base.__name__, (base,), members)


def _methods(base: type, main: str) -> Iterator[str]:
    """The main one, and the public ones that no class of a library has."""
    theirs = [k for k in base.__mro__ if k.__module__.split(".")[0] in ("equinox", "flax", "keras")]
    for name in dir(base):
        member = inspect.getattr_static(base, name, None)
        is_method = callable(member) and hasattr(type(member), "__get__")
        if not is_method or isinstance(member, staticmethod) or inspect.isgeneratorfunction(member):
            continue
        is_field = name in getattr(base, "__dataclass_fields__", ())
        is_theirs = name.startswith("_") or is_field or any(name in vars(k) for k in theirs)
        if name == main or not is_theirs:
            yield name


def _method(base: Any, name: str, stage: Stage, is_main: bool) -> Callable[..., Any]:
    """Any but the main one may do what cannot be traced, such as save. It then runs as it is."""
    member, library, can_trace = inspect.getattr_static(base, name), _library(base), True

    def plain(model: Any, *args: Any, **kwargs: Any) -> Any:
        return member.__get__(model, type(model))(*args, **kwargs)

    def traced(model: Any, *args: Any, **kwargs: Any) -> Any:
        token, before = _traced_model.set(model), dict(vars(model))
        try:
            result = plain(model, *args, **kwargs)
        finally:
            _traced_model.reset(token)
        if library == "keras" and not is_main:
            keras.refuse_new_arrays(model, before)
        return result

    @functools.wraps(getattr(base, name))
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal can_trace
        if self is _traced_model.get() or (library == "flax.linen" and _may_change(self)):
            return plain(self, *args, **kwargs)
        # A Keras method may call `fit`, which would lose the weights if it failed in a trace.
        is_safe = is_main or (can_trace and library != "keras")
        if not (trace.is_staged() or (is_safe and _repays_tracing((args, kwargs), stage))):
            return plain(self, *args, **kwargs)
        if is_main:
            return _call(traced, (self, *args), kwargs, stage)
        try:
            return _call(traced, (self, *args), kwargs, stage)
        except (TypeError, jax.errors.JAXIndexError):
            pass
        result, can_trace = plain(self, *args, **kwargs), False
        return result

    return method


def _may_change(module: Any) -> bool:
    """Whether a Linen module can, outside `apply`. Its state cannot be carried out of a trace."""
    return module.scope is None or bool(module.scope.mutable or module.scope.rngs)


def _repays_tracing(arguments: Any, stage: Stage) -> bool:
    """For a call with no `jit` around it. A kernel that was asked for always runs."""
    arrays = [a for a in jax.tree.leaves(arguments) if isinstance(a, jax.Array | np.ndarray)]
    is_asked = bool(arrays) and stage != Stage()
    return is_asked or sum(array.size for array in arrays) >= MIN_EAGER_ELEMENTS
