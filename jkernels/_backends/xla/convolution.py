"""XLA's own convolution."""

from jax import lax

from jkernels._backends.problem import Array, Problem
from jkernels._backends.xla import method, window
from jkernels._geometry import Kind


def _convolve(problem: Problem, x: Array, w: Array) -> Array:
    spec = problem.spec
    x, padding = window.crop(spec, x)
    space = "DHW"[-spec.rank :]
    data = "N" + "".join(spec.arrange(Kind.X, space, "C", None))
    return lax.conv_general_dilated(
        x,
        w,
        window_strides=[axis.stride for axis in spec.axes],
        padding=padding,
        rhs_dilation=[axis.dilation for axis in spec.axes],
        dimension_numbers=(data, "".join(spec.arrange(Kind.W, space, "O", "I")), data),
        feature_group_count=problem.groups,
        precision=method.precision(problem),
    )


METHOD = method.by_transposition("lax.conv_general_dilated", _convolve)
