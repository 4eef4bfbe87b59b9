"""`Labels`, `Paths` and `as_distribution`, alone and inside NumPyro's own methods."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import distributions as dist
from numpyro import handlers, infer
from numpyro.infer.util import log_density
from scipy import special, stats

from jlogit import bayes, crf, likelihoods, links
from jlogit import numpyro as jn

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
SCORES, TABLE = RNG.normal(size=(2, 5)), RNG.normal(size=(2, 5, 3))
CUTS, Y = np.array([[[-1.0, 0.5]], [[0.0, 2.0]]]), np.array([0, 1, 1, 0, 1])
BELOW = special.expit(CUTS - SCORES[..., None])
CASES = {
    "logit": (SCORES, {}, special.expit(SCORES[..., None] * [-1, 1])),
    "probit": (SCORES, {"link": links.probit}, special.ndtr(SCORES[..., None] * [-1, 1])),
    "softmax": (TABLE, {"num_classes": 3}, special.softmax(TABLE, -1)),
    "ordinal": (
        SCORES,
        {"likelihood": likelihoods.Ordinal(3), "thresholds": CUTS},
        np.diff(BELOW, prepend=0, append=1),
    ),
}


@pytest.mark.parametrize(("scores", "options", "probs"), CASES.values(), ids=CASES)
def test_labels_have_the_likelihoods_probabilities(scores, options, probs):
    labels = jn.Labels(scores, **options)
    assert (labels.batch_shape, labels.event_shape) == ((2, 5), ())
    every = jax.jit(lambda d: d.log_prob(d.enumerate_support(expand=False)))(labels)
    assert_allclose(np.exp(every), np.moveaxis(probs, -1, 0), rtol=1e-4)
    draws = np.asarray(jax.jit(lambda d: d.sample(KEY, (4000,)))(labels))
    assert_allclose((draws[..., None] == np.arange(probs.shape[-1])).mean(0), probs, atol=0.03)


def test_labels_of_a_users_likelihood():
    poisson = likelihoods.from_log_prob(lambda score, y: y * score - jnp.exp(score))
    assert_allclose(jn.Labels(SCORES, poisson).log_prob(Y), Y * SCORES - np.exp(SCORES), rtol=1e-5)


def test_labels_under_a_subsampled_plate_a_mask_and_weights():
    y, weight, picks = np.array([0, 1, 7, 9, 1]), np.array([1, 2, 1, 0, 3]), jnp.array([1, 2, 3])

    def model():
        with numpyro.plate("rows", 5, 3) as rows, handlers.mask(mask=rows != 2):
            labels = jn.Labels(jnp.array(SCORES[0])[rows], sample_weight=jnp.array(weight)[rows])
            numpyro.sample("y", labels, obs=jnp.array(y)[rows])

    found = jax.jit(lambda: log_density(model, (), {}, {"rows": picks})[0])()
    assert found == pytest.approx(5 / 3 * 2 * special.log_expit(SCORES[0, 1]), rel=1e-5)


@pytest.mark.parametrize("negative", [0, -1])
def test_a_mask_keeps_either_coding_of_binary_labels(negative):
    labels, y = jn.Labels(SCORES[0, :3]).mask(np.array([1, 1, 0])), np.array([negative, 1, 7])
    expected = special.log_expit(SCORES[0, :3] * [-1, 1, 1]) * [1, 1, 0]
    assert_allclose(jax.jit(labels.log_prob)(y), expected, rtol=1e-5)


def test_paths_match_enumeration_and_skip_what_is_masked():
    emissions, pairs = TABLE[:, :3, :2], SCORES[:, :2]
    paths = jn.Paths(crf.Chain(emissions, pairs, mask=np.array([[1, 1, 1], [1, 1, 0]])))
    assert (paths.batch_shape, paths.event_shape) == ((2,), (3,))
    every = np.array(list(itertools.product(range(2), repeat=3)))
    scores = emissions[0, np.arange(3), every].sum(1) + pairs[every[:, :-1], every[:, 1:]].sum(1)
    assert_allclose(paths.log_prob(every[:, None])[:, 0], special.log_softmax(scores), rtol=1e-4)

    def model(tags=None):
        first = handlers.mask(mask=np.array([True, False]))
        with numpyro.plate("sentences", 2), numpyro.plate("copies", 3), first:
            numpyro.sample("tags", paths, obs=tags)

    draws = np.asarray(infer.Predictive(model, num_samples=1500)(KEY)["tags"])
    assert draws.shape == (1500, 3, 2, 3)
    assert paths.support(draws).all()
    assert not paths.support(np.array([0, 2, 0])).any()
    counts = np.bincount((draws[:, :, 0] @ [4, 2, 1]).ravel(), minlength=8)
    assert_allclose(counts / 4500, special.softmax(scores), atol=0.025)
    total = log_density(model, (np.array([every[5], [9, 9, 9]]),), {}, {})[0]
    assert total == pytest.approx(3 * special.log_softmax(scores)[5], rel=1e-4)


def test_nuts_on_paths_and_a_belief_matches_quadrature():
    x, tags = RNG.normal(size=(6, 3)), RNG.integers(0, 2, (6, 3))
    prior = bayes.Belief(np.array([0.5]), np.array([[2.0]]))

    def model():
        stay = numpyro.sample("stay", jn.as_distribution(prior))[0]
        with numpyro.plate("sentences", 6):
            chain = crf.Chain(np.stack([0 * x, x], -1), stay * jnp.eye(2))
            numpyro.sample("tags", jn.Paths(chain), obs=tags)

    def score(path, stay):
        return (x * path).sum(-1) + stay * (np.diff(path) == 0).sum(-1)

    grid = np.linspace(-8, 8, 400)[:, None]
    others = [score(np.array(path), grid) for path in itertools.product(range(2), repeat=3)]
    log_posterior = (score(tags, grid) - special.logsumexp(others, 0)).sum(1)
    mass = special.softmax(log_posterior + stats.norm.logpdf(grid[:, 0], 0.5, 2))
    mean, sd = mass @ grid, np.sqrt(np.cov(grid.T, aweights=mass, ddof=0))
    sampler = infer.MCMC(infer.NUTS(model), num_warmup=200, num_samples=1500, progress_bar=False)
    sampler.run(KEY)
    draws = np.asarray(sampler.get_samples()["stay"])
    assert abs(draws.mean() - mean) < 0.15 * sd
    assert draws.std() == pytest.approx(sd, rel=0.12)


DIAGONAL = bayes.Belief(SCORES[0, :3], np.array([0.5, 2, 1]), is_diagonal=True)
BELIEFS = {
    "full": bayes.Belief(SCORES[0, :3], TABLE[0, :3]),
    "diagonal": DIAGONAL,
    "centred": dataclasses.replace(DIAGONAL, origin=np.array([3.0, -1])),
}


@pytest.mark.parametrize("belief", BELIEFS.values(), ids=BELIEFS)
def test_a_belief_is_its_multivariate_normal(belief):
    weights, covariance = jn.as_distribution(belief), np.asarray(belief.covariance, float)
    assert (weights.batch_shape, weights.event_shape) == ((), (3,))
    draws = np.asarray(jax.jit(lambda d: d.sample(KEY, (2, 5000)))(weights))
    expected = stats.multivariate_normal(belief.loc, covariance).logpdf(draws)
    assert_allclose(jax.jit(lambda d: d.log_prob(draws))(weights), expected, atol=1e-3)
    sds = np.sqrt(np.diag(covariance))
    assert (np.abs(np.cov(draws.reshape(-1, 3).T) - covariance) < 0.05 * np.outer(sds, sds)).all()
    assert_array_equal(weights.to_model(draws[0]).intercept, draws[0, :, 2])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jn.Labels(TABLE, num_classes=4), r"scores has shape .*\(\.\.\., 4\)"),
        (lambda: jn.Labels(TABLE[0]).log_prob(Y), "pass num_classes"),
        (lambda: jn.Labels(SCORES).log_prob(2 * Y), r"y\[1\] is 2"),
        (lambda: jn.Labels(SCORES, likelihoods.Ordinal(3)), "thresholds must be given"),
        (lambda: jn.Labels(SCORES, likelihoods.Ordinal(3), thresholds=[1, 0]), "must increase"),
        (lambda: jn.Labels(SCORES, sample_weight=-Y), "must not be negative"),
        (lambda: jn.Labels(SCORES, sample_weight=[1, 1]), "do not broadcast"),
        (lambda: jn.Paths(TABLE), r"crf\.Chain"),
        (lambda: jn.as_distribution(dist.Normal()), r"not a bayes\.Belief"),
        (lambda: jn.as_distribution(bayes.Belief(np.ones(2), np.diag([1.0, 0]))), "weight 1"),
    ],
)
def test_bad_input_names_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
