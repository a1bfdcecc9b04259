"""Validates and times whole networks: in plain JAX, through accelerate, and in other frameworks."""

import argparse
import dataclasses
import functools
import importlib.util
import itertools
import sys
import tempfile
from pathlib import Path

from benchmarks import commits, flags, harness, report, workers
from benchmarks.models import cores, profile
from benchmarks.models.job import Job
from benchmarks.models.networks import NETWORKS
from benchmarks.workers import Worker

PASSES = ("inference", "training")
PEERS = ("torch", "compiled", "openvino")
# Rounding grows through a deep network, so an error may also be a few times that of plain JAX.
TOLERANCES = {"float32": 1e-5, "bfloat16": 2e-2, "int8": 5e-2}
TIMES_PLAIN_ERROR = 3
PEER_SLACK = 4  # Other frameworks round more than that, and are still the peers to beat.
# A value within rounding of a kink of ReLU gets either slope. In plain JAX too, that moves the
# gradients by up to 8%. So they are also checked, with no such allowance, on a twin with SiLU.
TOLERANCE_AT_KINKS = 0.1
ONLY_INFER, ONLY_TRAIN = ("constant", "openvino"), ("inside",)
ONLY_FLOATS = ("torch", "compiled")
ROUNDS = 5
SUITE = report.Suite(
    "models",
    {"network": 16, "batch": 5, "step": 9},
    {"memory/jax": lambda row: f"{row['peak_bytes']['jkernels'] / row['peak_bytes']['jax']:.2f}"},
    no_peers=("jax", "against"),
)

Contenders = dict[str, tuple[Worker, str]]  # a worker, and the name that it knows the step by


def make_parser() -> argparse.ArgumentParser:
    parser = flags.parser("run models", __doc__, "--torch", "--batch", "--layout", seconds=0.5)
    add, among = parser.add_argument, flags.among
    add("--networks", **among(NETWORKS, "default: all", nargs="+", default=[*NETWORKS]))
    add("--compile", action="store_true", help="add PyTorch, eager and compiled, weights frozen")
    add("--openvino", action="store_true", help="add OpenVINO, for inference on a CPU")
    add("--side", type=flags.positive, default=224, help="of an image, from 32 (default: 224)")
    add("--dtype", **among(TOLERANCES, "default: bfloat16, but on a CPU"))
    add("--against", metavar="COMMIT", help="add that commit of jkernels, which it builds")
    add("--profile", action="store_true", help="list each step's time by kernel, on a CPU")
    add("--threads", nargs="+", type=flags.positive, default=[], help="speed-ups over one thread")
    add("--passes", **among(PASSES, "default: both", nargs="+"))
    return parser


def prepare(job: Job, contenders: Contenders) -> tuple[dict[str, list[float]], dict[str, int]]:
    """The errors and the peak memory of the contenders whose results are right."""
    in_jax = contenders["jkernels"][0]
    parameters = in_jax("draw", job)
    reference = in_jax("reference", job, parameters)
    errors, peaks = {}, {}
    for name, (worker, key) in contenders.items():
        call = functools.partial(worker, "prepare", key, job, parameters)
        if not (outcome := harness.attempt(job.network, name, call, name not in PEERS)):
            continue
        errors[name] = outcome.errors(reference)
        if outcome.peak_bytes:
            peaks[name] = outcome.peak_bytes

    limits = [max(TOLERANCES[job.dtype], TIMES_PLAIN_ERROR * error) for error in errors["jax"]]
    if job.differentiates_kinks:
        limits[1] = max(limits[1], TOLERANCE_AT_KINKS)
    for name, found in list(errors.items()):
        slack = PEER_SLACK if name in PEERS else 1
        if all(error <= slack * limit for error, limit in zip(found, limits, strict=True)):
            continue
        if name not in PEERS:
            sys.exit(f"INVALID: {job}: the errors of {name} are {found}, and the limits {limits}")
        print(f"Leaving out {name}, whose errors are {errors.pop(name)}", file=sys.stderr)
    return errors, peaks


