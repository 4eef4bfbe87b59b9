import inspect
import warnings
from functools import partial

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers, infer
from scipy import signal, special, stats

from evaluation import data, multilevel, references
from jlogit import ConvergenceWarning, bayes, datasets
from jlogit.bayes._centring import Centring
from jlogit.bayes._diagnostics import diagnose
from tests.bayes import oracles
from tests.cases import DX, DY, gaussian

KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def result():
    return bayes.nuts(KEY, bayes.normal_prior(3), *gaussian(100))


@pytest.fixture(scope="module")
def arviz():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return pytest.importorskip("arviz")


def test_draws_match_exact_bayes(result):
    _, mean, sd = references.exact_bayes(*gaussian(100))
    assert result.converged
    assert np.all(np.abs(result.posterior.mean.coef - mean[:3]) < 4 * sd[:3] / result.ess.coef**0.5)
    assert_allclose(result.posterior.std.coef, sd[:3], rtol=0.06)


def test_another_call_does_not_compile_and_divergences_warn(result, compilations):
    x, y = gaussian(100)
    prior, key = bayes.normal_prior(3, scale=2.0), jax.random.key(1)
    assert result.converged
    with compilations() as events:
        bayes.nuts(key, prior, x, ~y, target_accept=0.9)
    assert not events
    with pytest.warns(ConvergenceWarning, match="diverged.*R-hat.*effective sample size"):
        assert not bayes.nuts(key, prior, x, y, target_accept=0.01).converged


def test_arviz_receives_the_draws_and_agrees(result, arviz):
    converted = bayes.to_arviz(result, feature_names=["a", "b", "c"])
    assert_allclose(
        converted.posterior["coef"].sel(feature="b"), result.posterior.models.coef[..., 1]
    )
    assert not converted.sample_stats["diverging"].any()
    assert_allclose(arviz.rhat(converted)["coef"], result.r_hat.coef, atol=1e-4)
    assert_allclose(arviz.ess(converted)["coef"], result.ess.coef, rtol=0.005)


def test_effective_sizes_match_arviz_on_sticky_and_alternating_chains(arviz):
    noise = np.random.default_rng(0).normal(size=(40, 4, 1000))
    memories = np.linspace(-0.5, 0.8, len(noise))
    draws = [signal.lfilter([1], [1, -a], e) for a, e in zip(memories, noise, strict=True)]
    _, ess = jax.jit(diagnose)(np.stack(draws, -1))
    assert_allclose(ess, [arviz.ess(chains) for chains in draws], rtol=1e-3)


def test_diagnostics_see_slow_and_disagreeing_chains():
    draws = np.random.default_rng(0).normal(size=(4, 2000, 5))
    draws[..., 0] = signal.lfilter([1], [1, -0.8], draws[..., 0])
    draws[0, :, 1] += 1
    draws[0, :, 2] *= 3
    draws[..., 3], draws[0, 0, 4] = 0, np.nan
    r_hat, ess = jax.jit(diagnose)(draws)
    assert ess[0] == pytest.approx(8000 * 0.2 / 1.8, rel=0.2)
    assert (r_hat > 1.05).tolist() == [False, True, True, False, False]
    assert np.isnan(r_hat).tolist() == [False] * 4 + [True]


def assert_matches(draws, values, log_weights, rtol=0.15):
    mean, sd = oracles.moments(values, log_weights)
    assert np.abs((draws.mean((0, 1)) - mean) / sd).max() < 0.15
    assert_allclose(draws.std((0, 1)), sd, rtol=rtol)


def half_t(rng, *shape):
    return np.abs(rng.standard_t(3, shape))


YEARS = 2005 + np.random.default_rng(0).normal(size=(12, 1))
IS_YES, GROUPS, COUNTS = np.arange(12) % 5 < 2, np.arange(12) % 2, np.arange(12) % 3
VARYING = {"num_groups": 2, "slopes": [0]}
AVERAGE_YEAR = np.average(YEARS[:, 0], weights=COUNTS)


