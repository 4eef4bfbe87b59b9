"""The Bayesian estimator against a posterior on a grid."""

import pickle

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special, stats
from sklearn import linear_model
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV

from jlogit import bayes, online
from jlogit.sklearn import BayesianLogisticRegression
from tests.bayes import oracles

RNG = np.random.default_rng(0)
X = RNG.normal(size=(96, 1))
IS_YES = RNG.logistic(size=96) < 1.5 * X[:, 0] - 0.5
Y = np.where(IS_YES, "yes", "no")

SLOPES, INTERCEPTS = (axis.ravel() for axis in np.mgrid[-1:4:0.02, -2.5:1.5:0.02])
LOG_LIKELIHOOD = special.log_expit((2 * IS_YES - 1)[:, None] * (X * SLOPES + INTERCEPTS)).sum(0)


def exact_bayes(origin):
    """The grid's mass and the log evidence, if the intercept's prior is on the row `origin`."""
    log_joint = LOG_LIKELIHOOD + stats.norm.logpdf([SLOPES, INTERCEPTS + origin * SLOPES]).sum(0)
    return special.softmax(log_joint), special.logsumexp(log_joint) + np.log(0.02**2)


MASS, _ = exact_bayes(X.mean())


def central(values, mass=MASS):
    return np.quantile(values, [0.1, 0.9], weights=mass, method="inverted_cdf")


def assert_is_exact_bayes(model, first_rows=X):
    mass, log_evidence = exact_bayes(first_rows.mean())
    assert_allclose(model.coef_, [[mass @ SLOPES]], atol=0.01, strict=True)
    assert_allclose(np.ravel(model.coef_interval(0.8)), central(SLOPES, mass), atol=0.03)
    assert_allclose(np.ravel(model.intercept_interval(0.8)), central(INTERCEPTS, mass), atol=0.03)
    assert model.log_evidence_ == pytest.approx(log_evidence, abs=0.1)


def test_a_fit_is_exact_bayes():
    model = BayesianLogisticRegression().fit(X, Y)
    assert_is_exact_bayes(model)
    chances = special.expit(2 * SLOPES + INTERCEPTS)
    assert_allclose(model.predict_proba([[2]]), [[1 - MASS @ chances, MASS @ chances]], atol=2e-3)
    lower, upper = model.predict_interval([[2]], 0.8)
    right = np.transpose([central(1 - chances), central(chances)])
    assert_allclose(np.vstack([lower, upper]), right, atol=0.01)
    assert model.predict([[-2], [2]]).tolist() == ["no", "yes"]


def test_a_stream_is_exact_bayes_and_survives_pickling(compilations):
    first = np.argmax(IS_YES)
    model = BayesianLogisticRegression().partial_fit(X[[first]], Y[[first]], classes=["yes", "no"])
    copy = pickle.loads(pickle.dumps(model))
    with compilations() as events:
        for row in np.delete(np.arange(96), first):
            for learner in (model, copy):
                learner.partial_fit(X[[row]], Y[[row]])
    assert not events
    assert_is_exact_bayes(model, X[first])
    assert_array_equal(copy.coef_, model.coef_)


def test_a_stream_continues_a_fit_and_a_refused_batch_changes_nothing():
    model = BayesianLogisticRegression(learner=online.adf()).fit(X[:80], Y[:80])
    with pytest.raises(ValueError, match="maybe, which is not among the classes"):
        model.partial_fit(X[:2], ["yes", "maybe"])
    with pytest.raises(ValueError, match="NaN"):
        model.partial_fit([[0], [np.nan]], Y[:2])
    assert_is_exact_bayes(model.partial_fit(X[80:], Y[80:]), X[:80])


YEARS, HAS_RISEN = oracles.years(240)
SLOPE = oracles.slope_on_a_grid(YEARS, HAS_RISEN, np.linspace(-0.1, 0.2, 301), stats.norm.logpdf, 1)


def assert_has_the_years_slope(model, x=YEARS, rtol=0.02):
    assert_allclose([model.coef_[0, 0], model.coef_std_[0, 0]], SLOPE, rtol=rtol)
    assert model.intercept_[0] == pytest.approx(-2005 * SLOPE[0], rel=2 * rtol)
    assert model.intercept_std_[0] == pytest.approx(2005 * SLOPE[1], rel=rtol)
    with jax.enable_x64():
        probs = np.asarray(bayes.predict_proba(model.posterior_, x))
    assert_allclose(model.predict_proba(x)[:, 1], probs, atol=1e-9)


