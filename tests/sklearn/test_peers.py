"""The translations that the pages on moving from statsmodels and glum give."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from jlogit.sklearn import LogisticRegression

RNG = np.random.default_rng(0)
X = RNG.normal(size=(240, 3))
Y = (RNG.logistic(size=240) < X @ [1, -1, 0] + 0.5).astype(int)


def stacked(model):
    return np.append(model.intercept, model.coef)


def test_statsmodels_results():
    sm, groups = pytest.importorskip("statsmodels.api"), np.arange(240) // 6
    options = {"cov_type": "cluster", "cov_kwds": {"groups": groups}, "disp": False}
    right = sm.Logit(Y, sm.add_constant(X)).fit(**options)
    table = LogisticRegression(C=np.inf).fit(X, Y).summary(groups=groups, level=0.9)
    assert_allclose(stacked(table.lower), right.conf_int(0.1)[:, 0], rtol=1e-5)
    assert_allclose(table.covariance, right.cov_params(), rtol=1e-5)
    assert_allclose(table.marginal_effects.estimate, right.get_margeff().margeff, rtol=1e-5)
    assert_allclose(
        [table.aic, table.bic, 1 - table.deviance / table.null_deviance],
        [right.aic, right.bic, right.prsquared],
    )


def test_statsmodels_lasso():
    peer = pytest.importorskip("statsmodels.api")
    right = peer.Logit(Y, peer.add_constant(X)).fit_regularized(alpha=[0, 8, 8, 8], disp=False)
    model = LogisticRegression(C=1 / 8, l1_ratio=1).fit(X, Y)
    assert_allclose(stacked(model.model_), right.params, atol=1e-3)


def test_glums_penalty():
    glum, weight = pytest.importorskip("glum"), RNG.uniform(0, 4, 240)
    options = {"family": "binomial", "alpha": 0.03, "l1_ratio": 0.5, "gradient_tol": 1e-9}
    right = glum.GeneralizedLinearRegressor(**options).fit(X, Y, sample_weight=weight)
    model = LogisticRegression(C=1 / (0.03 * weight.sum()), l1_ratio=0.5).fit(X, Y, weight)
    assert_allclose(stacked(model.model_), [right.intercept_, *right.coef_], atol=1e-5)
