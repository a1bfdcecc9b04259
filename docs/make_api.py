"""Writes api.md from the package's docstrings: python docs/make_api.py"""

import inspect
import re
from pathlib import Path
from typing import Any

import jkernels as jk

HEADING = """# API reference

`docs/make_api.py` makes this page from the docstrings. [Operators](operators.md) has the shapes and
options that the ops share. `jk.__version__` is the release, and `jk.reference` has a float64 NumPy
namesake of each op.
"""


def section(name: str, value: Any) -> str:
    text = re.sub(r"\n {8}(?=\S)", " ", inspect.getdoc(value) or "")
    text = re.sub(r"(?m)^(Args|Returns|Raises):\n", r"**\1**\n\n", text)
    text = re.sub(r"(?m)^ {4}(\*?\w+(?:, \w+)*): ", r"- `\1`: ", text)
    text = re.sub(
        r"(?<=\*\*Returns\*\*\n)(\n {4}.*)+", lambda m: m[0].replace("\n    ", "\n"), text
    )
    if inspect.isclass(value):
        return f"## `{name}`\n\n{text}\n"
    given = inspect.signature(value).parameters.values()
    bare = [own.replace(annotation=own.empty) for own in given if own.name != "self"]
    return f"## `{name}`\n\n`{name}{inspect.Signature(bare)}`\n\n{text}\n"


def page() -> str:
    names = {name: getattr(jk, name) for name in jk.__all__}
    names |= {"Tuning.load": jk.Tuning.load, "Tuning.save": jk.Tuning.save}
    names |= {"testing.validate": jk.testing.validate}
    public = sorted((n for n in names if not inspect.ismodule(names[n])), key=str.lower)
    return "\n".join([HEADING, *(section(f"jk.{name}", names[name]) for name in public)])


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page(), encoding="utf-8")
