"""Wide sparse fits, which merge the columns of one entry or work on a set of columns."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, special

import jlogit
from jlogit import Status
from jlogit._core import devices
from jlogit._solvers import merging

pytestmark = pytest.mark.usefixtures("compiled")

ROWS, WIDTH = 200, 20_000
RNG = np.random.default_rng(0)


def words():
    """Like text: a few common columns, many with one entry, and some empty ones."""
    common = sparse.random_array((ROWS, 400), density=0.05, rng=RNG, data_sampler=RNG.normal)
    owners = RNG.integers(5, ROWS, 8000)
    entries = RNG.normal(size=8000) * 10 ** RNG.uniform(-2, 0, 8000)
    single = sparse.coo_array((entries, (owners, np.arange(8000))), (ROWS, WIDTH - 401))
    far = sparse.coo_array(3 + RNG.normal(size=(ROWS, 1)) / 5)
    return sparse.hstack([common, single, far], "csc")[:, RNG.permutation(WIDTH)].tocsr()


X = words()
CONVERTED, SINGLE = jlogit.as_sparse(X), np.flatnonzero((X != 0).sum(0) == 1)
LEVELS, WEIGHT = RNG.integers(3, size=ROWS), 1.0 * RNG.integers(3, size=ROWS)
Y, L2 = LEVELS > 0, 10 ** RNG.uniform(-1, 1, WIDTH)


def gradient(model, y, weight):
    """That of the loss in the coefficients and in the intercept, in float64."""
    scores = X @ np.float64(model.coef) + np.float64(model.intercept)
    if scores.ndim == 1:
        residuals = (special.expit(scores) - y) * weight
    else:
        residuals = (special.softmax(scores, 1) - np.eye(3)[y]) * weight[:, None]
    return X.T @ residuals, residuals.sum(0)


@pytest.fixture
def merges(monkeypatch):
    """Has an entry for each problem that was merged while tracing."""
    found, merged = [], merging.merged

    def record(problem):
        result = merged(problem)
        found.extend([] if result is None else [result])
        return result

    monkeypatch.setattr(merging, "merged", record)
    return found


@pytest.mark.parametrize(
    ("y", "options"), [(Y, {}), (LEVELS, {"num_classes": 3, "fit_intercept": False})]
)
def test_a_ridge_path_on_merged_columns_is_optimal_in_the_original_ones(y, options, merges):
    l2 = np.array([[3], [1], [1]]) * L2
    path = jlogit.fit_path(CONVERTED, y, l2=l2, sample_weight=WEIGHT, **options)
    assert merges
    for i in range(3):
        fit = jax.tree.map(lambda leaf, i=i: np.asarray(leaf)[i], path)
        slopes, total = gradient(fit.model, y, WEIGHT)
        assert_allclose(slopes.T, -l2[i] * fit.model.coef.T, atol=3e-4)
        assert not fit.fit_intercept or abs(total) < 3e-4
    # The last fit starts from its optimum, so a start survives merging.
    assert path.num_steps[2] < path.num_steps[0] / 2


def test_an_unpenalised_column_of_one_entry_is_named_as_separating():
    l2 = np.where(np.arange(WIDTH) == SINGLE[3], 0, L2)
    with pytest.warns(jlogit.ConvergenceWarning, match=f"along column {SINGLE[3]},"):
        assert jlogit.fit(X, Y, l2=l2).status == Status.SEPARATED


def test_a_lone_row_without_an_intercept(merges):
    row = RNG.normal(size=(1, 20_000)) / 100
    coef = np.float64(jlogit.fit(sparse.csr_array(row), [1], l2=1, fit_intercept=False).model.coef)
    assert merges
    assert_allclose(coef, special.expit(-row @ coef) * row[0], atol=1e-6)


@pytest.mark.parametrize("is_cpu", [True, False], ids=["working sets", "accelerator"])
def test_a_lasso_path_is_optimal_in_every_column(is_cpu, monkeypatch):
    monkeypatch.setattr(devices, "is_cpu", lambda: is_cpu)
    jax.clear_caches()
    l1 = np.array([[50], [1], [0.3], [0.02]]) * L2**0.2
    path = jlogit.fit_path(CONVERTED, Y, l1=l1, sample_weight=WEIGHT, fit_intercept=False)
    for i, coef in enumerate(np.asarray(path.model.coef)):
        shares = gradient(jlogit.Logistic(coef, 0.0), Y, WEIGHT)[0] / l1[i]
        assert np.abs(shares).max() < 1.01
        assert_allclose(shares[coef != 0], -np.sign(coef[coef != 0]), atol=0.01)
    assert np.asarray(path.model.coef)[-1, SINGLE].any()
