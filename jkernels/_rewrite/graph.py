"""A jaxpr as a graph that can be edited, with the equations of its `jit` calls among its own.

A rule builds new values with `splice`, and then has them `replace` old ones:

    (y,) = graph.splice(node, jnp.transpose, x, (0, 2, 3, 1))
    graph.replace(node.outputs, [y])

Whatever that leaves unread is removed, and the order of the nodes is worked out when it is needed.
"""

import dataclasses
import graphlib
import heapq
import itertools
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jkernels._core.primitive import op_p
from jkernels._rewrite import nested
from jkernels._rewrite.target import Target

MAX_SMALL_CALL = 48  # equations. A call with more is inlined only for the sake of its layers.


@dataclasses.dataclass(eq=False)
class Value:
    aval: Any
    producer: "Node | None" = None
    atom: Any = None  # its variable or literal, if the jaxpr has one for it
    known: Any = None  # the array, if it is a constant; or a note of constants.py
    users: dict["Node", None] = dataclasses.field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.aval.shape

    def made_by(self, *names: str) -> Any:
        """Its producer, if that is one of these primitives."""
        return self.producer if self.producer and self.producer.name in names else None


def constant(array: Any) -> Value:
    """An array that the program is to hold."""
    return Value(jax.core.ShapedArray(array.shape, array.dtype), known=array)


@dataclasses.dataclass(eq=False)
class Node:
    eqn: Any  # for the primitive, its parameters and its source. The graph's results have none.
    inputs: list[Value]
    outputs: list[Value]
    place: tuple[int, int]  # that of the equation which it stands for, and then its own number

    def __post_init__(self) -> None:
        self.name: str = self.eqn.primitive.name if self.eqn else "results"
        self.params: dict[str, Any] = self.eqn.params if self.eqn else {}
        self.op: Any = self.params["op"] if self.name == op_p.name else None

    @property
    def operands(self) -> dict[str, Value]:
        """Of an op, by name."""
        return dict(zip(self.params["operands"], self.inputs, strict=True))

    @property
    def is_backward(self) -> bool:
        """A hint that `grad` wrote it. A user can give a scope any name."""
        return bool(self.eqn) and "transpose(" in str(self.eqn.source_info.name_stack)


