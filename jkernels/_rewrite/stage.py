"""Traces a thunk, and runs it rewritten for the platform of its arrays."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jax.extend.core import jaxpr_as_fun

from jkernels._core.placement import placement
from jkernels._core.tuning import Tuning
from jkernels._rewrite import eager, trace
from jkernels._rewrite.passes import Compiler
from jkernels._rewrite.target import Target


@dataclasses.dataclass(frozen=True)
class Stage:
    implementation: str | None = None
    tuning: Tuning | None = None

    def __call__(self, thunk: Callable[[], Any]) -> Any:
        return trace.call(thunk, self._evaluate)

    def _evaluate(self, program: Any) -> Any:
        target = Target(placement(program.consts)[0], self.implementation, self.tuning)
        if not trace.is_staged():
            return eager.evaluate(program, target)
        return jaxpr_as_fun(Compiler(target).program(program))()
