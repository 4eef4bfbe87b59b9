"""Ordinal regression: the likelihood, point estimates and their summaries."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, sparse, special, stats
from statsmodels.miscmodels.ordinal_model import OrderedModel
from statsmodels.tools.numdiff import approx_fprime

import jlogit
from evaluation import data
from jlogit import links
from jlogit._core.backend import on_host
from jlogit.likelihoods import Ordinal

DISTRIBUTIONS = {
    "logit": stats.logistic,
    "probit": stats.norm,
    "cloglog": stats.gumbel_l,
    "cauchit": stats.cauchy,
}
RNG = np.random.default_rng(0)
X = np.column_stack([RNG.normal(size=(400, 2)), RNG.random(400) < 0.4])
Y = np.digitize(X @ [1.0, -0.5, 0.8] + RNG.logistic(size=400), [-1.0, 0.3, 1.5])
WEIGHT, OFFSET = RNG.integers(1, 4, 400), RNG.normal(size=400) / 2
FOUR = Ordinal(4)


def probabilities(params, x=X, offset=0.0, name="logit"):
    """The textbook formula, for the thresholds and then the coefficients."""
    scores = x @ params[3:] + offset
    below = DISTRIBUTIONS[name].cdf(params[:3] - scores[:, None])
    return np.diff(below, axis=1, prepend=0, append=1)


def flat(model):
    return np.concatenate([model.thresholds, model.coef]).astype(float)


def test_the_housing_table_matches_polr():
    table = pd.read_csv(data.path("housing.csv.gz"))
    levels = {"Infl": "Medium High", "Type": "Apartment Atrium Terrace", "Cont": "High"}
    x = np.column_stack([table[c] == v for c, names in levels.items() for v in names.split()])
    y, counts = table.Sat.map({"Low": 0, "Medium": 1, "High": 2}), table.Freq
    fit = jlogit.fit(x, y, likelihood=Ordinal(3), sample_weight=counts)
    got = jlogit.summary(fit, x, y, sample_weight=counts)
    estimate = [-0.496135, 0.690708, 0.566394, 1.288819, -0.57235, -0.366186, -1.091015, 0.360284]
    std_err = [0.124847, 0.125472, 0.104653, 0.127156, 0.119238, 0.155173, 0.151486, 0.095536]
    assert_allclose(flat(got.estimate), estimate, atol=2e-5)
    assert_allclose(flat(got.std_err), std_err, atol=2e-5)
    assert got.log_likelihood == pytest.approx(-1739.575, abs=1e-3)
    assert got.parameter_names[:3] == ("0|1", "1|2", "x0") and fit.model.intercept == 0


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_gradient_and_hessian_are_those_of_the_log_probability(name):
    likelihood, y = Ordinal(4, getattr(links, name)), np.arange(40) % 4
    scores = np.vstack([RNG.uniform(0.01, 2, (2, 40)), RNG.normal(size=40)])
    change = RNG.normal(size=(3, 40))

    def along(function):
        return (function(scores + 1e-6 * change, y) - function(scores - 1e-6 * change, y)) / 2e-6

    with on_host():
        edges = np.vstack([np.zeros(40), scores[:2]]).cumsum(0) - scores[2]
        right = np.diff(DISTRIBUTIONS[name].cdf(edges), axis=0, prepend=0, append=1)
        assert_allclose(np.exp(likelihood.log_probs(scores)), right, atol=1e-13)
        assert_allclose(likelihood.log_prob(scores, y), likelihood.log_probs(scores)[y, range(40)])
        slope = (likelihood.gradient(scores, y) * change).sum(0)
        assert_allclose(slope, along(likelihood.log_prob), rtol=1e-5, atol=1e-7)
        product = likelihood.hessian_product(likelihood.curvature(scores, y, np.ones(40)), change)
        assert_allclose(product, -along(likelihood.gradient), rtol=1e-5, atol=1e-6)


def test_a_middle_class_keeps_its_digits_far_out_and_when_it_is_thin():
    model = jlogit.Logistic(np.ones(1, np.float32), 0.0, np.float32([0, 1e-6, 2]))
    scores = np.float32([-1e7, -300, 0, 300, 1e7])
    got = jlogit.predict_log_proba(model, scores[:, None])
    low, high = model.thresholds[:-1] - scores[:, None], model.thresholds[1:] - scores[:, None]
    gaps = np.diff(model.thresholds.astype(float))
    right = special.log_expit(high) + special.log_expit(-low) + np.log(-np.expm1(-gaps))
    assert_allclose(got[:, 1:3], right, rtol=1e-5)


@pytest.mark.parametrize(
    "name", ["probit", "cloglog", pytest.param("cauchit", marks=pytest.mark.slow)]
)
def test_fit_and_errors_match_statsmodels(name):
    fit = jlogit.fit(X, Y, likelihood=Ordinal(4, getattr(links, name)), offset=OFFSET)
    got = jlogit.summary(fit, X, Y, offset=OFFSET)
    peer = OrderedModel(Y, X, offset=OFFSET, distr=DISTRIBUTIONS[name])
    right = peer.fit(method="bfgs", gtol=1e-8, disp=0)
    null = optimize.minimize(
        lambda t: -np.log(probabilities(np.r_[t, 0, 0, 0], X, OFFSET, name)[range(400), Y]).sum(),
        fit.model.thresholds,
        method="Nelder-Mead",
    )
    assert_allclose(fit.model.coef, right.params[:3], atol=2e-4)
    assert_allclose(fit.model.thresholds, peer.transform_threshold_params(right.params)[1:-1], 1e-3)
    assert_allclose(got.std_err.coef, right.bse[:3], rtol=1e-3)
    assert_allclose([got.aic, got.null_deviance], [right.aic, 2 * null.fun], atol=1e-3)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_an_elastic_net_fit_meets_its_optimality_conditions(form):
    rows = {"sample_weight": WEIGHT, "offset": OFFSET, "l2": 3.0, "l1": [5.0, 5.0, 200.0]}
    fit = jlogit.fit(form(X), Y, likelihood=FOUR, **rows)
    params = flat(fit.model)

    def smooth(p):
        losses = -np.log(probabilities(p, X, OFFSET)[range(400), Y])
        return WEIGHT @ losses + 1.5 * p[3:] @ p[3:]

    gradient = approx_fprime(params, smooth, centered=True)
    assert params[5] == 0 and abs(gradient[5]) < 200
    assert_allclose(gradient[:5], np.r_[0, 0, 0, -5 * np.sign(params[3:5])], atol=0.03)
    right = smooth(params) + 5 * abs(params[3:]).sum()
    assert_allclose([fit.objective, jlogit.objective(fit.model, X, Y, **rows)], right, 1e-5)


def test_predictions_follow_the_formula_on_a_column_far_from_zero():
    x = X + np.array([2000.0, 0, 0])
    near, far = (jlogit.fit(rows, Y, likelihood=FOUR).model for rows in (X, x))
    right = probabilities(flat(near))
    assert_allclose(jlogit.predict_proba(far, x), right, atol=2e-4)
    assert_allclose(jlogit.scores(near, X), X @ near.coef, atol=1e-5)
    assert_allclose(jlogit.log_likelihood(near, X, Y), np.log(right[range(400), Y]), atol=1e-5)
    assert (jlogit.predict(near, X) == right.argmax(1)).all()


def test_marginal_effects_and_their_errors_match_finite_differences():
    fit = jlogit.fit(X, Y, likelihood=FOUR)
    got = jlogit.summary(fit, X, Y, covariance="robust")

    def effects(params):
        step = np.array([1e-4, 0, 0])
        slope = (probabilities(params, X + step) - probabilities(params, X - step)) / 2e-4
        ends = (np.column_stack([X[:, :2], np.full(400, v)]) for v in (1, 0))
        change = np.subtract(*(probabilities(params, x) for x in ends))
        return np.r_[slope.mean(0), change.mean(0)]

    params = flat(fit.model)
    jacobian = approx_fprime(params, effects, 1e-4, centered=True)
    errors = np.sqrt(np.diag(jacobian @ got.covariance @ jacobian.T))
    assert_allclose(got.marginal_effects.estimate[::2].ravel(), effects(params), atol=1e-7)
    assert_allclose(got.marginal_effects.std_err[::2].ravel(), errors, rtol=1e-4)
    peer = OrderedModel(Y, X, distr="logit").fit(method="bfgs", gtol=1e-8, disp=0, cov_type="HC0")
    assert_allclose(got.std_err.coef, peer.bse[:3], rtol=1e-3)


def test_two_levels_are_a_binary_model():
    ordered, binary = jlogit.fit(X, Y > 1, likelihood=Ordinal(2)), jlogit.fit(X, Y > 1)
    assert_allclose(flat(ordered.model), np.r_[-binary.model.intercept, binary.model.coef], 1e-4)


def test_derivatives_under_vmap_match_refits():
    def estimate(l2):
        model = jlogit.fit(X, Y, likelihood=FOUR, l2=l2, solver="cg").model
        return model.thresholds[2] + model.coef[0]

    with jax.enable_x64():
        l2 = jnp.array([9.99, 10, 10.01])
        values, slopes = jax.jit(jax.vmap(jax.value_and_grad(estimate)))(l2)
        assert float(slopes[1]) == pytest.approx(float(values[2] - values[0]) / 0.02, rel=1e-4)


def test_cross_validation_scores_a_path_on_held_out_rows():
    folds, l2 = np.arange(400) % 2, [30.0, 10.0, 3.0]
    got = jlogit.cross_validate(X, Y, folds, likelihood=FOUR, l2=l2)
    path = jlogit.fit_path(X[1::2], Y[1::2], likelihood=FOUR, l2=l2).model
    for i, params in enumerate(np.hstack([path.thresholds, path.coef])):
        right = -np.log(probabilities(params, X[::2])[range(200), Y[::2]]).mean()
        assert got.log_loss[0, i] == pytest.approx(right, rel=1e-4)


def test_an_empty_level_separation_and_bad_models_are_named():
    with pytest.raises(ValueError, match="no rows of level 1"):
        jlogit.fit(X, np.where(Y == 1, 2, Y), likelihood=FOUR)
    with pytest.warns(jlogit.ConvergenceWarning, match="separated along column 0"):
        fit = jlogit.fit(X, np.digitize(X[:, 0], [-1, 0, 1]), likelihood=FOUR)
    assert fit.status == jlogit.Status.SEPARATED
    with pytest.raises(ValueError, match="must rise"):
        jlogit.predict_proba(jlogit.Logistic(np.ones(3), 0.0, np.array([1.0, 0, 2])), X)
    with pytest.raises(ValueError, match="firth=True is for binary"):
        jlogit.fit(X, Y, likelihood=FOUR, firth=True)
    with pytest.raises(ValueError, match="contradicts"):
        jlogit.fit(X, Y, likelihood=FOUR, link=links.probit)


def test_an_ordered_categorical_counts_in_its_declared_order():
    y = pd.Series(pd.Categorical.from_codes(Y, [9, 5, 2, 0], ordered=True))
    fit, right = (jlogit.fit(X, labels, likelihood=FOUR) for labels in (y, Y))
    assert_allclose(flat(fit.model), flat(right.model))
    assert jlogit.summary(fit, X, y).parameter_names[:3] == ("9|5", "5|2", "2|0")
    batched = jlogit.fit_batches([(X, y)], likelihood=FOUR)
    assert_allclose(flat(batched.model), flat(right.model), atol=1e-3)
