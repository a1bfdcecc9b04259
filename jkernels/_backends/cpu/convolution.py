"""What the library's convolution kernels share."""

import math
from typing import Any

from jkernels._backends.convolution import Problem
from jkernels._backends.cpu import cost, library, words
from jkernels._backends.cpu.native import LayerKernel
from jkernels._backends.cpu.words import Words
from jkernels._core import Arrays, Configuration, sum_dtype

XLA_MARGIN = 1.2  # A kernel also fuses the epilogue, which the cost model leaves out.


def is_nchw(problem: Problem) -> bool:
    """With one channel, the two layouts are the same."""
    op = problem.op
    return op.channels_first or problem.groups * op.in_per_group * op.out_per_group == 1


def is_prepared(problem: Problem) -> bool:
    """Whether `igemm` would find its weights packed."""
    is_constant = bool(problem.op.panel or problem.has_constant_weights)
    return is_constant and problem.groups == problem.weight_batch == 1


class ConvolutionKernel(LayerKernel):
    packs = False  # whether it packs its weights, and so takes them in either order
    takes_segments = False

    def descriptor(self, problem: Problem) -> Words:
        op = problem.op
        own = {name: getattr(problem, name) for name in ("weight_batch", "batch", "groups")}
        own |= {"inputs": op.in_per_group, "outputs": op.out_per_group}
        return own | {"channels_first": is_nchw(problem)} | words.of_axes(op.axes)

    def unsupported(self, problem: Problem) -> str | None:
        if problem.op.packed and not self.takes_segments:
            return "it takes no segment_ids"
        return super().unsupported(problem) or self._estimate(problem)[1]

    def view(self, problem: Problem) -> Problem:
        return problem.replace(op=problem.op.simplified(problem.groups))

    def finds_dbias(self, problem: Problem) -> bool:
        """If not, the core does."""
        return True

    def terms(self, problem: Problem) -> cost.Terms:
        found, _ = self._estimate(problem)
        if problem.op.weights_first and not self.packs and not problem.has_constant_weights:
            passes = len({"y", "dx", "dw"}.intersection(problem.results))
            return found + cost.Terms({"scalars": passes * math.prod(problem.shape("w"))})
        return found

    def _estimate(self, problem: Problem) -> tuple[cost.Terms, str | None]:
        """The library plans the pass without its epilogue."""
        op, dot = problem.op, next(iter(self.configurations(problem))).tile
        described = self.descriptor(problem) | {"panel": None, "dot": dot}
        buffers = dict.fromkeys(("dy", "x") if op.is_backward else ("x", "y"), problem.dtype)
        buffers |= {name: problem.dtype for name in problem.results if name == "dx"}
        weights = "w", *(name for name in problem.results if name == "dw")
        if self.packs and is_prepared(problem) and not op.is_backward:
            weights, described["panel"] = ("panels",), library.load().best.panel
        buffers |= dict.fromkeys(weights, sum_dtype(problem.dtype))
        if dot and (op.is_backward or op.in_per_group % 2 == 0):
            buffers[weights[0]] = problem.dtype
        return cost.of_call(words.text([(self.library_name, described)], buffers))

    def nanoseconds(self, problem: Problem) -> float:
        return cost.nanoseconds(self.terms(problem))

    def not_preferred(self, problem: Problem) -> str | None:
        op = problem.op
        is_decoding = op.rank == 1 and op.is_depthwise and op.axes[0].out_size < 4
        if is_decoding and (op.channels_first or not op.is_backward):
            return "for so few tokens, XLA's fusion with the surrounding ops is faster"
        own = self.nanoseconds(problem)
        if any(XLA_MARGIN * cost.nanoseconds(t) < own for t in cost.of_xla(problem).values()):
            return "XLA is expected to be faster"
        return None

    def backward_weights(self, problem: Problem, w: Any, undo: bool = False) -> Any:
        """w as the backward pass takes it; or with `undo`, dw from the way it gives it."""
        return w

    def buffers(self, problem: Problem, arrays: Arrays) -> Arrays:
        if problem.op.is_backward and "w" in arrays:
            arrays = arrays | {"w": self.backward_weights(problem, arrays["w"])}
        return super().buffers(problem, arrays)

    def run(self, problem: Problem, configuration: Configuration, arrays: Arrays) -> Arrays:
        results = tuple(n for n in problem.results if n != "dbias" or self.finds_dbias(problem))
        found = super().run(problem.replace(results=results), configuration, arrays)
        if "dw" in found:
            found["dw"] = self.backward_weights(problem, found["dw"], undo=True)
        return found
