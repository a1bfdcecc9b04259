"""The command line, and the trial that it describes."""

import argparse
import re
from typing import Any

import jkernels
from jkernels._backends import BACKENDS
from jkernels._cli.trial import CONVOLUTIONS, ELEMENTWISE, Trial
from jkernels._core import activations

_EXAMPLES = """examples:
  jkernels depthwise_conv 8x56x56x144 3x3x1x144 --padding same --bias --activation relu6
  jkernels conv 1x3x32x32 8x3x5x5 --layout channels_first --stride 2 --padding 2:1,0:3 --backward
  jkernels causal_conv1d 2x2048x1536 4x1536 --activation silu --state --segments 5
  jkernels multiply 2x3 3 --backward --print
  jkernels info    (versions, devices, and which backends work)

The exit status is 0 for VALID, 1 for INVALID, and 2 for a request that cannot be run.
"""
_MAX_AXES = 64  # as in NumPy
_FLOATS = ("float32", "bfloat16", "float16", "float64")


def make() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="jkernels",
        description="Validates one op against float64, and times it beside plain JAX.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    ops = CONVOLUTIONS + ELEMENTWISE
    add("op", type=_op, choices=ops, metavar="op", help=", ".join(ops))
    add(
        "shapes",
        nargs="+",
        type=shape,
        metavar="shape",
        help="of x and w, or of each operand: 8x56x56x96, 8,56,56,96 or scalar",
    )
    add("--stride", type=integers, help="2, or 2,1")
    add(
        "--padding",
        type=padding,
        help="valid, same, same_lower or causal; 1, or 1,2; or low:high for each axis, "
        "as in --padding=-1:2,0:1",
    )
    add("--dilation", type=integers, help="2, or 2,1")
    add("--output-padding", type=integers, help="for conv_transpose")
    add("--groups", type=int)
    add("--layout", type=_word, help="channels_last (the default) or channels_first")
    add("--activation", type=_word, help=", ".join(activations.NAMES))
    add("--clamp", type=clamp, help="low:high, with either left out, as in 0:6 or --clamp=-1:")
    add("--precision", type=_word, help="as in lax (default: highest)")
    add("--implementation", type=_word, help=", ".join(BACKENDS))
    add("--bias", action="store_true", help="add a bias")
    add("--state", action="store_true", help="for causal_conv1d: take and return a state")
    add("--segments", type=count, default=0, help="for causal_conv1d: sequences packed in each row")
    add("--dtype", type=_word, default="float32", choices=(*_FLOATS, "int32"))
    add("--backward", action="store_true", help="check and time the gradients too")
    add("--seed", type=count, default=0)
    add("--print", action="store_true", help="show the arrays; as text, large ones are abridged")
    add("--json", action="store_true", help="report in JSON")
    return parser


def trial(args: argparse.Namespace) -> Trial:
    takes = dict(getattr(jkernels, args.op).__kwdefaults__ or {})
    known = jkernels.conv_transpose.__kwdefaults__ or {}  # It has every option.
    options = {name: v for name, v in vars(args).items() if name in known and v is not None}
    flags = [name for name in ("bias", "state", "segments") if getattr(args, name)]
    takes |= {"bias": None} if args.op in CONVOLUTIONS else {}
    takes |= {"segments": None} if "segment_ids" in takes else {}
    for name in (*options, *flags):
        if name not in takes:
            raise ValueError(f"{args.op} takes no --{name.replace('_', '-')}")
    if args.dtype not in _FLOATS and (args.backward or args.op in CONVOLUTIONS):
        raise ValueError(f"--dtype {args.dtype} is only for {', '.join(ELEMENTWISE)}, forward")
    if (rank := max(map(len, args.shapes))) > _MAX_AXES:
        raise ValueError(f"a shape may have up to {_MAX_AXES} axes; got {rank}")
    if "precision" in takes:
        options.setdefault("precision", "highest")
    extras = (args.bias, args.state, args.segments, args.backward, args.seed)
    return Trial(args.op, tuple(args.shapes), options, args.dtype, *extras)


# argparse puts these functions' names in its messages.
def shape(text: str) -> tuple[int, ...]:
    return () if text.lower() == "scalar" else tuple(map(count, _fields(text)))


def integers(text: str) -> list[int]:
    return [int(field) for field in _fields(text)]


def padding(text: str) -> Any:
    if text[:1].isalpha():
        return _word(text)
    return [list(map(int, f.split(":"))) if ":" in f else int(f) for f in _fields(text)]


def clamp(text: str) -> tuple[float | None, ...]:
    low, high = re.split("[:,]", text.strip("()[] ").lower())
    return tuple(None if end.strip() in ("", "none") else float(end) for end in (low, high))


def count(text: str) -> int:
    if int(text) < 0:
        raise ValueError(text)
    return int(text)


def _fields(text: str) -> list[str]:
    return [field for field in re.split(r"[x\u00d7,\s]+", text.strip("()[]").lower()) if field]


def _word(text: str) -> str:
    return text.lower().replace("-", "_")


def _op(text: str) -> str:
    short = {
        "depthwise": "depthwise_conv",
        "pointwise": "pointwise_conv",
        "causal": "causal_conv1d",
    }
    return short.get(_word(text), _word(text))
