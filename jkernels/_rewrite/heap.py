"""Finds the values that a function left in Python objects, and exchanges them there.

A traced function may store tracers anywhere: in its result, in its arguments, in a model's
variables. Putting the computed arrays in their places makes a call behave as if it had not been
traced. Modules, classes and the globals of installed packages are not searched.
"""

import collections
import contextlib
import functools
import gc
import sysconfig
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax

_OPAQUE = (type, types.ModuleType, types.FrameType, types.TracebackType, types.CodeType)
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def search(roots: list[Any], is_wanted: Callable[[Any], bool]) -> Iterator[tuple[Any, list[Any]]]:
    """Each object that the roots reach, with the wanted values in it or in its tuples."""
    pending, seen = [roots], {id(roots): roots}
    while pending:
        owner, wanted = pending.pop(), []
        values = list(_referents(owner))
        for value in values:
            # A dictionary of numbers and strings is not tracked, but may yet be given a tracer.
            if not gc.is_tracked(value) and type(value) is not dict:
                continue
            if issubclass(type(value), tuple):
                values += tuple.__iter__(value)
            elif id(value) in seen:
                continue
            elif is_wanted(value):
                wanted.append(value)
            elif not issubclass(type(value), _OPAQUE):
                seen[id(value)] = value
                pending.append(value)
        yield owner, wanted


def slots(owner: Any) -> dict[Any, Any]:
    """What can be written in an object. A key is a kind of access, and a key of that kind."""
    kind: Any = type(owner)
    found = {}
    if issubclass(kind, dict):
        found = {("item", key): value for key, value in dict.items(owner)}
    elif issubclass(kind, list | collections.deque):
        found = {("item", index): value for index, value in enumerate(owner)}
    elif kind is types.FunctionType:
        return {("global", name): owner.__globals__[name] for name in _globals(owner)}
    elif kind is types.CellType:
        return dict(zip([("cell", None)], gc.get_referents(owner), strict=False))
    elif issubclass(kind, functools.partial):
        found = {("arguments", None): owner.args}
    for member in _members(kind):
        with contextlib.suppress(AttributeError):
            found["member", member] = member.__get__(owner)
    return found | {("attribute", name): value for name, value in _attributes(owner).items()}


def can_write(owner: Any, value: Any) -> bool:
    return any(value is held for held in _through_tuples(slots(owner).values()))


def exchange(owner: Any, new: Callable[[Any], Any]) -> None:
    """Applies `new` to each value in an object, and in its tuples."""

    def changed(value: Any) -> Any:
        if not issubclass(type(value), tuple):
            return new(value)
        items = [*map(changed, value)]
        is_same = all(a is b for a, b in zip(items, value, strict=True))
        return value if is_same else tuple.__new__(type(value), items)

    for slot, value in slots(owner).items():
        if (own := changed(value)) is not value:
            _write(owner, slot, own)


def restore(owner: Any, before: dict[Any, Any]) -> None:
    """Gives an object the slots that it had."""
    if issubclass(type(owner), list | collections.deque):
        owner.clear()
        owner.extend(value for (access, _), value in before.items() if access == "item")
    for access, key in slots(owner).keys() - before.keys():
        if access in ("item", "attribute"):
            del (owner if access == "item" else _attributes(owner))[key]
    for slot, value in before.items():
        _write(owner, slot, value)


@contextlib.contextmanager
def without_new_tracers(roots: list[Any]) -> Iterator[None]:
    """Afterwards, the objects that were given a tracer have their earlier contents."""

    def is_tracer(value: Any) -> bool:
        return issubclass(type(value), jax.core.Tracer)

    # Reading an object's attributes may move them into a dictionary, which then holds the tracer.
    owners = [owner for owner, held in search(roots, is_tracer) if not held]
    before = {id(o): (o, slots(o)) for owner in owners for o in (owner, _attributes(owner))}
    try:
        yield
    finally:
        for owner in [owner for owner, held in search(roots, is_tracer) if held]:
            if id(owner) in before:
                restore(*before[id(owner)])


def _write(owner: Any, slot: tuple[str, Any], value: Any) -> None:
    """Goes round `__setattr__` and `__setitem__`, which have seen the tracer, or are frozen."""
    access, key = slot
    if access == "item":
        base = next(k for k in (dict, list, collections.deque) if issubclass(type(owner), k))
        base.__setitem__(owner, key, value)
    elif access == "cell":
        owner.cell_contents = value
    elif access == "arguments":
        owner.__setstate__((owner.func, value, owner.keywords, vars(owner)))
    elif access == "member":
        key.__set__(owner, value)
    else:
        (owner.__globals__ if access == "global" else _attributes(owner))[key] = value


def _referents(owner: Any) -> Iterable[Any]:
    kind: Any = type(owner)
    if kind is types.FunctionType:
        own = owner.__closure__, owner.__defaults__, owner.__kwdefaults__, vars(owner)
        return *own, *slots(owner).values()
    if _is_of_jax(kind) and jax.tree_util.all_leaves(
        [owner]
    ):  # Only a jitted function holds anything.
        return [_attributes(owner).get("__wrapped__")]
    return gc.get_referents(owner)


@functools.lru_cache(maxsize=256)
def _is_of_jax(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] in ("jax", "jaxlib")


def _through_tuples(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if issubclass(type(value), tuple):
            yield from _through_tuples(tuple.__iter__(value))
        else:
            yield value


def _attributes(owner: Any) -> dict[str, Any]:
    has_dict = type(owner).__dictoffset__ != 0
    return object.__getattribute__(owner, "__dict__") if has_dict else {}


@functools.lru_cache(maxsize=256)
def _members(kind: type) -> list[Any]:
    own = (vars(base).values() for base in kind.__mro__ if "__slots__" in vars(base))
    return [m for values in own for m in values if isinstance(m, types.MemberDescriptorType)]


def _globals(function: Any) -> set[str]:
    """Those that a function of the user's own names."""

    def names(code: types.CodeType) -> set[str]:
        inner = (const for const in code.co_consts if isinstance(const, types.CodeType))
        return set(code.co_names).union(*map(names, inner))

    is_ours = function.__globals__.get("__name__", "").partition(".")[0] == "jkernels"
    if is_ours or function.__code__.co_filename.startswith(_INSTALLED):
        return set()
    return names(function.__code__) & function.__globals__.keys()
