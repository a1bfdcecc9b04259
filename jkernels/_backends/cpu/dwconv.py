"""The direct kernels of csrc/dwconv/, for depthwise layers and narrow groups."""

from typing import Any

from jkernels._backends.convolution import Problem
from jkernels._backends.cpu.convolution import ConvolutionKernel


class Dwconv(ConvolutionKernel):
    def backward_weights(self, problem: Problem, w: Any, undo: bool = False) -> Any:
        """From dy to dx, each group's inputs and outputs are exchanged."""
        op, groups = problem.op, problem.groups
        inputs, outputs = (op.in_per_group, op.out_per_group)[:: -1 if undo else 1]
        if inputs == outputs == 1:
            return w
        if op.channels_first:
            by_group = w.reshape(problem.weight_batch * groups, outputs, inputs, -1)
            return by_group.swapaxes(1, 2).reshape(w.shape)
        return w.reshape(-1, inputs, groups, outputs).swapaxes(1, 3).reshape(w.shape)


class Nhwc(Dwconv):
    """It takes either layout, and transposes each channels-first block in cache."""

    name = "dwconv_nhwc"
    takes_segments = True


class Nchw(Dwconv):
    name = "dwconv_nchw"


NHWC, NCHW = Nhwc(), Nchw()
