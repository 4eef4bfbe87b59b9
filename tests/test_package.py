"""Imports, the bundled data and the demo."""

import re
import subprocess
import sys

import numpy as np
import pytest
from sklearn import datasets as peer

from jlogit import __version__, datasets


def python(*args, cwd):
    return subprocess.run(
        [sys.executable, *args], cwd=cwd, capture_output=True, text=True, check=True
    ).stdout


def test_importing_changes_no_setting_and_loads_nothing_heavy(request):
    code = """
import sys, jax
before = dict(jax.config.values)
from jlogit import *
print([key for key in before if jax.config.values[key] != before[key]])
print([name for name in ("numpyro", "matplotlib", "sklearn", "pandas") if name in sys.modules])
"""
    assert python("-c", code, cwd=request.config.rootpath).split() == ["[]", "[]"]


def test_the_wheel_installs_and_runs_outside_the_checkout(tmp_path, request):
    # This builds the source archive, and the wheel from that.
    python("-m", "build", "--no-isolation", "--outdir", tmp_path, cwd=request.config.rootpath)
    (archive,), site = tmp_path.glob("*.whl"), tmp_path / "site"
    python("-m", "pip", "install", "--no-deps", "--target", site, archive, cwd=tmp_path)
    code = """
import jlogit
data = jlogit.datasets.breast_cancer()
print(jlogit.__file__, round(float(jlogit.fit(data.x, data.y, l2=1).objective), 2))
"""
    assert python("-c", code, cwd=site).split() == [str(site / "jlogit/__init__.py"), "53.79"]
    assert (site / "jlogit/py.typed").exists()
    assert archive.name.startswith(f"jlogit-{__version__}-")


def test_the_demo_has_under_a_third_of_each_baselines_error(request):
    output = python("-m", "jlogit", cwd=request.config.rootpath)
    scores = re.findall(r"(\w+) +([\d.]+) +baseline ([\d.]+)", output)
    assert "device:" in output
    assert len(scores) == 6
    for measure, value, baseline in scores:
        errors = [float(v) if measure == "loss" else 1 - float(v) for v in (value, baseline)]
        assert errors[0] < errors[1] / 3


@pytest.mark.parametrize("name", ["breast_cancer", "digits"])
def test_tables_equal_scikit_learns_copies(name):
    table, right = getattr(datasets, name)(), getattr(peer, f"load_{name}")()
    np.testing.assert_array_equal(table.x, right.data)
    assert [table.class_names[k] for k in table.y] == [
        str(right.target_names[k]) for k in right.target
    ]


def test_word_boundaries_restore_real_text():
    data = datasets.word_boundaries()
    pairs = zip(data.tokens[data.mask], data.tags[data.mask], strict=True)
    text = "".join(" " * int(data.tag_names[tag] == "B") + chr(code) for code, tag in pairs)
    assert "the following" in text
    assert "thefollowing" not in text
