"""Depthwise convolution of images, and of sequences as images of one row."""

from jkernels._backends.convolution import Problem
from jkernels._backends.tpu.convolution import TpuKernel
from jkernels._backends.tpu.device import SUBLANES
from jkernels._backends.tpu.stencil.plan import Plan, Tile, choose
from jkernels._core import Arrays, Axis, Names

MAX_STRIDE = 4  # Each phase of the backward pass has code of its own.


class Stencil(TpuKernel):
    name = "stencil"

    def unsupported(self, problem: Problem) -> str | None:
        if reason := super().unsupported(problem):
            return reason
        if (stride := max(axis.stride for axis in problem.op.axes)) > MAX_STRIDE:
            return f"it takes strides up to {MAX_STRIDE}, and this is {stride}"
        if not all(plan_for(problem, backward) for backward in (False, True)):
            return "with this dilation and padding, no tile and its halo fit in VMEM"
        return None

    def tile(self, problem: Problem) -> Tile | None:
        plan = plan_for(problem, problem.op.is_backward)
        return plan.tile if plan else None

    def launch(self, problem: Problem, tile: Tile, arrays: Arrays, results: Names) -> Arrays:
        from jkernels._backends.tpu.stencil import kernel  # Pallas is slow to import.

        plan, brief = plan_for(problem, problem.op.is_backward, tile), is_brief(problem)
        assert plan
        if not all(span.covers_sources for span in plan.spans):
            results = tuple(name for name in results if name != "dbias")
        for name in ("source", "saved", "x"):
            if name in arrays and problem.op.rank == 1:
                array = arrays[name]
                arrays[name] = array.swapaxes(1, 2)[:, None] if brief else array[:, :, None]
        found = kernel.run(problem, plan, arrays, results)
        swapped = found.keys() & {"target", "derivative"} if brief else ()
        return found | {name: found[name].swapaxes(2, 3) for name in swapped}


def is_brief(problem: Problem) -> bool:
    """Whether these are sequences too short to fill the sublanes, which the batch fills better."""
    return problem.op.rank == 1 and problem.op.axes[0].out_size < min(SUBLANES, problem.batch)


def plan_for(problem: Problem, backward: bool, tile: Tile | None = None) -> Plan | None:
    (*_, rows, cols), batch = (Axis(1, 1), *problem.op.axes), problem.batch
    if is_brief(problem):
        rows, cols, batch = cols, Axis(batch, 1), 1
    axes = (rows.transposed, cols.transposed) if backward else (rows, cols)
    itemsize = problem.dtype.itemsize
    return Plan(axes, backward, itemsize, tile) if tile else choose(axes, backward, itemsize, batch)
