import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, special

from jlogit import Logistic, bayes
from tests.bayes import oracles

KEY = jax.random.key(0)
X = np.array([[0, 5], [1, 4], [-2, 6.0]])


def some_belief(num_classes, covariance):
    prior, rng = bayes.normal_prior(2, num_classes=num_classes, covariance=covariance), np.random
    loc, root = (rng.default_rng(0).normal(size=a.shape) / 5 for a in (prior.loc, prior.root))
    return dataclasses.replace(prior, loc=jnp.array(loc), root=jnp.array(root))


@pytest.mark.parametrize(
    ("num_classes", "form"),
    [(None, "full"), (None, "draws"), (3, "full"), (3, "diagonal"), (3, "draws")],
)
@pytest.mark.usefixtures("either_backend")
def test_summaries_match_monte_carlo(num_classes, form):
    posterior = some_belief(num_classes, "diagonal" if form == "diagonal" else "full")
    probs = special.softmax(oracles.scores_of(oracles.normal_draws(posterior, 10**5)[0], X), 2)
    if form == "draws":
        posterior = bayes.Draws(bayes.sample(KEY, posterior, (2, 10_000)))
    shown = probs[..., 1] if num_classes is None else probs
    assert_allclose(bayes.predict_proba(posterior, X), shown.mean(0), atol=0.005)
    ends = bayes.credible_interval(posterior, X, level=0.8)
    assert_allclose(ends, np.quantile(shown, [0.1, 0.9], 0), atol=0.015)
    split = bayes.uncertainty(posterior, X)
    total, noise = special.entr(probs.mean(0)).sum(1), special.entr(probs).sum(2).mean(0)
    assert_allclose(jax.tree.leaves(split), [total, noise, total - noise], atol=0.006)


@pytest.mark.parametrize("form", ["full", "diagonal", "draws"])
@pytest.mark.usefixtures("either_backend")
def test_sparse_rows_predict_like_dense_ones(form):
    posterior = some_belief(3, "diagonal" if form == "diagonal" else "full")
    if form == "draws":
        posterior = bayes.Draws(bayes.sample(KEY, posterior, (2, 10_000)))
    dense = bayes.predict_proba(posterior, X)
    assert_allclose(bayes.predict_proba(posterior, sparse.csr_array(X)), dense, atol=1e-5)


@pytest.mark.parametrize("covariance", ["full", "diagonal"])
@pytest.mark.usefixtures("either_backend")
def test_intervals_of_many_wide_scores_match_monte_carlo(covariance):
    rng, count = np.random.default_rng(0), 200_000
    prior = bayes.normal_prior(0, scale=8.0, num_classes=10, covariance=covariance)
    mixing = 1 if covariance == "diagonal" else rng.normal(size=(10, 10)) / 4
    belief = dataclasses.replace(prior, root=prior.root + mixing)
    noise = oracles.normal_draws(belief, count)[0]
    # Each row's offset puts the end of some classes' intervals where the softmax is steepest.
    offsets = 6 * rng.normal(size=(8, 10))
    ends = bayes.credible_interval(belief, np.zeros((8, 0)), offset=offsets)
    right = [np.quantile(special.softmax(noise + o, 1), [0.025, 0.975], 0) for o in offsets]
    assert_allclose(ends, np.stack(right, 1), atol=0.04)


def test_softmax_intervals_have_the_slopes_of_their_values():
    belief = some_belief(3, "full")

    def ends(shift):
        return jnp.stack(bayes.credible_interval(belief, X + shift, level=0.8 + shift / 10))

    evaluate = jax.jit(lambda shift: jax.jvp(ends, (shift,), (1.0,)))
    right = (evaluate(0.1)[0] - evaluate(-0.1)[0]) / 0.2
    assert_allclose(evaluate(0.0)[1], right, atol=3e-3)


def grouped():
    """A population score of 1, two known groups, and a slope that varies."""
    models = Logistic(jnp.zeros((1, 1, 1)), jnp.ones((1, 1)), num_classes=None)
    effects, scales = jnp.array([[[[-1.0, 0.0], [0.0, 2.0]]]]), jnp.array([[[2.0, 1.5]]])
    return bayes.Draws(models, None, effects, scales, slopes=(0,))


