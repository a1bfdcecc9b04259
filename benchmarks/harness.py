"""What every benchmark shares: its race, its statistic, and its way to resume."""

import contextlib
import json
import statistics
import sys
from collections.abc import Callable, Container, Mapping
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


def announce(setup: Mapping[str, Any]) -> None:
    print(", ".join(f"{key}: {value}" for key, value in setup.items()), flush=True)


class Journal:
    """A line of JSON for each item that is done, so that a second run can resume.

    Lines from another set-up stay, and are ignored.
    """

    def __init__(self, path: Path, setup: Mapping[str, Any]) -> None:
        self.path, self.setup, self.records = path, setup, list[dict[str, Any]]()
        path.parent.mkdir(parents=True, exist_ok=True)
        for line in path.read_bytes().splitlines() if path.exists() else ():
            with contextlib.suppress(ValueError, KeyError, TypeError):  # It was cut short.
                own = json.loads(line)
                if own["version"] == 1 and own["setup"] == setup:
                    self.records.append(own)

    def add(self, **fields: Any) -> None:
        self.records.append({"version": 1, "setup": self.setup, **fields})
        with self.path.open("a") as file:
            file.write(f"\n{json.dumps(self.records[-1])}")