def test_a_column_far_from_zero_keeps_its_slope():
    x, y = np.vstack([YEARS, [1e9]]), np.append(HAS_RISEN, True)
    assert_has_the_years_slope(BayesianLogisticRegression().fit(x, y, np.arange(241) < 240))


def test_a_stream_centres_by_its_first_batch():
    model = BayesianLogisticRegression(learner=online.adf())
    for rows in np.arange(240).reshape(-1, 16):
        model = pickle.loads(pickle.dumps(model.partial_fit(YEARS[rows], HAS_RISEN[rows])))
    assert_has_the_years_slope(model, rtol=0.05)


def test_a_wide_sparse_stream_centres_only_what_is_far_from_zero():
    rare = sparse.random(240, 5000, density=1e-3, random_state=0) / 100
    x = sparse.hstack([sparse.csr_array(YEARS), rare], format="csr")
    model = BayesianLogisticRegression(covariance="diagonal", method="laplace")
    model.fit(x[:200], HAS_RISEN[:200])
    assert_allclose(model.posterior_.origin, np.ravel(x[:200].mean(0)))
    assert_has_the_years_slope(model.partial_fit(x[200:], HAS_RISEN[200:]), x, rtol=0.05)
    assert np.flatnonzero(model.posterior_.origin).tolist() == [0]


def test_a_model_pickled_without_an_origin_keeps_its_prior():
    model = BayesianLogisticRegression(learner=online.adf()).fit(X[:80], Y[:80])
    right = model.predict_proba(X)
    for name in "_origin", "_stream_origin", "_centred":
        delattr(model, name)
    model = pickle.loads(pickle.dumps(model))
    assert_allclose(model.predict_proba(X), right)
    assert_is_exact_bayes(model.partial_fit(X[80:], Y[80:]), X[:80])


def test_an_unconverged_update_warns_in_the_estimators_terms():
    model = BayesianLogisticRegression(learner=online.svi(max_steps=1))
    with pytest.warns(ConvergenceWarning, match="converge; standardise .* lower prior_scale"):
        model.partial_fit(100 * X[:1], Y[:1], classes=["yes", "no"])


def test_a_first_batch_of_one_class_asks_for_the_classes():
    with pytest.raises(ValueError, match="classes="):
        BayesianLogisticRegression().partial_fit([[0]], ["no"])


def test_laplace_on_sparse_softmax_has_the_ridge_estimate_as_its_mean():
    x, y = sparse.csr_array(RNG.poisson(0.5, (90, 4))), RNG.integers(0, 3, 90)
    options = {"method": "laplace", "covariance": "diagonal", "fit_intercept": False}
    model = BayesianLogisticRegression(0.5, **options).fit(x, y)
    right = linear_model.LogisticRegression(fit_intercept=False, tol=1e-10).fit(x, y, 0.25)
    assert_allclose(model.coef_, right.coef_, atol=1e-4, strict=True)
    before = model.coef_std_
    assert (model.partial_fit(x, y).coef_std_ < before).all()


def test_a_search_compiles_nothing_new(compilations):
    BayesianLogisticRegression().fit(X, Y).predict(X)
    search = GridSearchCV(
        BayesianLogisticRegression(), {"prior_scale": [0.01, 2]}, scoring="neg_log_loss"
    )
    with compilations() as events:
        search.fit(X, Y)
    assert not events
    assert search.best_params_ == {"prior_scale": 2}


def test_a_tiny_probability_of_either_class_keeps_its_logarithm():
    model = BayesianLogisticRegression().fit(X, Y, sample_weight=100)
    # Far out, the chance of the unlikely class is the mean of a log-normal.
    rows, root = np.array([[-40.0, 1], [40, 1]]), model.posterior_.root
    right = ((rows @ root) ** 2).sum(1) / 2 - np.abs(rows @ model.posterior_.loc)
    assert_allclose(model.predict_log_proba(rows[:, :1])[[0, 1], [1, 0]], right, rtol=1e-4)


def test_a_probability_that_underflows_keeps_its_logarithm():
    model = BayesianLogisticRegression().fit(X, Y, sample_weight=1e4)
    rows, root = np.array([[-900.0, 1], [900, 1]]), model.posterior_.root
    right = ((rows @ root) ** 2).sum(1) / 2 - np.abs(rows @ model.posterior_.loc)
    assert right.max() < -800
    assert_allclose(model.predict_log_proba(rows[:, :1])[[0, 1], [1, 0]], right, rtol=1e-4)


def test_an_unconverged_fit_warns_in_the_estimators_terms():
    with pytest.warns(ConvergenceWarning, match="raise max_iter, .* lower prior_scale"):
        BayesianLogisticRegression(max_iter=1).fit(X, Y)
