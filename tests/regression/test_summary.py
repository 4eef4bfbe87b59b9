"""`summary` against statsmodels and known answers, and the reference-class form."""

import dataclasses

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import optimize, sparse, special

import jlogit
from jlogit import links
from tests.cases import DX, DY, gaussian

X, Y = gaussian()
ONES_X = sm.add_constant(X)
RNG = np.random.default_rng(1)
GROUPS, WEIGHT, OFFSET = RNG.integers(40, size=1000), RNG.integers(3, size=1000), RNG.random(1000)
CLASSES = (X @ RNG.normal(size=(3, 3)) + RNG.gumbel(size=(1000, 3))).argmax(1)
KINDS = {
    "model": ({}, {}),
    "robust": ({"covariance": "robust"}, {"cov_type": "HC0"}),
    "cluster": ({"groups": GROUPS}, {"cov_type": "cluster", "cov_kwds": {"groups": GROUPS}}),
}


def flat(model):
    return np.concatenate([model.intercept[None], model.coef])


def summarise(x, y, **options):
    data = {key: options[key] for key in ("sample_weight", "offset") if key in options}
    return jlogit.summary(jlogit.fit(x, y, **options), x, y, **data)


def close(got, right, rtol=2e-4):
    assert_allclose(got, right, rtol=rtol, atol=1e-6)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["logit", "probit", "softmax"])
def test_equals_statsmodels(name, kind):
    peer, y, options = {
        "logit": (sm.Logit, Y, {}),
        "probit": (sm.Probit, Y, {"link": links.probit}),
        "softmax": (sm.MNLogit, CLASSES, {"num_classes": 3}),
    }[name]
    ours, theirs = KINDS[kind]
    got = jlogit.summary(jlogit.fit(X, y, **options), X, y, level=0.9, **ours)
    right = peer(y.astype(int), ONES_X).fit(disp=0, **theirs)
    shown = np.s_[:, 1:] if name == "softmax" else np.s_[:]
    close(flat(got.estimate)[shown], right.params)
    # statsmodels leaves the other classes' parameters out of its small-sample factor.
    close(flat(got.std_err)[shown], right.bse, 3e-3 if name == "softmax" else 2e-4)
    close(flat(got.p_value)[shown], right.pvalues, 5e-2 if name == "softmax" else 2e-3)
    close([got.log_likelihood, got.aic, got.bic], [right.llf, right.aic, right.bic], 1e-6)
    close(got.null_deviance, -2 * right.llnull)
    effects = right.get_margeff()
    close(got.marginal_effects.estimate, effects.margeff)
    close(got.marginal_effects.std_err, effects.margeff_se, 3e-3)
    assert (got.odds_ratio is None) == (name == "probit")
    if name != "softmax":
        close(got.covariance, right.cov_params())
        close(np.column_stack([flat(got.lower), flat(got.upper)]), right.conf_int(0.1))


@pytest.mark.parametrize(("name", "peer"), [("cloglog", "CLogLog"), ("cauchit", "Cauchy")])
def test_binomial_counts_with_an_offset_equal_a_glm(name, peer):
    link, trials = getattr(links, name), WEIGHT + 2
    probs = np.asarray(link.inverse(X[:, 0] / 3 - OFFSET))
    y = np.random.default_rng(2).binomial(trials, probs) / trials
    data = {"sample_weight": trials, "offset": -OFFSET}
    fit = jlogit.fit(X, y, link=link, **data)
    got = jlogit.summary(fit, X, y, information="expected", **data)
    family = sm.families.Binomial(getattr(sm.families.links, peer)())
    right = sm.GLM(y, ONES_X, family, var_weights=trials, offset=-OFFSET).fit()
    close(flat(got.std_err), right.bse)
    close([got.deviance, got.null_deviance], [right.deviance, right.null_deviance], 1e-6)
    robust = jlogit.summary(fit, X, y, covariance="robust", **data)
    close(flat(robust.std_err), right.model.fit(method="newton", cov_type="HC0").bse)


@pytest.mark.parametrize("kind", KINDS)
def test_a_weight_is_a_repeated_row(kind):
    fit, rows = jlogit.fit(X, Y, sample_weight=WEIGHT), np.repeat(np.arange(1000), WEIGHT)
    options = KINDS[kind][0]
    got = jlogit.summary(fit, X, Y, sample_weight=WEIGHT, **options)
    options = {"groups": GROUPS[rows].astype(str)} if kind == "cluster" else options
    right = jlogit.summary(fit, X[rows], Y[rows], **options)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(right), strict=True):
        assert_allclose(a, b, rtol=1e-8)


