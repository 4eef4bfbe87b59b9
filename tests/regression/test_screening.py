"""L1 fits on a working set of columns, against the optimality conditions of the whole problem."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import jlogit
from jlogit import Status, likelihoods, links
from jlogit._solvers import corrector
from jlogit.regression import _screening

RNG = np.random.default_rng(0)
X = RNG.normal(size=(80, 300)) + 2 * RNG.normal(size=(80, 1))
SIGNAL = X[:, 7] - X[:, 150] + X[:, 299] / 2 + RNG.logistic(size=80)
Y, LEVELS = SIGNAL > 0, np.digitize(SIGNAL, [-1, 1])
WEIGHT = RNG.integers(0, 3, 80)
L1 = np.geomspace(30, 0.3, 12)


def assert_optimal(path, x, y, weight=1.0, offset=0.0, tol=1e-3):
    """The binary logit's conditions, with each gradient as a share of its penalty."""
    assert np.all(path.converged)
    coef, l1, l2 = (np.atleast_2d(np.float64(v)) for v in (path.model.coef, path.l1, path.l2))
    scores = coef @ x.T + np.float64(path.model.intercept)[..., None] + offset
    residuals = weight * (special.expit(scores) - y)
    if path.fit_intercept:
        assert_allclose(residuals.sum(1), 0, atol=tol * np.mean(weight))
        x = x - x.mean(0)
    shares = (residuals @ x + l2 * coef) / l1
    assert np.abs(shares).max() < 1 + tol
    assert_allclose(shares[coef != 0], -np.sign(coef[coef != 0]), atol=tol)
    losses = weight * (np.logaddexp(0, scores) - y * scores)
    penalty = l1 * np.abs(coef) + l2 / 2 * coef**2
    assert_allclose(path.objective, losses.sum(1) + penalty.sum(1), rtol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"l2": 2.0},
        {"l1": L1[[11, 0, 5, 5, 10]]},
        {"l1": [1e9, 1e8]},
        {"l1": L1[:, None] * RNG.uniform(0.2, 2, 300)},
        {"fit_intercept": False},
        {"offset": X[:, 0] ** 2 / 4},
        {"solver": "cg"},
    ],
    ids=list,
)
def test_every_fit_of_a_path_is_optimal_in_every_column(options):
    path = jlogit.fit_path(X, Y, **{"l1": L1} | options)
    assert_optimal(path, X, Y, offset=options.get("offset", 0))


def test_the_corrector_alone_follows_a_smooth_path_on_few_columns(monkeypatch, compilations):
    sizes, correct = [], corrector.correct
    monkeypatch.setattr(corrector, "correct", lambda *a: sizes.append(len(a[0])) or correct(*a))
    monkeypatch.setattr(_screening, "solve_task", None)
    x = np.column_stack([X, np.random.default_rng(1).normal(size=(80, 20_000)) / 3])
    with compilations() as compiled:
        path = jlogit.fit_path(x, Y, l1=np.geomspace(30, 3, 30))
    assert not compiled
    assert max(sizes) < 300
    assert_optimal(path, x, Y)


def test_a_corrector_that_gives_up_changes_nothing(monkeypatch):
    with jax.enable_x64():
        corrected = jlogit.fit_path(X, Y, l1=L1[:6])
        monkeypatch.setattr(corrector, "correct", lambda *_: None)
        solved = jlogit.fit_path(X, Y, l1=L1[:6])
    for found, right in zip(*map(jax.tree.leaves, (corrected, solved)), strict=True):
        assert (found.shape, found.dtype) == (right.shape, right.dtype)
    assert_allclose(corrected.model.coef, solved.model.coef, atol=1e-7)


def test_a_column_that_the_strong_rule_misses_is_found():
    # The second column is unrelated to y until the first is in, and then its gradient soars.
    noise = 3 * X[:, 1]
    x = np.column_stack([SIGNAL + noise, 30 * (noise - np.polyval(np.polyfit(Y, noise, 1), Y))])
    first = np.abs((Y - Y.mean()) @ x).max()
    path = jlogit.fit_path(x, Y, l1=[1.01 * first, 0.9 * first])
    assert np.asarray(path.model.coef)[1].all()
    assert_optimal(path, x, Y)


def test_weights_count_and_rows_without_weight_may_hold_anything():
    x = np.where(WEIGHT[:, None] > 0, X, np.nan)
    assert_optimal(jlogit.fit_path(x, Y, l1=L1, sample_weight=WEIGHT), X, Y, WEIGHT)


def test_raw_and_repeated_columns_cost_no_more_steps():
    x = np.column_stack([np.ones(80), X + 1e7, X[:, 7], -X[:, 150]])
    path = jlogit.fit_path(x, Y, l1=L1)
    assert_optimal(path, x, Y)
    assert np.sum(path.num_steps) < 1.5 * np.sum(jlogit.fit_path(X, Y, l1=L1).num_steps)


