"""Mixtures, the guard and the loss bounds."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special

from evaluation import stream_data
from jlogit import bayes, datasets, online, scores
from tests.cases import gaussian, newton

KEY = jax.random.key(0)
X, Y = gaussian(200)
LINE = bayes.normal_prior(1, fit_intercept=False)


def losses(learner, prior, x, y):
    return np.asarray(online.run(learner, learner.init(KEY, prior), x, y)[1].log_loss, float)


@pytest.mark.optimised
@pytest.mark.parametrize("name", stream_data.ADVERSARIES)
def test_the_guard_keeps_theorem_5_at_every_prefix(name):
    guarded = online.guarded(online.adf())
    y = stream_data.ADVERSARIES[name](guarded, 100_000)
    ours, plain = (losses(each, LINE, np.ones((len(y), 1)), y) for each in (guarded, online.adf()))
    bound = stream_data.theorem_5(y)
    assert (ours.cumsum() <= bound).all()
    assert (ours.cumsum() <= plain.cumsum() + 1.78).all()
    if name == "constant":
        assert bound[-1] == pytest.approx(59.0, abs=0.05)
        assert plain.sum() > 4 * bound[-1]


def test_a_row_outside_the_radius_is_reported():
    learner = online.guarded(online.gradient_descent(), radius=2)
    with pytest.warns(online.StreamWarning, match="row 1 lies outside"):
        _, info = learner.update(
            learner.init(KEY, bayes.normal_prior(1)), [[3**0.5], [1.8], [0]], [1, 0, 1]
        )
    assert_array_equal(info.outside_radius, [False, True, False])


def test_a_mixture_is_bayes_rule_over_its_members():
    members, prior = [online.adf(), online.gradient_descent()], bayes.normal_prior(3)
    totals = np.array([losses(member, prior, X, Y).cumsum() for member in members])
    ours = losses(online.mixture(members, weights=[1, 3]), prior, X, Y).cumsum()
    assert_allclose(ours, -special.logsumexp(-totals.T, 1, [0.25, 0.75]), atol=1e-3)


def test_a_mixtures_posterior_has_its_moments():
    learner = online.adaptive(scales=[1, 3], drifts=[0])
    belief = learner.posterior(learner.init(KEY, bayes.normal_prior(3)))
    assert_allclose(belief.covariance, 5 * np.eye(4), atol=1e-5)


def test_a_mixtures_posterior_follows_gradient_descent_where_that_makes_the_predictions():
    members, prior = [online.adf(), online.gradient_descent()], bayes.normal_prior(3, scale=0.01)
    learner = online.mixture(members)
    state, _ = online.run(learner, learner.init(KEY, prior), X, Y)
    assert state.log_weights[0] < -10
    belief, filtered = learner.posterior(state), members[0].posterior(state.members[0])
    assert_allclose(special.expit(scores(belief.mean, X)), learner.predict_proba(state, X), 1e-3)
    gap = np.asarray(belief.loc - filtered.loc)
    assert_allclose(belief.covariance, filtered.covariance + np.outer(gap, gap), atol=1e-4)
    assert (abs(belief.mean.coef - newton(X, Y)[0]) < belief.std.coef).all()


@pytest.mark.slow
@pytest.mark.optimised
def test_adaptive_follows_elec2():
    assert losses(online.adaptive(), bayes.normal_prior(8), *stream_data.elec2()).sum() < 9000


@pytest.mark.parametrize("scale", [0.5, 2.0])
def test_each_bound_is_its_formula_and_above_exact_bayes(scale):
    x, y, prefixes = np.tanh(X[:, :1]), Y.astype(float), [0, 1, 30, 200]
    y[5] = np.nan
    prior = bayes.normal_prior(1, scale=scale, fit_intercept=False)
    with pytest.warns(online.StreamWarning, match="1 of 200 rows, first row 5"):
        result = jax.device_get(online.bounds(prior, x, y, prefixes=prefixes))
    for i, count in enumerate(prefixes):
        margins = (x[:, 0] * (2 * y - 1))[:count]
        margins = scale * margins[~np.isnan(margins)]

        def least(factor, margins=margins):
            return optimize.minimize_scalar(
                lambda w: factor * np.logaddexp(0, -w * margins).sum() + w**2 / 2
            ).fun

        grid, square = np.linspace(-9, 9, 2001), (margins**2).max(initial=0)
        log_likelihood = special.log_expit(grid[:, None] * margins).sum(1)
        exact = -special.logsumexp(special.log_softmax(-(grid**2) / 2) + log_likelihood)
        right = {
            "banerjee": least(np.exp(square / 2)),
            "kakade_ng": least(1) + np.log1p(margins @ margins / 4) / 2,
            "paper_banerjee": least(2) if square <= np.log(4) else np.inf,
            "paper_kakade_ng": least(1) + np.log1p(len(margins) * square) / 2,
        }
        for name, value in right.items():
            assert getattr(result, name)[i] == pytest.approx(value, rel=1e-5, abs=1e-5)
        assert -1e-4 < result.variational[i] - exact < 0.02
        assert result.best[i] == pytest.approx(
            min(result.variational[i], *right.values()), abs=1e-4
        )


def test_regret_is_against_the_best_fixed_model():
    def fixed(count):
        coef, intercept = newton(X[:count], Y[:count])
        scores = X[:count] @ coef + intercept
        return np.logaddexp(0, scores) - Y[:count] * scores

    prior, ours = bayes.normal_prior(3), np.linspace(0.7, 0.4, 200)
    assert_allclose(online.regret(prior, X, Y, ours), np.cumsum(ours - fixed(200)), atol=2e-3)
    far = X * [3600, 1, 1] + [1.7e9, 0, 0]
    assert online.regret(prior, far, Y, ours)[-1] == pytest.approx(sum(ours - fixed(200)), abs=0.2)
    # The first two rows are separable, so a fixed model loses nothing on them.
    right = [ours[:2].sum(), ours[:100].sum() - fixed(100).sum()]
    assert_allclose(online.regret(prior, X, Y, ours, prefixes=[2, 100]), right, atol=2e-3)
    with pytest.warns(online.StreamWarning, match=f"{Y.sum()} had a bad label"):
        online.regret(prior, X, Y + 1, ours)
    with pytest.raises(ValueError, match="row counts from 0 to 200"):
        online.regret(prior, X, Y, ours, prefixes=[201])


def test_thompson_tries_an_arm_as_often_as_it_is_the_best():
    belief = bayes.Belief(jnp.array([1.0, 0.0]), jnp.eye(2), fit_intercept=False)
    arms = online.thompson(KEY, belief, np.tile(np.eye(2), (10_000, 1, 1)))
    assert np.mean(arms == 0) == pytest.approx(special.ndtr(0.5**0.5), abs=0.015)
    with pytest.raises(ValueError, match="is nan"):
        online.thompson(KEY, belief, np.full((10_000, 2, 2), np.nan))


def test_thompson_sees_past_a_large_column_that_the_arms_share():
    x = np.tile([[1.7e9, 0], [1.7e9, 1]], (10_000, 1, 1))
    belief = bayes.normal_prior(2, fit_intercept=False)
    assert np.mean(online.thompson(KEY, belief, x)) == pytest.approx(0.5, abs=0.015)
    broken = bayes.Belief(belief.loc * np.nan, belief.root, fit_intercept=False)
    with pytest.raises(ValueError, match=r"belief.loc\[0\] is nan"):
        online.thompson(KEY, broken, x)


def test_a_policy_must_return_an_index():
    learner, x = online.adf(), np.stack([X, -X], 1)
    state = learner.init(KEY, bayes.normal_prior(3))
    with pytest.raises(ValueError, match="one arm's integer index"):
        online.run_bandit(KEY, learner, state, x, x[..., 0] > 0, policy=lambda k, b, r: r[:, 0])


@pytest.mark.filterwarnings("ignore:skipped 1 of 200")
def test_a_bandit_learns_only_the_chosen_rows():
    x, learner = np.stack([X, -X], 1), online.adf()
    x[3, 1, 0] = np.nan
    rewards, prior = np.column_stack([Y, ~Y]), bayes.normal_prior(3)
    with pytest.warns(online.StreamWarning, match="1 of 200 rows, first row 3. 1 had a NaN"):
        _, arms, info = online.run_bandit(KEY, learner, learner.init(KEY, prior), x, rewards)
    assert np.flatnonzero(arms < 0).tolist() == np.flatnonzero(info.skipped).tolist() == [3]
    chosen = np.arange(200), np.asarray(arms)
    assert_allclose(info.log_loss, losses(learner, prior, x[chosen], rewards[chosen]), atol=1e-4)
    assert rewards[chosen][100:].mean() > 0.65


@pytest.mark.slow
@pytest.mark.optimised
def test_thompson_beats_epsilon_greedy_on_digits():
    digits, learner = datasets.digits(), online.adf()
    components = np.linalg.svd(digits.x - digits.x.mean(0), full_matrices=False)[0][:, :11]
    x = np.einsum("ab,rf->rabf", np.eye(10), components / components.std(0)).reshape(-1, 10, 110)
    rewards = digits.y[:, None] == np.arange(10)

    @jax.jit
    def total(key, epsilon, x):
        def policy(key, belief, rows):
            coin, die = jax.random.split(key)
            best, any_arm = scores(belief.mean, rows).argmax(), jax.random.randint(die, (), 0, 10)
            greedy = jnp.where(jax.random.uniform(coin) < epsilon, any_arm, best)
            return jnp.where(jnp.isnan(epsilon), online.thompson(key, belief, rows), greedy)

        start = learner.init(key, bayes.normal_prior(110))
        _, arms, _ = online.run_bandit(key, learner, start, x, rewards, policy=policy)
        return (arms == digits.y).sum()

    thompson, *others = means = [
        np.mean([total(jax.random.key(seed), epsilon, x) for seed in range(10)])
        for epsilon in (np.nan, 0.01, 0.05, 0.1)
    ]
    assert thompson > max(others), means