@pytest.mark.parametrize("scale", [1e-6, 0.3, 1, 1000.5])
def test_sampling_weights_give_the_sandwich_at_any_scale(scale):
    i = np.arange(24)
    x = (7 * i % 24 / 6 - 2)[:, None]
    y, weight = x[:, 0] + 0.8 * (5 * i % 7 - 3) > 0, scale * (1 + 3 * i % 5)
    fit, stated = jlogit.fit(x, y, sample_weight=weight), "sampling" if scale == 1 else None
    got = jlogit.summary(fit, x, y, sample_weight=weight, weights=stated)
    close(got.std_err.coef, [0.855434])
    assert (got.weight_kind, got.covariance_kind, got.num_observations) == (
        "sampling",
        "robust",
        24,
    )
    assert "Weights: sampling" in str(got)
    assert "AIC" not in str(got)
    counted = jlogit.summary(fit, x, y, sample_weight=weight, weights="frequency")
    right = sm.GLM(y, sm.add_constant(x), sm.families.Binomial(), freq_weights=weight / scale).fit()
    close(flat(counted.std_err) * scale**0.5, right.bse)
    close(got.log_likelihood, right.llf / np.mean(weight / scale))
    assert "Weights: frequency" in str(counted)


@pytest.mark.parametrize("kind", KINDS)
def test_nothing_in_the_table_depends_on_the_scale_of_sampling_weights(kind):
    def table(scale):
        weight = scale * WEIGHT * (1 + OFFSET)
        fit = jlogit.fit(X, CLASSES, num_classes=3, sample_weight=weight, l2=20 * scale)
        options = {"covariance": kind} | KINDS[kind][0]
        return jlogit.summary(fit, X, CLASSES, sample_weight=weight, **options)

    got, right = table(1 / 4096), table(1.0)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(right), strict=True):
        close(a, b, 1e-3)
    assert ("not valid under unequal" in got.notes[-1]) == (kind == "model")


def test_clustered_errors_under_sampling_weights_count_rows():
    weight = 50 * (0.1 + OFFSET)
    got = jlogit.summary(
        jlogit.fit(X, Y, sample_weight=weight), X, Y, sample_weight=weight, groups=GROUPS
    )
    p = special.expit(ONES_X @ flat(got.estimate))
    bread = np.linalg.inv((ONES_X.T * weight * p * (1 - p)) @ ONES_X)
    sums = (np.eye(40)[GROUPS].T * weight * (Y - p)) @ ONES_X
    close(got.covariance, 40 / 39 * 999 / 996 * bread @ sums.T @ sums @ bread)


@pytest.mark.parametrize("kind", KINDS)
def test_sparse_equals_dense(kind):
    x = np.column_stack([X[:, 0] + 1e3, X[:, 1] > 1, np.zeros(1000)])
    fit = jlogit.fit(x, CLASSES, num_classes=3)
    got, right = (
        jlogit.summary(fit, m, CLASSES, **KINDS[kind][0]) for m in (sparse.coo_array(x), x)
    )
    assert_allclose(got.covariance, right.covariance, rtol=1e-6)
    assert_allclose(got.marginal_effects.std_err, right.marginal_effects.std_err, rtol=1e-6)
    assert got.marks == ("", "", "", "not identified") * 2


DUMMIES = np.column_stack([X[:, 0], X[:, 1] > 0.5, X[:, 2] > -0.5])


@pytest.mark.parametrize("name", ["logit", "probit"])
def test_the_effect_of_a_dummy_is_the_discrete_change_of_statsmodels(name):
    got = summarise(DUMMIES, Y, link=getattr(links, name)).marginal_effects
    peer = sm.Logit if name == "logit" else sm.Probit
    right = peer(Y, sm.add_constant(DUMMIES)).fit(disp=0).get_margeff(dummy=True)
    close(got.estimate, right.margeff)
    close(got.std_err, right.margeff_se)
    assert got.discrete == (False, True, True)
    assert str(got).count("discrete change") == 2


