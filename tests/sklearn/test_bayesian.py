"""The Bayesian estimator against a posterior on a grid."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special
from sklearn import linear_model
from sklearn.model_selection import GridSearchCV

from jlogit import online
from jlogit.sklearn import BayesianLogisticRegression

RNG = np.random.default_rng(0)
X = RNG.normal(size=(96, 1))
IS_YES = RNG.logistic(size=96) < 1.5 * X[:, 0] - 0.5
Y = np.where(IS_YES, "yes", "no")

SLOPES, INTERCEPTS = (axis.ravel() for axis in np.mgrid[-1:4:0.02, -2.5:1.5:0.02])
LOG_JOINT = special.log_expit((2 * IS_YES - 1)[:, None] * (X * SLOPES + INTERCEPTS)).sum(0)
LOG_JOINT -= (SLOPES**2 + INTERCEPTS**2) / 2 + np.log(2 * np.pi)
MASS, LOG_EVIDENCE = special.softmax(LOG_JOINT), special.logsumexp(LOG_JOINT) + np.log(0.02**2)


def central(values):
    return np.quantile(values, [0.1, 0.9], weights=MASS, method="inverted_cdf")


def assert_is_exact_bayes(model):
    assert_allclose(model.coef_, [[MASS @ SLOPES]], atol=0.01, strict=True)
    assert_allclose(np.ravel(model.coef_interval(0.8)), central(SLOPES), atol=0.03)
    assert_allclose(np.ravel(model.intercept_interval(0.8)), central(INTERCEPTS), atol=0.03)
    assert model.log_evidence_ == pytest.approx(LOG_EVIDENCE, abs=0.1)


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
    assert_is_exact_bayes(model)
    assert_array_equal(copy.coef_, model.coef_)


def test_a_stream_continues_a_fit_and_a_refused_batch_changes_nothing():
    model = BayesianLogisticRegression(learner=online.adf()).fit(X[:80], Y[:80])
    with pytest.raises(ValueError, match="maybe, which is not among the classes"):
        model.partial_fit(X[:2], ["yes", "maybe"])
    with pytest.raises(ValueError, match="NaN"):
        model.partial_fit([[0], [np.nan]], Y[:2])
    assert_is_exact_bayes(model.partial_fit(X[80:], Y[80:]))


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
