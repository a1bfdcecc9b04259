"""A kernel of the library, and its custom call."""

import abc
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jkernels._backends.cpu import library, words
from jkernels._backends.cpu.call import call
from jkernels._backends.cpu.words import Words
from jkernels._core import Arrays, Axis, Configuration, Epilogue, Kernel
from jkernels._core.op import Problem
from jkernels._core.source import STEP_PREFIX, Gathered

MAX_STEP = 2**20  # of a stride or dilation


class Request(NamedTuple):
    operands: Arrays
    types: dict[str, tuple]  # each result's shape and dtype
    layers: Sequence[tuple[str, Words]]  # each one's kernel and words
    in_place: bool = False

    @property
    def handler(self) -> str:
        if any("." in name for name in self.types):
            return "jkernels_block"
        return "jkernels_backward" if "dy" in self.operands else "jkernels_forward"

    def text(self, isa: str | None) -> str:
        (kernel, first), *others = self.layers
        dtypes = {name: array.dtype for name, array in self.operands.items()}
        dtypes |= {name: dtype for name, (_, dtype) in self.types.items()}
        return words.text([(kernel, {"isa": isa} | first), *others], dtypes)


class LibraryKernel(Kernel):
    takes_float64 = False

    def unsupported(self, problem: Problem) -> str | None:
        if problem.dtype == jnp.float64 and not self.takes_float64:
            return "it takes only float32, bfloat16 and float16, and x is float64"
        return None

    @abc.abstractmethod
    def request(self, problem: Problem, configuration: Configuration, arrays: Arrays) -> Request:
        """The custom call."""

    def configurations(self, problem: Problem) -> Iterable[Configuration]:
        return [Configuration(self, isa) for isa in library.load().isas]

    def run(self, problem: Problem, configuration: Configuration, arrays: Arrays) -> Arrays:
        own = self.request(problem, configuration, arrays)
        text, label = own.text(configuration.isa), problem.op.label(problem)
        found = call(label, own.handler, own.operands, own.types, text, own.in_place)
        return {name.rpartition(".")[2]: array for name, array in found.items()}


class LayerKernel(LibraryKernel):
    """It runs one layer."""

    later_steps: tuple[str, ...] = (
        "cast",
        "residual",
        "activation",
        "clamp",
    )  # than those by channel

    @property
    def library_name(self) -> str:
        return self.name.partition(",")[0]

    @abc.abstractmethod
    def descriptor(self, problem: Problem) -> Words:
        """The words of its shape."""

    def unsupported(self, problem: Problem) -> str | None:
        windows = (a for a in getattr(problem.op, "axes", ()) if isinstance(a, Axis))
        if any(max(a.stride, a.dilation) > MAX_STEP for a in windows):
            return f"it takes only strides and dilations up to {MAX_STEP}"
        return super().unsupported(problem)

    def fused_steps(self, epilogue: Epilogue) -> int:
        count = len(epilogue.by_channel())
        later = epilogue.split(count)[1]
        return count + later.matching(self.later_steps)

    def request(self, problem: Problem, configuration: Configuration, arrays: Arrays) -> Request:
        name, own = self.layer(problem, arrays, configuration.tile)
        if "saved" in arrays:
            own["saves_output"] = problem.op.epilogue.nonlinearity.saves_output(problem.dtype)
        return Request(self.buffers(problem, arrays), result_types(problem), [(name, own)])

    def buffers(self, problem: Problem, arrays: Arrays) -> Arrays:
        """The operands as the handler takes them."""
        given = _with_affines(problem.op.epilogue, arrays)
        if isinstance(x := given.get("x"), Gathered):
            given = {name: own for name, own in given.items() if name != "x"} | _of_source(x)
        if "residual" in given:
            is_float = jnp.issubdtype(problem.dtype, jnp.floating)
            given["residual"] = given["residual"].astype(problem.dtype if is_float else jnp.float32)
        if problem.dtype == jnp.float64:
            return given
        return {n: a.astype(jnp.float32) if a.dtype == jnp.float64 else a for n, a in given.items()}

    def layer(self, problem: Problem, arrays: Arrays, dot: Hashable = None) -> tuple[str, Words]:
        """`dot` names an entry of csrc/dots/."""
        own = self.descriptor(problem) | words.of_epilogue(problem.op.epilogue) | {"dot": dot}
        if isinstance(x := arrays.get("x"), Gathered):
            own |= words.of_parts(x.source.parts) | _prefixed(words.of_epilogue(x.source.steps))
        return self.library_name, own


def _prefixed(named: dict[str, Any]) -> dict[str, Any]:
    return {STEP_PREFIX + name: own for name, own in named.items()}


def _of_source(x: Gathered) -> Arrays:
    parts, steps = dict(x.arrays), x.source.steps
    rows = {name: parts.pop(STEP_PREFIX + name) for name in steps.operands}
    return parts | _prefixed(_with_affines(steps, rows))


def _with_affines(epilogue: Epilogue, arrays: Arrays) -> Arrays:
    """With the operands of its pairs stacked, as in ChannelSteps of csrc/runtime/arrays.h."""
    given, pairs = dict(arrays), epilogue.affines()
    if not pairs:
        return given
    like = arrays[pairs[0][0] or pairs[0][1] or ""]

    def row(name: str | None, neutral: float) -> Array:
        return (given.pop(name) if name else jnp.full_like(like, neutral)).astype(jnp.float32)

    scales, shifts = [row(a, 1.0) for a, _ in pairs], [row(b, -0.0) for _, b in pairs]
    given |= {"scale": jnp.concatenate(scales), "shift": jnp.concatenate(shifts)}
    divides = [epilogue.operands.get(name or "") == "divisor" for name, _ in pairs]
    return given | {"divides": jnp.array(divides, jnp.float32)} if any(divides) else given


def with_bfloat16_dots(kernel: Kernel, is_bfloat16: bool) -> Iterator[Configuration]:
    """For each instruction set, its dot products that beat widening, widening, and the others."""
    for isa in library.load().isas:
        able = [dot for dot in library.dots(isa) if dot.takes(jnp.bfloat16)] if is_bfloat16 else []
        names: list[str | None] = [dot.name.decode() for dot in able]
        names.insert(sum(dot.is_preferred for dot in able), None)
        yield from (Configuration(kernel, isa, name) for name in names)


def result_types(problem: Problem) -> dict[str, tuple]:
    """With the shapes that the caller ends up with: XLA copies one that is reshaped and updated."""
    single = problem.weight_batch == 1
    return {n: (problem.shape(n)[single:], problem.result_dtype(n)) for n in problem.results}
