"""The kernel of csrc/attention/, for both passes."""

import math
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp

from jkernels._backends.cpu import words
from jkernels._backends.cpu.native import LibraryKernel, Request, result_types, with_bfloat16_dots
from jkernels._core import Arrays, Configuration
from jkernels._core.op import Problem

MIN_SCORES = 2**12  # Below this, XLA gains more by fusing the neighbours.
MIN_SIZE = 8  # of the queries, which must repay packing the keys, and of the keys


def _forward(problem: Problem[Any]) -> Any:
    return getattr(problem.op, "forward", problem.op)


def _scores(problem: Problem[Any]) -> tuple[int, ...]:
    op = _forward(problem)
    return problem.weight_batch, problem.batch, problem.groups, op.queries, op.keys


class Attention(LibraryKernel):
    name = "attention"

    def unsupported(self, problem: Problem[Any]) -> str | None:
        is_taken = problem.dtype in (jnp.float32, jnp.bfloat16)
        return None if is_taken else "it takes only float32 and bfloat16"

    def configurations(self, problem: Problem[Any]) -> Iterable[Configuration]:
        return with_bfloat16_dots(self, problem.dtype == jnp.bfloat16)

    def not_preferred(self, problem: Problem[Any]) -> str | None:
        *_, queries, keys = shape = _scores(problem)
        if min(queries, keys) < MIN_SIZE or math.prod(shape) < MIN_SCORES:
            return "its queries or its keys are too few"
        return None

    def request(
        self, problem: Problem[Any], configuration: Configuration, arrays: Arrays
    ) -> Request:
        op = _forward(problem)
        described: words.Words = {"weight_batch": problem.weight_batch, "batch": problem.batch}
        described |= {"heads": problem.groups, "dot": configuration.tile}
        described |= {
            name: getattr(op, name) for name in ("queries", "keys", "width", "value_width")
        }
        for index, step in enumerate(op.steps):
            facts = step._asdict() | {"number": words.bits(step.number)}
            facts["step"] = facts.pop("kind")
            described |= {f"{name}{index}": fact for name, fact in facts.items()}
        if "dy" not in arrays:
            return Request(arrays, result_types(problem), [(self.name, described)])
        types = result_types(problem.replace(results=("dx", "dk", "dv")))
        types |= {name: (types[name][0], jnp.float32) for name in ("dk", "dv")}
        types |= {n: (_scores(problem), jnp.float32) for n in problem.results if n not in types}
        return Request(arrays, types, [(self.name, described)])

    def run(self, problem: Problem[Any], configuration: Configuration, arrays: Arrays) -> Arrays:
        return self.with_summed_biases(problem, super().run(problem, configuration, arrays))

    def with_summed_biases(self, problem: Problem[Any], found: Arrays) -> Arrays:
        """The library gives a bias's gradient with every axis of the scores."""
        for index, step in enumerate(_forward(problem).steps):
            if (name := f"doperand{index}") in found:
                has_axes = step.has_batch, step.has_heads, step.has_queries
                found[name] = found[name].sum(
                    tuple(i for i, has in enumerate(has_axes, 1) if not has)
                )
        return {name: found[name].astype(problem.result_dtype(name)) for name in problem.results}


ATTENTION = Attention()
