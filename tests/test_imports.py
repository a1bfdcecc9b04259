"""Imports go one way, and only to JAX's public API."""

import ast
import inspect
from pathlib import Path

import pytest

from jkernels import _core

PACKAGE = Path(__file__).parents[1] / "jkernels"
EXPORTED = [name for name, value in vars(_core).items() if not inspect.ismodule(value)]
DESCRIPTIONS = [f"_core.{name}" for name in ("activations", "op", "source", *EXPORTED)]
ALLOWED = {
    "_tune": ["_tune", "_rewrite", "_ops", "_core", "_version"],
    "_rewrite": ["_rewrite", "_ops", "_core", "_backends"],
    "_ops": ["_ops", "_core"],
    "_core": ["_core"],
    "_backends": ["_backends", *DESCRIPTIONS],
    "reference": ["reference"],
}


def imported(node):
    """The dotted names that are imported at run time."""
    if isinstance(node, ast.ImportFrom):
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imported(child)


@pytest.mark.parametrize("folder", ALLOWED)
def test_a_folder_imports_only_those_below_it(folder):
    allowed, paths = tuple(f"jkernels.{n}." for n in ALLOWED[folder]), PACKAGE / folder
    names = {(p, name) for p in paths.rglob("*.py") for name in imported(ast.parse(p.read_text()))}
    assert names
    for path, name in names:
        assert "._src" not in name, path
        assert not name.startswith("jkernels") or f"{name}.".startswith(allowed), (path, name)
