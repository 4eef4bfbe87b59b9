"""Subsampling in `bayes.numpyro_model`, and the rows in `bayes.to_arviz`."""

import dataclasses
import warnings

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import handlers
from numpyro.infer.util import compute_log_probs
from scipy import sparse, special

import jlogit
from jlogit import bayes, likelihoods

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
X, OFFSET, GROUPS = RNG.normal(size=(60, 2)), RNG.normal(size=60), np.arange(60) % 3
Y, WEIGHT = RNG.random(60) < special.expit(2 * X[:, 0]), np.arange(60) % 4


@pytest.fixture
def arviz():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return pytest.importorskip("arviz")


@pytest.mark.parametrize("x", [X, sparse.csr_array(X)], ids=["dense", "sparse"])
def test_a_subsample_stands_for_all_rows(x):
    def terms(**options):
        sites = {"whitened": X[:3, 0], "group_scale_factor": X[3] ** 2, "group_whitened": X[4:7]}
        model = handlers.substitute(handlers.seed(bayes.hierarchical_model, 0), sites)
        options |= {"num_groups": 3, "slopes": [1], "sample_weight": WEIGHT, "offset": OFFSET}
        log_probs, trace = compute_log_probs(model, (x, Y, GROUPS), options, {}, sum_log_prob=False)
        return log_probs["y"], trace["rows"]["value"]

    whole, _ = jax.jit(terms)()
    part, rows = jax.jit(lambda: terms(subsample_size=12))()
    assert len(set(rows.tolist())) == 12
    assert_allclose(part, 5 * whole[rows], rtol=1e-4)


@pytest.mark.filterwarnings("ignore:The inplace keyword")
def test_loo_of_a_gaussian_matches_refitting_without_each_row(arviz):
    prior = bayes.normal_prior(2)
    data = bayes.to_arviz(bayes.svi(KEY, prior, X, Y), x=X, y=2 * Y - 1)
    left_out = [
        bayes.log_likelihood(bayes.svi(KEY, prior, X, Y, sample_weight=w).posterior, X, Y)[i]
        for i, w in enumerate(1 - np.eye(60))
    ]
    loo = arviz.loo(data)
    elpd = loo.elpd_loo if arviz.__version__.startswith("0.") else loo.elpd
    assert elpd == pytest.approx(np.sum(left_out), abs=0.3)
    assert_array_equal(data.observed_data["y"], Y)
    blind = bayes.to_arviz(bayes.laplace(prior, 0 * X, Y).posterior, x=0 * X, y=Y)
    assert list(arviz.compare({"blind": blind, "full": data}).index) == ["full", "blind"]


def test_draws_with_groups_give_each_rows_log_likelihood(arviz):
    coef, intercept, effects = (RNG.normal(size=(2, 50, *shape)) for shape in [(2,), (), (3, 2)])
    draws = bayes.Draws(jlogit.Logistic(coef, intercept), None, effects, coef**2, slopes=(1,))
    options = {"x": X, "y": Y, "sample_weight": WEIGHT, "offset": OFFSET}
    data = bayes.to_arviz(draws, groups=GROUPS, **options)
    own = effects[:, :, GROUPS]
    scores = coef @ X.T + intercept[..., None] + OFFSET + own[..., 0] + own[..., 1] * X[:, 1]
    expected = WEIGHT * special.log_expit(np.where(Y, scores, -scores))
    assert_allclose(data.log_likelihood["y"], expected[..., WEIGHT > 0], rtol=1e-4, atol=1e-5)
    assert_array_equal(data.log_likelihood["row"], np.flatnonzero(WEIGHT))
    agrees = data.posterior_predictive["y"].values == (scores > 0)[..., WEIGHT > 0]
    assert agrees.mean() == pytest.approx(special.expit(abs(scores)).mean(), abs=0.03)
    for changes, message in [
        ({}, "groups must be given"),
        ({"groups": GROUPS + 1}, r"groups\[2\] is 3"),
        ({"groups": GROUPS, "y": 2 * Y}, "bad label"),
        ({"x": None}, "pass x too"),
        ({"x": X[:, :1]}, "x has 1 features"),
    ]:
        with pytest.raises(ValueError, match=message):
            bayes.to_arviz(draws, **options | changes)


@pytest.mark.parametrize("likelihood", [likelihoods.Categorical(3), likelihoods.Ordinal(3)])
def test_several_classes_average_to_the_predictive_probability(likelihood, arviz):
    belief = bayes.laplace(bayes.normal_prior(2, likelihood=likelihood), X, GROUPS).posterior
    belief = dataclasses.replace(belief, feature_names=("a", "b"))
    data = bayes.to_arviz(belief, x=sparse.csr_array(X), y=GROUPS)
    expected = np.exp(bayes.log_likelihood(belief, X, GROUPS))
    assert_allclose(np.exp(data.log_likelihood["y"]).mean(("chain", "draw")), expected, atol=0.01)
    assert_allclose(
        (data.posterior_predictive["y"].values == GROUPS).mean((0, 1)), expected, atol=0.03
    )
    assert list(data.posterior["feature"]) == ["a", "b"]
