"""The three passes of a convolution, with their JVP and transpose rules.

    Forward:   y = epilogue(conv(x, w)), and on request the derivative of its nonlinearity
    Tangent:   y = derivative * (conv(tx, w) + conv(x, tw) + tbias)
    Backward:  dx, dw and dbias: the transpose of Tangent. dx needs w, and dw needs x.

The JVP of Forward binds Tangent, whose transpose binds Backward, so a training step is one call
each way. Apart from the derivative, Tangent and Backward are bilinear, and their own JVPs and
transposes are again made of those two.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple, cast

import jax
from jax import Array

from jkernels._core import Arrays, Epilogue, Names, autodiff, primitive, sharding, sum_dtype
from jkernels._core.epilogue import Binary, Cast
from jkernels._core.op import Problem, WithDerivatives
from jkernels._ops.conv.op import Convolution

Types = dict[str, Any]
Run = Callable[[Arrays], Arrays]

_NO_STEPS = Epilogue()


class Site(NamedTuple):
    """Binds the passes of one convolution. `outer` holds the steps of its nonlinearity."""

    op: Convolution
    outer: Epilogue = _NO_STEPS
    segment_positions: Array | None = None

    @property
    def linear(self) -> "Site":
        return self._replace(outer=_NO_STEPS)

    def tangent(self, like: Any, saved: Array | None, **given: Array | None) -> Array | None:
        """A y of the type `like`, from those of x, w, tx, tw and tbias that are not zero."""
        arrays, tbias = dict[str, Any](), given.get("tbias")
        for pair in (("tx", "w"), ("x", "tw")):
            if all(given.get(name) is not None for name in pair):
                arrays |= {name: given[name] for name in pair}
        if arrays:
            op = self._as(Tangent, _NO_STEPS, outer=self.outer)
            return self._bind(op, ("y",), **arrays, saved=saved, tbias=tbias)["y"]
        if tbias is None:
            return None
        row = self.op.against_y(tbias.astype(sum_dtype(like.dtype)), like.ndim)
        found = self.outer.nonlinearity.times_derivative(saved, sharding.broadcast(row, like))
        return found.astype(like.dtype)

    def backward(
        self, saved: Array | None, dy: Array, x: Array | None, w: Array | None, with_bias: bool
    ) -> Arrays:
        """dx if there is a w, dw if there is an x, and dbias on request."""
        wanted = {"dx": w is not None, "dw": x is not None, "dbias": with_bias}
        results = tuple(name for name, want in wanted.items() if want)
        op = self._as(Backward, self.outer)
        return self._bind(op, results, dy=dy, saved=saved, x=x, w=w) if results else {}

    def _as(self, kind: type[Convolution], epilogue: Epilogue, **more: Any) -> Convolution:
        shared = {f.name: getattr(self.op, f.name) for f in dataclasses.fields(Convolution)}
        return kind(**shared | more).replace(epilogue=epilogue)

    def _bind(self, op: Convolution, results: Names, **arrays: Any) -> Arrays:
        # In a second derivative, the weights may be a float32 cotangent of dw.
        if weights := {n: arrays[n] for n in ("w", "tw") if arrays.get(n) is not None}:
            dtypes = {array.dtype for array in weights.values()}
            dtype = dtypes.pop() if len(dtypes) == 1 else max(map(sum_dtype, dtypes))
            arrays |= {name: a.astype(dtype) for name, a in weights.items() if a.dtype != dtype}
            op = op.replace(weight_dtype=dtype)
        return primitive.bind(op, results, **arrays, segment_positions=self.segment_positions)


@dataclasses.dataclass(frozen=True)
class Forward(Convolution, WithDerivatives):
    step: ClassVar = "forward"
    has_epilogue: ClassVar = True

    keeps_mask: bool = False  # whether a clamp's derivative is left to JAX, which keeps no y for it

    def __call__(self, **arrays: Array | None) -> Array:
        return primitive.bind(self, ("y",), **arrays)["y"]

    def jvp(self, results: Names, primals: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
        if self.panel or self.rounds_weights:

            def unprepared(arrays: Arrays) -> Arrays:
                op, arrays = self.with_ordinary_weights(arrays)
                return primitive.bind(op, results, **arrays)

            return autodiff.partial_jvp(unprepared, primals, tangents)

        # One saved array serves for binary steps and then a nonlinearity. But the tangent of a
        # scale needs the sums before it, and that of the derivative needs its argument.
        steps = self.epilogue.steps
        count = next((i for i, s in enumerate(steps) if not _is_linear(s, tangents)), len(steps))
        if "derivative" not in results:
            count += self.epilogue.split(count)[1].matching(("activation", "clamp"))
            clamp = self.epilogue.split(count)[0].nonlinearity.clamp
            count -= bool(clamp) and (clamp.splits_ties or self.keeps_mask)
        if count < len(steps):
            function = functools.partial(self.in_part, count, results, Forward.__call__)
            return autodiff.partial_jvp(function, primals, tangents)

        binary, outer = self.epilogue.split_at_nonlinearity()
        saves_output = outer.nonlinearity.saves_output(primals["x"].dtype)
        found = primitive.bind(self, ("y",) if saves_output else ("y", "derivative"), **primals)
        saved = found.get("derivative", found["y"]) if outer else None
        site, like = Site(self, outer, primals.get("segment_positions")), jax.typeof(found["y"])
        first, later = binary.split(binary.matching(("bias",)))
        given = {
            "tx": tangents.get("x"),
            "tw": tangents.get("w"),
            "x": primals["x"],
            "w": primals["w"],
        }
        given["tbias"] = tangents.get(next(iter(first.operands), ""))
        if not later:
            return found, _total([{"y": site.tangent(like, saved, **given)}])

        tz = site.linear.tangent(like, None, **given)
        tz = (sharding.zeros(like) if tz is None else tz).astype(sum_dtype(like.dtype))
        for step in (step for step in later.steps if isinstance(step, Binary)):
            if (operand := (tangents if step.is_added else primals).get(step.operand)) is not None:
                tz = step.apply(tz, self.against_y(operand, tz.ndim))
        return found, {"y": outer.nonlinearity.times_derivative(saved, tz).astype(like.dtype)}

    def transpose(self, known: Arrays, unknown: Types, cotangents: Arrays) -> Arrays:
        is_linear = all(isinstance(step, Binary | Cast) for step in self.epilogue.steps)
        if not is_linear or {"x", "w"} <= set(unknown):
            raise TypeError(
                "a convolution can be transposed in x or in w, and only without activation or clamp"
            )
        has_later_steps = self.epilogue.split(self.epilogue.matching(("bias",)))[1]
        if self.panel or self.rounds_weights or has_later_steps:
            function = functools.partial(primitive.bind, self, ("y",), **known)
            return autodiff.transposed(lambda own: function(**own), unknown, cotangents)
        x, w = (known["x"] if "w" in unknown else None), (known["w"] if "x" in unknown else None)
        site = Site(self, segment_positions=known.get("segment_positions"))
        found = site.backward(None, cotangents["y"], x, w, "bias" in unknown)
        return {name: found[f"d{name}"] for name in unknown}


@dataclasses.dataclass(frozen=True)
class Tangent(Convolution, WithDerivatives):
    """To a kernel it is a forward pass with no epilogue."""

    step: ClassVar = "tangent"
    outer: Epilogue = _NO_STEPS

    def signature(self, problem: Problem) -> None:
        return None

    def compose(self, problem: Problem, run: Run, arrays: Arrays) -> Arrays:
        fixed = {name: arrays[name] for name in arrays.keys() & {"segment_positions"}}
        pairs = (pair for pair in (("tx", "w"), ("x", "tw")) if pair[0] in arrays)
        z = _total(run({"x": arrays[x], "w": arrays[w]} | fixed) for x, w in pairs)["y"]
        if "tbias" in arrays:
            wide = sum_dtype(z.dtype)
            z = z.astype(wide) + self.against_y(arrays["tbias"].astype(wide), z.ndim)
        ty = self.outer.nonlinearity.times_derivative(arrays.get("saved"), z)
        return {"y": ty.astype(problem.dtype)}

    def jvp(self, results: Names, primals: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
        p, t, found = dict(primals), tangents, primitive.bind(self, results, **primals)
        site, like = (
            Site(self, self.outer, p.pop("segment_positions", None)),
            jax.typeof(found["y"]),
        )
        along = functools.partial(site.tangent, like, p.pop("saved", None))
        terms = [
            along(x=p.get("x"), w=p.get("w"), tx=t.get("tx"), tw=t.get("tw"), tbias=t.get("tbias")),
            along(x=p.get("tx"), w=p.get("tw"), tx=t.get("x"), tw=t.get("w")),
        ]
        if "saved" in t and self.outer.nonlinearity.activation:
            terms.append(t["saved"] * cast(Array, site.linear.tangent(like, None, **p)))
        return found, _total({"y": term} for term in terms)

    def transpose(self, known: Arrays, unknown: Types, cotangents: Arrays) -> Arrays:
        site, found = Site(self, self.outer, known.get("segment_positions")), Arrays()
        for own, other in (("t", ""), ("", "t")):
            x = known[f"{other}x"] if f"{own}w" in unknown else None
            w = known[f"{other}w"] if f"{own}x" in unknown else None
            part = site.backward(known.get("saved"), cotangents["y"], x, w, f"{own}bias" in unknown)
            found |= {own + name.removeprefix("d"): array for name, array in part.items()}
        return found


@dataclasses.dataclass(frozen=True)
class Backward(Convolution, WithDerivatives):
    """Its epilogue is the forward pass's nonlinearity. A kernel may leave out dbias."""

    step: ClassVar = "backward"

    def compose(self, problem: Problem, run: Run, arrays: Arrays) -> Arrays:
        found = run(arrays) if "x" in arrays or "w" in arrays else {}
        if "dbias" in problem.results and "dbias" not in found:
            dz = self.epilogue.nonlinearity.times_derivative(arrays.get("saved"), arrays["dy"])
            found["dbias"] = dz.sum([i for i in range(1 - dz.ndim, 0) if i != self.channel_axis])
        return found

    def jvp(self, results: Names, primals: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
        p, t, site = primals, tangents, Site(self, self.epilogue, primals.get("segment_positions"))
        saved, dy, rest = p.get("saved"), p["dy"], (p.get("x"), p.get("w"), "dbias" in results)
        terms = [site.backward(saved, dy, t.get("x"), t.get("w"), False)]
        if "dy" in t:
            terms.append(site.backward(saved, t["dy"], *rest))
        if "saved" in t and self.epilogue.nonlinearity.activation:
            terms.append(site.linear.backward(None, t["saved"] * dy, *rest))
        return primitive.bind(self, results, **p), _total(terms)

    def transpose(self, known: Arrays, unknown: Types, cotangents: Arrays) -> Arrays:
        site, saved = Site(self, self.epilogue, known.get("segment_positions")), known.get("saved")
        tx, tw, tbias = map(cotangents.get, ("dx", "dw", "dbias"))
        if "dy" in unknown:
            given = {"x": known.get("x"), "w": known.get("w"), "tx": tx, "tw": tw, "tbias": tbias}
            return _total([{"dy": site.tangent(unknown["dy"], saved, **given)}])
        x, w = (tx if "w" in unknown else None), (tw if "x" in unknown else None)
        found = site.backward(saved, known["dy"], x, w, False)
        return {name.removeprefix("d"): array for name, array in found.items()}


def _is_linear(step: Any, tangents: Arrays) -> bool:
    if isinstance(step, Binary):
        return step.is_added or step.operand not in tangents
    return isinstance(step, Cast)


def _total(terms: Iterable[dict[str, Any]]) -> Arrays:
    """The sum of each name's arrays, where None stands for zero."""
    found: Arrays = {}
    for term in terms:
        found |= {n: found[n] + a if n in found else a for n, a in term.items() if a is not None}
    return found
