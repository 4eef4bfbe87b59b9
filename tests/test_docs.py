"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import jax
import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda p: p.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        if "from flax" in block:
            # Flax can lag behind the newest JAX, and then fails on import.
            pytest.importorskip("flax.nnx", exc_type=ImportError)
        with jax.numpy_rank_promotion("raise"):
            exec(compile(block, page.name, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_to_files(page):
    for target in re.findall(r"\]\(([^)#:]+)(?:#[\w-]+)?\)", page.read_text()):
        assert (page.parent / target).exists()


def test_the_tests_of_the_theorems_exist():
    named = re.findall(r"`([\w/]+\.py)::(\w+)`", (ROOT / "docs/theorems.md").read_text())
    assert len(named) >= 9
    for file, name in named:
        assert f"def {name}(" in (ROOT / "tests" / file).read_text()
