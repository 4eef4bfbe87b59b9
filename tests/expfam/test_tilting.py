"""`from_logistic` against quadrature and direct sums."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from numpyro import distributions
from scipy import special, stats

from jlogit import Logistic, expfam, links

KEY = jax.random.key(0)
MODEL = Logistic(np.array([[0.5, -1.0, 0.2]]), np.array([0.3, 0.0, 1.0]))


def assert_is_the_tilt(joint, x, base, step=1.0):
    """`base` is the base's density at the points `x`, each of which stands for `step`."""
    density = base[:, None] * np.exp(x @ MODEL.coef + MODEL.intercept)
    density /= density.sum() * step
    priors = density.sum(0) * step
    means = density.T @ x * step / priors[:, None]

    @jax.jit
    def evaluate(joint):
        densities = expfam.log_prob(joint, x, np.full(len(x), 1)), expfam.log_prob(joint, x)
        return densities, joint.means, expfam.to_logistic(joint), expfam.sample(KEY, joint, 20_000)

    (of_class, marginal), found, model, (rows, labels) = jax.device_get(evaluate(joint))
    assert_allclose(np.exp(of_class), density[:, 1], rtol=1e-4, atol=1e-9)
    assert_allclose(np.exp(marginal), density.sum(1), rtol=1e-4, atol=1e-9)
    assert_allclose(found, means, atol=1e-4)
    assert_allclose(model.coef, MODEL.coef)
    assert_allclose(model.intercept, MODEL.intercept, atol=1e-5)
    assert_allclose(np.bincount(labels) / 20_000, priors, atol=0.015)
    assert_allclose([rows[labels == k].mean(0) for k in range(3)], means, atol=0.1)


def test_tilting_a_gaussian_mixture():
    weights, means, scales = np.array([0.3, 0.7]), np.array([-1.0, 2.0]), np.array([0.5, 1.2])
    base = distributions.MixtureSameFamily(
        distributions.Categorical(weights), distributions.Normal(means, scales)
    )
    grid = np.linspace(-12, 12, 481)[:, None]
    density = stats.norm(means, scales).pdf(grid) @ weights
    assert_is_the_tilt(expfam.from_logistic(MODEL, base), grid, density, 0.05)


def test_tilting_a_weighted_sample():
    points, weights = np.array([[-1.0], [0.5], [2.0], [3.0]]), np.array([2.0, 1, 0, 3])
    joint = expfam.from_logistic(MODEL, expfam.weighted_sample(points, weights))
    assert_is_the_tilt(joint, points, weights)
    # Off the sample the density is zero, but the conditional is still the model.
    right = special.softmax(9 * MODEL.coef[0] + MODEL.intercept)
    assert_allclose(expfam.predict_proba(joint, [9.0]), right, atol=1e-6)


def test_a_model_on_raw_columns_tilts_a_fitted_quadratic_base():
    x = np.random.default_rng(0).normal(100, 1, (40, 2))
    base = expfam.fit(expfam.Gaussian("per_class"), x, np.arange(40) % 2).member(0)
    model = Logistic(np.array([1.0, -0.5]), np.array(-50.0))
    joint = expfam.from_logistic(model, base)
    covariance = np.cov(x[::2].T, bias=True)
    assert_allclose(expfam.predict_proba(joint, x), special.expit(x @ model.coef - 50), atol=1e-4)
    tilted = joint.member(1).to_numpyro()
    assert_allclose(tilted.mean, x[::2].mean(0) + covariance @ model.coef, atol=1e-4)
    assert_allclose(tilted.covariance_matrix, covariance, atol=1e-5)


def test_a_tilt_outside_the_domain_names_its_class():
    base = expfam.member(expfam.Exponential(), [-0.4])
    with pytest.raises(ValueError, match="class 0 lies outside the natural domain"):
        expfam.from_logistic(MODEL, base)
    assert np.isnan(jax.jit(lambda model: expfam.from_logistic(model, base).priors)(MODEL)).all()
    with pytest.raises(ValueError, match="class 1 lies outside"):
        expfam.from_logistic(Logistic(jnp.array([0, 0.6]), 0.0), distributions.Normal(0, 1))
    with pytest.raises(ValueError, match=r"probit model.*logit link"):
        expfam.from_logistic(Logistic(np.zeros(1), 0.0, link=links.probit), base)
