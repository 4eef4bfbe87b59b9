"""The accelerator's forms of variational fits and of `expfam`, against the CPU's oracles."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from jlogit import ConvergenceWarning, bayes, expfam, links, online
from jlogit.expfam import _rows
from tests.bayes.test_separable import best_of_two_rows
from tests.cases import gaussian, newton
from tests.online import test_exactness

KEY, SVI = jax.random.key(0), online.svi(window=32, tol=1e-6)

pytestmark = pytest.mark.usefixtures("accelerator_forms")


@pytest.mark.parametrize("batch_size", [40, pytest.param(7, marks=pytest.mark.slow)])
def test_a_stream_is_near_exact_bayes_and_is_rebuilt_if_sorted(batch_size):
    start = state = SVI.init(KEY, bayes.normal_prior(3))
    after, info = online.run(SVI, start, *gaussian(200), batch_size=batch_size)
    test_exactness.assert_near_exact(SVI.posterior(after), info)

    x, y = gaussian(2000)
    for rows in np.argsort(y, kind="stable").reshape(-1, 200):
        state, _ = online.run(SVI, state, x[rows], y[rows], batch_size=batch_size)
    (coef, intercept), loc = newton(x, y, l2=1.0), np.asarray(SVI.posterior(state).loc)
    errors = special.expit(x @ loc[:3] + loc[3]) - special.expit(x @ coef + intercept)
    assert np.abs(errors).mean() < 0.06


def test_a_posterior_is_found_in_the_plain_steps_or_after_them():
    prior, steps = bayes.normal_prior(1, fit_intercept=False, link=links.probit), []
    fit = jax.jit(lambda x: bayes.svi(KEY, prior, x, np.arange(2)))
    for reach in 1.0, 1e5:
        result = fit(np.array([[-reach], [reach]]))
        mean, sd, elbo = best_of_two_rows("probit", reach)
        assert result.converged
        assert_allclose([*result.posterior.loc, *result.posterior.std.coef], [mean, sd], rtol=0.01)
        assert result.log_evidence == pytest.approx(elbo, abs=2e-3)
        steps.append(result.num_steps)
    assert steps[0] < 12 < steps[1]


def test_groups_of_blocks_count_each_row_once(monkeypatch):
    # Two groups that overlap, each of four blocks, of which the last is padded.
    monkeypatch.setattr(_rows, "_BLOCK_ROWS", (64, 64))
    monkeypatch.setattr(_rows, "_group_rows", lambda *_: 256)
    x, y = gaussian(501)
    x, y = (x + 1000).astype(np.float32), np.sort(y).astype(int)

    @jax.jit
    def log_probs(x, y):
        joint = expfam.fit(expfam.Gaussian("per_class"), x, y, num_classes=2)
        return expfam.log_prob(joint, x, y)

    classes = [x[y == k].astype(float) for k in (0, 1)]
    right = [
        stats.multivariate_normal(own.mean(0), np.cov(own.T, ddof=0)).logpdf(own)
        + np.log(len(own) / len(y))
        for own in classes
    ]
    assert_allclose(log_probs(x, y), np.concatenate(right), atol=1e-3)


def test_em_stops_within_a_round_of_steps():
    rng = np.random.default_rng(0)
    counts, rates, priors = rng.poisson(rng.choice([3, 6], (300, 1))), np.array([4, 5]), [0.5, 0.5]
    start = expfam.mixture([expfam.member(expfam.Poisson(), np.log([rate])) for rate in rates])
    options = {"num_classes": 2, "init": start, "max_steps": 18}
    with pytest.warns(ConvergenceWarning):
        result = expfam.fit_mixture(KEY, expfam.Poisson(), counts, tol=0, **options)
    history = []
    for _ in range(19):
        shares = special.softmax(stats.poisson.logpmf(counts, rates) + np.log(priors), 1)
        rates, priors = (shares * counts).sum(0) / shares.sum(0), shares.mean(0)
        history.append(np.log(stats.poisson.pmf(counts, rates) @ priors).sum())
    assert result.num_steps == 18
    assert_allclose(result.history, history, atol=1e-3)

    early = expfam.fit_mixture(KEY, expfam.Poisson(), counts, tol=1e-2, **options)
    assert early.converged
    assert_allclose(early.history, np.minimum(history, history[early.num_steps]), atol=1e-3)
    assert early.num_steps < 15
