"""The `jkernels` command."""

import ctypes
import json
import os
import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jkernels._cli import info, parser, plain
from jkernels._cli.trial import ELEMENTWISE, Trial
from jkernels._rewrite.explain import entries
from jkernels._tune.timing import median_seconds

_SECONDS = 0.1  # for each of three rounds of timing


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if [word.lower() for word in arguments] == ["info"]:
        print(info.text())
        return 0
    command = parser.make()
    args = command.parse_intermixed_args(arguments)
    with jax.enable_x64(args.dtype == "float64"):
        try:
            trial = parser.trial(args)
            _require_memory(trial)
            report = {"version": 1, "op": trial.op, "dtype": trial.dtype, **implementation(trial)}
            report |= _run(trial, with_arrays=args.print)
        except Exception as error:  # Status 1 would mean a wrong result.
            command.exit(2, f"jkernels: error: {str(error) or type(error).__name__}\n")
    print(json.dumps(report, default=_as_list) if args.json else _text(report))
    return 0 if report["valid"] else 1


def implementation(trial: Trial) -> dict[str, str]:
    if trial.op in ELEMENTWISE:
        return {"implementation": "xla", "reason": "elementwise ops are left for XLA to fuse"}
    first, *_ = entries(trial.function(), trial.types)
    notes = first.notes or ["the default for this shape and type"]
    return {"implementation": first.backend, "reason": "; ".join([first.kernel, *notes])}


def _host_bytes() -> int:
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX: its size, and then the physical bytes
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return status[1]
    import resource

    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_DATA, resource.RLIMIT_AS))
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(limit for limit in limits if limit != resource.RLIM_INFINITY)])


def _require_memory(trial: Trial) -> None:
    host = _host_bytes()
    device = (jax.devices()[0].memory_stats() or {}).get("bytes_limit", host)
    for where, needed, limit in (
        ("host", trial.peak_bytes, host),
        ("device", trial.bytes_moved, device),
    ):
        if needed > limit:
            raise ValueError(
                f"these shapes need about {needed / 2**30:,.1f} GiB of {where} memory, and there "
                f"are {limit / 2**30:,.1f}. Try a smaller batch"
            )


def _run(trial: Trial, with_arrays: bool) -> dict[str, Any]:
    arrays = jax.device_put(trial.arrays)
    ours, theirs = jax.jit(trial.function()), jax.jit(trial.function(plain))
    results = ours(arrays)
    reports = trial.validate(results)
    found: dict[str, Any] = {
        "device": jax.devices()[0].device_kind,
        "backward": trial.backward,
        "shapes": {name: like.shape for name, like in trial.types.items() if name != "dy"}
        | {"y": results[0].shape},
        "valid": all(reports.values()),
        "validation": {name: str(report) for name, report in reports.items()},
    }
    if with_arrays:
        given = {
            name: array for name, array in trial.arrays.items() if name != "dy" or trial.backward
        }
        found["arrays"] = given | dict(
            zip(trial.result_names, map(np.asarray, results), strict=True)
        )
    if not found["valid"]:
        return found

    def seconds(function: Any) -> float:
        return median_seconds(lambda: jax.block_until_ready(function(arrays)), _SECONDS)

    own, other = np.min([(seconds(ours), seconds(theirs)) for _ in range(3)], axis=0).tolist()
    return found | {
        "seconds": own,
        "plain_jax_seconds": other,
        "speedup": other / own,
        "gflops": trial.flops / own / 1e9,
        "gb_per_second": trial.bytes_moved / own / 1e9,
    }


def _text(report: dict[str, Any]) -> str:
    lines = [f"{name} =\n{array}" for name, array in report.get("arrays", {}).items()]
    shapes = ", ".join(f"{name} {shape}" for name, shape in report["shapes"].items())
    passes = "forward and backward" if report["backward"] else "forward"
    lines.append(f"{report['op']}, {passes}, {report['dtype']} on {report['device']}: {shapes}")
    lines.append(f"implementation: {report['implementation']} ({report['reason']})")
    if not report["valid"]:
        wrong = [
            f"{name}:\n{text}" for name, text in report["validation"].items() if text != "VALID"
        ]
        return "\n".join(lines + wrong)
    lines.append(
        f"time: {report['seconds'] * 1e3:.3f} ms, {report['gflops']:.1f} GFLOP/s, "
        f"{report['gb_per_second']:.1f} GB/s"
    )
    lines.append(
        f"plain JAX: {report['plain_jax_seconds'] * 1e3:.3f} ms, so jkernels is "
        f"{report['speedup']:.2f}x as fast"
    )
    return "\n".join([*lines, "VALID"])


def _as_list(array: np.ndarray) -> Any:
    return (array if array.dtype.kind == "i" else array.astype(float)).tolist()
