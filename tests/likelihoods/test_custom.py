"""`from_log_prob` in every engine, against statsmodels and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from jax.scipy.special import gammaln
from numpy.testing import assert_allclose
from scipy import integrate, stats

import jlogit
from jlogit import bayes, online
from jlogit.likelihoods import from_log_prob

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
X = RNG.normal(size=(120, 2))
EXPOSURE = np.log(RNG.uniform(1, 50, 120))
COUNTS = RNG.poisson(np.exp(X @ [0.5, -0.3] + 1 + EXPOSURE))
POISSON = from_log_prob(lambda s, y: y * s - jnp.exp(s) - gammaln(y + 1), name="Poisson")
NORMAL = from_log_prob(lambda s, y: jax.scipy.stats.norm.logpdf(y, s, 0.5))


def flat(model):
    return np.r_[model.intercept, model.coef]


def test_a_poisson_fit_and_its_summary_match_statsmodels():
    fit = jlogit.fit(X, COUNTS, likelihood=POISSON, offset=EXPOSURE)
    got = jlogit.summary(fit, X, COUNTS, offset=EXPOSURE)
    right = sm.GLM(COUNTS, sm.add_constant(X), sm.families.Poisson(), offset=EXPOSURE).fit()
    assert_allclose([flat(got.estimate), flat(got.std_err)], [right.params, right.bse], 1e-4)
    assert got.aic == pytest.approx(right.aic, abs=1e-3)
    assert "Poisson likelihood" in repr(got) and got.marginal_effects is None
    rows = jlogit.log_likelihood(fit.model, X, COUNTS, offset=EXPOSURE)
    assert_allclose(rows, stats.poisson.logpmf(COUNTS, right.mu), atol=2e-3)


def test_a_group_without_counts_is_separated_and_a_bad_count_is_named():
    x, options = (
        np.column_stack([X[:, 0], X[:, 1] > 1]),
        {"likelihood": POISSON, "offset": EXPOSURE},
    )
    with pytest.warns(jlogit.ConvergenceWarning, match="separated along column 1"):
        jlogit.fit(x, COUNTS * (1 - x[:, 1]), **options)
    with pytest.raises(ValueError, match=r"bad label: y\[0\] is -1"):
        jlogit.fit(x, np.r_[-1, COUNTS[1:]], **options)


def test_padding_is_ignored_though_zero_is_not_a_label():
    gamma = from_log_prob(lambda s, y: 2 * (jnp.log(y) - s) - y * jnp.exp(-s))
    y, weight = np.r_[np.nan, COUNTS[1:] + 1.0], np.r_[0, np.ones(119)]
    fit = jlogit.fit(X, y, likelihood=gamma, sample_weight=weight)
    right = sm.GLM(y[1:] / 2, sm.add_constant(X[1:]), sm.families.Gamma(sm.families.links.Log()))
    assert_allclose(flat(fit.model), right.fit().params, atol=1e-4)


def test_normal_labels_give_the_conjugate_posterior_in_every_engine():
    y, z = X @ [2.0, -1.0] + 30 + RNG.normal(size=120) / 2, np.column_stack([X, np.ones(120)])
    covariance = np.linalg.inv(4 * z.T @ z + np.eye(3) / 400)
    mean = covariance @ (4 * z.T @ y)
    evidence = stats.multivariate_normal(cov=400 * z @ z.T + np.eye(120) / 4).logpdf(y)
    prior = bayes.normal_prior(2, scale=20.0, likelihood=NORMAL)
    found = [
        (r.posterior, r.log_evidence)
        for r in (bayes.laplace(prior, X, y), bayes.svi(KEY, prior, X, y))
    ]
    learner = online.adf()
    state, info = online.run(learner, learner.init(KEY, prior), X, y)
    for belief, log_evidence in [*found, (learner.posterior(state), -info.log_loss.sum())]:
        assert_allclose(belief.loc, mean, atol=1e-3)
        assert_allclose(belief.covariance, covariance, atol=2e-5)
        assert log_evidence == pytest.approx(evidence, abs=0.02)


def test_the_predictive_probability_of_a_count_matches_quadrature():
    belief = bayes.Belief(jnp.array([1.0]), jnp.array([[3.0]]), likelihood=POISSON)
    counts, scores = np.array([0, 3, 500]), np.linspace(-25, 12, 100_001)
    density = stats.poisson.pmf(counts[:, None], np.exp(scores)) * stats.norm.pdf(scores, 1, 3)
    got = bayes.log_likelihood(belief, np.zeros((3, 0)), counts)
    assert_allclose(got, np.log(integrate.trapezoid(density, scores)), atol=2e-3)


def test_calls_that_need_classes_refuse_by_name():
    model = jlogit.Logistic(np.ones(2), 0.0, likelihood=POISSON)
    prior = bayes.normal_prior(2, likelihood=POISSON)
    calls = {
        "predict_proba": lambda: jlogit.predict_proba(model, X),
        "predict": lambda: jlogit.predict(model, X),
        "bayes.uncertainty": lambda: bayes.uncertainty(prior, X),
        "online.smc": lambda: online.smc(capacity=8).init(KEY, prior),
        "mixture": lambda: online.adaptive().init(KEY, prior),
    }
    for name, call in calls.items():
        with pytest.raises(ValueError, match=rf"{name}.* from_log_prob\(Poisson\)"):
            call()
    with pytest.raises(ValueError, match="must give one float"):
        from_log_prob(lambda s, y: jnp.stack([s, y]))


@pytest.mark.parametrize("is_normalised", [True, False])
def test_large_counts_converge_though_their_terms_cancel(is_normalised):
    likelihood = POISSON if is_normalised else from_log_prob(lambda s, y: y * s - jnp.exp(s))
    y = RNG.poisson(np.exp(X @ [0.5, -0.3] + 12))
    got = jlogit.summary(jlogit.fit(X, y, likelihood=likelihood), X, y)
    right = sm.GLM(y, sm.add_constant(X), sm.families.Poisson()).fit()
    assert_allclose([flat(got.estimate), flat(got.std_err)], [right.params, right.bse], 1e-4)
    if not is_normalised:
        path = jlogit.fit_path(X, y, likelihood=likelihood, l1="auto", num_penalties=5)
        assert path.converged.all() and not path.model.coef[0].any()
        assert_allclose(path.model.coef[-1], right.params[1:], atol=2e-3)


def test_the_filter_learns_all_that_counts_of_millions_teach():
    y, learner = RNG.poisson(np.exp(X @ [0.5, -0.3] + 16)), online.adf()
    start = learner.init(KEY, bayes.normal_prior(2, scale=10.0, likelihood=POISSON))
    belief = learner.posterior(online.run(learner, start, X, y)[0])
    right = sm.GLM(y, sm.add_constant(X), sm.families.Poisson()).fit()
    assert_allclose(flat(belief.std), right.bse, rtol=0.05)
    assert_allclose((flat(belief.mean) - right.params) / right.bse, 0, atol=0.5)
