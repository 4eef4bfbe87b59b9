"""Ordinal posteriors and learners, against a grid over the three weights of a small model."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special
from statsmodels.tools.numdiff import approx_hess

from jlogit import bayes, online
from jlogit.likelihoods import Ordinal

KEY, RNG, THREE = jax.random.key(0), np.random.default_rng(0), Ordinal(3)
X = RNG.normal(size=(96, 1)) + 0.5
Y = np.digitize(X[:, 0] + RNG.logistic(size=96), [-0.3, 1.2])
SCALES = np.array([2.0, 2.0, 1.0])


def prior(covariance="full"):
    return bayes.normal_prior(1, scale=2.0, likelihood=THREE, covariance=covariance)


def probabilities(weights, x):
    """For weights ``(..., 3)``, the coefficient, first threshold and log gap: (..., rows, 3)."""
    coef, first, log_gap = np.moveaxis(weights[..., None, None], -3, 0)
    below = special.expit(first + np.exp(log_gap) * [0, 1] - coef * x)
    return np.diff(below, axis=-1, prepend=0, append=1)


def log_joint(weights, x=X, y=Y, weight=1):
    probs = probabilities(weights, x)[..., range(len(y)), y]
    log_prior = -((weights / SCALES) ** 2).sum(-1) / 2 - np.log(SCALES * (2 * np.pi) ** 0.5).sum()
    return (weight * np.log(probs.clip(1e-300))).sum(-1) + log_prior


def grid(centre, sds, count=25):
    axis = np.linspace(-5, 5, count)
    points = np.stack(np.meshgrid(axis, axis, axis), -1).reshape(-1, 3)
    return centre + sds * points, np.prod(sds * (axis[1] - axis[0]))


def moments(points, log_masses):
    masses = special.softmax(log_masses)
    return masses @ points, np.cov(points.T, aweights=masses, ddof=0)


MODE = optimize.minimize(lambda w: -log_joint(w), np.zeros(3), tol=1e-9).x
HESSIAN = -approx_hess(MODE, log_joint)
POINTS, CELL = grid(MODE, np.sqrt(np.diag(np.linalg.inv(HESSIAN))))
MEAN, COVARIANCE = moments(POINTS, log_joint(POINTS))
SDS, EVIDENCE = np.sqrt(np.diag(COVARIANCE)), special.logsumexp(log_joint(POINTS)) + np.log(CELL)


def assert_near_exact(belief, error):
    assert_allclose((belief.loc - MEAN) / SDS, 0, atol=error)
    assert_allclose((belief.covariance - COVARIANCE) / np.outer(SDS, SDS), 0, atol=error)


def test_laplace_is_the_mode_and_its_hessian():
    full, diagonal = (bayes.laplace(prior(form), X, Y).posterior for form in ("full", "diagonal"))
    assert_allclose([full.loc, diagonal.loc], [MODE, MODE], atol=2e-4)
    assert_allclose(full.covariance, np.linalg.inv(HESSIAN), atol=2e-5)
    assert_allclose(diagonal.root, np.diag(HESSIAN) ** -0.5, rtol=1e-3)


def test_svi_is_near_the_exact_posterior_and_bounds_the_evidence():
    full, diagonal = (bayes.svi(KEY, prior(form), X, Y) for form in ("full", "diagonal"))
    assert_near_exact(full.posterior, 0.05)
    assert EVIDENCE - 0.02 < full.log_evidence < EVIDENCE
    assert_allclose((diagonal.posterior.loc - MEAN) / SDS, 0, atol=0.05)
    assert_allclose(diagonal.posterior.root, np.diag(np.linalg.inv(COVARIANCE)) ** -0.5, rtol=0.03)


def test_nuts_draws_the_exact_posterior():
    chains = bayes.nuts(KEY, prior(), X, Y, num_warmup=200, num_samples=500)
    first, last = np.moveaxis(chains.posterior.models.thresholds, -1, 0)
    draws = np.stack([chains.posterior.models.coef[..., 0], first, np.log(last - first)], -1)
    assert_allclose((draws.mean((0, 1)) - MEAN) / SDS, 0, atol=0.1)
    assert_allclose(draws.std((0, 1)), SDS, rtol=0.1)
    right = probabilities(draws, X[:5]).mean((0, 1))
    assert_allclose(bayes.predict_proba(chains.posterior, X[:5]), right, atol=1e-5)


def test_predictions_and_moments_of_a_wide_belief_match_its_draws():
    root = np.array([[1.5, 0, 0], [0.5, 1, 0], [0.3, -0.4, 0.6]], np.float32)
    belief = bayes.Belief(np.float32([1, -0.5, 0.2]), root, likelihood=THREE)
    weights = belief.loc + RNG.normal(size=(400_000, 3)) @ root.T
    x = np.array([[0.0], [1.0], [-8.0]])
    probs = probabilities(weights, x)
    assert_allclose(bayes.predict_proba(belief, x), probs.mean(0), atol=2e-3)
    assert_allclose(
        bayes.log_likelihood(belief, x, [0, 1, 2]), np.log(np.diag(probs.mean(0))), 0.01
    )
    ends = np.quantile(probs, [0.1, 0.9], axis=0)
    assert_allclose(bayes.credible_interval(belief, x, level=0.8), ends, atol=0.015)
    noise = special.entr(probs).sum(-1).mean(0)
    assert_allclose(bayes.uncertainty(belief, x).noise, noise, atol=3e-3)
    thresholds = weights[:, 1:2] + np.exp(weights[:, 2:]) * [0, 1]
    assert_allclose(belief.mean.thresholds, thresholds.mean(0), atol=0.01)
    assert_allclose(belief.std.thresholds, thresholds.std(0), rtol=0.02)


@pytest.mark.parametrize("form", ["full", "diagonal"])
def test_the_filter_matches_the_moments_after_one_row_and_learns_the_stream(form):
    learner = online.adf()
    start, weight = learner.init(KEY, prior(form)), np.eye(96)[0]
    points = grid(np.zeros(3), SCALES, 41)[0]
    for label in range(3):
        state, info = online.run(learner, start, X, np.full(96, label), sample_weight=weight)
        log_masses = log_joint(points, X[:1], [label])
        mean, covariance = moments(points, log_masses)
        evidence = special.logsumexp(log_masses) - special.logsumexp(log_joint(points, X[:0], []))
        belief = learner.posterior(state)
        assert_allclose(belief.loc, mean, atol=2e-3)
        assert_allclose(np.diag(belief.covariance), np.diag(covariance), rtol=5e-3)
        assert info.log_loss[0] == pytest.approx(-evidence, abs=1e-3)
    if form == "full":
        state, info = online.run(learner, start, X, Y, sample_weight=np.ones(96))
        assert_near_exact(learner.posterior(state), 0.3)
        assert info.log_loss.sum() == pytest.approx(-EVIDENCE, abs=1)
        # Heavy rows are learned as their repeats are.
        heavy = online.run(learner, state, X, Y, sample_weight=np.full(96, 30.0))[0]
        right = optimize.minimize(lambda w: -log_joint(w, weight=31), MODE).x
        assert_allclose((learner.posterior(heavy).loc - right) / SDS, 0, atol=0.5)


def test_online_svi_is_near_the_exact_posterior_after_rows_leave_its_window():
    learner = online.svi(window=32)
    state, _ = online.run(learner, learner.init(KEY, prior()), X, Y, batch_size=16)
    assert_near_exact(learner.posterior(state), 0.2)


def test_learners_without_a_rule_for_thresholds_say_so():
    with pytest.raises(ValueError, match=r"gradient_descent.* takes .* not Ordinal"):
        online.gradient_descent().init(KEY, prior())
    with pytest.raises(ValueError, match=r"bandit.* not Ordinal"):
        online.thompson(KEY, prior(), X)
