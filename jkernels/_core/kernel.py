"""What a backend offers: kernels, and their configurations."""

import abc
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jkernels._core.epilogue import Epilogue, sum_dtype
from jkernels._core.op import Arrays, Problem


@dataclasses.dataclass(frozen=True)
class Configuration:
    kernel: "Kernel"
    isa: str | None = None
    tile: Hashable = None

    def __str__(self) -> str:
        return ", ".join(str(part) for part in (self.kernel.name, self.isa, self.tile) if part)


class Kernel(abc.ABC):
    """One way to run one op. It knows nothing of transforms, sharding or other kernels."""

    name: str
    takes_source = False  # whether its x may be a `Gathered`

    def unsupported(self, problem: Problem) -> str | None:
        """Why it cannot run this problem."""
        return None

    def not_preferred(self, problem: Problem) -> str | None:
        """Why XLA is the better default for a problem that it can run."""
        return None

    def rounds_too_much(self, problem: Problem) -> bool:
        """To be chosen, whatever its speed."""
        return False

    def nanoseconds(self, problem: Problem) -> float:
        """The time that it is expected to take, or 0 if that cannot be compared with another's."""
        return 0

    def fused_steps(self, epilogue: Epilogue) -> int:
        """How long a prefix of the epilogue it applies itself."""
        return len(epilogue.steps)

    def configurations(self, problem: Problem) -> Iterable[Configuration]:
        """The best guess first."""
        return [Configuration(self)]

    def panel(self, problem: Problem, configuration: Configuration) -> int:
        """The width of the panels in which it reads prepared weights, or 0 if it reads none."""
        return 0

    def pairs_weights(self, problem: Problem, configuration: Configuration) -> bool:
        """Whether those panels hold pairs of bfloat16, and not float32."""
        return False

    def takes_stored_weights(self, problem: Problem, configuration: Configuration) -> bool:
        """Whether it reads them, and writes dw, in whatever unusual form the op has them."""
        return False

    def readable(
        self, problem: Problem, configuration: Configuration, arrays: Arrays
    ) -> tuple[Problem, Arrays]:
        """With ordinary weights, unless it takes them as they are."""
        if self.takes_stored_weights(problem, configuration):
            return problem, arrays
        op, arrays = problem.op.with_ordinary_weights(arrays)
        return problem.replace(op=op), arrays

    @abc.abstractmethod
    def run(self, problem: Problem, configuration: Any, arrays: Arrays) -> Arrays:
        """The operands have the shapes of `problem.shape`. The results are reshaped to them."""

    def view(self, problem: Problem) -> Problem:
        """The problem that it runs in this one's place, on the same arrays reshaped."""
        return problem

    def share(self, problem: Problem) -> tuple[Problem, Epilogue]:
        """Its part of a problem, and the steps that it leaves to the core.

        If it leaves any, its part is in the type of sums, so that y is rounded only once.
        """
        problem, epilogue = self.view(problem), problem.op.epilogue
        fused, rest = epilogue.split(self.fused_steps(epilogue))
        if not rest or "y" not in problem.results:
            return problem, Epilogue()
        results = tuple(name for name in problem.results if name != "derivative")
        op = problem.op.replace(epilogue=fused)
        return problem.replace(op=op, results=results, dtype=sum_dtype(problem.dtype)), rest


class Backend(NamedTuple):
    title: str  # for `explain`
    platform: str | None  # None for all
    unsupported: Callable[[Problem], str | None]  # why none of its kernels can run a problem
    kernels: Mapping[str, Callable[[Problem], Sequence[Kernel]]]  # by op, the best guess first
    variant: Callable[[], str] = str  # what else tells its devices apart, besides their kind
    # Whether `accelerate` also gives it Dense layers, normalisation and pooling, and picks layouts.
    takes_networks: bool = False
    # Kernels that only stored tunings name. The first candidate of the backend takes their place.
    retired: tuple[str, ...] = ()


BACKENDS: dict[str, Backend] = {}  # _backends/ fills it, so the core imports none of them.
