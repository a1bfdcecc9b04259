"""Finds what runs each operation of a function: which kernel, or XLA and why."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jkernels._core import BACKENDS, Activation, activations, choice, lowering, parts
from jkernels._core.epilogue import Step, named_activation
from jkernels._core.op import Problem
from jkernels._core.placement import placement
from jkernels._rewrite import nested, raising
from jkernels._rewrite.graph import Graph, Node
from jkernels._rewrite.libraries import keras, nnx, state
from jkernels._rewrite.target import Target


class Entry(NamedTuple):
    """A call to an op; or with no problem and no candidate, a layer that is written in `lax`."""

    title: str
    backend: str
    kernel: str
    fused: Sequence[str]
    notes: Sequence[str]
    operations: Any  # of arithmetic, in one run
    problem: Any = None
    candidate: Any = None


class Site(NamedTuple):
    """A node of a traced program, which loops run `count` times."""

    graph: Graph
    node: Node
    count: Any
    sharded: list[parts.Sharded]

    def problem(self, **changes: Any) -> Problem:
        """That of a call to an op."""
        node, target = self.node, self.graph.target
        name, results = node.params["operands"][0], node.params["results"]
        where = target.platform, target.devices, self.sharded
        return lowering.describe(
            node.op.replace(**changes), name, node.inputs[0].aval, results, *where
        )


def entries(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Entry]:
    """The ops and the convolutions of a call."""
    found = (s for s in sites_of(fn, args, kwargs) if s.node.op or s.node.name == nested.LAYERS[0])
    return [entry for site in found for entry in of_layer(site)]


def sites_of(fn: Callable[..., Any], args: tuple, kwargs: dict) -> list[Site]:
    """Every node of a call that holds no program of its own, nested ones too."""
    fn = keras.as_predicted(fn)
    leaves, structure = jax.tree.flatten(nnx.as_pytree((args, kwargs)))
    kinds = jax.Array | np.ndarray | jax.ShapeDtypeStruct
    arrays = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, kinds)}

    def of_arrays(tracers: dict[int, Any]) -> None:
        mixed = [tracers.get(i, leaf) for i, leaf in enumerate(leaves)]
        state.discarding(fn, *nnx.from_pytree(jax.tree.unflatten(structure, mixed)))

    program = jax.make_jaxpr(of_arrays)(arrays)
    platform, devices = placement([*arrays.values(), *program.consts])
    target = Target(platform, devices=max(devices, _devices_named(program.jaxpr)))
    sharded = parts.of_arrays(arrays.values())

    def within(graph: Graph, count: Any) -> Iterator[Site]:
        for node in graph.nodes:
            bodies = [] if node.name == "pallas_call" else [*nested.jaxprs(node.eqn)]
            steps = node.params["length"] if node.name == "scan" else 1
            for body in bodies:
                yield from within(Graph(body, target), count * steps)
            if not bodies:
                yield Site(graph, node, count, sharded)

    return [*within(Graph(program.jaxpr, target, program.consts), 1)]


def _devices_named(jaxpr: Any) -> int:
    """The size of the largest mesh in the shardings of a `jit`, a constraint or a `shard_map`."""
    leaves = jax.tree.leaves([dict(eqn.params) for eqn in jaxpr.eqns])
    meshes = [getattr(leaf, "mesh", leaf) for leaf in leaves]
    sizes = [m.size for m in meshes if isinstance(m, jax.sharding.Mesh | jax.sharding.AbstractMesh)]
    inner = (_devices_named(body) for eqn in jaxpr.eqns for body in nested.jaxprs(eqn))
    return max([1, *sizes, *inner])


def of_layer(site: Site) -> Iterator[Entry]:
    return _of_op(site) if site.node.op else _of_lax(site.graph, site.node)


def _of_lax(graph: Graph, node: Node) -> Iterator[Entry]:
    (x, *others), y, params = (
        [value.aval for value in node.inputs],
        node.outputs[0].aval,
        node.params,
    )
    if node.name == "dot_general":
        kind, terms = (
            "product",
            2 * math.prod(x.shape[i] for i in params["dimension_numbers"][0][0]),
        )
    elif others:
        outputs = params["dimension_numbers"].rhs_spec[0]
        taps = math.prod(size for i, size in enumerate(others[0].shape) if i != outputs)
        kind, terms = "lax convolution", 2 * taps // math.prod(params["lhs_dilation"])
    else:
        kind, terms = "pooling", math.prod(params["window_dimensions"])
    found = raising.READERS[node.name](graph, node)
    note = found if isinstance(found, str) else "jkernels.accelerate would take it"
    title = f"{kind} of {' with '.join(own.str_short() for own in (x, *others))}"
    yield Entry(title, "xla", "lax", (), [note], terms * y.size)


def _of_op(site: Site) -> Iterator[Entry]:
    whole, operands = site.problem(), site.node.operands
    chosen, layers = choice.choose(whole), whole.op.layers_of(whole)
    is_joined = layers != [whole] and chosen.backend != "xla"
    name, first = next(iter(operands.items()))
    shares = first.aval.size // math.prod(whole.shape(name)) if not whole.is_empty else 0
    for problem in layers:
        candidate = chosen if is_joined or problem is whole else choice.choose(problem)
        op, (own, rest), notes = problem.op, candidate.configuration.kernel.share(problem), []
        fused = [*map(_name, own.op.covered_steps().steps)]
        if op.source and candidate.configuration.kernel.takes_source:
            before = *op.source.words(), *map(_name, op.source.steps.steps)
            fused.insert(0, f"({' '.join(before)})")
        if getattr(op, "quantiser", None):
            fused.append("quantiser")
        if is_joined and "gate" in operands:
            fused.insert(0, "gate")
        if is_joined and "sums" in whole.results and problem is layers[-1]:
            fused.append("sums")
        if candidate.is_tuned or chosen.is_tuned:
            notes.append("as tuned")
        elif op.implementation == candidate.backend:
            notes.append("as asked")
        elif candidate.backend == "xla":
            notes.append(choice.why_not_a_kernel(problem))
        if rest:
            notes.append(f"XLA applies the {' and '.join(map(_name, rest.steps))}")
        kernel = f"{BACKENDS[candidate.backend].title} {candidate.configuration}".strip()
        facts = fused, notes, shares * op.operations(problem), problem, candidate
        yield Entry(op.title(problem), candidate.backend, kernel, *facts)


def _name(step: Step) -> str:
    if isinstance(step, Activation):
        return step.name
    return next((name for name in activations.CLAMPS if named_activation(name) == step), step.kind)