@pytest.fixture(scope="module")
def by_year():
    """The default hierarchy of a column far from zero. Rows of weight zero hold NaN."""
    x = np.where(COUNTS[:, None] > 0, YEARS, np.nan)
    return bayes.hierarchical(KEY, x, IS_YES, GROUPS, sample_weight=COUNTS, **VARYING)


def test_the_default_hierarchy_is_that_of_centred_columns(by_year):
    count, rng, posterior = 400_000, np.random.default_rng(0), by_year.posterior
    shared, spread = rng.normal(0, 5, (count, 1, 2)), half_t(rng, count, 1, 2)
    # A third group has no rows, and so stands for a new one.
    lines = shared + spread * rng.normal(size=(count, 3, 2))
    scores = lines[:, GROUPS, 0] + lines[:, GROUPS, 1] * (YEARS[:, 0] - AVERAGE_YEAR)
    fit = special.log_expit((2 * IS_YES - 1) * scores) @ COUNTS
    assert_matches(posterior.models.coef, shared[..., 1], fit)
    at_average = posterior.models.intercept + posterior.models.coef[..., 0] * AVERAGE_YEAR
    assert_matches(at_average, shared[:, 0, 0], fit)
    assert_matches(np.log(posterior.group_scale), np.log(spread[:, 0]), fit)
    right, _ = oracles.moments(special.expit(lines @ [1, 2006 - AVERAGE_YEAR]), fit)
    probs = bayes.predict_proba(posterior, [[2006.0]] * 3, groups=[0, 1, -1])
    assert_allclose(probs, right, atol=0.02)


def named(draws):
    sites = {"coef": draws.models.coef, "intercept": draws.models.intercept}
    return sites if draws.group_effects is None else sites | {"group_effects": draws.group_effects}


def assert_numpyro_predicts_from(result, model, *args, right, **options):
    """From the latent sites and from the weights, labels are drawn as often as `right` says."""
    # NumPyro 0.22 renamed this option.
    is_new = "condition_deterministic" in inspect.signature(infer.Predictive).parameters
    condition = {"condition_deterministic": True} if is_new else {"exclude_deterministic": False}
    by_sites = infer.Predictive(model, result.latent_sites)
    by_weights = infer.Predictive(model, named(result.posterior), batch_ndims=2, **condition)
    for predictive in by_sites, by_weights:
        drawn = jax.device_get(predictive(KEY, *args, **options))
        for name, values in named(result.posterior).items():
            assert_allclose(drawn[name].reshape(values.shape), values, rtol=1e-3, atol=1e-3)
        labels = drawn["y"].reshape(-1, len(right))
        shares = labels if right.ndim == 1 else np.eye(right.shape[1])[labels]
        assert_allclose(shares.mean(0), right, atol=0.03)


def test_numpyro_predicts_other_rows_from_a_hierarchys_draws(by_year):
    x, groups = np.array([[2006.0], [2006], [2007]]), np.array([0, 1, 1])
    right = bayes.predict_proba(by_year.posterior, x, groups=groups)
    assert_numpyro_predicts_from(
        by_year, bayes.hierarchical_model, x, None, groups, right=right, **VARYING
    )


def test_numpyro_predicts_from_the_draws_of_nuts(result):
    x = gaussian(100)[0][:3]
    right = bayes.predict_proba(result.posterior, x)
    assert_numpyro_predicts_from(result, bayes.numpyro_model, bayes.normal_prior(3), x, right=right)


@pytest.mark.parametrize("prior", [None, bayes.laplace_prior(1, num_classes=3)])
def test_the_public_models_default_priors_are_on_centred_columns(prior):
    model = partial(bayes.hierarchical_model, YEARS - 2000, None, GROUPS, sample_weight=COUNTS)

    @jax.jit
    def traced(key):
        sites = handlers.trace(handlers.seed(model, key)).get_trace(prior=prior, **VARYING)
        weights = [site for name, site in sites.items() if "whitened" in name]
        values = [sites[k]["value"] for k in ("coef", "intercept", "group_effects", "group_scale")]
        return *values, sum(site["fn"].log_prob(site["value"]) for site in weights)

    coef, intercept, effects, spread, log_prior = jax.device_get(traced(KEY))
    average = AVERAGE_YEAR - 2000
    normals = [
        (intercept + average * coef[0]) / 5,
        (effects[:, 0] + average * effects[:, 1]) / spread[0],
        effects[:, 1] / spread[1],
    ]
    right = sum(stats.norm.logpdf(values).sum() for values in normals)
    right += (
        stats.norm.logpdf(coef / 5).sum() if prior is None else stats.laplace.logpdf(coef).sum()
    )
    assert log_prior == pytest.approx(right, abs=1e-3)
    assert max(np.abs(values).max() for values in normals) < 4


