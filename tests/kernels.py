"""Runs a function's ops on kernels that a test chooses, and lists those that they would get."""

import jax
from jax.extend.core import jaxpr_as_fun, jaxprs_in_params

from jkernels._core import choice, lowering
from jkernels._core.epilogue import Activation
from jkernels._core.kernel import Configuration
from jkernels._core.primitive import op_p
from jkernels._rewrite.explain import entries


def on_kernels(function, platform, configure):
    """`function`, with each op run by `configure(problem)`, in place of the primitive.

    That lets kernels for another platform run in an interpreter, whose callbacks cannot be lowered
    inside a primitive. It fails if there is no op, or one that it cannot reach.
    """

    def body(eqn, types):
        if eqn.primitive is not op_p:
            assert eqn.primitive.name == "jit"
            return jaxpr_as_fun(rerouted(eqn.params["jaxpr"]))
        op, operands, results = (eqn.params[name] for name in ("op", "operands", "results"))
        problem = lowering.describe(op, operands[0], types[0], results, platform)
        configuration = configure(problem)
        assert configuration.kernel.unsupported(configuration.kernel.share(problem)[0]) is None
        return lowering.as_function(problem, configuration, operands, types[0])

    def replaced(eqn):
        types = [var.aval for var in eqn.invars]
        (call,) = jax.make_jaxpr(jax.jit(body(eqn, types)))(*types).eqns
        return call.replace(invars=eqn.invars, outvars=eqn.outvars)

    def rerouted(program):
        jaxpr = program.jaxpr.replace(
            eqns=[replaced(e) if has_op([e]) else e for e in program.eqns]
        )
        return jaxpr if program.jaxpr is program else program.replace(jaxpr=jaxpr)

    def routed(*args):
        program, like = jax.make_jaxpr(lambda: function(*args), return_shape=True)()
        assert has_op(program.eqns)
        return jax.tree.unflatten(jax.tree.structure(like), jaxpr_as_fun(rerouted(program))())

    return jax.jit(routed)


def has_op(eqns):
    inner = (jaxpr for eqn in eqns for jaxpr in jaxprs_in_params(eqn.params))
    return any(eqn.primitive is op_p for eqn in eqns) or any(has_op(j.eqns) for j in inner)


def named(implementation, problem):
    """The configuration that `implementation=` gives."""
    own = problem.replace(op=problem.op.replace(implementation=implementation))
    return choice.choose(own).configuration


def fixed(kernel, isa=None, tile=None):
    return lambda problem: Configuration(kernel, isa, tile)


def backends(function, *args, **kwargs):
    """That of each op, and "lax" for each convolution that is not ours."""
    return [e.backend if e.problem else "lax" for e in entries(function, *args, **kwargs)]


def epilogues(function, *args, **kwargs):
    """The steps of each op that runs on a kernel: their kinds, or an activation's name."""
    found = [e for e in entries(function, *args, **kwargs) if e.backend != "xla"]
    return [
        tuple(s.name if isinstance(s, Activation) else s.kind for s in e.problem.op.epilogue.steps)
        for e in found
    ]