@pytest.mark.usefixtures("either_backend")
def test_the_ignorance_of_a_narrow_posterior_is_not_rounding():
    belief, x = bayes.Belief(jnp.array([1.0, 0.0]), jnp.diag(jnp.array([1e-3, 0]))), X[:, 1:] / 4
    right = special.expit(x) * special.expit(-x) * (1e-3 * x) ** 2 / 2
    assert_allclose(bayes.uncertainty(belief, x).ignorance, right[:, 0], rtol=0.01)


@pytest.mark.usefixtures("either_backend")
def test_a_class_that_wins_at_no_node_keeps_its_small_probability():
    belief = some_belief(3, "diagonal")
    loc, root = np.zeros((2, 9), np.float32)
    loc[6:], root[6:] = [0, -1e6, -7e4], [0, 0, 1e4]
    probs = bayes.predict_proba(dataclasses.replace(belief, loc=loc, root=root), X)
    assert_allclose(probs, [[1, 0, special.ndtr(-7)]] * 3, rtol=1e-3)


def test_unsigned_groups():
    probs = bayes.predict_proba(grouped(), [[0], [0]], groups=np.array([0, 1], np.uint8))
    assert_allclose(probs, special.expit([0, 1]), rtol=1e-5)


def test_a_new_group_is_integrated_over():
    probs = bayes.predict_proba(grouped(), [[0], [0], [0], [1], [1]], groups=[-1, 2, 0, 1, -1])
    wider = bayes.predict_proba(bayes.Belief(jnp.ones(1), jnp.array([[2.5]])), [])
    assert_allclose(probs, [0.647726, 0.647726, 0.5, special.expit(3), wider], atol=3e-6)
    assert bayes.predict_proba(grouped(), [0]) == pytest.approx(0.647726, abs=3e-6)


def test_draws_are_sampled_and_summarised_like_a_belief():
    belief = some_belief(3, "diagonal")
    draws = bayes.Draws(bayes.sample(KEY, belief, (2, 10_000)))
    models = bayes.sample(KEY, draws, 10_000)
    assert models.coef.shape == (10_000, 2, 3)
    assert_allclose(models.intercept.mean(0), belief.mean.intercept, atol=0.02)
    assert_allclose(draws.mean.coef, belief.mean.coef, atol=0.01)
    assert_allclose(draws.std.coef, belief.std.coef, rtol=0.03)


def test_a_traced_bad_row_spoils_only_itself():
    x, groups = jnp.array([[0], [jnp.nan], [0]]), jnp.array([0, 0, -2])
    probs = jax.jit(bayes.predict_proba)(grouped(), x, groups=groups)
    assert np.isnan(probs).tolist() == [False, True, True]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bayes.predict_proba(grouped(), [[0]], groups=[-2]), r"groups\[0\] is -2"),
        (lambda: bayes.predict_proba(grouped(), [[0]], groups=["a"]), "np.unique"),
        (lambda: bayes.predict_proba(grouped(), X), "x has 2 features but posterior has 1"),
        (lambda: bayes.predict_proba(bayes.normal_prior(2), X, groups=[0] * 3), "has no groups"),
        (lambda: bayes.credible_interval(bayes.normal_prior(2), X, level=95), "level is 95"),
        (
            lambda: bayes.predict_proba(
                bayes.normal_prior(2000), sparse.csr_array((3 * 10**6, 2000))
            ),
            "fewer rows at a time",
        ),
        (
            lambda: bayes.predict_proba(
                bayes.normal_prior(2, num_classes=10**5, covariance="diagonal"), X
            ),
            "100,000 classes is past the limit",
        ),
        (lambda: bayes.sample(jax.random.key(0), bayes.normal_prior(2), -1), "shape is -1"),
    ],
)
@pytest.mark.usefixtures("either_backend")
def test_bad_input_names_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
