"""The type of a convolution's problem. A backend reads an op's fields, but never imports it."""

from typing import TYPE_CHECKING, Any

from jkernels._core import op

__all__ = ["Convolution", "Problem"]

if TYPE_CHECKING:
    from jkernels._ops.conv.op import Convolution
else:
    Convolution = Any

Problem = op.Problem[Convolution]