class Graph:
    def __init__(self, jaxpr: Any, target: Any = None, consts: Sequence[Any] = ()) -> None:
        self.target: Target = target
        self.nodes: dict[Node, None] = {}
        self.hidden: Container[Node] = ()  # those that `readers` leaves out
        self.is_changed = False
        self._jaxpr, self._numbers, self._traces = jaxpr, itertools.count(), dict[Any, Any]()
        self.inputs = [Value(var.aval, atom=var) for var in jaxpr.invars]
        pairs = itertools.zip_longest(jaxpr.constvars, consts)
        constants = [Value(var.aval, atom=var, known=array) for var, array in pairs]
        results = self._include(jaxpr, constants, self.inputs, None)
        self._results = self._link(Node(None, results, [], (len(jaxpr.eqns), 0)))

    @property
    def results(self) -> list[Value]:
        return self._results.inputs

    def readers(self, value: Value) -> list[Node]:
        return [node for node in value.users if node not in self.hidden]

    def sole_reader(self, value: Value) -> Any:
        readers = self.readers(value)
        return readers[0] if len(readers) == 1 else None

    def between(self, inputs: Iterable[Value], results: Iterable[Value]) -> list[Node]:
        """The nodes that compute the results from the inputs, in order."""
        given, pending, found = set(inputs), list(results), set[Node]()
        while pending:
            value = pending.pop()
            if value not in given and value.producer and value.producer not in found:
                found.add(value.producer)
                pending += value.producer.inputs
        return _in_order(found)

    def in_order(self) -> list[Node]:
        return _in_order(self.nodes)

    def splice(self, like: Node, function: Callable[..., Any], *args: Any) -> list[Value]:
        """Adds the operations of `function(*args)` in a node's place. Only values are traced."""
        values = [arg for arg in args if isinstance(arg, Value)]
        key = function, like.eqn.ctx, *(a.aval if isinstance(a, Value) else (a,) for a in args)

        def traced(*arrays: jax.Array) -> Any:
            left = iter(arrays)
            return function(*(next(left) if isinstance(arg, Value) else arg for arg in args))

        if key not in self._traces:
            self._traces[key] = nested.trace(like.eqn, traced, *(value.aval for value in values))
        return self._inline(self._traces[key], values, like)

    def copy(self, node: Node, inputs: list[Value], avals: Any, **params: Any) -> list[Value]:
        """Adds the same primitive with other inputs, types of results and parameters."""
        eqn = node.eqn.replace(params=node.params | params)
        return self._add(eqn, inputs, [Value(aval) for aval in avals], node.place[0]).outputs

    def add_input(self, like: Any, known: Any) -> Value:
        """After the others, with the shape and type of an array."""
        aval = jax.core.ShapedArray(like.shape, like.dtype)
        self.inputs.append(Value(aval, atom=Var(aval), known=known))
        return self.inputs[-1]

    def replace(self, old: Sequence[Value], new: Sequence[Value]) -> None:
        self.is_changed = True
        for before, after in zip(old, new, strict=True):
            users, before.users = before.users, {}
            for user in users:
                user.inputs = [after if value is before else value for value in user.inputs]
            after.users |= users
        self.drop_idle([value.producer for value in old])

    def drop_idle(self, nodes: Iterable[Node | None]) -> None:
        """Removes those that nothing reads, and then whatever only they read."""
        pending = list(nodes)
        while pending:
            node = pending.pop()
            if node and node in self.nodes and _is_idle(node):
                self._remove(node)
                pending += [value.producer for value in node.inputs]

    def jaxpr(self, convert: Callable[[JaxprEqn], JaxprEqn]) -> Any:
        """The graph as it stands, with each equation converted."""
        nodes = self.in_order()
        read = dict.fromkeys(value for node in (*nodes, self._results) for value in node.inputs)
        atoms = {v: Var(v.aval) for v in read if not v.producer and v.atom is None}
        arrays, first = [value.known for value in atoms], []
        if arrays:  # An open jaxpr has no constants, but a call within it has.
            (call,) = jax.make_jaxpr(jax.jit(lambda: arrays))().eqns
            first = [call.replace(outvars=[*atoms.values()])]
        eqns = [*first, *map(convert, _equations(nodes, atoms))]
        results = [atoms.get(value, value.atom) for value in self.results]
        return self._jaxpr.replace(eqns=eqns, invars=[v.atom for v in self.inputs], outvars=results)

    def part(self, nodes: list[Node], inputs: list[Value], result: Value) -> Jaxpr:
        """Some nodes, which have no effects, as a program of their own."""
        atoms = {value: Var(value.aval) for value in inputs}
        eqns, names = _equations(nodes, atoms), self._jaxpr.debug_info.with_unknown_names()
        return Jaxpr([], [atoms[v] for v in inputs], [atoms[result]], eqns, debug_info=names)

    def _inline(self, closed: Any, inputs: list[Value], like: Node) -> list[Value]:
        pairs = zip(closed.jaxpr.constvars, closed.consts, strict=True)
        constants = [Value(var.aval, known=array) for var, array in pairs]
        return self._include(closed.jaxpr, constants, inputs, like)

    def _include(self, jaxpr: Any, constants: list, inputs: list, like: Node | None) -> list[Value]:
        """Adds a jaxpr's equations, in the place of a node unless they are the graph's own."""
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))
        read = {a for e in jaxpr.eqns for a in e.invars if isinstance(a, Var)}
        read |= {atom for atom in jaxpr.outvars if isinstance(atom, Var)}

        def value(atom: Any) -> Value:
            is_literal = isinstance(atom, Literal)
            return Value(atom.aval, atom=atom, known=atom.val) if is_literal else values[atom]

        for place, eqn in enumerate(jaxpr.eqns):
            given = [*map(value, eqn.invars)]
            if _is_nan_check(eqn, given) and eqn.outvars[0] not in read:
                continue
            if like:
                scope = like.eqn.source_info.name_stack + eqn.source_info.name_stack
                source = like.eqn.source_info.replace(name_stack=scope)
                eqn, place = eqn.replace(source_info=source), like.place[0]
            if body := self._body(eqn):
                results = self._inline(body, given, Node(eqn, [], [], (place, 0)))
            else:
                results = [Value(var.aval, atom=None if like else var) for var in eqn.outvars]
                self._add(eqn, given, results, place)
            values |= zip(eqn.outvars, results, strict=True)
        return [*map(value, jaxpr.outvars)]

    def _body(self, eqn: JaxprEqn) -> Any:
        """What to put in a call's place. With no `jit` around it, a call is compiled only once."""
        if not (body := nested.jit_body(eqn)):
            return None
        if self.target and not self.target.is_staged and (body.consts or nested.has_layers(body)):
            return None
        return body if len(body.eqns) <= MAX_SMALL_CALL or nested.has_layers(body) else None

    def _add(self, eqn: Any, inputs: list[Value], outputs: list[Value], place: int) -> Node:
        node = self._link(Node(eqn, inputs, outputs, (place, next(self._numbers))))
        self.nodes[node] = None
        return node

    def _link(self, node: Node) -> Node:
        for value in node.inputs:
            value.users[node] = None
        for value in node.outputs:
            value.producer = node
        return node

    def _remove(self, node: Node) -> None:
        del self.nodes[node]
        for value in node.inputs:
            value.users.pop(node, None)


def _is_idle(node: Node) -> bool:
    return not node.eqn.effects and not any(value.users for value in node.outputs)


def _is_nan_check(eqn: JaxprEqn, inputs: list[Value]) -> bool:
    """Whether it is the sum that `primitive.bind` adds. Writing the op out adds it again."""
    is_double = eqn.primitive.name == "add" and inputs[0] is inputs[1]
    source = inputs[0].producer if is_double else None
    return bool(source and source.op and source.op.checks_nan)


def _in_order(nodes: Any) -> list[Node]:
    """Each as near its place as its inputs allow. Effects keep their order."""
    sorter = graphlib.TopologicalSorter[Node]()
    for node in nodes:
        sorter.add(node, *(v.producer for v in node.inputs if v.producer and v.producer in nodes))
    effects = sorted((node for node in nodes if node.eqn.effects), key=lambda node: node.place)
    for earlier, later in itertools.pairwise(effects):
        sorter.add(later, earlier)
    sorter.prepare()
    ready, found = list[Any](), []
    while sorter.is_active():
        for node in sorter.get_ready():
            heapq.heappush(ready, (node.place, node))
        found.append(heapq.heappop(ready)[1])
        sorter.done(found[-1])
    return found


def _equations(nodes: list[Node], atoms: dict[Value, Any]) -> list[JaxprEqn]:
    """It adds the nodes' results to `atoms`."""
    eqns = []
    for node in nodes:
        atoms |= {value: value.atom or Var(value.aval) for value in node.outputs}
        inputs = [atoms.get(value, value.atom) for value in node.inputs]
        eqns.append(node.eqn.replace(invars=inputs, outvars=[atoms[v] for v in node.outputs]))
    return eqns
