"""Posteriors where the rows are separable and the prior lets their scores be huge."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from sklearn.datasets import load_wine

from jlogit import ConvergenceWarning, bayes, datasets, links

KEY = jax.random.key(0)
# The scores are dense where a link bends, and reach as far as any normal here.
SCORES = np.sinh(np.linspace(-14, 14, 20_001))
LOG_CDFS = {
    "logit": special.log_expit,
    "probit": special.log_ndtr,
    "cauchit": lambda s: np.log(np.arctan2(1, -s) / np.pi),
    "cloglog": lambda s: np.where(s < -30, s, np.log(-np.expm1(-np.exp(s.clip(-30, 30))))),
}


def best_of_two_rows(name, reach):
    """The best mean, sd and ELBO of a standard normal weight, given rows -reach and reach."""
    log_cdf = LOG_CDFS[name](SCORES)

    def loss(logs):
        mean, sd = np.exp(logs)
        fit = np.trapezoid(stats.norm.pdf(SCORES, reach * mean, reach * sd) * log_cdf, SCORES)
        exponent = min((reach * sd) ** 2 / 2 - reach * mean, 50)
        fit += -np.exp(exponent) if name == "cloglog" else fit
        return (mean**2 + sd**2 - 1) / 2 - np.log(sd) - fit

    options = {"xatol": 1e-5, "fatol": 1e-7, "maxfev": 2000}
    found = optimize.minimize(loss, [0, -np.log(reach) / 2], method="Nelder-Mead", options=options)
    assert found.success
    return *np.exp(found.x), -found.fun


@pytest.mark.parametrize(
    ("name", "covariance", "reach"),
    [
        ("cloglog", "diagonal", 1e3),
        pytest.param("cloglog", "full", 1e3, marks=pytest.mark.slow),
        pytest.param("probit", "full", 1e5, marks=pytest.mark.slow),
        pytest.param("cauchit", "full", 1e5, marks=pytest.mark.slow),
        pytest.param("logit", "diagonal", 1e5, marks=pytest.mark.slow),
    ],
)
def test_two_far_rows_match_a_direct_search(name, covariance, reach):
    link = getattr(links, name)
    prior = bayes.normal_prior(1, fit_intercept=False, link=link, covariance=covariance)
    # The last row has no weight, and its cloglog loss overflows.
    x, y = [[-reach], [reach], [reach]], [0, 1, 0]
    result = jax.jit(bayes.svi)(KEY, prior, np.array(x), np.array(y), sample_weight=np.r_[1, 1, 0])
    mean, sd, elbo = best_of_two_rows(name, reach)
    assert result.converged
    assert_allclose([result.posterior.loc[0], result.posterior.std.coef[0]], [mean, sd], rtol=0.01)
    assert result.log_evidence == pytest.approx(elbo, abs=2e-3)


@pytest.mark.optimised
def test_newton_finishes_what_natural_steps_cannot():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 5))
    y, prior = x @ rng.normal(size=5) > 0, bayes.normal_prior(5, scale=7e4, link=links.cloglog)
    result = jax.jit(bayes.svi)(KEY, prior, x, y, max_steps=260)
    assert result.converged
    assert result.num_steps > 150


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1.0, 10.0])
def test_raw_cloglog_negatives_reach_the_dual_optimum(scale):
    x = np.asarray(datasets.breast_cancer().x[:16], np.float64)
    prior = bayes.normal_prior(30, scale=scale, link=links.cloglog)
    result = bayes.svi(KEY, prior, x, np.zeros(16))
    rows = scale * np.column_stack([x, np.ones(16)])

    def dual(roots):
        """A bound on the ELBO from above for any rates, and tight at the best."""
        rates = (roots / 100) ** 2
        logs = np.log(rates)
        precision, mean = np.eye(31) + (rows.T * rates) @ rows, -rates @ rows
        variances = (rows.T * np.linalg.solve(precision, rows.T)).sum(0)
        value = rates @ (logs - 1) + (mean @ mean - np.linalg.slogdet(precision)[1]) / 2
        return value, 2 * rates / roots * (logs - rows @ mean - variances / 2)

    found = optimize.minimize(dual, np.full(16, 0.3), jac=True)
    assert result.log_evidence == pytest.approx(found.fun, abs=2e-3)
    assert_allclose(result.posterior.loc / scale, -((found.x / 100) ** 2) @ rows, atol=0.02)


@pytest.mark.slow
def test_raw_softmax_rows_match_float64():
    x, y = (part[::6] for part in load_wine(return_X_y=True))

    def fit():
        prior = bayes.normal_prior(13, scale=100.0, num_classes=3)
        return jax.device_get(bayes.svi(KEY, prior, x, y))

    result = fit()
    with jax.enable_x64():
        right = fit()
    sd = np.linalg.norm(right.posterior.root, axis=1)
    assert result.log_evidence == pytest.approx(right.log_evidence, abs=0.01)
    assert np.abs((result.posterior.loc - right.posterior.loc) / sd).max() < 0.02


@pytest.mark.slow
@pytest.mark.optimised
def test_no_chain_starts_behind_the_wall():
    x, y = np.array([[-300.0, 2], [300, 1], [100, -50], [5e4, 3]]), [0, 1, 1, 0]
    prior = bayes.normal_prior(2, scale=100.0, link=links.cloglog)
    with pytest.warns(ConvergenceWarning, match="diverged"):
        result = bayes.nuts(KEY, prior, x, y, sample_weight=[1, 1, 1, 0])
    draws = np.random.default_rng(0).normal(0, 100, (100_000, 3))
    kept = draws[((draws[:, :2] @ x[:3].T + draws[:, 2:] > 0) == y[:3]).all(1), :2]
    assert_allclose(result.posterior.mean.coef, kept.mean(0), atol=0.2 * kept.std(0).min())
    assert_allclose(result.posterior.std.coef, kept.std(0), rtol=0.15)