def test_a_loose_tolerance_is_not_taken_for_a_share_of_the_penalty():
    loose, tight = (jlogit.fit(X, Y, l1=3.0, tol=tol) for tol in (0.9, None))
    assert_allclose(loose.objective, tight.objective, atol=0.01)


def test_a_column_whose_scaled_penalty_overflows_leaves_the_objective_finite():
    x = np.column_stack([1e-320 * X[:, 0], X])
    assert_optimal(jlogit.fit_path(x, Y, l1=L1[:4]), x, Y)


def test_a_search_scores_each_fold_by_an_optimal_path():
    folds = np.arange(80) % 2
    search = jlogit.cross_validate(X, Y, folds, l1=L1[:6])
    for fold, is_held in enumerate([folds == 0, folds == 1]):
        path = jlogit.fit_path(X[~is_held], Y[~is_held], l1=L1[:6])
        assert_optimal(path, X[~is_held], Y[~is_held])
        scores = path.model.coef @ X[is_held].T + np.asarray(path.model.intercept)[:, None]
        losses = np.logaddexp(0, scores) - Y[is_held] * scores
        assert_allclose(search.log_loss[fold], losses.mean(1), rtol=1e-4)


def test_a_traced_path_is_the_screened_one_and_has_its_slope():
    def sizes(factor):
        return abs(jlogit.fit_path(X[:, :20], Y, l1=factor * L1[3:7]).model.coef).sum(1)

    with jax.enable_x64():
        traced, slope = jax.jit(lambda factor: jax.jvp(sizes, (factor,), (1.0,)))(1.0)
        assert_allclose(traced, sizes(1.0), atol=1e-7)
        assert_allclose(slope, (sizes(1 + 1e-4) - sizes(1 - 1e-4)) / 2e-4, rtol=1e-3)


@pytest.mark.parametrize("init", [None, jlogit.Logistic(np.eye(300)[3] * 9, np.ones(()))])
def test_a_single_wide_fit_is_optimal_in_every_column(init):
    assert_optimal(jlogit.fit(X, Y, l1=0.5, init=init), X, Y)


@pytest.mark.parametrize(
    ("y", "options"),
    [
        (Y, {"link": links.probit}),
        (Y, {"l1": np.where(np.arange(300) == 200, 0, 6.0)}),
        (LEVELS, {"num_classes": 3, "sample_weight": WEIGHT}),
        (LEVELS, {"likelihood": likelihoods.Ordinal(3), "offset": X[:, 0] / 4}),
    ],
)
def test_other_models_match_the_solver_on_all_columns(y, options, monkeypatch):
    options = {"l1": 6.0, "backend": "numpy"} | options
    screened = jlogit.fit(X, y, **options)
    monkeypatch.setattr(_screening, "screens", lambda *_: False)
    whole = jlogit.fit(X, y, **options)
    assert_allclose(screened.model.coef, whole.model.coef, atol=1e-5)
    assert_allclose(screened.objective, whole.objective, rtol=1e-6)


@pytest.mark.parametrize("likelihood", [likelihoods.Categorical(3), likelihoods.Ordinal(3)])
def test_paths_of_several_classes_match_the_solver_on_all_columns(likelihood):
    x, options = X[:, :40] + 1e3, {"likelihood": likelihood, "backend": "numpy"}
    path = jlogit.fit_path(x, LEVELS, l1=L1[:8], **options)
    for i in (3, 7):
        whole = jlogit.fit(x, LEVELS, l1=L1[i], **options)
        assert_allclose(np.asarray(path.model.coef)[i], whole.model.coef, atol=1e-5)


def test_separation_names_the_column_among_all():
    x, l1 = np.column_stack([X, Y]), np.append(np.full(300, 5.0), 0)
    with pytest.warns(jlogit.ConvergenceWarning, match="separated along column 300"):
        jlogit.fit_path(x, Y, l1=l1[None])


def test_the_limit_on_steps_holds_over_all_rounds():
    with pytest.warns(jlogit.ConvergenceWarning, match="did not converge in 3 steps"):
        path = jlogit.fit_path(X, Y, l1=[0.3], max_steps=3)
    assert_array_equal(path.status, [Status.MAX_STEPS])


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_value_outside_the_working_set_is_reported(bad):
    x, penalties = X.copy(), np.full(300, 1e3)
    x[5, 222] = penalties[222] = bad
    with pytest.raises(ValueError, match=r"x\[5, 222\]"):
        jlogit.fit_path(x, Y, l1=[1e3])
    with pytest.raises(ValueError, match="l2"):
        jlogit.fit(X, Y, l1=1e3, l2=penalties)
    with pytest.raises(ValueError, match="l1"):
        jlogit.fit(X, Y, l1=penalties)


def test_an_offset_that_overflows_the_general_solver_is_reported():
    offset = np.where(np.arange(80) == np.argmin(Y), -1e300, 0)
    with pytest.raises(ValueError, match="offset"):
        jlogit.fit(X[:, :3], Y, offset=offset)
