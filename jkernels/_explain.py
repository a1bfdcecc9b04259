"""Reports which implementation each convolution in a function gets."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend import backend as jax_backend
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params, primitives

from jkernels import _backends, _lowering
from jkernels._backends import Problem
from jkernels._geometry import Kind
from jkernels._primitive import backward_p, forward_p, tangent_p

_PASSES = {forward_p: "forward", tangent_p: "tangent", backward_p: "backward"}
_TRANSPOSED_PASSES = {
    forward_p: "transposed derivative",
    tangent_p: "transposed derivative",
    backward_p: "transposed",
}


def explain(fn: Callable[..., Any], *args: Any) -> str:
    """Says, for each convolution in `fn(*args)`, which implementation runs, and why.

    `fn` is traced and not run, so `jax.ShapeDtypeStruct`s may stand in for arrays. To see the
    backward pass too, explain `jax.grad` of a function.
    """
    leaves, tree = jax.tree.flatten(args)
    arrays = {index: leaf for index, leaf in enumerate(leaves) if hasattr(leaf, "shape")}

    def of_arrays(traced: dict[int, Any]) -> Any:
        return fn(*jax.tree.unflatten(tree, [traced.get(i, leaf) for i, leaf in enumerate(leaves)]))

    program = jax.make_jaxpr(of_arrays)(arrays)
    platform, devices = _placement([*arrays.values(), *program.consts])
    equations = list(_equations(program.jaxpr))
    devices = max([devices, *map(_devices_named, equations)])
    entries = [entry for eqn in equations if (entry := _entry(eqn, platform, devices))]
    numbered = [f"{number}. {entry}" for number, entry in enumerate(entries, 1)]
    return "\n".join(numbered) or "No convolutions."


def _placement(arrays: list[Any]) -> tuple[str, int]:
    """The platform that `jit` would compile for, and the number of devices."""
    devices = {jax_backend.get_default_device()}
    for array in arrays:
        if isinstance(array, jax.core.Tracer) or not getattr(array, "committed", True):
            continue
        sharding = getattr(array, "sharding", None)
        if sharding and not isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
            devices = sharding.device_set
    device = next(iter(devices))
    platform = device.platform
    if platform == "gpu":
        platform = "cuda" if "cuda" in device.client.platform_version.lower() else "rocm"
    return platform, max(len(devices), jax.sharding.get_abstract_mesh().size)


def _devices_named(eqn: JaxprEqn) -> int:
    """The size of the largest mesh in the shardings of a `jit`, a constraint or a `shard_map`."""
    meshes = [getattr(leaf, "mesh", leaf) for leaf in jax.tree.leaves(dict(eqn.params))]
    kinds = jax.sharding.Mesh | jax.sharding.AbstractMesh
    return max((mesh.size for mesh in meshes if isinstance(mesh, kinds)), default=1)


def _equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from _equations(inner)


def _entry(eqn: JaxprEqn, platform: str, devices: int) -> str | None:
    if eqn.primitive is primitives.conv_general_dilated_p:
        x, w = (var.aval.str_short() for var in eqn.invars)
        return f"lax convolution of {x} with {w}\n   xla: it is not a call to jkernels"
    if eqn.primitive not in _PASSES:
        return None
    call, name = eqn.params["call"], eqn.params["operands"][0]
    problem = _lowering.describe(call, name, eqn.invars[0].aval, platform, devices)
    choice = _backends.select(problem, call.implementation)
    step = (_TRANSPOSED_PASSES if call.transposed else _PASSES)[eqn.primitive]
    title = _title(problem, step, Kind.Y if call.transposed else Kind.X)
    return f"{title}\n   {choice.name}: {choice.reason}"


def _title(problem: Problem, step: str, given: Kind) -> str:
    spec = problem.spec
    shape = ",".join(map(str, problem.shape(given)[problem.sets == 1 :]))
    ungrouped = "pointwise" if spec.is_pointwise else "dense"
    family = "depthwise" if spec.is_depthwise else "grouped" if problem.groups > 1 else ungrouped
    parts = [f"{family} {step} of {problem.dtype}[{shape}]"]
    for option, field in (("kernel", "taps"), ("stride", "stride"), ("dilation", "dilation")):
        values = [getattr(axis, field) for axis in spec.axes]
        if option == "kernel" or max(values) > 1:
            parts.append(f"{option} {'x'.join(map(str, values))}")
    return ", ".join(parts)
