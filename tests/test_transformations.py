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

import jlogit
from jlogit import bayes, crf, online
from tests.sharding.on_four_calls import SHARDED

HERE = Path(__file__).parent
AREAS = [importlib.import_module(f"tests.{p.parent.name}.calls") for p in HERE.glob("*/calls.py")]
CALLS = {name: call for area in AREAS for name, call in area.CALLS.items()}
UNDIFFERENTIABLE = {name for area in AREAS for name in getattr(area, "UNDIFFERENTIABLE", ())}
COLUMNS = ["jit", "vmap", "grad", "jvp", "second"]
CELLS = [
    (name, c) for name in sorted(CALLS) for c in COLUMNS[: 2 if name in UNDIFFERENTIABLE else 5]
]

X, DIRECTION = np.random.default_rng(0).normal(size=(2, 12, 2))
KEY, Y, STEP = jax.random.key(0), np.arange(12) % 2, 1e-4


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


def difference(function, direction):
    above, below = (np.asarray(function(X + step * direction)) for step in (STEP, -STEP))
    return (above - below) / (2 * STEP)


def energy(call):
    """A scalar to which each entry of the result adds with its own weight."""

    def total(x):
        result = call(x).ravel()
        return (np.linspace(1, 2, len(result)) * result**2).sum()

    return total


@functools.cache
def derivatives(name):
    """One program for the gradient and its derivative. Compiling it is nearly all the cost."""

    def of(x):
        gradient, second = jax.jvp(jax.grad(energy(CALLS[name])), (x,), (DIRECTION,))
        return {"grad": gradient, "second": second}

    return jax.jit(of)


def transformed_and_plain(name, column):
    def call(x):
        return CALLS[name](jnp.asarray(x))

    match column:
        case "jit":
            return jax.jit(call)(X), call(X)
        case "vmap":
            batch = np.stack([X, DIRECTION])
            return jax.vmap(call)(batch), [call(x) for x in batch]
        case "jvp":
            return jax.jvp(call, (X,), (DIRECTION,))[1], difference(call, DIRECTION)
        case "grad":
            axes = np.eye(X.size).reshape(-1, *X.shape)
            slopes = [difference(energy(call), axis) for axis in axes]
            return derivatives(name)(X)["grad"].ravel(), slopes
    change = difference(lambda x: derivatives(name)(x)["grad"], DIRECTION)
    return derivatives(name)(X)["second"], change


@pytest.mark.parametrize(("name", "column"), CELLS)
def test_cell(name, column):
    with jax.enable_x64():
        got, right = map(np.asarray, transformed_and_plain(name, column))
    assert np.isfinite(right).all()
    assert right.any()
    assert_allclose(got, right, atol=(1e-8 if column in COLUMNS[:2] else 1e-4) * abs(right).max())


def stream(learner, x, **options):
    state = learner.init(KEY, bayes.normal_prior(2, **options))
    return online.run(learner, state, x, Y)[1].log_loss


# Options that bring in loops and derivative rules of their own.
VARIANTS = {
    "l1": lambda x: jlogit.fit(x, Y, l1=1.0, num_classes=2).model.coef,
    "firth": lambda x: jlogit.fit(x, Y, firth=True).model.coef,
    "only l2 varies": lambda x: jlogit.fit(X, Y, l2=x.sum(), solver="cg").model.coef,
    "parallel": lambda x: crf.marginals(crf.Chain(x, np.eye(2), parallel=True)),
    "diagonal": lambda x: stream(online.adf(), x, covariance="diagonal", num_classes=2),
    "guarded": lambda x: stream(online.guarded(online.adf(), radius=5.0), x),
}


@pytest.mark.parametrize("name", [*sorted(CALLS), *VARIANTS])
def test_types_check_inside_shard_map_and_under_strict_promotion(name):
    # Nothing may come to vary over the second axis. on_four_calls.py checks the values.
    mesh, rows = jax.make_mesh((1, 1), ("data", "model")), jax.P("data")
    x = jax.ShapeDtypeStruct(X.shape, np.float32, sharding=jax.NamedSharding(mesh, rows))
    call = (CALLS | VARIANTS)[name]
    mapped = jax.shard_map(lambda x: call(x).ravel(), mesh=mesh, out_specs=rows)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        result = jax.eval_shape(mapped, x)
        if name not in UNDIFFERENTIABLE:
            assert jax.eval_shape(jax.grad(lambda x: mapped(x).sum()), x).shape == X.shape
    assert result.sharding.spec == rows
