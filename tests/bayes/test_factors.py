"""Hierarchical models with several grouping factors."""

import warnings

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from numpyro import infer
from scipy import special

import jlogit
from evaluation import multilevel
from jlogit import bayes
from tests.bayes import oracles
from tests.bayes.test_nuts import assert_matches, half_t
from tests.storage.same import assert_same

KEY = jax.random.key(0)
X, Y = 3 + np.random.default_rng(0).normal(size=(18, 1)), np.arange(18) % 3 < np.arange(18) % 4
PERSON, ITEM = np.arange(18) % 3, np.arange(18) % 2
FACTORS = {"num_groups": [3, 2], "slopes": [[], [0]], "group_scale": [1.0, [0.7, 0.5]]}


@pytest.fixture(scope="module")
def result():
    return bayes.hierarchical(KEY, X, Y, [PERSON, ITEM], **FACTORS)


def test_crossed_factors_match_importance_sampling(result):
    count, rng, posterior = 400_000, np.random.default_rng(0), result.posterior
    shared, spread = rng.normal(0, 5, (count, 1, 2)), half_t(rng, count, 3) * [1, 0.7, 0.5]
    # The last person and the last item have no rows, and so stand for new ones.
    people = spread[:, :1] * rng.normal(size=(count, 4))
    lines = shared + spread[:, None, 1:] * rng.normal(size=(count, 3, 2))

    def scores(x, person, item):
        return people[:, person] + lines[:, item, 0] + lines[:, item, 1] * (x[:, 0] - X.mean())

    fit = special.log_expit((2 * Y - 1) * scores(X, PERSON, ITEM)).sum(1)
    assert_matches(posterior.models.coef, shared[..., 1], fit)
    assert_matches(np.log(np.concatenate(posterior.group_scale, -1)), np.log(spread), fit)
    assert_matches(np.arcsinh(posterior.group_effects[0][..., 0]), np.arcsinh(people[:, :3]), fit)
    x, groups = np.full((4, 1), 4.5), np.array([[0, 1], [0, -1], [-1, 1], [-1, -1]])
    right, _ = oracles.moments(special.expit(scores(x, *groups.T)), fit)
    probs = bayes.predict_proba(posterior, x, groups=groups)
    assert_allclose(probs, right, atol=0.02)
    assert_allclose(bayes.predict_proba(posterior, x, groups=list(groups.T)), probs)
    assert_allclose(bayes.predict_proba(posterior, x), probs[3], atol=1e-6)


def drawn_scores(posterior):
    people, items = (np.asarray(effects) for effects in posterior.group_effects)
    slopes = np.asarray(posterior.models.coef) + items[:, :, ITEM, 1]
    own = people[:, :, PERSON, 0] + items[:, :, ITEM, 0] + slopes * X[:, 0]
    return np.asarray(posterior.models.intercept)[..., None] + own


def test_the_public_model_scores_the_latent_sites(result):
    @jax.jit
    def pointwise(sites):
        model = bayes.hierarchical_model
        return infer.log_likelihood(model, sites, X, Y, [PERSON, ITEM], **FACTORS)["y"]

    right = special.log_expit((2 * Y - 1) * drawn_scores(result.posterior)).reshape(-1, len(Y))
    assert_allclose(pointwise(result.latent_sites), right, atol=1e-4, rtol=1e-3)


def test_arviz_receives_each_factor(result):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        pytest.importorskip("arviz")
    converted = bayes.to_arviz(result, x=X, y=Y, groups=[PERSON, ITEM], feature_names=["dose"])
    spread = converted.posterior["group_scale_1"].sel(effect_1="dose")
    assert_allclose(spread, result.posterior.group_scale[1][..., 1])
    right = special.log_expit((2 * Y - 1) * drawn_scores(result.posterior))
    assert_allclose(converted.log_likelihood["y"], right, atol=1e-4, rtol=1e-3)


def test_the_factors_survive_a_file(result, tmp_path):
    jlogit.save(tmp_path / "result", result)
    loaded = jlogit.load(tmp_path / "result")
    assert_same(loaded, result)
    assert jax.tree.structure(loaded) == jax.tree.structure(result)


@pytest.mark.parametrize(
    ("groups", "options", "message"),
    [
        ([PERSON], {}, "each of the 2 factors"),
        (PERSON, {}, r"expected \(18, 2\)"),
        ([PERSON, ITEM], {"num_groups": 3, "slopes": (), "group_scale": 1}, "for each factor"),
        ([ITEM, PERSON], {}, r"groups\[2\] is 2 in factor 1; groups are the integers 0 to 1"),
        ([PERSON, ITEM.astype(str)], {}, r"groups\[1\] holds text"),
        ([PERSON, ITEM], {"slopes": [[0]]}, "an entry for each"),
        ([PERSON, ITEM], {"group_scale": [1, 1, 1]}, "an entry for each"),
        ([PERSON, ITEM], {"num_groups": [3, 10**9]}, "past the limit"),
    ],
)
def test_bad_factors_name_the_cause(groups, options, message):
    with pytest.raises(ValueError, match=message):
        bayes.hierarchical(KEY, X, Y, groups, **FACTORS | options)


def test_a_prediction_needs_every_factor(result):
    with pytest.raises(ValueError, match="for each factor"):
        bayes.predict_proba(result.posterior, X[:4], groups=PERSON[:4])
    with pytest.raises(ValueError, match="is -2 in factor 1"):
        bayes.predict_proba(result.posterior, X[:4], groups=[PERSON[:4], ITEM[:4] - 2])


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize("nested", [True, False])
def test_two_factors_sample_easily_and_agree_with_laplace(nested):
    x, y, terms, _ = multilevel.simulated(1500, 60, 12, nested=nested)
    groups = [labels for labels, _ in terms]
    result = bayes.hierarchical(KEY, x, y, groups, num_groups=[60, 12])
    fit = jlogit.fit_multilevel(x, y, list(map(jlogit.GroupTerm, groups)))
    assert result.converged
    assert result.num_steps.mean() < 40
    assert_allclose(result.posterior.mean.coef, fit.estimate[1:], atol=0.02)
    assert_allclose(result.posterior.std.coef, fit.summary().std_err.coef, rtol=0.1)
    for effects, term in zip(result.posterior.group_effects, fit.model.terms, strict=True):
        assert np.abs((effects.mean((0, 1)) - term.estimate) / term.std_err).max() < 0.6
