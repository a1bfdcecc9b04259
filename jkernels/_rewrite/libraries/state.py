"""Carries what a traced call changes out of its trace: its arguments, and its models' state.

The call works on copies, so no tracer is ever put in an object of the caller's. Its changes leave
the trace as more results, and are made once their arrays are known. Nothing else is looked at: a
closure or a global follows the rules of `jax.jit`.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

import jax

from jkernels._rewrite import trees
from jkernels._rewrite.libraries import arguments, keras, nnx
from jkernels._rewrite.stage import Stage

# These are faults of tracing, so a plain call would not have stopped there.
_TRACING_ERRORS = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)


def call(fn: Callable[..., Any], args: tuple, kwargs: dict, stage: Stage) -> Any:
    """`fn(*args, **kwargs)`. If it raises, lists and dictionaries keep what it did until then."""
    given, errors = _opened(fn, args, kwargs), list[Exception]()

    def traced() -> Any:
        copies = arguments.Copies(given, graphs.copies())
        result = None
        try:
            result = _apply(*copies.tree)
        except _TRACING_ERRORS:
            raise
        except Exception as error:
            if not copies.has_changes():
                raise
            errors.append(error)
        values, build = copies.extracted(result)
        arrays = [value if trees.is_tracer(value) else None for value in values]
        nodes = [value for value in values if not trees.is_tracer(value)]
        if errors and not nodes:
            return build, arrays, None, None
        return build, arrays, graphs.changes(nodes), scope.changes(arrays)

    with nnx.Graphs(given) as graphs:
        with keras.Scope() as scope:
            build, arrays, of_nnx, of_keras = stage(traced)
        nodes = iter(graphs.apply(of_nnx))
    scope.apply(of_keras, arrays)
    result, changes = build([next(nodes) if array is None else array for array in arrays])
    arguments.apply(changes)
    if errors:
        raise errors.pop()
    return result


def discarding(fn: Callable[..., Any], args: tuple, kwargs: dict) -> None:
    """Calls it inside a trace, and keeps none of its changes."""
    given = _opened(fn, args, kwargs)
    with nnx.Graphs(given) as graphs, keras.Scope(initialises=False):
        _apply(*arguments.Copies(given, graphs.copies()).tree)


def _opened(fn: Callable[..., Any], args: tuple, kwargs: dict) -> tuple[Any, tuple, dict]:
    """The object of a method, and what a partial binds, are arguments too."""
    if isinstance(fn, types.MethodType):
        return _opened(fn.__func__, (fn.__self__, *args), kwargs)
    if type(fn) in (functools.partial, jax.tree_util.Partial):
        bound: Any = fn
        return _opened(bound.func, (*bound.args, *args), bound.keywords | kwargs)
    return fn, args, kwargs


def _apply(fn: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    return fn(*args, **kwargs)
