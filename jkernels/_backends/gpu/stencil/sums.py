"""The stencil's arithmetic, on a tile that is in shared memory.

A thread owns a few channels of a few adjacent columns, and keeps the taps, and their gradients, in
registers. Each source that it loads feeds every product that needs it, for dx and for dw alike.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jkernels._backends.gpu import block, epilogue
from jkernels._backends.gpu.stencil.span import Product, whole_taps
from jkernels._backends.gpu.stencil.tile import Plan
from jkernels._core import Nonlinearity

Index = tuple[int, ...]  # plane, row, column of a thread's, and index in a channel's multiplier
Targets = dict[Index, Any]


class Sums:
    """Values are (teams, channels). Weights are listed by tap, and then by multiplier index."""

    def __init__(self, plan: Plan, finish: Nonlinearity, interpreted: bool) -> None:
        self.plan, self.epilogue, self.interpreted = plan, finish, interpreted
        self.affine: list[jax.Array] = []  # any scales, and then their shifts
        self.shape = plan.tile.teams, plan.tile.channels
        threads = plan.tile.teams, plan.tile.channels // plan.tile.vec
        self.layout = block.layout(threads, plan.tile.vec, aligned=not plan.work.channels_first)

    def zero(self) -> jax.Array:
        return block.zeros(self.shape, self.layout)

    def weights(self, smem: Any, taps: int) -> list[jax.Array]:
        rows = (block.load(row, self.layout.reduce(0)) for row in self._rows(smem, taps))
        return [block.broadcast(r.astype(jnp.float32), 1, self.shape, self.layout) for r in rows]

    def store_weights(self, smem: Any, sums: Sequence[jax.Array]) -> None:
        rows = self._rows(smem, len(sums) // self.plan.work.multiplier)
        for row, value in zip(rows, sums, strict=True):
            block.store(row, value.sum(0))

    def positions(self, line: Any) -> dict[int, jax.Array]:
        """By column of y or dy, from a line that starts at the tile's first."""
        w_span, found = self.plan.spans[2], {}
        step = w_span.period if self.plan.work.backward else w_span.run
        for column in sorted({self._y_column(product) for product in w_span.products}):
            positions = block.strided_view(
                line, self._slices(column, step), interpreted=self.interpreted
            )
            positions = block.load(positions, self.layout.reduce(1))
            found[column] = block.broadcast(positions, 0, self.shape, self.layout)
        return found

    def start(self, bias: Sequence[Any]) -> Targets:
        """Each target's sum begins as its channel's bias."""
        runs = (range(s.live_run) for s in self.plan.spans)
        return {index: bias[index[3]] for index in itertools.product(*runs, range(len(bias)))}

    def add(
        self,
        tiles: block.Refs,
        chunk: Sequence[Any],
        positions: dict[int, jax.Array],
        taps: Sequence[jax.Array],
        targets: Targets,
        dw: list[jax.Array],
        row_is_done: Callable[[int, int], None],
    ) -> None:
        """Adds one chunk's products to `targets` and to `dw`, which ends with dbias if wanted."""
        work, (d_span, h_span, w_span) = self.plan.work, self.plan.spans
        channels = [
            Product(j * work.backward, j * (not work.backward), j) for j in range(work.multiplier)
        ]
        lines = [(p, r) for r in h_span.products for p in d_span.products]
        last_line = {(p.target, r.target): (p, r) for p, r in lines}
        bias_tap = work.sums_bias and tuple(whole_taps(s.axis)[0] % s.taps for s in self.plan.spans)
        sources: dict[Index, jax.Array] = {}
        inputs: dict[Index, jax.Array] = {}
        for plane, row in lines:
            for col, channel in itertools.product(w_span.products, channels):
                source, target, (*at, _) = zip(plane, row, col, channel, strict=True)
                tap = (plane.tap * h_span.taps + row.tap) * w_span.taps + col.tap
                weight = tap * work.multiplier + channel.tap
                mask = self._mask(at, chunk, positions.get(self._y_column(col)))
                if source not in sources:
                    sources[source] = self._source(tiles, source)
                value = sources[source]
                if taps:
                    targets[target] = _add(targets[target], lax.mul(value, taps[weight]), mask)
                if work.computes_dw:
                    if target not in inputs:
                        x = self._of_target(tiles["x"], target)
                        inputs[target] = block.load(x, self.layout).astype(jnp.float32)
                    dw[weight] = _add(dw[weight], lax.mul(value, inputs[target]), mask)
                if tuple(at) == bias_tap:
                    dw[channel.tap - work.multiplier] += value
            if last_line[plane.target, row.target] == (plane, row):
                row_is_done(plane.target, row.target)
        for line in itertools.product(range(d_span.run), range(h_span.run)):
            if line not in last_line:
                row_is_done(*line)

    def store(self, results: Sequence[Any], targets: Targets, residual: Any, *line: int) -> None:
        """Applies the epilogue to the targets whose indices begin with `line`."""
        for index, z in targets.items():
            if index[: len(line)] == line:
                z = self.zero() if z is None else z
                if self.affine:
                    scale, shift = self.affine[index[3] :: self.plan.work.multiplier]
                    z = z * scale + shift
                if residual is not None:
                    z += block.load(self._of_target(residual, index), self.layout).astype(z.dtype)
                values = epilogue.outputs(
                    Nonlinearity() if self.plan.work.backward else self.epilogue,
                    z,
                    results[0].dtype,
                    with_derivative=len(results) > 1,
                    paired=self.plan.tile.vec > 1,
                )
                for result, value in zip(results, values, strict=True):
                    block.store(self._of_target(result, index), value)

    def _mask(self, tap: Sequence[int], chunk: Sequence[Any], position: jax.Array | None) -> Any:
        """Where a product is added, or None for everywhere. A weight of 0 would pass a NaN."""
        spans = self.plan.spans
        conditions = [
            index < s.chunks - 1
            for s, own, index in zip(spans, tap, chunk, strict=True)
            if (s.chunks - 1) * s.taps + own >= s.axis.taps
        ]
        if position is not None:
            axis, first = spans[2].axis, chunk[2] * spans[2].taps if spans[2].chunks > 1 else 0
            conditions.append(position >= (axis.taps - 1 - tap[2] - first) * axis.dilation)
        return block.every(conditions) if conditions else None

    def _y_column(self, product: Product) -> int:
        return product.source if self.plan.work.backward else product.target

    def _source(self, tiles: block.Refs, index: Index) -> jax.Array:
        def load(name: str) -> jax.Array:
            step, per_group = self.plan.spans[2].period, self.plan.source.per_group
            return block.load(self._strided_view(tiles[name], index, step, per_group), self.layout)

        if "saved" in tiles:
            return self.epilogue.times_derivative(load("saved"), load("source"))
        return load("source").astype(jnp.float32)

    def _of_target(self, tile: Any, index: Index) -> Any:
        return self._strided_view(tile, index, self.plan.tile.cols, self.plan.target.per_group)

    def _strided_view(self, tile: Any, index: Index, step: int, per_group: int) -> Any:
        slices = self._slices(index[2], step), (index[3], self.shape[1], per_group)
        return block.strided_view(tile.at[index[:2]], *slices, interpreted=self.interpreted)

    def _slices(self, column: int, step: int) -> tuple[int, int, int]:
        """The same column of each team."""
        return column, self.shape[0], step if self.shape[0] > 1 else 1

    def _rows(self, smem: Any, taps: int) -> list[Any]:
        per_group = self.plan.work.multiplier
        return [
            block.strided_view(
                smem.at[tap], (channel, self.shape[1], per_group), interpreted=self.interpreted
            )
            for tap, channel in itertools.product(range(taps), range(per_group))
        ]


def _add(total: jax.Array | None, term: jax.Array, mask: Any) -> jax.Array:
    added = term if total is None else lax.add(total, term)
    return added if mask is None else jnp.where(mask, added, 0 if total is None else total)
