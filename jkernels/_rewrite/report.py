"""The text of `explain`."""

import bisect
import collections
import math
import re
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jkernels._core import cdiv
from jkernels._core.tuning import table
from jkernels._rewrite import moves, nested
from jkernels._rewrite.explain import Entry, Site, of_layer, sites_of
from jkernels._rewrite.fusing import sinking

WIDTH = 120
_COPIES = {"transpose", "concatenate", "pad", "gather", "scatter-add", "slice", "split", "rev"}
_COPIES |= {"stack", "unstack", "tile", "dynamic_slice", "dynamic_update_slice"}
_FREE = {"reshape", "squeeze", "broadcast_in_dim", "iota", "empty", "empty2"}
_FREE |= {"pvary", "pcast", "device_put", "name"}

Rows = dict[tuple[str, ...], tuple[int, int]]  # the count and the operations of each distinct row


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
    """What `jax.jit(fn)(*args, **kwargs)` runs on kernels, and what it leaves to XLA and why.

    `fn` is traced and not run, so `jax.ShapeDtypeStruct`s may stand in for arrays. To see the
    backward pass too, explain `jax.grad` of a function. For a Keras model it shows `predict`.
    """
    sites = sites_of(fn, args, kwargs)
    layers = [site for site in sites if site.node.name in nested.LAYERS]
    entries = [(entry, site.count) for site in layers for entry in of_layer(site)]
    if not entries:
        return "No convolutions."
    ours, left = Rows(), Rows()
    for entry, count in entries:
        rows = left if entry.backend == "xla" else ours
        _count(rows, _cells(entry), count, count * entry.operations)
    left |= _other_arithmetic(sites)
    on_kernels, on_xla = (sum(work for _, work in rows.values()) for rows in (ours, left))
    total = max(on_kernels + on_xla, 1)
    lines = [
        f"{on_kernels / total:.0%} of the arithmetic runs on kernels, of {total:.3g} operations."
    ]
    packed = [e.problem for e, _ in entries if e.problem and getattr(e.problem.op, "panel", 0)]
    if size := sum((2 if p.op.is_paired else 4) * math.prod(p.shape("panels")) for p in packed):
        lines.append(f"The program holds {cdiv(size, 1024):,} KiB of prepared weights.")
    lines += _section("On kernels", ours, total)
    largest_first = sorted(left.items(), key=lambda row: -row[1][1])
    lines += _section("Left to XLA, largest first", dict(largest_first), total)
    lines += _copies(sites)
    wrap = textwrap.TextWrapper(WIDTH, subsequent_indent=" " * 4, break_on_hyphens=False)
    return "\n".join(line if len(line) <= WIDTH else wrap.fill(line) for line in lines)


def _number(size: Any) -> int:
    """A symbolic size counts as the least that it can be."""
    if not jax.export.is_symbolic_dim(size):
        return int(size)
    return bisect.bisect(range(2**62), False, key=lambda n: not _is_at_least(size, n)) - 1


def _is_at_least(size: Any, least: int) -> bool:
    try:
        return size >= least
    except jax.errors.InconclusiveDimensionOperation:
        return False


def _cells(entry: Entry) -> tuple[str, ...]:
    title = re.sub(r" forward|, kernel 1(x1)*\b", "", entry.title)
    if entry.problem and entry.problem.op.name == "convolution":
        op, groups = entry.problem.op, entry.problem.groups
        outputs = op.in_per_group if op.transposed else op.out_per_group
        title += f", to {groups * outputs}" * (op.in_per_group * op.out_per_group > 1)
    title = title.replace("bfloat", "bf").replace("float", "f").replace(" of ", " ", 1)
    kernel = str(entry.candidate) if entry.candidate else ""
    return title, kernel, " ".join(entry.fused), "; ".join(entry.notes)


def _other_arithmetic(sites: list[Site]) -> Rows:
    """One operation for each element, but in a Fourier transform."""
    rows, elementwise = Rows(), collections.Counter[str]()
    for _, node, count, _ in sites:
        types = [value.aval for value in (*node.inputs, *node.outputs)]
        size = max((_number(count * getattr(own, "size", 0)) for own in types), default=0)
        if node.name in sinking.ELEMENTWISE or node.name in sinking.REDUCTIONS:
            elementwise[node.name] += size
        elif node.name not in (*nested.LAYERS, *_COPIES, *_FREE):
            lengths = map(_number, node.params.get("fft_lengths", ()))
            each = max(round(5 * math.log2(max(math.prod(lengths), 1))), 1)
            _count(rows, (node.name, "", "", ""), count, each * size)
    if names := ", ".join(name for name, _ in elementwise.most_common(4)):
        _count(rows, (f"elementwise: {names}", "", "", ""), 1, elementwise.total())
    return rows


def _count(rows: Rows, cells: tuple[str, ...], count: Any, operations: Any) -> None:
    before = rows.get(cells, (0, 0))
    rows[cells] = before[0] + _number(count), before[1] + _number(operations)


def _section(title: str, rows: Rows, total: int) -> Iterator[str]:
    """A note goes below its row."""
    if not rows:
        return
    cells = [
        (f"{work / total:5.1%}", f"{count:>5}", *row[:-1]) for row, (count, work) in rows.items()
    ]
    heading, *lines = table([("share", "count", "layer", "runs on", "fused"), *cells]).split("\n")
    yield from ("", f"{title}:", heading)
    for line, (*_, note) in zip(lines, rows, strict=True):
        yield line
        yield from [note.rjust(min(14 + len(note), WIDTH))] if note else ()


def _copies(sites: list[Site]) -> Iterator[str]:
    """They do no arithmetic, but take time."""
    sizes = collections.Counter[str]()
    for _, node, count, _ in sites:
        if node.name in _COPIES and not moves.is_reshape(node):
            types = (value.aval for value in node.outputs)
            sizes[node.name] += sum(_number(count * t.size) * t.dtype.itemsize for t in types)
    if large := [f"{name} {size >> 10:,} KiB" for name, size in sizes.most_common() if size >> 14]:
        yield from ("", f"XLA also copies: {', '.join(large)}.")
