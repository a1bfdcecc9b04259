"""The equation that does the work of a layer and its tail."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, Var

from jkernels._core import Arrays, Names, primitive, sharding
from jkernels._ops.conv import parallel
from jkernels._ops.conv.passes import Site
from jkernels._rewrite.fusion import Tail
from jkernels._rewrite.layer import Layer


class Call(NamedTuple):
    """A layer whose op has its tail's steps."""

    layer: Layer
    tail: Tail
    operands: dict[str, Any]  # the layer's own atoms, by name
    panels: np.ndarray | None = None  # prepared weights, which stand in for w
    earlier: tuple[int, ...] = ()  # the equations before the tail's that it stands for too
    moments: JaxprEqn | None = None  # what takes the first of those equations' place

    @property
    def form(self) -> "Form":
        steps = tuple((operand.name, operand.is_subtracted) for operand in self.tail.operands)
        names = *self.operands, *["panels"] * (self.panels is not None)
        return Form(self.layer, names, steps, self.tail.first, self.tail.z.aval)

    @property
    def inputs(self) -> list[Any]:
        """In the order of its form's names, and then of its steps."""
        panels = [] if self.panels is None else [self.panels]
        return [*self.operands.values(), *panels, *(o.atom for o in self.tail.operands)]


class Form(NamedTuple):
    """What is static in a call."""

    layer: Layer
    names: Names
    steps: tuple[tuple[str, bool], ...]  # each one's operand, and whether that is subtracted
    own_type: Any  # of the layer's result
    last_type: Any  # of the tail's

    def arrays(self, inputs: Sequence[Any]) -> Arrays:
        """The op's operands, but for any that is given as None."""
        pairs = zip(self.names, inputs, strict=False)
        layer, given = self.layer, {name: array for name, array in pairs if array is not None}
        for name, order in zip(layer.names[:-1], layer.orders, strict=False):
            if name in given:
                given[name] = given[name].astype(layer.op.weight_dtype).transpose(order)
        steps = zip(self.steps, inputs[len(self.names) :], strict=True)
        _add_operands(layer, given, self.own_type, steps)
        if layer.reshapes:
            for name in given.keys() - {"panels"}:
                layout, own = layer.op.layout(name), given[name]
                own = own.astype(self.own_type.dtype) if layout.is_activation else own
                batch = (-1,) * layout.batched
                given[name] = own.reshape(*batch, *layer.op.own_shape(name, layer.groups))
        return given

    def result(self, found: Array) -> Array:
        """The tail's, from the op's."""
        layer, last = self.layer, self.last_type
        if layer.orders and not layer.reshapes:
            found = found.transpose(np.argsort(layer.orders[2]).tolist())
        found = found.astype(self.own_type.dtype)
        if not last.sharding.mesh.explicit_axes:
            return found.reshape(last.shape)
        if found.shape != last.shape:
            return lax.reshape(found, last.shape, out_sharding=last.sharding)
        return jax.reshard(found, last.sharding)


def of_call(call: Call) -> JaxprEqn:
    function = functools.partial(jkernels_layer, call.form)
    return equation(
        function, call.inputs, call.tail.graph.eqns[call.tail.indices[0]], [call.tail.z]
    )


def equation(
    function: Callable[..., Any], inputs: list[Any], first: JaxprEqn, results: list[Any]
) -> JaxprEqn:
    """A call that stands for the equations from `first` on. Its first results are these."""
    return traced(function, inputs, first, results)[0]


def traced(
    function: Callable[..., Any], inputs: list[Any], first: JaxprEqn, results: list[Any]
) -> tuple[JaxprEqn, list[Any]]:
    """As `equation`, with all of its results, of which some may be its inputs.

    The function must trace to just one equation. The inputs are atoms, or NumPy arrays that become
    its constants.
    """
    atoms = [atom for atom in inputs if not isinstance(atom, np.ndarray)]

    def with_constants(*arrays: Array) -> Any:
        left = iter(arrays)
        return function(*(a if isinstance(a, np.ndarray) else next(left) for a in inputs))

    own = function if len(atoms) == len(inputs) else jax.jit(with_constants)
    with first.ctx.manager, jax.disable_jit(False):
        jaxpr = jax.make_jaxpr(own)(*(atom.aval for atom in atoms)).jaxpr
    (eqn,) = jaxpr.eqns
    names: dict[Any, Any] = {var: Var(var.aval) for var in eqn.outvars}
    names |= [*zip(jaxpr.invars, atoms, strict=True), *zip(jaxpr.outvars, results, strict=False)]

    def renamed(given: Sequence[Any]) -> list[Any]:
        return [names[atom] if isinstance(atom, Var) else atom for atom in given]

    eqn = eqn.replace(invars=renamed(eqn.invars), outvars=renamed(eqn.outvars))
    return eqn.replace(source_info=first.source_info), renamed(jaxpr.outvars)


@functools.partial(jax.jit, static_argnums=0)
def jkernels_layer(form: Form, *inputs: Array) -> Array:
    layer, given = form.layer, form.arrays(inputs)
    op, wanted = layer.op, layer.names[-1]
    if not layer.orders or op.panel:
        found = primitive.bind(op, ("y",), **given)["y"]
    elif wanted == "y":
        found = parallel.convolve(op, **given)
    elif wanted == "dx":
        is_in_order = layer.orders[1][-1] == len(layer.orders[1]) - 1
        op = op.replace(transposed=True, has_mirrored_weights=is_in_order)
        found = parallel.convolve(op, given["dy"], _mirrored(layer, given["w"]))
    else:
        found = Site(op).backward(None, given["dy"], given["x"], None, False)["dw"]
        found = _mirrored(layer, found) if layer.is_mirrored else found
    return form.result(found)


def _add_operands(layer: Layer, given: Arrays, own_type: Any, operands: Any) -> None:
    """Those of the tail, as the epilogue takes them."""
    for (name, is_subtracted), array in operands:
        if layer.op.epilogue.operands[name] == "residual":
            array = array.reshape(own_type.shape)
            given[name] = array.transpose(layer.orders[2]) if layer.orders else array
            continue
        row = array.squeeze().reshape(-1)  # Squeezing first keeps its sharding.
        row = jnp.broadcast_to(row, own_type.shape[layer.channel_axis])
        if layer.op.epilogue.operands[name] == "divisor":
            jnp.divide(1, row)  # `checkify` must see a division by zero. XLA drops this one.
        given[name] = -row if is_subtracted else row


def _mirrored(layer: Layer, w: Array) -> Array:
    op, groups = layer.op, layer.groups
    outer, inner = (0, 1) if op.channels_first else (w.ndim - 1, w.ndim - 2)
    w = lax.rev(w, [axis for axis in range(w.ndim) if axis not in (outer, inner)])
    if groups == 1:
        return w.swapaxes(outer, inner)
    if op.in_per_group == op.out_per_group == 1:
        return w
    w = jnp.moveaxis(sharding.resharded(w), (outer, inner), (0, 1))
    w = lax.collapse(w.reshape(groups, -1, *w.shape[1:]).swapaxes(1, 2), 0, 2)
    return jnp.moveaxis(w, (0, 1), (outer, inner))
