"""Where a compiled step's time goes on a CPU, from JAX's profiler."""

import collections
import re
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax

CALLS = 5
_ENCLOSING = ("while", "call", "conditional")  # Their time is that of the operations inside.


def seconds_by_name(run: Callable[[], Any], program: str) -> dict[str, float]:
    """Of one call, the largest first. `program` is the text of what `run` calls.

    XLA may run two operations at once, so these can add up to more than the call's own time.
    """
    names, found = _names(program), collections.defaultdict[str, float](float)
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            for _ in range(CALLS):
                run()
        data = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    for event in (e for plane in data.planes for line in plane.lines for e in line.events):
        if event.name in names:
            found[names[event.name]] += event.duration_ns / 1e9 / CALLS
    return dict(sorted(found.items(), key=lambda item: -item[1]))


def _names(program: str) -> dict[str, str]:
    """For each instruction, our kernel, or "XLA" and the JAX primitive that it ends in."""
    found = {}
    for name, opcode, rest in re.findall(r"%?([\w.-]+) = .*? ([a-z][\w-]*)\((.*)", program):
        if target := re.search(r'custom_call_target="jkernels_([a-z]+)', rest):
            kernel = "block" if target[1] == "block" else re.findall(r'layers = "(\w+)', rest)[0]
            found[name] = kernel + " backward" * (target[1] == "backward")
        elif opcode not in _ENCLOSING:
            source = re.search(r'op_name="(?:[^"]*/)?([^"/]*)"', rest)
            found[name] = f"XLA {source[1] if source else opcode}"
    return found


def table(seconds: Mapping[str, float], least_share: float = 0.01) -> list[str]:
    total = sum(seconds.values())
    in_xla = sum(own for name, own in seconds.items() if name.startswith("XLA "))
    rows = [row for row in seconds.items() if row[1] >= least_share * total]
    rows += [("all that XLA runs", in_xla)] if seconds else []
    return [f"    {n:<30}{own * 1e3:9.2f} ms{own / total:6.0%}" for n, own in rows]