def measure(job: Job, contenders: Contenders, budget: float) -> report.Row:
    idle = (ONLY_INFER if job.training else ONLY_TRAIN) + ONLY_FLOATS * (job.dtype == "int8")
    contenders = {name: own for name, own in contenders.items() if name not in idle}
    if job.differentiates_kinks:
        in_jax = {name: own for name, own in contenders.items() if name not in PEERS}
        prepare(dataclasses.replace(job, smooth=True), in_jax)
    errors, peaks = prepare(job, contenders)
    timed = {
        n: functools.partial(contenders[n][0], "seconds", contenders[n][1], budget) for n in errors
    }
    seconds = harness.race(job.network, timed, errors.keys() - PEERS, ROUNDS)
    row = {"network": job.network, "batch": job.batch, "step": PASSES[job.training]}
    return row | {"seconds": seconds, "peak_bytes": peaks, "errors": errors}


def scalings(job: Job, counts: list[int], budget: float) -> list[cores.Scaling]:
    """Simulated for each count. Where there are so many cores, it is measured too."""
    real = sorted({1, *(count for count in counts if count <= len(cores.available()))})
    own = {count: Worker("models.cores") for count in real}
    wake, parameters, found = own[1]("wake_seconds"), None, []
    for count in real:
        own[count]("confine", count)
        own[count] = own[count].using("models.with_jax")
        parameters = parameters or own[count]("draw", job)
        own[count]("prepare", "jkernels", job, parameters)
    for count in counts:
        found.append(own[1]("simulated", "jkernels", count, wake))
        if count in own:
            timed = {
                str(n): functools.partial(own[n], "seconds", "jkernels", budget) for n in (1, count)
            }
            seconds = harness.race(job.network, timed, timed, ROUNDS)
            speedup = seconds["1"] / seconds[str(count)]
            found.append(found[-1]._replace(is_simulated=False, speedup=speedup))
    for worker in own.values():
        worker.pool.close()
    return found


def main() -> None:
    parser = make_parser()
    options = parser.parse_args()
    if options.side < 32:
        parser.error("--side must be at least 32")
    if options.openvino and not all(map(importlib.util.find_spec, ("openvino", "torch"))):
        parser.error("--openvino needs: pip install torch && pip install --no-deps openvino")
    options.passes = options.passes or PASSES[: 1 if options.dtype == "int8" else 2]
    if options.dtype == "int8" and "training" in options.passes:
        parser.error("int8 is for inference")
    options.torch |= options.compile
    in_jax, in_torch, setup = workers.start(parser, options)
    on_cpu = setup["platform"] == "cpu"
    if not on_cpu and (options.profile or options.threads):
        parser.error("--profile and --threads are for a CPU; set JAX_PLATFORMS=cpu")
    setup |= {"side": options.side, "layout": options.layout}
    in_jax, in_torch = in_jax.using("models.with_jax"), in_torch.using("models.with_torch")
    contenders = {name: (in_jax, name) for name in ("jkernels", "constant", "inside", "jax")}
    if options.against:
        folder = tempfile.TemporaryDirectory()
        try:
            setup["against"] = commits.build(options.against, Path(folder.name))
        except ValueError as error:
            parser.error(str(error))
        other = Worker("commits")
        other("use", folder.name)
        contenders["against"] = other.using("models.with_jax"), "jkernels"
    if options.torch:
        contenders["torch"] = in_torch, "cpu" if on_cpu else "cuda"
    if options.compile:
        contenders["compiled"] = in_torch, f"{contenders['torch'][1]} compiled"
    if options.openvino:
        contenders["openvino"] = Worker("models.with_openvino"), "openvino"
        setup |= contenders["openvino"][0]("describe")

    results = report.Report(SUITE, setup, [*contenders], options.output)
    batches = options.batch or ([1, 8] if on_cpu else [128])
    for network, step, batch in itertools.product(options.networks, options.passes, batches):
        training = step == "training"
        job = Job(network, batch, options.side, setup["dtype"], training, layout=options.layout)
        row = measure(job, contenders, options.seconds)
        by_kernel = in_jax("seconds_by_kernel", "jkernels") if options.profile else {}
        scaling = scalings(job, options.threads, options.seconds) if options.threads else []
        results.add(row | {"profile": by_kernel, "scaling": [own._asdict() for own in scaling]})
        for line in [*profile.table(by_kernel), *scaling]:
            print(line, flush=True)
    results.finish()
