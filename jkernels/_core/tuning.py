"""The choices that `autotune` made, and the file that holds them."""

import json
import os
import uuid
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

FORMAT_VERSION = 1


class Signature(NamedTuple):
    """A problem in words. Files hold these, so the words for a problem must never change."""

    layer: str  # what all of its passes share
    step: str


class Entry(NamedTuple):
    """The choices are names of candidates. They are only ever matched with those that can run."""

    device: str
    layer: str
    step: str
    default: str
    default_seconds: float | None  # None if it was dropped
    choice: str
    seconds: float


_FIELDS = tuple("pass" if name == "step" else name for name in Entry._fields)


class Tuning:
    """What `autotune` found, for `accelerate(fn, tuning=...)`. Print it for a table."""

    def __init__(self, entries: Iterable[Entry] = (), dropped: Iterable[str] = ()) -> None:
        self._entries, self._dropped = tuple(entries), tuple(dropped)
        self._by_layer: dict[str, list[Entry]] = {}
        for entry in self._entries:
            self._by_layer.setdefault(entry.layer, []).append(entry)
        self._hash, self._has_warned = hash(self._entries), False

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a JSON file. One that is already there is replaced whole, or not at all."""
        entries = [dict(zip(_FIELDS, entry, strict=True)) for entry in self._entries]
        content = {"version": FORMAT_VERSION, "entries": entries, "dropped": self._dropped}
        target = Path(path).expanduser().resolve()
        draft = target.with_name(f"{target.name}.{uuid.uuid4().hex}")
        try:
            with draft.open("x", encoding="utf-8") as file:
                file.write(json.dumps(content, indent=1) + "\n")
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(path)) from None
        finally:
            draft.unlink(missing_ok=True)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Tuning":
        """Reads a file that `save` wrote. A damaged one raises `ValueError`, with the cause."""
        try:
            return cls(*_contents(json.loads(Path(path).expanduser().read_bytes())))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not a valid tuning file: {error}") from None

    def __str__(self) -> str:
        def microseconds(seconds: float | None) -> str:
            return "dropped" if seconds is None else f"{seconds * 1e6:,.0f}"

        lines = []
        for device in dict.fromkeys(entry.device for entry in self._entries):
            rows: list[tuple] = [("layer", "pass", "default, us", "best, us", "choice")]
            for e in (entry for entry in self._entries if entry.device == device):
                choice = e.choice + " (the default)" * (e.choice == e.default)
                rows.append((*e[1:3], *map(microseconds, (e.default_seconds, e.seconds)), choice))
            lines += [f"On {device}:", table(rows)]
        return "\n".join([*(lines or ["No layers were tuned."]), *self._dropped])

    def __repr__(self) -> str:
        return f"<Tuning of {len(self._entries)} passes>"

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: Any) -> bool:
        return type(other) is type(self) and other._entries == self._entries

    def __reduce__(self) -> tuple:
        return type(self), (self._entries, self._dropped)

    def _of_layer(self, device: str, layer: str) -> list[Entry]:
        entries = self._by_layer.get(layer, [])
        own = [entry for entry in entries if entry.device.casefold() == device.casefold()]
        if entries and not own:
            self._warn(f"it was made on {entries[0].device}, and this is {device}")
        return own

    def _changes(self, device: str, layer: str, plain: str | None) -> bool:
        """Whether any pass of a layer leaves its default, which may since have become `plain`."""
        entries = self._of_layer(device, layer)
        return any(entry.choice != (plain or entry.default) for entry in entries)

    def _warn(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"jkernels uses its defaults where this tuning does not apply: {reason}. "
                "Run autotune again.",
                stacklevel=2,
            )


def table(rows: list[Any]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _contents(content: Any) -> tuple[list[Entry], list[str]]:
    if not isinstance(content, dict) or type(version := content.get("version")) is not int:
        raise ValueError('it must be an object with a whole number as its "version"')
    if version != FORMAT_VERSION:
        advice = "; upgrade jkernels" * (version > FORMAT_VERSION)
        raise ValueError(f"it has version {version}, and this reads {FORMAT_VERSION}{advice}")
    given, dropped = content.get("entries"), content.get("dropped", [])
    if not isinstance(given, list):
        raise ValueError('"entries" must be a list')
    if not isinstance(dropped, list) or not all(isinstance(line, str) for line in dropped):
        raise ValueError('"dropped" must be a list of strings')
    entries, numbers = [], dict[tuple, int]()
    for number, fields in enumerate(given, 1):
        entries.append(entry := _entry(number, fields))
        if (first := numbers.setdefault(entry[:3], number)) != number:
            raise ValueError(f"entries {first} and {number} are for the same pass of {entry.layer}")
    return entries, dropped


def _entry(number: int, fields: Any) -> Entry:
    if not isinstance(fields, dict):
        raise ValueError(f"entry {number} must be an object; got {fields!r}")
    for name in _FIELDS:
        if name not in fields:
            raise ValueError(f'entry {number} has no "{name}"')
        value = fields[name]
        if not name.endswith("seconds"):
            wanted, is_valid = "a string", isinstance(value, str)
        else:
            wanted, is_valid = "a time", type(value) in (int, float) and 0 <= value < 1e9
            is_valid |= value is None and name == "default_seconds"
        if not is_valid:
            raise ValueError(f'the "{name}" of entry {number} must be {wanted}; got {value!r}')
    return Entry(*(fields[name] for name in _FIELDS))
