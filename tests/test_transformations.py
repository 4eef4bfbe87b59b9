"""The manual's table of transformations is true. Each area lists its calls in calls.py."""

import functools
import importlib
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.sharding.on_four_calls import SHARDED

HERE = Path(__file__).parent
AREAS = [importlib.import_module(f"tests.{p.parent.name}.calls") for p in HERE.glob("*/calls.py")]
CALLS = {name: call for area in AREAS for name, call in area.CALLS.items()}
UNDIFFERENTIABLE = {name for area in AREAS for name in getattr(area, "UNDIFFERENTIABLE", ())}
COLUMNS = ["jit", "vmap", "grad", "jvp", "second"]
CELLS = [
    (name, c) for name in sorted(CALLS) for c in COLUMNS[: 2 if name in UNDIFFERENTIABLE else 5]
]

# Four derivatives of these take long to compile.
SLOW = {
    *("fit_path", "cross_validate", "bayes.svi", "bayes.laplace", "online.adf", "online.svi"),
    *("expfam.fit_mixture", "expfam.kernels.fit", "crf.kl", "crf.pair_marginals"),
    *("fit", "crf.marginals", "crf.partial_log_prob", "crf.entropy", "crf.top_k"),
    *("expfam.fit", "expfam.fit_hmm"),
}

X, DIRECTION = np.random.default_rng(0).normal(size=(2, 12, 2))
STEP = 1e-3


def test_the_table_has_these_cells():
    text = (HERE.parent / "docs/numerics.md").read_text()
    rows = re.findall(r"^\| (`.+`) ((?:\| (?:yes|no) )+)\|$", text, re.M)
    claimed = {
        (name, column)
        for names, cells in rows
        for name in re.findall(r"`([\w.]+)`", names)
        for column, cell in zip([*COLUMNS, "sharded"], re.findall(r"\w+", cells), strict=True)
        if cell == "yes"
    }
    assert claimed == {*CELLS, *((name, "sharded") for name in SHARDED)}


@functools.cache
def evaluated(name):
    """Each column's result and what plain calls say it should be, from one compiled program."""

    def along(t):
        return (CALLS[name](X + t * jnp.asarray(DIRECTION)) ** 2).sum()

    def with_derivatives(t):
        if name in UNDIFFERENTIABLE:
            return along(t), t, t, t
        (value, slope), (tangent, bend) = jax.jvp(jax.value_and_grad(along), (t,), (1.0,))
        return value, slope, tangent, bend

    with jax.enable_x64():
        steps = np.array([-STEP, 0, STEP])
        below, here, above = plain = np.array([along(t) for t in steps])
        values, *derivatives = jax.device_get(jax.jit(jax.vmap(with_derivatives))(steps))
    slope, bend = (above - below) / (2 * STEP), (above - 2 * here + below) / STEP**2
    got = [values[1], values, *(column[1] for column in derivatives)]
    return dict(zip(COLUMNS, zip(got, [here, plain, slope, slope, bend], strict=True), strict=True))


@pytest.mark.parametrize(
    ("name", "column"),
    [pytest.param(*cell, marks=pytest.mark.slow if cell[0] in SLOW else ()) for cell in CELLS],
)
def test_cell(name, column):
    got, right = evaluated(name)[column]
    assert np.isfinite(right).all()
    assert_allclose(got, right, rtol=1e-8 if column in ("jit", "vmap") else 1e-3)
