"""NumPy and JAX give the same posteriors, in the precision that they need, from few programs."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, special

import jlogit
from jlogit import bayes, likelihoods, links, online
from jlogit.sklearn import BayesianLogisticRegression
from jlogit.storage._migrations import migrated

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
X = RNG.normal(size=(60, 2))
CLASSES = np.digitize(X[:, 0] + RNG.logistic(size=60), [-1, 1])
IS_TOP = CLASSES == 2
POISSON = likelihoods.from_log_prob(lambda score, y: y * score - jnp.exp(score))


def assert_same(first, second, **tolerance):
    assert jax.tree.structure(first) == jax.tree.structure(second)
    for a, b in zip(*map(jax.tree.leaves, (first, second)), strict=True):
        assert isinstance(a, jax.Array)
        assert_allclose(a, b, strict=True, **tolerance)


def test_a_first_script_compiles_nothing(compilations):
    kinds = [
        likelihoods.Bernoulli(links.probit),
        likelihoods.Categorical(3),
        likelihoods.Ordinal(3),
    ]
    with compilations() as events:
        for make in bayes.laplace_prior, bayes.student_t_prior, bayes.horseshoe_prior:
            assert isinstance(make(7, scale=np.ones(7)).base.root, jax.Array)
        for likelihood in kinds:
            for covariance in "full", "diagonal":
                prior = bayes.normal_prior(2, likelihood=likelihood, covariance=covariance)
                y = CLASSES % likelihood.num_outcomes
                result = bayes.laplace(prior, sparse.csr_array(X), y)
                assert result.converged
                belief = result.posterior
                bayes.normal_prior(2, likelihood=likelihood, mean=belief.mean)
                found = [belief.std, belief.covariance, bayes.log_likelihood(belief, X[:3], y[:3])]
                for call in bayes.predict_proba, bayes.credible_interval, bayes.uncertainty:
                    found += [call(belief, x) for x in (X[0], X[:0], sparse.csr_array(X[:2]))]
                assert all(leaf.dtype == np.float32 for leaf in jax.tree.leaves(found))
                assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(found))
        BayesianLogisticRegression(method="laplace").fit(X, IS_TOP).predict_proba(X)
    assert not events


@pytest.mark.parametrize(
    ("likelihood", "covariance", "calls"),
    [
        (likelihoods.Bernoulli(links.cloglog), "diagonal", ["uncertainty", "credible_interval"]),
        (likelihoods.Ordinal(3, links.probit), "full", ["uncertainty", "credible_interval"]),
        (likelihoods.Ordinal(3), "diagonal", []),
        (POISSON, "full", []),
    ],
)
def test_both_back_ends_agree(likelihood, covariance, calls):
    prior = bayes.normal_prior(2, likelihood=likelihood, covariance=covariance)
    y, weight = CLASSES % (likelihood.num_outcomes or 3), np.arange(60) % 3
    x = np.where(weight[:, None] > 0, X, np.nan)

    def both(call, *args, **options):
        return [call(*args, **options, backend=backend) for backend in ("numpy", "jax")]

    fits = both(bayes.laplace, prior, x, y, sample_weight=weight, offset=X[:, 1])
    assert_same(*(dataclasses.replace(fit, num_steps=None) for fit in fits), atol=1e-3)
    # Some of these rows are far enough out to need the rule for wide scores.
    belief, rows = fits[0].posterior, X[:6] * np.arange(1, 13, 2)[:, None]
    assert_same(*both(bayes.log_likelihood, belief, rows, y[:6], offset=0.5), rtol=1e-3, atol=1e-5)
    for call in calls:
        assert_same(*both(getattr(bayes, call), belief, rows), atol=1e-4)


@pytest.mark.parametrize("backend", ["numpy", "jax"])
def test_either_back_end_says_why_it_failed(backend):
    prior = bayes.normal_prior(2)
    with pytest.warns(jlogit.ConvergenceWarning, match="in 1 steps; raise max_steps"):
        assert not bayes.laplace(prior, X, IS_TOP, max_steps=1, backend=backend).converged
    for bad in np.nan, 1e39:
        x = np.where(np.arange(60)[:, None] == 58, bad, X)
        with pytest.raises(ValueError, match=r"x\[58, 0\] is .* finite in float32"):
            bayes.laplace(prior, x, IS_TOP, backend=backend)
        with pytest.raises(ValueError, match=r"x\[9, 4, 0\] is .* finite in float32"):
            bayes.predict_proba(prior, x.reshape(10, 6, 2), backend=backend)


def test_numpy_refuses_what_it_cannot_do():
    prior = bayes.normal_prior(2)
    with pytest.raises(ValueError, match="cannot read traced"):
        jax.jit(lambda x: bayes.laplace(prior, x, IS_TOP, backend="numpy"))(X)
    with pytest.raises(ValueError, match="for Draws, leave backend out"):
        bayes.predict_proba(bayes.Draws(bayes.sample(KEY, prior, (1, 4))), X, backend="numpy")


def test_nearby_numbers_of_rows_share_their_programs(compilations):
    prior, signs = bayes.normal_prior(2), 2 * IS_TOP - 1
    models = bayes.sample(KEY, prior, (1, 4))
    draws = bayes.Draws(models, None, jnp.ones((1, 4, 2, 1)), jnp.ones((1, 4, 1)))

    def calls(count):
        x, y = X[:count], signs[:count]
        on_device = jax.device_put(x.astype(np.float32))
        return (
            bayes.svi(KEY, prior, x, y).posterior,
            bayes.laplace(prior, on_device, y).posterior,
            bayes.log_likelihood(prior, on_device, y),
            bayes.predict_proba(prior, sparse.csr_array(x), backend="jax"),
            bayes.predict_proba(draws, x, groups=y),
        )

    calls(60)
    with compilations() as events:
        _, posterior, log_probs, probs, _ = calls(41)
    assert not events
    assert_same(posterior, bayes.laplace(prior, X[:41], IS_TOP[:41]).posterior, atol=1e-4)
    assert_same(probs, bayes.predict_proba(prior, X[:41]), atol=1e-6)
    assert_allclose(log_probs, np.full(41, np.log(0.5)), rtol=1e-5)


@pytest.fixture(scope="module", params=["full", "diagonal"])
def on_timestamps(request):
    z = np.random.default_rng(0).normal(size=(1000, 1))
    x, y = 1.7e9 + 300 * z, np.random.default_rng(1).random(1000) < special.expit(z[:, 0])
    model = BayesianLogisticRegression(method="laplace", covariance=request.param).fit(x, y)
    return model, x, y


@pytest.mark.usefixtures("either_backend")
def test_a_float64_posterior_gives_its_estimators_probabilities(on_timestamps):
    model, x, _ = on_timestamps
    belief, right = pickle.loads(pickle.dumps(model.posterior_)), model.predict_proba(x)[:, 1]
    for rows in x, sparse.csr_array(x):
        probs = bayes.predict_proba(belief, rows)
        assert probs.dtype == np.float32
        assert_allclose(probs, right, atol=1e-6)
    assert_allclose(belief.mean.intercept, model.intercept_[0], rtol=1e-12)


def test_a_float64_posterior_stays_so_as_a_prior_and_in_draws(on_timestamps):
    model, x, y = on_timestamps
    # Twice the rows leave the probabilities nearly as they are, and halve the variance.
    twice = bayes.laplace(model.posterior_, x, y).posterior
    assert_allclose(bayes.predict_proba(twice, x), model.predict_proba(x)[:, 1], atol=2e-3)
    assert_allclose(twice.std.coef, model.coef_std_[0] / 2**0.5, rtol=1e-3)
    models = bayes.sample(KEY, model.posterior_, 2000)
    probs = special.expit(x[:9] @ models.coef.T + models.intercept).mean(1)
    assert_allclose(probs, model.predict_proba(x[:9])[:, 1], atol=2e-3)


def test_what_would_round_a_float64_posterior_raises(on_timestamps):
    belief, x = on_timestamps[0].posterior_, on_timestamps[1][:4]
    for call in (
        lambda: jax.jit(bayes.predict_proba)(belief, x),
        lambda: jax.vmap(lambda row: bayes.predict_proba(belief, row))(x),
        lambda: online.adf().init(KEY, belief),
    ):
        with pytest.raises(ValueError, match=r"Centre the columns.*jax_enable_x64"):
            call()
    stored = {name: getattr(belief, name) for name in ("loc", "root", "is_diagonal", "origin")}
    assert migrated("bayes.Belief", 1, stored)["needs_float64"]


def test_an_ordinary_float64_posterior_can_be_traced():
    model = BayesianLogisticRegression(method="laplace").fit(X + 50, IS_TOP)
    right = model.predict_proba(X + 50)[:, 1]
    assert_allclose(jax.jit(bayes.predict_proba)(model.posterior_, X + 50), right, atol=1e-4)
    closed = jax.jit(lambda: bayes.predict_proba(model.posterior_, X + 50, backend="jax"))
    assert_allclose(closed(), right, atol=1e-4)
