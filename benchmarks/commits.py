"""Another commit of jkernels, to race."""

import importlib.machinery
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def build(commit: str, folder: Path) -> str:
    """Installs it into the folder, and returns its short name."""
    find = ["git", "rev-parse", "--verify", "--end-of-options", f"{commit}^{{commit}}"]
    found = subprocess.run(find, cwd=ROOT, capture_output=True, text=True)
    if found.returncode:
        raise ValueError(f"{commit!r} is no commit of this repository")
    name = found.stdout.strip()
    print(f"Building {name[:7]}. This takes a minute or two.", file=sys.stderr)
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder]
    subprocess.run([*map(str, install), f"git+{ROOT.as_uri()}@{name}"], check=True)
    return name[:7]


def use(folder: str) -> None:
    """Makes this process import jkernels from there, and not from an editable install."""
    assert "jkernels" not in sys.modules
    sys.path.insert(0, folder)
    sys.meta_path.insert(0, importlib.machinery.PathFinder)