def test_chains_start_at_the_far_mode_of_a_student_t_prior():
    x, y, mean, sd = oracles.far_mode()
    coef = bayes.nuts(KEY, bayes.student_t_prior(1), x, y).posterior.models.coef
    assert_allclose([coef.mean(), coef.std()], [mean, sd], atol=0.1 * sd)


def test_a_hierarchy_matches_importance_sampling():
    (x, y), count, rng = oracles.three_classes(12), 200_000, np.random.default_rng(0)
    y, groups, prior = y == 1, np.arange(12) % 2, bayes.laplace_prior(2, intercept_scale=1.0)
    options = {"num_groups": 3, "prior": prior, "slopes": [1], "learn_scale": "shared"}
    posterior = bayes.hierarchical(KEY, x, y, groups, group_scale=[1, 0.5], **options).posterior

    scale, spread = half_t(rng, count, 1), half_t(rng, count, 2) * [1, 0.5]
    weights = np.column_stack([scale * rng.laplace(size=(count, 2)), rng.normal(size=count)])
    effects = spread[:, None] * rng.normal(size=(count, 2, 2))
    scores = oracles.scores_of(weights, x)
    scores[..., 1] += effects[:, groups, 0] + effects[:, groups, 1] * x[:, 1]
    fit = oracles.log_likelihood(scores, y)
    assert_matches(posterior.models.coef, weights[:, :2], fit)
    # The effects' tails are so heavy that the reference's own sd moves by a fifth with its seed.
    assert_matches(np.arcsinh(posterior.group_effects[:, :, :2]), np.arcsinh(effects), fit, 0.1)
    assert_matches(np.log(posterior.group_scale), np.log(spread), fit)
    assert_matches(np.log(posterior.coef_scale), np.log(scale).repeat(2, 1), fit)


@pytest.mark.parametrize("classes", [(), (3,)])
def test_the_group_coordinates_report_their_jacobian(classes):
    rng = np.random.default_rng(0)
    centring = Centring(9 * rng.random((2, 2)), rng.random((8, 2)), DY.astype(int))
    place = partial(centring.place, spread=rng.random(2), change=rng.random((8, *classes)))
    position = rng.random((2, 2, *classes))
    jacobian, reported = jax.jit(jax.jacfwd(place, has_aux=True))(position)
    right = np.linalg.slogdet(np.reshape(jacobian, (position.size, -1)))[1]
    assert reported == pytest.approx(right, rel=1e-4)


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize("classes", [None, 3])
def test_large_groups_sample_as_easily_as_small_ones(classes):
    count, rng = classes or 2, np.random.default_rng(0)
    probs = special.softmax(rng.normal(size=(12, count)), 1)
    groups, y = np.divmod(np.arange(12 * count), count)
    x, prior = rng.normal(size=(12, 1))[groups], bayes.normal_prior(1, num_classes=classes)
    options = {"num_groups": 12, "prior": prior, "sample_weight": 1e4 * probs.ravel()}
    result = bayes.hierarchical(KEY, x, y, groups, **options)
    assert result.converged
    assert result.num_steps.mean() < 32
    fitted = bayes.predict_proba(result.posterior, x[::count], groups=groups[::count])
    assert_allclose(fitted, probs if classes else probs[:, 1], atol=0.001)


def horseshoe_draws(rng, count):
    scales = np.abs(0.3 * rng.standard_cauchy((count, 1)) * rng.standard_cauchy((count, 2)))
    return (scales**-2 + 1.5**-2) ** -0.5


HORSESHOE = {"scale": 0.3, "slab_scale": 1.5, "intercept_scale": 1.0, "num_classes": 3}


