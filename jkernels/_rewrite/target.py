"""What a program is rewritten for. Rules ask it which kernel an op would get."""

from typing import Any, NamedTuple

from jkernels._core import BACKENDS, Names, choice, lowering
from jkernels._core.choice import Candidate
from jkernels._core.op import Problem
from jkernels._core.tuning import Tuning


class Target(NamedTuple):
    platform: str
    implementation: str | None = None
    tuning: Tuning | None = None
    devices: int = 1
    is_staged: bool = True  # whether the result is compiled once, with its constants
    is_in_loop: bool = False
    has_steady_state: bool = False  # whether the program may gain inputs, as steady.py describes

    @property
    def takes_networks(self) -> bool:
        """As in `Backend`, of the one that the layers will get."""
        own = (b for name, b in BACKENDS.items() if self.implementation in (None, name))
        return any(backend.takes_networks and backend.platform == self.platform for backend in own)

    def named(self, op: Any) -> Any:
        """A convolution takes the target's implementation, unless it has its own."""
        is_open = self.implementation and op.name == "convolution" and not op.implementation
        return op.replace(implementation=self.implementation) if is_open else op

    def problem(self, op: Any, name: str, like: Any, results: Names = ("y",)) -> Problem:
        """`like` is the type of the batched operand `name`."""
        op, devices = self.named(op), max(self.devices, like.sharding.mesh.size)
        problem = lowering.describe(op, name, like, results, self.platform, devices)
        # Which platform it will be compiled for is only a guess.
        platform = op.implementation and BACKENDS[op.implementation].platform
        return problem.replace(platform=platform or self.platform)

    def best(self, problem: Problem) -> Candidate:
        """If only a channels-last problem would get a kernel, it is that."""
        found = choice.to_fuse_into(problem, self.tuning)
        if found.backend == "xla" and self.takes_networks and (op := problem.op.channels_last()):
            last = choice.choose(problem.replace(op=op))
            return found if last.backend == "xla" else last
        return found
