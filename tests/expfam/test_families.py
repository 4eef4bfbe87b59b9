"""One contract for every family, checked against SciPy's densities."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import jlogit
from jlogit import expfam
from jlogit.expfam import kernels

ROOT = np.array([[1.0, 0], [0.6, 0.8]])
PRECISION = np.array([[2.0, -0.6], [-0.6, 1]])
COVARIANCE = np.linalg.inv(PRECISION)
PROBS = np.array([0.2, 0.3, 0.5])


class Rayleigh(expfam.Family):
    def statistic(self, x):
        return x**2

    def log_partition(self, natural):
        return -jnp.log(-2 * natural).sum()

    def log_base(self, x):
        return jnp.log(x).sum(-1)

    def in_support(self, x):
        return x > 0

    def to_natural(self, mean):
        return -1 / mean

    def sample(self, key, natural):
        return jnp.sqrt(jax.random.exponential(key, natural.shape) / -natural)


# A family, natural parameters, and SciPy's log-density for them.
CASES = {
    "shared": (
        expfam.Gaussian(root=ROOT),
        [1, -0.5],
        stats.multivariate_normal(ROOT @ ROOT.T @ [1, -0.5], ROOT @ ROOT.T).logpdf,
    ),
    "per_class": (
        expfam.Gaussian("per_class"),
        [1, 0.5, -1, 0.6, -0.5],
        stats.multivariate_normal(COVARIANCE @ [1, 0.5], COVARIANCE).logpdf,
    ),
    "discrete": (
        expfam.Product(
            [
                expfam.Bernoulli(),
                expfam.Poisson(),
                expfam.Categorical([3, 2]),
                expfam.Multinomial(4),
            ],
            [1, 0, [2, 3], [4, 5, 6]],
        ),
        [0.5, 1, *np.log(PROBS), 0, 0, *np.log(PROBS) + 1],
        lambda x: (
            stats.bernoulli(special.expit(0.5)).logpmf(x[:, 1])
            + stats.poisson(np.e).logpmf(x[:, 0])
            + np.log(PROBS[x[:, 2]] / 2)
            + stats.multinomial(4, PROBS).logpmf(x[:, 4:])
        ),
    ),
    "continuous": (
        expfam.Product(
            [expfam.Gaussian("diagonal"), expfam.Exponential(), expfam.Gamma(), Rayleigh()],
            range(4),
        ),
        [4, -2, -2, -3, 1.5, -2],
        lambda x: (
            stats.norm(1, 0.5).logpdf(x[:, 0])
            + stats.expon(0, 0.5).logpdf(x[:, 1])
            + stats.gamma(2.5, 0, 1 / 3).logpdf(x[:, 2])
            + stats.rayleigh(0, 0.5).logpdf(x[:, 3])
        ),
    ),
}
ROWS = 20_000


@pytest.fixture(scope="module", params=CASES)
def case(request):
    family, natural, density = CASES[request.param]
    member = expfam.member(family, np.float32(natural))
    return member, np.asarray(expfam.sample(jax.random.key(0), member, ROWS)), density


def test_the_density_is_scipys_and_follows_from_the_interface(case):
    member, x, density = case

    @jax.jit
    def routes(member, x):
        family, natural = member.family, member.natural
        defined = (family.statistic(x) * natural).sum(1) - family.log_partition(natural)
        return expfam.log_prob(member, x), defined + family.log_base(x)

    for route in routes(member, x[:50].astype(np.float32)):
        assert_allclose(route, density(x[:50]), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("x64", [False, True])
def test_poisson_draws_keep_their_spread_at_large_rates(x64):
    rates = [3e4, 4e4, 1e8]
    with jax.enable_x64(x64):
        member = expfam.member(expfam.Poisson(), np.log(rates))
        draws = np.asarray(expfam.sample(jax.random.key(0), member, (20_000,)))
        means = np.asarray(member.mean_statistic, float)
    for column, rate in zip(draws.T, means, strict=True):
        assert stats.ks_1samp(column, stats.poisson(rate).cdf).statistic < 0.015


@pytest.mark.parametrize("total", [40_000, 10**8 + 1, 2 * 10**9])
def test_multinomial_draws_keep_their_sum_and_spread_at_large_totals(total):
    probs = np.array([0.3, 30 / total, 1e-3, 0.699 - 30 / total])
    member = expfam.member(expfam.Multinomial(total), np.log(probs))
    draws = np.asarray(expfam.sample(jax.random.key(0), member, (40_000,)), np.int64)
    assert (draws.sum(1) == total).all()
    for column, p in zip(draws.T, probs, strict=True):
        grid = np.quantile(column, np.linspace(0, 1, 50))
        assert_allclose(
            (column[:, None] <= grid).mean(0), stats.binom.cdf(grid, total, p), atol=0.01
        )
        assert_allclose(column.std(), np.sqrt(total * p * (1 - p)), rtol=0.015)


def test_draws_beyond_int32_are_refused_or_marked_and_64_bits_draw_them():
    key, rates = jax.random.key(0), np.array([2e9, 3e9])
    member = expfam.member(expfam.Poisson(), np.log(rates))
    mixed = expfam.Product([expfam.Gaussian(), expfam.Poisson()], [0, 1])
    for call in (
        lambda: expfam.sample(key, member, 2000),
        lambda: expfam.sample(key, expfam.member(mixed, np.log(rates))),
        lambda: expfam.sample_sequences(key, expfam.HMM([1], [[1]], expfam.mixture([member])), 2),
    ):
        with pytest.raises(ValueError, match=r"column 1: a Poisson rate .* jax_enable_x64"):
            call()
    with pytest.raises(ValueError, match="a Poisson rate above"):
        member.family.sample(key, member.natural)
    with pytest.raises(ValueError, match="frequencies overflow"):
        kernels.random_fourier(key, kernels.FourierTransform(member), np.zeros((1, 2)), 2)
    draws = jax.jit(expfam.sample, static_argnums=2)(key, member, 2000)
    assert (draws[:, 1] == -1).all()
    assert_allclose(draws[:, 0], 2e9, rtol=2e-4)
    with jax.enable_x64():
        draws = np.asarray(expfam.sample(key, member, 2000))
    for column, rate in zip(draws.T, np.asarray(member.mean, float), strict=True):
        assert stats.ks_1samp(column, stats.poisson(rate).cdf).statistic < 0.04
    with pytest.raises(ValueError, match="total of 10,000,000,000"):
        expfam.sample(key, expfam.member(expfam.Multinomial(10**10), np.zeros(2)))


def test_draws_match_the_mean_the_transform_and_the_divergence(case):
    member, x, _ = case

    @jax.jit
    def exact(member, x):
        family, natural = member.family, member.natural
        step = 0.1 * jnp.cos(jnp.arange(len(natural)))
        other = expfam.member(family, natural + step)
        means = family.to_mean(natural), member.mean_statistic
        again = family.to_mean(family.to_natural(means[0]))
        transform = jnp.exp(
            family.log_partition(natural + 3j * step) - family.log_partition(natural)
        )
        gaps = expfam.log_prob(member, x) - expfam.log_prob(other, x)
        return family.statistic(x), step, (*means, again), transform, gaps, expfam.kl(member, other)

    statistic, step, means, transform, gaps, kl = jax.device_get(exact(member, np.float32(x)))
    for mean in means:
        assert_allclose(mean, means[0], rtol=1e-4)
        assert (abs(statistic.mean(0) - mean) < 4.5 * statistic.std(0) / ROWS**0.5).all()
    assert abs(np.exp(3j * statistic @ step).mean() - transform) < 4 / ROWS**0.5
    assert abs(gaps.mean() - kl) < 4 * gaps.std() / ROWS**0.5


def test_a_fit_matches_moments_and_converts_both_ways(case):
    member, x, _ = case
    rng = np.random.default_rng(0)
    y = (x[:, 0] + 2 * rng.normal(size=ROWS) > 1) * rng.integers(1, 3, ROWS)
    family = member.family
    if isinstance(family, expfam.Gaussian):
        family = dataclasses.replace(family, root=None)
    joint = expfam.fit(family, x, y, num_classes=3, priors=PROBS)
    features = np.asarray(expfam.features(joint, x), np.float64)
    model, probs = expfam.to_logistic(joint), expfam.predict_proba(joint, x[:50])
    scores = features[:50] @ np.asarray(model.coef) + np.asarray(model.intercept)
    assert_allclose(special.softmax(scores, 1), probs, atol=1e-5)

    @jax.jit
    def back(joint, model):
        tilted = expfam.from_logistic(model, joint.member(1))
        return joint.member(2).mean_statistic, expfam.to_logistic(tilted), tilted.priors

    # With class 1 for reference, its tilts are the other classes.
    model = jlogit.Logistic(
        *(np.asarray(v) - np.asarray(v)[..., 1:2] for v in jax.tree.leaves(model))
    )
    mean, again, priors = back(joint, model)
    assert_allclose(mean, features[y == 2].mean(0), rtol=1e-4, atol=1e-5)
    assert_allclose(priors, PROBS, atol=1e-5)
    assert_allclose(again.coef, model.coef)
    assert_allclose(again.intercept, model.intercept, atol=1e-5)


def test_the_quadratic_log_partition_stays_on_its_branch():
    # Five columns turn the determinant's phase past pi.
    family, first, second = expfam.Gaussian("per_class"), *np.triu_indices(5)
    natural = np.r_[np.zeros(5), (first == second) * (-0.5 + 4j)]
    assert_allclose(jax.jit(family.log_partition)(natural), -2.5 * np.log(1 - 8j), rtol=1e-5)


def test_natural_parameters_outside_the_domain_are_refused():
    for family, natural in [(expfam.Exponential(), [1.0]), (expfam.Gamma(), [-1.0, -1.5])]:
        with pytest.raises(ValueError, match="outside the natural domain"):
            expfam.member(family, natural)
    with pytest.raises(ValueError, match="has 3 entries"):
        expfam.member(expfam.Gaussian("per_class"), [0.0, 0, -1])