def test_a_softmax_horseshoe_matches_importance_sampling():
    (x, y), count, rng = oracles.three_classes(12), 300_000, np.random.default_rng(0)
    prior = bayes.horseshoe_prior(2, **HORSESHOE)
    result = bayes.nuts(KEY, prior, x, y)
    posterior = result.posterior
    scales = horseshoe_draws(rng, count)
    weights = np.column_stack([scales, np.ones(count)])[..., None] * rng.normal(size=(count, 3, 3))
    fit = oracles.log_likelihood(oracles.scores_of(weights, x), y)
    assert_matches(posterior.models.coef, weights[:, :2], fit)
    assert_matches(np.log(posterior.coef_scale), np.log(scales), fit)
    right = special.softmax(oracles.scores_of(weights, x[:2]), 2)
    right, _ = oracles.moments(right, fit)
    assert_numpyro_predicts_from(result, bayes.numpyro_model, prior, x[:2], right=right)


def test_the_public_model_draws_from_the_horseshoe_and_scores_classes():
    (x, y), prior = oracles.three_classes(12), bayes.horseshoe_prior(2, **HORSESHOE)
    sites = ["coef", "intercept", "coef_scale", "y", "whitened", "global", "local"]
    predictive = infer.Predictive(bayes.numpyro_model, num_samples=2000, return_sites=sites)
    draws = jax.device_get(predictive(KEY, prior, x))
    right = horseshoe_draws(np.random.default_rng(0), 10_000)
    assert stats.ks_2samp(draws["coef_scale"][:, 0], right[:, 0]).pvalue > 0.001
    assert np.unique(draws.pop("y")).tolist() == [0, 1, 2]
    weights = np.concatenate([draws["coef"], draws["intercept"][:, None]], 1)
    fit = infer.log_likelihood(bayes.numpyro_model, draws, prior, x, y)["y"].sum(1)
    assert_allclose(fit, oracles.log_likelihood(oracles.scores_of(weights, x), y), rtol=1e-4)


def test_the_public_hierarchical_model_adds_each_groups_effects():
    groups, options = np.arange(8) % 2, {"num_groups": 2, "slopes": [0]}
    seeded = handlers.seed(bayes.hierarchical_model, 0)
    sites = handlers.trace(seeded).get_trace(DX, DY, groups, **options)
    coef, intercept, effects = (sites[k]["value"] for k in ("coef", "intercept", "group_effects"))
    right = intercept + effects[groups, 0] + (coef + effects[groups, 1]) * DX[:, 0]
    assert_allclose(sites["y"]["fn"].scores, right, rtol=1e-5)


def test_the_public_model_ignores_the_labels_of_padding():
    model, prior = handlers.seed(bayes.numpyro_model, 0), bayes.Belief(np.zeros(2), np.eye(2))
    y, weight = [0, np.nan, -1, -1, 1, 1, 1, -1], np.arange(8) > 1
    site = handlers.trace(model).get_trace(prior, DX, y, sample_weight=weight)["y"]
    right = -np.logaddexp(0, (1 - 2 * DY) * site["fn"].scores) * weight
    assert_allclose(site["fn"].log_prob(site["value"]), right, rtol=1e-5)


def test_a_traced_nan_row_draws_no_label():
    def labels(x):
        seeded = handlers.seed(bayes.numpyro_model, 0)
        return handlers.trace(seeded).get_trace(bayes.normal_prior(1), x)["y"]["value"]

    assert (jax.jit(labels)(np.array([[0], [np.nan]])) == -1).tolist() == [False, True]


def test_padding_may_hold_anything():
    x, y, weight = np.vstack([DX, [np.nan]]), np.append(DY, -100), np.arange(9) < 8
    result = bayes.nuts(KEY, bayes.normal_prior(1), x, y, sample_weight=weight)
    near = bayes.svi(KEY, bayes.normal_prior(1), DX, DY).posterior
    assert_allclose(result.posterior.mean.coef, near.mean.coef, atol=0.06)


@pytest.mark.slow
def test_a_traced_bad_label_spoils_only_its_chains():
    options = {"num_warmup": 100, "num_samples": 100}
    sample = jax.vmap(lambda y: bayes.nuts(KEY, bayes.normal_prior(1), DX, y, **options))
    results = jax.jit(sample)(np.array([DY, DY + 1]))
    assert np.isnan(results.posterior.mean.intercept).tolist() == [False, True]
    assert not results.converged[1]


