"""The manual: its Python runs, its links lead somewhere, and its API reference is current."""

import functools
import re
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jkernels as jk

pytestmark = pytest.mark.host

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks():
    for page in PAGES:
        found = re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text(encoding="utf-8"))
        for number, code in enumerate(found, 1):
            marks = [pytest.mark.frameworks, pytest.mark.nnx] * ("nnx." in code)
            yield pytest.param(code, id=f"{page.stem}-{number}", marks=marks)


def apply(params, batch):
    return lax.conv_general_dilated(
        batch, params, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")
    )


def loss(params, batch):
    return apply(params, batch).sum()


def what_a_reader_has():
    x, params = jnp.ones((4, 16, 16)), jnp.ones((3, 3, 16, 8))
    model = functools.partial(apply, params)
    model.apply = apply
    names = {"functools": functools, "jax": jax, "lax": lax, "jk": jk, "apply": apply, "loss": loss}
    names |= {"model": model, "train_step": jax.grad(loss), "params": params}
    names |= {"w": jnp.ones((4, 1, 16)), "bias": x[0, 0], "state": x[:, :3]}
    return (
        names
        | dict.fromkeys(("x", "dy", "prompt", "a", "b", "c"), x)
        | {"batch": jnp.ones((4, 32, 32, 16))}
    )


@pytest.mark.parametrize("code", [*blocks()])
def test_its_python_runs(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = what_a_reader_has()
    if "nnx." in code:
        from flax import linen, nnx

        names |= {"linen": linen, "nnx": nnx, "rngs": nnx.Rngs(0)}
    before = dict(names)
    exec(code, names)
    for name, value in names.items():
        if isinstance(value, jax.Array) and value is not before.get(name):
            assert jnp.isfinite(value).all(), name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_its_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8"))
            assert anchor in [
                re.sub(r"[^\w -]", "", own.lower()).replace(" ", "-") for own in headings
            ]


def test_the_api_reference_is_current():
    page = runpy.run_path(str(ROOT / "docs" / "make_api.py"))["page"]()
    assert (ROOT / "docs" / "api.md").read_text(encoding="utf-8") == page
