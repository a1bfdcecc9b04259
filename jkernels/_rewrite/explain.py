"""Reports which kernel each op in a function gets."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, primitives

from jkernels._backends import BACKENDS
from jkernels._core import Activation, activations, cdiv, choice, lowering, parts
from jkernels._core.epilogue import Step, named_activation
from jkernels._core.placement import placement
from jkernels._core.primitive import op_p
from jkernels._core.tuning import table
from jkernels._rewrite import nested, raising, state
from jkernels._rewrite.state import nnx


class Entry(NamedTuple):
    """A call to an op, or with no problem and no candidate, a convolution of `lax`."""

    title: str
    backend: str
    kernel: str
    fused: Sequence[str]
    notes: Sequence[str]
    problem: Any = None
    candidate: Any = None


class Where(NamedTuple):
    platform: str
    devices: int
    sharded: list[parts.Sharded]

    def problem(self, eqn: JaxprEqn, **changes: Any) -> Any:
        """That of a call to an op."""
        op, operands, results = map(eqn.params.__getitem__, ("op", "operands", "results"))
        return lowering.describe(
            op.replace(**changes), operands[0], eqn.invars[0].aval, results, *self
        )


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
    """A table of the convolutions in `fn(*args, **kwargs)`: each one's kernel, and what it fuses.

    `fn` is traced and not run, so `jax.ShapeDtypeStruct`s may stand in for arrays. To see the
    backward pass too, explain `jax.grad` of a function. Of `accelerate(fn)`, it also says why
    the next operation was not fused, and what was left to `lax`.
    """
    rows = [("#", "layer", "runs on", "fused", "notes")]
    for number, entry in enumerate(entries(fn, *args, **kwargs), 1):
        runs_on = f"{entry.backend}: {entry.kernel}"
        rows.append(
            (str(number), entry.title, runs_on, " ".join(entry.fused), "; ".join(entry.notes))
        )
    return table(rows) if len(rows) > 1 else "No convolutions."


def entries(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Entry]:
    eqns, where = traced(fn, args, kwargs)
    readers = {op_p: _of_op, primitives.conv_general_dilated_p: _of_lax}
    eqns = [eqn for eqn in eqns if eqn.primitive in readers]
    return [entry for eqn in eqns for entry in readers[eqn.primitive](eqn, where)]


def traced(fn: Callable[..., Any], args: tuple, kwargs: dict) -> tuple[list[JaxprEqn], Where]:
    """Every equation of a call, nested ones too."""
    leaves, structure = jax.tree.flatten(nnx.as_pytree((args, kwargs)))
    kinds = jax.Array | np.ndarray | jax.ShapeDtypeStruct
    arrays = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, kinds)}

    def of_arrays(tracers: dict[int, Any]) -> None:
        mixed = [tracers.get(i, leaf) for i, leaf in enumerate(leaves)]
        state.discarding(fn, *nnx.from_pytree(jax.tree.unflatten(structure, mixed)))

    program = jax.make_jaxpr(of_arrays)(arrays)
    platform, devices = placement([*arrays.values(), *program.consts])
    eqns = list(_equations(program.jaxpr))
    devices = max([devices, *map(_devices_named, eqns)])
    return eqns, Where(platform, devices, parts.of_arrays(arrays.values()))


def _devices_named(eqn: JaxprEqn) -> int:
    """The size of the largest mesh in the shardings of a `jit`, a constraint or a `shard_map`."""
    meshes = [getattr(leaf, "mesh", leaf) for leaf in jax.tree.leaves(dict(eqn.params))]
    kinds = jax.sharding.Mesh | jax.sharding.AbstractMesh
    return max((mesh.size for mesh in meshes if isinstance(mesh, kinds)), default=1)


def _equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in nested.jaxprs(eqn):
            yield from _equations(inner)


def _of_lax(eqn: JaxprEqn, where: Where) -> Iterator[Entry]:
    x, w = (var.aval.str_short() for var in eqn.invars)
    found = raising.raised(eqn, raising.Target(where.platform, devices=where.devices))
    if isinstance(found, raising.Raised):
        note = "it is not a call to jkernels; jkernels.accelerate would take it"
    else:
        note = f"left to lax: {found if isinstance(found, str) else choice.why_not_a_kernel(found)}"
    yield Entry(f"lax convolution of {x} with {w}", "xla", "lax", (), [note])


def _of_op(eqn: JaxprEqn, where: Where) -> Iterator[Entry]:
    whole, operands = where.problem(eqn), eqn.params["operands"]
    chosen, layers, results = choice.choose(whole), whole.op.layers_of(whole), whole.results
    is_joined = layers != [whole] and chosen.backend != "xla"
    for number, problem in enumerate(layers, 1):
        candidate = chosen if is_joined or problem is whole else choice.choose(problem)
        op, (own, rest), notes = problem.op, candidate.configuration.kernel.share(problem), []
        fused = [*map(_name, own.op.covered_steps().steps)]
        if is_joined:
            fused = (
                ["gate"] * ("gate" in operands)
                + fused
                + ["sums"] * ("sums" in results and number == len(layers))
            )
            notes += [f"layer {number} of {len(layers)} in one call"] * (len(layers) > 1)
        if candidate.is_tuned or chosen.is_tuned:
            notes.append("as tuned")
        elif op.implementation == candidate.backend:
            notes.append("as asked")
        elif candidate.backend == "xla":
            notes.append(choice.why_not_a_kernel(problem))
        if rest:
            notes.append(f"XLA applies the {' and '.join(map(_name, rest.steps))}")
        if op.panel:
            size = 4 * math.prod(problem.shape("panels"))
            notes.append(f"{cdiv(size, 1024):,} KiB of prepared weights")
        if op.unfused and "y" in results and not (is_joined and number < len(layers)):
            notes.append(op.unfused)
        kernel = f"{BACKENDS[candidate.backend].title} {candidate.configuration}".strip()
        yield Entry(op.title(problem), candidate.backend, kernel, fused, notes, problem, candidate)


def _name(step: Step) -> str:
    if isinstance(step, Activation):
        return step.name
    return next((name for name in activations.CLAMPS if named_activation(name) == step), step.kind)
