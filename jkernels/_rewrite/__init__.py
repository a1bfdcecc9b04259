"""Sends the convolutions of existing code to the kernels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jkernels._core.placement import placement
from jkernels._core.tuning import Tuning
from jkernels._ops import options
from jkernels._rewrite import libraries
from jkernels._rewrite.passes import Compiler
from jkernels._rewrite.stage import Stage
from jkernels._rewrite.target import Target

Model = TypeVar("Model", bound=Callable[..., Any])


def accelerate(
    fn: Model, *, implementation: str | None = None, tuning: Tuning | None = None
) -> Model:
    """`fn`, with each convolution inside it sent to the kernels that are faster.

        apply = jax.jit(jk.accelerate(model.apply))

    Batch normalisations with stored statistics, biases, residuals and activations that follow a
    convolution are fused with it. On a CPU, normalisation and pooling run on kernels too, and a
    channels-first network runs channels-last. Results and gradients are those of `fn`, but for the
    order of a sum. `explain` lists what was taken and what was left.

    The arguments reach `fn` untraced, so any of them may be static. Changes to lists, dicts and
    models among them are kept. `fn` is traced at each call, and all else follows the rules of
    `jit`. Put `jit` around the result to trace once.

    Args:
        fn: A function, or a model of Equinox, Flax or Keras. A model stays one of its library, and
            shares the original's state. The methods that its author wrote are accelerated too.
        implementation: As in `conv`, for every layer that does not name its own.
        tuning: The kernels that `autotune` chose. Layers that it lacks take their defaults.
    """
    if not callable(fn) and not libraries.is_model(fn):
        raise TypeError(f"accelerate takes a function or a callable model; got {type(fn).__name__}")
    if not isinstance(tuning, Tuning | None):
        raise TypeError(f"tuning must come from autotune or Tuning.load(path); got {tuning!r}")
    return libraries.accelerated(fn, Stage(options.implementation(implementation), tuning))


def conv_general_dilated(
    lhs: jax.Array,
    rhs: jax.Array,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: lax.ConvGeneralDilatedDimensionNumbers = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: jax.NamedSharding | jax.sharding.PartitionSpec | None = None,
) -> jax.Array:
    """`jax.lax.conv_general_dilated`, with its arguments, results and errors, on the kernels.

    What they do not take stays with `lax`, and `explain` gives the reason. It can be passed as
    `conv_general_dilated=` to Flax's `Conv`.
    """
    given = [item for item in locals().items() if item[0] not in ("lhs", "rhs")]
    if cast(Any, jax.config).jax_disable_jit:
        return lax.conv_general_dilated(lhs, rhs, **dict(given))
    return _conv_general_dilated(lhs, rhs, _hashable(given), placement((lhs, rhs))[0])


# Outside `jit`, rewriting at each call would take longer than most layers.
@functools.partial(jax.jit, static_argnums=(2, 3), inline=True)
def _conv_general_dilated(lhs: jax.Array, rhs: jax.Array, given: Any, platform: str) -> jax.Array:
    compiler = Compiler(Target(platform))
    return compiler.call(lambda: lax.conv_general_dilated(lhs, rhs, **dict(given)))


def _hashable(value: Any) -> Any:
    if isinstance(value, np.ndarray | jax.Array):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return getattr(value, "_make", tuple)(map(_hashable, value))
    return value
