"""The flags that several benchmarks take."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def checked(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """`parse` as the type of an argument, which shows the message of its ValueError."""

    def argument(word: str) -> Any:
        try:
            return parse(word)
        except ValueError as error:
            raise argparse.ArgumentTypeError(error) from error

    return argument


def among(choices: Any, text: str, **more: Any) -> dict[str, Any]:
    """The settings of a flag that takes one of some words, in any letter case."""
    return {"type": str.lower, "choices": choices, "help": text, **more}


_LAYOUTS = ("channels_last", "channels_first")
_FLAGS: dict[str, dict[str, Any]] = {
    "--torch": {"action": "store_true", "help": "add eager PyTorch to the peers"},
    "--no-torch": {"action": "store_false", "dest": "torch", "help": "leave out PyTorch"},
    "--batch": {"nargs": "+", "type": positive, "help": "default: 1 and 8 on a CPU"},
    "--layout": among(_LAYOUTS, "of JAX's arrays (default: channels_last)", default=_LAYOUTS[0]),
    "--seconds": {"type": float, "help": "for a timing (default: %(default)s)"},
    "--output": {"type": Path, "default": Path("benchmarks/results"), "help": "folder for results"},
}


def parser(command: str, text: str | None, *flags: str, seconds: float) -> argparse.ArgumentParser:
    """With these flags, `--seconds` and `--output`."""
    made = argparse.ArgumentParser(prog=f"benchmarks/{command}", description=text)
    for flag in (*flags, "--seconds", "--output"):
        made.add_argument(flag, **_FLAGS[flag])
    made.set_defaults(seconds=seconds)
    return made
