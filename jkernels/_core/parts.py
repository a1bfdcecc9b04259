"""Runs a kernel on equal parts of a batch whose size on one device is not in its type.

Under Auto mesh axes, XLA's partitioner hands each device some of a CPU kernel's parts. A Pallas
kernel has its shapes built in, so it takes `shard_map` over the axes that divide the arguments.
For a symbolic batch, a part is one image.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array, lax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy

from jkernels._core.op import Names, Op, Parts

PARTITIONED = ("cpu",)  # the platforms whose calls XLA can divide


class Sharded(NamedTuple):
    """An axis of one of the program's arguments, and a mesh axis that divides it."""

    shape: Sequence[int]
    axis: int
    mesh_axis: str
    parts: int  # that the whole argument is cut into


def of_module(module: Any) -> list[Sharded]:
    """JAX gives a lowering rule no shardings for Auto axes, but has written the arguments' own."""
    main, found = module.symbol_table["main"], list[Sharded]()
    for array, attributes in zip(
        main.type.inputs, main.arg_attrs if "arg_attrs" in main.attributes else (), strict=False
    ):
        if "sdy.sharding" in attributes:
            sharding = sdy.TensorShardingAttr(attributes["sdy.sharding"])
            axes = map(sdy.DimensionShardingAttr, sharding.dimension_shardings)
            spec = [[sdy.AxisRefAttr(own).name for own in axis.axes] for axis in axes]
            sizes = _sizes(module, sharding.mesh_or_ref)
            found += _of_argument(ir.RankedTensorType(array).shape, spec, sizes)
    return found


def _sizes(module: Any, mesh: Any) -> dict[str, int]:
    """Of the axes of a mesh, which a sharding holds or names."""
    if isinstance(mesh, ir.FlatSymbolRefAttr):
        mesh = module.symbol_table[mesh.value].attributes["mesh"]
    return {own.name: own.size for own in map(sdy.MeshAxisAttr, sdy.MeshAttr(mesh).axes)}


def of_arrays(arrays: Iterable[Any]) -> list[Sharded]:
    found = []
    for array in arrays:
        sharding = None if isinstance(array, jax.core.Tracer) else getattr(array, "sharding", None)
        if isinstance(sharding, jax.NamedSharding):
            found += _of_argument(array.shape, sharding.spec, sharding.mesh.shape)
    return found


def _of_argument(shape: Sequence[int], spec: Any, sizes: Mapping[str, int]) -> list[Sharded]:
    axes = [(index, name) for index, names in enumerate(spec) for name in jax.tree.leaves(names)]
    count = math.prod(sizes[name] for _, name in axes)
    return [Sharded(tuple(shape), index, name, count) for index, name in axes]


def may_have_copies(
    shapes: Sequence[tuple], devices: int, mesh: Any, sharded: Sequence[Sharded] | None
) -> bool:
    """Whether Auto axes may give two devices the same part of an x and a y of these shapes.

    They are taken to be divided as the arguments of their shapes are, or else as the batches are.
    While tracing, only the mesh is known.
    """
    if sharded is None:
        return sum(size > 1 for size in mesh.shape.values()) > 1
    alike = [own for own in sharded if own.shape in shapes]
    batches = [own for own in sharded if own.axis == 0 and own.shape[0] in shapes[0][:-1]]
    is_all_batch = {own.mesh_axis for own in sharded} == {own.mesh_axis for own in batches}
    return {own.parts for own in alike or batches * is_all_batch} != {devices}


def among_devices(
    leading: Sequence[int], devices: int, mesh: Any, sharded: Sequence[Sharded] | None
) -> Parts | None:
    """None unless the program looks data-parallel, since XLA would move any other axis.

    With a `mesh`, the parts are for `shard_map`. While tracing, what is `sharded` is not known.
    """

    def is_batch(own: Sharded) -> bool:
        return own.shape[own.axis] in leading or (own.axis == 0 and len(own.shape) > 1)

    names = tuple(dict.fromkeys(own.mesh_axis for own in sharded or () if is_batch(own)))
    if any(own.mesh_axis not in names for own in sharded or ()):
        return None
    if mesh is None:
        options = [Parts(axis, math.gcd(size, devices)) for axis, size in enumerate(leading)]
    else:
        names = mesh.axis_names if sharded is None else names
        number = math.prod(mesh.shape.get(name, 0) for name in names)
        options = [
            Parts(i, number, names) for i, n in enumerate(leading) if number and n % number == 0
        ]
    sizes = {own.shape[own.axis] for own in sharded or ()}
    best = max(options, key=lambda own: (leading[own.axis] in sizes, own.number), default=None)
    return best if best and best.number > 1 else None


def by_image(leading: Sequence[Any]) -> Parts | None:
    symbolic = [Parts(*own) for own in enumerate(leading) if jax.export.is_symbolic_dim(own[1])]
    return symbolic[0] if len(symbolic) == 1 else None


def mapped(
    function: Callable[..., list[Array]],
    op: Op,
    parts: Parts,
    operands: Names,
    results: Names,
    mesh: Any,
) -> Callable[..., list[Array]]:
    """`function` takes one part. Sums over the batch are then completed."""
    at, number, mesh_axes = parts

    def is_split(name: str) -> bool:
        return op.layout(name).batched or at < op.weight_axes

    def split(a: Array) -> Array:
        return a.reshape(*a.shape[:at], number, a.shape[at] // number, *a.shape[at + 1 :])

    def whole(*arrays: Array) -> list[Array]:
        given = [split(a) if is_split(n) else a for n, a in zip(operands, arrays, strict=True)]
        in_axes = tuple(at if is_split(name) else None for name in operands)
        found = jax.vmap(function, in_axes, [at * is_split(name) for name in results])(*given)
        pairs = zip(results, found, strict=True)
        return [lax.collapse(a, at, at + 2) if is_split(name) else a.sum(0) for name, a in pairs]

    def shard(*arrays: Array) -> list[Array]:
        pairs = zip(results, function(*arrays), strict=True)
        return [a if is_split(name) else lax.psum(a, mesh_axes) for name, a in pairs]

    if not mesh_axes:
        return whole
    specs = {
        n: jax.P(*[None] * at, mesh_axes) if is_split(n) else jax.P() for n in operands + results
    }
    in_specs, out_specs = tuple(map(specs.get, operands)), [*map(specs.get, results)]
    return jax.shard_map(shard, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
