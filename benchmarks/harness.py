"""What every benchmark shares: its race, its statistic, and its file of results."""

import json
import statistics
import sys
from collections.abc import Callable, Container, Iterable, Mapping
from pathlib import Path
from typing import Any

# Checks its result and returns the seconds of one round, or None if it has no such layer.
Contender = Callable[[], float | None]


def race(
    title: str,
    contenders: Mapping[str, Contender],
    ours: Container[str] = ("jkernels",),
    rounds: int = 3,
    slow: float = 5,
) -> dict[str, float]:
    """The median of each one's rounds. A machine's speed drifts, so they take turns.

    One that takes over `slow` seconds gets one round. A peer that fails is left out.
    """
    times: dict[str, list[float]] = {}
    names = list(contenders)
    for _ in range(rounds):
        for name in names:
            if seconds := attempt(title, name, contenders[name], name in ours):
                times.setdefault(name, []).append(seconds)
            else:
                times.pop(name, None)
        names = [name for name in times if times[name][0] < slow]
    return {name: statistics.median(own) for name, own in times.items()}


def attempt(title: str, name: str, call: Callable[[], Any], is_ours: bool) -> Any:
    """None, after a note, if a peer fails in any way. A wrong result of ours stops the run."""
    try:
        return call()
    except Exception as error:
        if is_ours and isinstance(error, ArithmeticError):
            sys.exit(f"INVALID: {title}: {name}: {error}")
        if is_ours:
            raise
        print(f"Leaving out {name} for {title}: {one_line(error)}", file=sys.stderr)
        return None


def one_line(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:400]


def geometric_means(pairs: Iterable[tuple[Any, float]]) -> dict[Any, float]:
    """Of the ratios that have each key."""
    found: dict[Any, list[float]] = {}
    for key, ratio in pairs:
        found.setdefault(key, []).append(ratio)
    return {key: statistics.geometric_mean(ratios) for key, ratios in found.items()}


def announce(setup: Mapping[str, Any]) -> None:
    print(", ".join(f"{key}: {value}" for key, value in setup.items()), flush=True)


def write(path: Path, setup: Mapping[str, Any], rows: Iterable[Any], **more: Any) -> None:
    """The rows are named tuples. A run that is stopped leaves the last whole file."""

    def plain(value: Any) -> Any:
        value = value._asdict() if hasattr(value, "_asdict") else value
        if isinstance(value, Mapping):
            return {key: plain(own) for key, own in value.items()}
        return [*map(plain, value)] if isinstance(value, list | tuple) else value

    path.parent.mkdir(parents=True, exist_ok=True)
    whole = {"version": 1, **setup, "rows": plain([*rows]), **more}
    (partial := path.with_suffix(".part")).write_text(json.dumps(whole, indent=1) + "\n")
    partial.replace(path)