@pytest.mark.slow
@pytest.mark.optimised
def test_german_credit_is_within_monte_carlo_error():
    x, y, mean, sd = data.german_credit()
    result = bayes.nuts(KEY, bayes.normal_prior(24), x, y)
    means, sds, ess = (
        np.append(model.coef, model.intercept)
        for model in (result.posterior.mean, result.posterior.std, result.ess)
    )
    assert np.abs((means - mean) / sd * ess**0.5).max() < 4
    assert_allclose(sds, sd, rtol=0.06)


@pytest.mark.slow
@pytest.mark.optimised
def test_raw_columns_sample_as_easily_as_scaled_ones():
    table, prior = datasets.breast_cancer(), bayes.normal_prior(30)
    result = bayes.nuts(KEY, prior, table.x, table.y)
    near = bayes.svi(KEY, prior, table.x, table.y).posterior
    assert result.num_steps.mean() < 16
    assert np.abs((result.posterior.mean.coef - near.mean.coef) / near.std.coef).max() < 0.1


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize(
    ("study", "published"),
    [
        (multilevel.cbpp, [-0.99234, -1.12868, -1.58030, -1.39855]),
        (multilevel.contraception, [0.006256, -0.004635, 0.860382, 0.692922, -1.006374]),
    ],
)
def test_fixed_effects_match_lme4(study, published):
    x, y, [(names, _)], trials = study()
    names, groups = np.unique(names, return_inverse=True)
    result = bayes.hierarchical(KEY, x, y, groups, num_groups=len(names), sample_weight=trials)
    mean, sd = (
        np.append(m.coef, m.intercept) for m in (result.posterior.mean, result.posterior.std)
    )
    assert result.num_divergences == 0
    assert np.abs((mean - published) / sd).max() < 0.5


def grouped(groups=DY, **options):
    return bayes.hierarchical(KEY, DX, DY, groups, **{"num_groups": 2} | options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: bayes.nuts(KEY, p, DX * np.nan, DY), r"x\[0, 0\] is nan"),
        (lambda p: bayes.nuts(KEY, p, DX, DY + 1), r"y\[0\] is 2"),
        (lambda p: bayes.nuts(KEY, p, DX, DY, num_chains=0), "num_chains is 0"),
        (lambda p: bayes.nuts(KEY, p, DX, DY, num_samples=10**9), "past the limit"),
        (lambda p: bayes.nuts(KEY, p, DX, DY, max_tree_depth=10**9), "past the limit of 30"),
        (lambda p: bayes.hierarchical_model(DX, DY, DY, num_groups=2 * 10**9), "past the limit"),
        (lambda p: bayes.nuts(KEY, p, DX, DY, target_accept=1), "between 0 and 1"),
        (lambda p: grouped(DY + 1), r"groups\[0\] is 2; groups are the integers 0 to 1"),
        (lambda p: grouped(DY[:4]), "one per row"),
        (lambda p: grouped(num_groups=None), "num_groups is None"),
        (lambda p: grouped(slopes=[1]), "columns from 0 to 0"),
        (lambda p: grouped(slopes=[False]), "list distinct columns"),
        (lambda p: grouped(slopes=0), "list distinct columns"),
        (lambda p: grouped(slopes=[0, 0]), "list distinct columns"),
        (
            lambda p: infer.Predictive(bayes.numpyro_model, num_samples=2)(KEY, p, DX * np.nan),
            "nan",
        ),
        (lambda p: grouped(group_scale=0), "group_scale is 0"),
        (lambda p: grouped(learn_scale="all"), "per_feature"),
        (lambda p: grouped(None, num_groups=None), "give groups or learn_scale"),
        (lambda p: grouped(prior=bayes.horseshoe_prior(1), learn_scale="shared"), "its own"),
        (lambda p: bayes.to_arviz(p.mean), "pass what bayes.nuts"),
    ],
)
def test_bad_input_names_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call(bayes.normal_prior(1))