def test_the_effect_of_two_groups_is_the_difference_of_their_shares():
    got = summarise(DX, DY, sample_weight=[1, 7, 6, 6, 7, 6, 6, 1]).marginal_effects
    close([got.estimate[0], got.std_err[0]], [0.9, np.sqrt(2 * 0.05 * 0.95 / 20)])


def test_softmax_changes_under_weights_and_offsets_match_finite_differences():
    data = {"sample_weight": WEIGHT, "offset": OFFSET[:, None] * [0, 1, -1]}
    fit = jlogit.fit(DUMMIES, CLASSES, num_classes=3, **data)
    got = jlogit.summary(fit, sparse.csr_array(DUMMIES), CLASSES, groups=GROUPS, **data)

    def change(params):
        coef = np.column_stack([np.zeros(4), params.reshape(2, 4).T])
        ends = (np.column_stack([ONES_X[:, :2], np.full(1000, v), DUMMIES[:, 2]]) for v in (0, 1))
        low, high = (special.softmax(z @ coef + data["offset"], 1) for z in ends)
        return np.average(high - low, 0, WEIGHT)

    params = flat(got.estimate).T[1:].ravel()
    jacobian = optimize.approx_fprime(params, change, 1e-7)
    close(got.marginal_effects.estimate[1], change(params))
    close(got.marginal_effects.std_err[1] ** 2, np.diag(jacobian @ got.covariance @ jacobian.T))


@pytest.mark.parametrize("options", [{}, {"l2": 1.0}, {"num_classes": 3}], ids=str)
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("column", [GROUPS == 7, 3 - 50.0 * (GROUPS == 7) * OFFSET])
def test_a_column_that_varies_in_one_cluster_gets_no_clustered_error(column, form, options):
    x, y = np.column_stack([X[:, :2], column]), CLASSES if "num_classes" in options else Y
    got = jlogit.summary(jlogit.fit(x, y, **options), form(x), y, groups=GROUPS)
    assert got.marks[1:4] == ("", "", "rests on one cluster")
    for errors in got.std_err.coef.T[-2:] if y is CLASSES else [got.std_err.coef]:
        assert np.isnan(errors).tolist() == [False, False, True]
    effects = got.marginal_effects
    assert np.isnan(effects.std_err).reshape(3, -1).any(1).tolist() == [False, False, True]
    assert "rests on one cluster" in str(effects)


def test_clusters_of_two_groups_support_neither_coefficient():
    got = jlogit.summary(jlogit.fit(DX, DY), DX, DY, groups=DX[:, 0])
    assert got.marks == ("rests on one cluster",) * 2
    assert np.isnan(got.covariance).all()


def test_a_slope_within_clusters_keeps_its_error_beside_their_fixed_effects():
    groups = GROUPS % 10
    x = np.column_stack([X[:, 0], np.eye(10)[groups, 1:]])
    got = jlogit.summary(jlogit.fit(x, Y), x, Y, groups=groups)
    right = sm.Logit(Y, sm.add_constant(x)).fit(
        disp=0, cov_type="cluster", cov_kwds={"groups": groups}
    )
    close(flat(got.std_err), np.where(np.arange(11) == 1, right.bse, np.nan))


def test_a_dummy_on_one_row_gets_no_robust_error_unless_the_row_is_repeated():
    x, y = np.column_stack([X[:, :2], np.arange(1000) == 0]), np.append(0.4, Y[1:])
    got = jlogit.summary(jlogit.fit(x, y), x, y, covariance="robust")
    assert got.marks == ("", "", "", "rests on one row")
    # In a table of counts one row may hold most of the information, and yet many observations.
    weight = [1, 90, 1, 1, 90, 1, 1, 1]
    fit = jlogit.fit(DX, DY, sample_weight=weight)
    got = jlogit.summary(fit, DX, DY, sample_weight=weight, covariance="robust")
    close(got.std_err.coef, [np.sqrt(2 + 2 / 92)])


def test_without_an_intercept():
    got, right = summarise(X, Y, fit_intercept=False), sm.Logit(Y, X).fit(disp=0)
    close(got.covariance, right.cov_params())
    close(got.null_deviance, 2000 * np.log(2))
    assert np.isnan(got.std_err.intercept)
    assert "intercept" not in str(got)


