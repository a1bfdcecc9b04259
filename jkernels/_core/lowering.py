"""From the primitive to a kernel: chosen for each platform, and run on one device's flat arrays."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.interpreters import mlir

from jkernels._core import choice, parts, placement, sharding, source
from jkernels._core.kernel import Configuration
from jkernels._core.op import Arrays, Names, Op, Parts, Problem


def describe(
    op: Op,
    name: str,
    like: Any,
    results: Names,
    platform: str,
    devices: int = 1,
    sharded: Sequence[parts.Sharded] | None = None,
    client: Any = None,
    **facts: bool,
) -> Problem:
    """What one device has to do, given the type of the batched operand `name`."""
    shape, mesh = sharding.local_shape(op, name, like), like.sharding.mesh
    device = placement.target(platform, mesh, client)

    def of(shape: Sequence[int], is_auto: bool, own: Parts | None) -> Problem:
        weight_batch, batch = map(math.prod, op.leading(name, shape))
        sizes = weight_batch, batch, op.groups(name, shape)
        return Problem(
            op, results, *sizes, like.dtype, platform, is_auto, device, parts=own, **facts
        )

    whole = of(shape, sharding.is_auto(like, devices), None)
    leading = sum(op.leading(name, shape), ())
    if whole.auto_sharded:
        shapes = [op.shape(own, name, shape) for own in ("x", "y")]
        whole = whole.replace(may_have_copies=parts.may_have_copies(shapes, devices, mesh, sharded))
    if platform == "any" or mesh.explicit_axes or mesh.manual_axes:
        return whole
    if any(map(jax.export.is_symbolic_dim, leading)):
        cut = parts.by_image(leading) if op.implementation == platform == "cpu" else None
    else:
        manual = None if platform in parts.PARTITIONED else mesh
        cut = parts.among_devices(leading, devices, manual, sharded) if whole.auto_sharded else None
    if not cut or (whole.exporting and not op.implementation):
        return whole
    part = of([n // cut.number if i == cut.axis else n for i, n in enumerate(shape)], False, cut)
    return whole if choice.choose(part).backend == "xla" else part


def run(problem: Problem, configuration: Configuration, arrays: Arrays) -> Arrays:
    """The kernel, and then the steps of the epilogue that it does not fuse."""
    return problem.op.around_kernel(
        lambda op, arrays: _run(problem.replace(op=op), configuration, arrays), arrays
    )


def _run(problem: Problem, configuration: Configuration, arrays: Arrays) -> Arrays:
    own, rest = configuration.kernel.share(problem)
    takes_source = configuration.kernel.takes_source and own.shape("x") == problem.shape("x")
    if "x" in arrays and not takes_source:
        arrays = arrays | {"x": source.dense(arrays["x"])}
    given = {
        name: array.astype(own.dtype) if rest and own.op.layout(name).is_activation else array
        for name, array in arrays.items()
        if name not in rest.operands
    }
    given = {
        name: array if isinstance(array, source.Gathered) else array.reshape(own.shape(name))
        for name, array in given.items()
    }
    readable, given = configuration.kernel.readable(own, configuration, given)
    found = configuration.kernel.run(readable, configuration, given)
    if readable.op != own.op:
        found = own.op.as_stored(
            {name: a.reshape(readable.shape(name)) for name, a in found.items()}
        )
    found = {name: array.reshape(problem.shape(name)) for name, array in found.items()}
    if rest:
        found |= problem.op.finish(rest, found["y"], arrays, problem.results, problem.dtype)
    return found


def as_function(
    problem: Problem, configuration: Configuration, operands: Names, like: Any
) -> Callable[..., list[jax.Array]]:
    """The primitive as ordinary JAX operations and the kernel's own."""
    op = problem.op

    def local(*arrays: jax.Array) -> list[jax.Array]:
        flat = {n: a.reshape(problem.shape(n)) for n, a in zip(operands, arrays, strict=True)}
        flat = source.grouped(op, flat)
        found = op.compose(problem, functools.partial(run, problem, configuration), flat)
        return [
            found[n].reshape(op.shape(n, operands[0], arrays[0].shape)) for n in problem.results
        ]

    if problem.parts:
        return parts.mapped(local, op, problem.parts, operands, problem.results, like.sharding.mesh)
    return sharding.on_each_device(local, op, operands, problem.results, like)


def lower(
    platform: str,
    ctx: mlir.LoweringRuleContext,
    *values: Any,
    op: Op,
    operands: Names,
    results: Names,
) -> Sequence[Any]:
    like, module = ctx.avals_in[0], ctx.module_context
    axes: Any = module.axis_context  # Inside shard_map it has a mesh instead of a count.
    devices = axes.num_devices if hasattr(axes, "num_devices") else axes.mesh.size
    problem = describe(
        op,
        operands[0],
        like,
        results,
        platform,
        devices,
        sharded=parts.of_module(module) if sharding.is_auto(like, devices) else (),
        client=module.backend,
        exporting=module.lowering_parameters.for_export,
        offloaded=platform == "cpu" and platform not in module.platforms,
    )
    function = as_function(problem, choice.choose(problem).configuration, operands, like)

    # Which manual axes an array varies over has been checked, and is no concern of a kernel's.
    plain = [t.update(manual_axis_type=jax.sharding.ManualAxisType()) for t in ctx.avals_in]
    return mlir.lower_fun(function, multiple_results=True)(ctx.replace(avals_in=plain), *values)
