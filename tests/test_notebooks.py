"""The notebooks run, and give the figures and numbers that are stored with them."""

import re
from pathlib import Path

import pytest

nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")

ROOT = Path(__file__).parent.parent
# A number that is no timing.
NUMBER = re.compile(r"(?<![\w.])-?\d+(?:\.\d+)?(?:e[-+]\d+)?(?![\d.]* m?s\b)")


def figures_and_numbers(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert not [output.text for output in outputs if output.get("name") == "stderr"]
    printed = "".join(output.get("text", "") for output in outputs)
    figures = sum("image/png" in output.get("data", {}) for output in outputs)
    return figures, [float(number) for number in NUMBER.findall(printed)]


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda p: p.stem)
def test_runs_and_gives_the_stored_output(path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, 4)
    stored_figures, stored_numbers = figures_and_numbers(notebook)
    figures, numbers = figures_and_numbers(nbclient.execute(notebook, timeout=300))
    assert figures == stored_figures > 0
    assert numbers == pytest.approx(stored_numbers, rel=0.02, abs=0.02)