@pytest.mark.parametrize(("y", "name"), [(DY, "1"), (DY > 0, "True"), (2 * DY - 1, "+1")])
def test_two_groups_and_the_positive_class(y, name):
    got = jlogit.summary(jlogit.fit(DX, DY), DX, y)
    close(flat(got.std_err), [1.154701, 1.632993])
    close(got.odds_ratio.coef, [9])
    assert f"logit link, positive class: {name}\n" in str(got)
    assert "model-based" in repr(got)
    assert got.notes == ()


def test_names():
    frame = pd.DataFrame(X, columns=["age", "dose", "mass"])
    got = jlogit.summary(jlogit.fit(X, Y), frame, pd.Series(Y), class_names=["no", "yes"])
    assert got.parameter_names == ("intercept", "age", "dose", "mass")
    assert "positive class: yes" in str(got)
    assert "P(y = yes)" in str(got.marginal_effects)


def test_unix_time():
    x = X * [86400, 1, 1] + [1.7e9, 0, 0]
    got, right = summarise(x, Y), summarise(X, Y)
    close(got.std_err.coef * [86400, 1, 1], right.std_err.coef, 1e-3)
    close(got.marginal_effects.z, right.marginal_effects.z, 1e-3)
    assert got.degrees_of_freedom == 4


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("column", "lost"), [(X[:, 0] + X[:, 1], [1, 2, 4]), (np.full(1000, 0.1), [0, 4])]
)
def test_redundant_columns_are_marked(column, lost, dtype):
    got, right = summarise(np.column_stack([X, column]).astype(dtype), Y), summarise(X, Y)
    errors = np.append(flat(right.std_err), 0)
    errors[lost] = np.nan
    close(flat(got.std_err), errors)
    close([got.aic, -got.log_likelihood], [right.aic, 532.668])
    assert [i for i, mark in enumerate(got.marks) if mark == "not identified"] == lost
    assert np.isnan(got.marginal_effects.std_err[-1])


@pytest.mark.parametrize(
    ("y", "errors"),
    [
        ([0, 1, 0, 1, 1, 1, 1, 1], [1, np.nan]),
        ([1, 1, 1, 1, 0, 1, 0, 1], [np.nan, np.nan]),
        ([0, 0, 0, 0, 1, 1, 1, 1], [np.nan, np.nan]),
    ],
)
def test_separation_is_named_and_gets_no_standard_error(y, errors):
    with pytest.warns(jlogit.ConvergenceWarning):
        fit = jlogit.fit(DX, np.array(y))
    got = jlogit.summary(fit, DX, y, feature_names=["dose"])
    close(flat(got.std_err), errors)
    assert got.marks[1] == "separated"
    assert got.degrees_of_freedom == 2
    assert "DID NOT CONVERGE" in str(got)
    assert "'dose'" in got.notes[0]


def test_an_empty_class_leaves_the_others_their_errors():
    with pytest.warns(jlogit.ConvergenceWarning):
        got = summarise(X, Y.astype(int), num_classes=3)
    close(flat(got.std_err)[:, 1], flat(summarise(X, Y).std_err), 1e-3)
    assert np.isnan(flat(got.std_err)[:, 2]).all()


def test_an_unfinished_fit_gets_no_standard_errors():
    with pytest.warns(jlogit.ConvergenceWarning):
        got = summarise(X, Y, max_steps=1)
    assert np.isnan(got.covariance).all()
    assert "max_steps" in str(got)


def test_l2_uses_the_penalised_curvature_and_says_so():
    got = summarise(X, Y, l2=30.0)
    p = special.expit(ONES_X @ flat(got.estimate))
    hessian = (ONES_X.T * p * (1 - p)) @ ONES_X
    close(got.covariance, np.linalg.inv(hessian + np.diag([0, 30, 30, 30])))
    close(got.degrees_of_freedom, np.trace(got.covariance @ hessian))
    assert "not valid" in got.notes[0]
    # Two softmax classes share the difference, and so halve its penalty.
    close(summarise(X, Y.astype(int), num_classes=2, l2=60.0).covariance, got.covariance)


def test_l1_zeros_get_no_standard_error():
    got = summarise(X, Y, l1=np.array([0, 0, 1e3]))
    right = sm.Logit(Y, ONES_X[:, :3]).fit(disp=0)
    close(flat(got.std_err), [*right.bse, np.nan], 1e-3)
    assert got.marks[-1] == "zero under L1"
    assert got.degrees_of_freedom == 3


