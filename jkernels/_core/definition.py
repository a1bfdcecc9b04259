"""The fallback of an op that has no `xla` kernel of its own: its plain definition."""

import jax
import jax.numpy as jnp

from jkernels._core.epilogue import sum_dtype
from jkernels._core.kernel import Configuration, Kernel
from jkernels._core.op import Arrays, Problem


class Definition(Kernel):
    name = "definition"

    def run(self, problem: Problem, configuration: Configuration, arrays: Arrays) -> Arrays:
        op, wide = problem.op, sum_dtype(problem.dtype)
        own = {
            name: array.astype(wide) if jnp.issubdtype(array.dtype, jnp.floating) else array
            for name, array in arrays.items()
            if name not in op.epilogue.operands
        }
        if problem.weight_batch == 1:
            found = op.definition(**{name: array[0] for name, array in own.items()})
            found = {name: array[None] for name, array in found.items()}
        else:
            found = jax.vmap(op.definition)(**own)
        if "y" in found:
            found |= op.finish(op.epilogue, found["y"], arrays, problem.results, problem.dtype)
        return {name: found[name].astype(problem.result_dtype(name)) for name in problem.results}


DEFINITION = Definition()
