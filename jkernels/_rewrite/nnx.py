"""Lets Flax NNX modules update their variables, such as batch statistics, while they are traced.

NNX refuses to change a variable from inside a trace other than its own. So the function works on
copies, and what it changed is written back.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import jax


def keeping_updates(
    run: Callable[[Callable[[], Any]], Any], fn: Callable[..., Any], args: tuple, kwargs: dict
) -> Any:
    """`run(lambda: fn(*args, **kwargs))`, where `run` traces."""
    nnx = sys.modules.get("flax.nnx")  # If nobody has imported it, there are no such modules.
    if inspect.ismethod(fn):
        args, fn = (fn.__self__, *args), fn.__func__
    given: dict[Any, Any] = dict(enumerate((fn, *args))) | kwargs
    holders = {key: value for key, value in given.items() if nnx and _holds(nnx, value)}
    if not nnx or not holders:
        return run(lambda: fn(*args, **kwargs))
    graph, state = nnx.split(list(holders.values()))
    before = {path: jax.tree.leaves(variable) for path, variable in nnx.to_flat_state(state)}

    def on_copies() -> Any:
        copies = nnx.merge(graph, state, copy=True)
        own = given | dict(zip(holders, copies, strict=True))
        function, *positional = (own.pop(index) for index in range(1 + len(args)))
        result = function(*positional, **own)
        changed = [
            (path, variable)
            for path, variable in nnx.to_flat_state(nnx.state(copies))
            if [*map(id, jax.tree.leaves(variable))] != [*map(id, before.get(path, ()))]
        ]
        return result, nnx.from_flat_state(changed)

    result, changes = run(on_copies)
    nnx.update(list(holders.values()), changes)
    return result


def _holds(nnx: Any, value: Any) -> bool:
    def is_stateful(node: Any) -> bool:
        return isinstance(node, nnx.Pytree | nnx.Variable)

    return any(map(is_stateful, jax.tree.leaves(value, is_leaf=is_stateful)))