def test_another_reference_class():
    fit = jlogit.fit(X, CLASSES, num_classes=3)
    got, first = (jlogit.summary(fit, X, CLASSES, reference_class=k) for k in (2, 0))
    close(flat(got.estimate), flat(jlogit.with_reference_class(fit.model, 2)))
    close(flat(got.z)[:, 0], -flat(first.z)[:, 2])
    assert got.parameter_names[4] == "1: intercept"
    assert "1 vs 2" in str(got)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": ~Y}, "not the data"),
        ({"x": X * 1.1}, "not the data"),
        ({"sample_weight": WEIGHT * 2}, "not the data"),
        ({"offset": OFFSET}, "not the data"),
        ({"x": X[:, :2]}, "2 features"),
        ({"x": X * np.nan}, "finite"),
        ({"weights": "survey"}, "choose"),
        ({"weights": WEIGHT}, "as sample_weight"),
        ({"covariance": "HC3"}, "choose"),
        ({"covariance": "cluster"}, "needs groups"),
        ({"covariance": "robust", "groups": GROUPS}, "ignore groups"),
        ({"groups": np.zeros(1000)}, "at least two"),
        ({"groups": np.where(Y, np.nan, GROUPS)}, "missing"),
        ({"feature_names": ["a"]}, "3 names"),
        ({"level": 95}, "between 0 and 1"),
        ({"reference_class": 1}, "binary"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        jlogit.summary(jlogit.fit(X, Y), **{"x": X, "y": Y} | change)


def test_traces_stacks_and_huge_models_are_refused():
    fit = jlogit.fit(X, Y)
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(lambda fit: jlogit.summary(fit, X, Y))(fit)
    with pytest.raises(ValueError, match="stack"):
        jlogit.summary(jax.tree.map(lambda leaf: leaf[None], fit), X, Y)
    wide = dataclasses.replace(fit, model=jlogit.Logistic(np.zeros(10**6), np.zeros(())))
    with pytest.raises(ValueError, match="5,000"):
        jlogit.summary(wide, sparse.csr_array((1000, 10**6)), Y)


def test_reference_class_forms():
    model = jlogit.Logistic(X[:3] - X[:3].mean(1, keepdims=True), np.array([1.0, 2, -3]))
    pinned = jax.jit(jlogit.with_reference_class)(model, 1)
    assert not flat(pinned)[:, 1].any()
    close(jlogit.predict_proba(pinned, X), jlogit.predict_proba(model, X))
    close(flat(jlogit.without_reference_class(pinned)), flat(model))
    assert np.isnan(jax.jit(jlogit.with_reference_class)(model, 3).coef).all()
    for k in (3, -1, 1.0, [0]):
        with pytest.raises(ValueError, match="0 to 2"):
            jlogit.with_reference_class(model, k)
    with pytest.raises(ValueError, match="binary"):
        jlogit.with_reference_class(jlogit.Logistic(np.zeros(3), np.zeros(())), 0)


def test_the_levels_of_a_factor_are_compared_with_its_base_level():
    level = np.arange(1000) % 3
    x, y = np.column_stack([level == 1, level == 2]), X[:, 0] + level > 1
    got = jlogit.summary(jlogit.fit(x, y), x, y).marginal_effects
    shares, counts = np.bincount(level, y) / np.bincount(level), np.bincount(level)
    variances = shares * (1 - shares) / counts
    assert_allclose(got.estimate, shares[1:] - shares[0], atol=1e-5)
    assert_allclose(got.std_err, np.sqrt(variances[1:] + variances[0]), rtol=1e-4)


def test_robust_errors_of_binomial_counts_match_statsmodels():
    x, successes, trials = np.arange(6.0)[:, None], np.array([0, 9, 12, 25, 27, 36]), np.full(6, 40)
    fit = jlogit.fit(x, successes / trials, sample_weight=trials)
    got = jlogit.summary(fit, x, successes / trials, sample_weight=trials, covariance="robust")
    counts = np.column_stack([successes, trials - successes])
    right = sm.GLM(counts, sm.add_constant(x), sm.families.Binomial()).fit(cov_type="HC0")
    assert_allclose(flat(got.std_err), right.bse, rtol=1e-4)
