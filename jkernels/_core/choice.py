"""The candidate configurations of a problem, and the choice among them."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax

from jkernels._core.definition import DEFINITION
from jkernels._core.kernel import BACKENDS, Kernel
from jkernels._core.op import Problem
from jkernels._core.tuning import Signature, Tuning


class Candidate(NamedTuple):
    backend: str
    configuration: Any  # None if it is unsupported
    unsupported: str | None = None
    not_preferred: str | None = None
    is_tuned: bool = False

    def __str__(self) -> str:
        """Its name in a tuning file."""
        return f"{self.backend}: {self.configuration}"


def candidates(problem: Problem) -> Iterator[Candidate]:
    """The preferred configurations, the best guess first; then the others; then what cannot run.

    It is lazy, since ranking a Pallas kernel's tiles takes a while.
    """
    later, rejected = [], []
    for name in sorted(BACKENDS, key=lambda name: BACKENDS[name].platform != problem.platform):
        is_first, against = True, None
        for kernel, reason in _verdicts(name, problem):
            if not kernel or reason:
                rejected.append(Candidate(name, None, unsupported=reason))
                continue
            if is_first:
                is_first, against = False, _not_preferred(name, kernel, problem)
            if against:
                later.append(_configured(name, kernel, problem, against))
            else:
                yield from _configured(name, kernel, problem, None)
    for others in later:
        yield from others
    yield from rejected


def choose(problem: Problem) -> Candidate:
    """The first candidate, of the backend that the op names if it names one; or its tuning's."""
    named, tuning = problem.op.implementation, problem.op.tuning
    if tuning and (tuned := _tuned(problem, tuning)) and named in (None, tuned.backend):
        return tuned
    if problem.is_empty and BACKENDS[named or "xla"].platform == problem.platform:
        named = "xla"
    found = next(c for c in candidates(problem) if named in (None, c.backend))
    if found.unsupported:
        raise ValueError(
            f"implementation={named!r} cannot run this {problem.op.name}: {found.unsupported}. "
            "Leave implementation out to choose one that can"
        )
    return found


def signature(problem: Problem) -> Signature | None:
    """None if tuning has no say in it."""
    is_symbolic = any(map(jax.export.is_symbolic_dim, problem.shape("x")))
    if is_symbolic or problem.is_empty or problem.exporting or problem.auto_sharded:
        return None
    return problem.op.signature(problem)


def device_name(problem: Problem) -> str:
    variants = (own.variant() for own in BACKENDS.values() if own.platform == problem.platform)
    return " ".join([problem.device.kind or problem.platform, *variants]).strip()


def tunable(problem: Problem) -> Iterator[Candidate]:
    """The candidates that tuning may pick, whether or not they are preferred."""
    for own in candidates(problem):
        kernel = own.configuration and own.configuration.kernel
        if kernel and not kernel.rounds_too_much(kernel.share(problem)[0]):
            yield own


def to_fuse_into(problem: Problem, tuning: Tuning | None) -> Candidate:
    """The default. But a layer that tuning changes takes the steps that it was timed with."""
    default, own = choose(problem), tuning and signature(problem)
    plain = str(default) if default.backend == "xla" else None
    is_changed = tuning and own and tuning._changes(device_name(problem), own.layer, plain)
    if not is_changed or problem.op.implementation:
        return default
    return next((c for c in tunable(problem) if c.backend != "xla"), default)


def is_tuned(problem: Problem, tuning: Tuning | None) -> bool:
    """Whether the tuning has any pass of this layer."""
    own = tuning and signature(problem)
    return bool(tuning and own and tuning._of_layer(device_name(problem), own.layer))


def _tuned(problem: Problem, tuning: Tuning) -> Candidate | None:
    if not (own := signature(problem)):
        return None
    entries = tuning._of_layer(device_name(problem), own.layer)
    # Whether weights are prepared follows from the default kernel, which a release may change.
    alike = [e for e in entries if _unprepared(e.step) == _unprepared(own.step)]
    for entry in [e for e in alike if e.step == own.step] or alike:
        wanted = entry.choice.casefold()
        for candidate in tunable(problem):
            name = candidate.backend
            retired = (f"{name}: {kernel}" for kernel in BACKENDS[name].retired)
            if str(candidate).casefold() == wanted or wanted.partition(",")[0] in retired:
                return candidate._replace(is_tuned=True)
        tuning._warn(f"{entry.choice!r} is no candidate for {entry.layer}")
    return None


def _unprepared(step: str) -> str:
    return step.replace(", prepared", "")


def why_not_a_kernel(problem: Problem) -> str:
    """Why the default is `xla`."""
    for own in candidates(problem):
        if BACKENDS[own.backend].platform == problem.platform:
            return f"not the {own.backend} kernel, because {own.unsupported or own.not_preferred}"
    return f"there are no kernels for {problem.platform}"


def _verdicts(name: str, problem: Problem) -> Iterable[tuple[Kernel | None, str | None]]:
    """A backend's kernels for a problem, each with the reason if it cannot run it."""
    backend, op = BACKENDS[name], problem.op.name
    if name == "xla" and op not in backend.kernels:
        return [(DEFINITION, None)]
    if backend.platform not in (None, problem.platform):
        reason = (
            f"it runs on {backend.platform}, and this program is compiled for {problem.platform}"
        )
    elif op not in backend.kernels:
        reason = f"it has no kernel for a {op}"
    elif backend.platform and any(map(jax.export.is_symbolic_dim, problem.shape("x"))):
        reason = "it takes no symbolic shapes"
    elif backend.platform and problem.is_empty:
        reason = "the arrays are empty"
    elif not (reason := backend.unsupported(problem) or ""):
        return ((k, k.unsupported(k.share(problem)[0])) for k in backend.kernels[op](problem))
    return [(None, reason)]


def _not_preferred(name: str, best: Kernel, problem: Problem) -> str | None:
    """If a backend's best kernel is not preferred, neither are its others."""
    if name == "xla":
        return None
    if problem.exporting:
        return "an exported program must run without it"
    if problem.auto_sharded:
        return (
            "under Auto mesh axes only a batch can be divided, and this would gather the arrays "
            "(Explicit axes and shard_map keep it)"
        )
    own, _ = best.share(problem)
    if own.dtype != problem.dtype:
        return "it cannot fuse this epilogue, and would have to run in float32 to round only once"
    return best.not_preferred(own)


def _configured(
    name: str, kernel: Kernel, problem: Problem, not_preferred: str | None
) -> Iterator[Candidate]:
    for configuration in kernel.configurations(kernel.share(problem)[0]):
        yield Candidate(name, configuration, not_preferred=not_preferred)
