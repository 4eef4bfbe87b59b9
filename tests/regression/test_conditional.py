"""Conditional logit against enumeration, R's `clogit` and statsmodels."""

import itertools

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, sparse, special
from statsmodels.discrete.conditional_models import ConditionalLogit

import jlogit
from jlogit import Status
from tests.regression.test_published import read

RNG = np.random.default_rng(0)
SIZES = RNG.integers(1, 9, 40)
STRATA = RNG.permutation(np.repeat(np.arange(40), SIZES))
X, OFFSET = RNG.normal(size=(len(STRATA), 3)), RNG.normal(size=len(STRATA))
Y = X @ [1.0, -0.5, 0] + RNG.normal(size=40)[STRATA] + RNG.logistic(size=len(STRATA)) > 0
WEIGHT = RNG.integers(1, 4, 40)[STRATA]


def enumerated(scores, y=Y, strata=STRATA):
    """Each set's log-likelihood and each row's chance of being a case, from every choice."""
    log_likelihood, chances = [], np.zeros(len(y))
    for label in np.unique(strata):
        rows = np.flatnonzero(strata == label)
        choices = np.array(list(itertools.combinations(rows, int(y[rows].sum()))), int)
        sums = scores[choices].sum(1)
        log_likelihood.append(scores[rows] @ y[rows] - special.logsumexp(sums))
        np.add.at(chances, choices, special.softmax(sums)[:, None])
    return np.array(log_likelihood), chances


def summarise(x, y=Y, strata=STRATA, **data):
    fit = jlogit.fit_conditional(x, y, strata, **data)
    return jlogit.summary(fit, x, y, strata=strata, **data)


@pytest.mark.parametrize(
    ("sets", "estimate", "std_err", "log_likelihoods"),
    [
        ("stratum", [1.985876, 1.409012], [0.352444, 0.360712], [-90.779355, -64.202237]),
        # Three sets, with up to 40 cases in 120 rows.
        ("education", [1.187196, 0.422850], [0.210565, 0.207811], [-151.539395, -133.400236]),
    ],
)
def test_infert_equals_clogit(sets, estimate, std_err, log_likelihoods):
    frame = read("infert")
    got = summarise(frame[["spontaneous", "induced"]], frame.case, frame[sets])
    assert_allclose([got.parameters, got.std_err.coef], [estimate, std_err], atol=1e-6)
    assert_allclose([-got.null_deviance / 2, got.log_likelihood], log_likelihoods, atol=1e-6)
    assert_allclose(got.bic, 2 * np.log(83) - 2 * log_likelihoods[1], atol=1e-5)


def test_equals_statsmodels_and_counts_the_sets_without_information():
    cases = np.bincount(STRATA, Y)
    is_used = ((cases > 0) & (cases < SIZES))[STRATA]
    peer = ConditionalLogit(Y[is_used], X[is_used], groups=STRATA[is_used]).fit(method="newton")
    fit = jlogit.fit_conditional(sparse.csr_array(X), 2 * Y - 1, STRATA.astype(str))
    got = jlogit.summary(fit, X, Y, strata=STRATA)
    assert_allclose([got.parameters, got.std_err.coef], [peer.params, peer.bse], rtol=1e-5)
    unused = len(set(STRATA[~is_used]))
    assert (int(fit.num_sets), int(fit.num_uninformative)) == (40, unused) and unused > 3
    assert f"in 40 sets, of which {unused} carry no information" in repr(got)


def test_weights_offsets_and_a_penalty_reach_the_enumerated_optimum():
    l2 = np.array([0.0, 2.0, 5.0])
    fit = jlogit.fit_conditional(X, Y, STRATA, sample_weight=WEIGHT, offset=OFFSET, l2=l2)
    coef = np.asarray(fit.model.coef, float)
    log_likelihood, chances = enumerated(X @ coef + OFFSET)
    assert_allclose((WEIGHT * (Y - chances)) @ X, l2 * coef, atol=1e-5)
    weight = np.bincount(STRATA, WEIGHT) / SIZES
    assert_allclose(fit.objective, l2 @ coef**2 / 2 - weight @ log_likelihood, rtol=1e-6)
    got = jlogit.predict_conditional(fit.model, X, STRATA, y=Y, offset=OFFSET)
    assert_allclose(got, chances, atol=1e-12)


@pytest.mark.parametrize("covariance", ["model", "robust"])
def test_a_weight_repeats_a_set_and_zero_drops_a_row(covariance):
    weight = np.where(np.arange(len(Y)) % 11, WEIGHT, 0)
    rows = np.repeat(np.arange(len(Y)), weight)
    strata = 3 * STRATA[rows] + np.concatenate([np.arange(count) for count in weight])
    x = np.where(weight[:, None] > 0, X, np.nan)
    fit = jlogit.fit_conditional(x, Y, STRATA, sample_weight=weight)
    got = jlogit.summary(fit, x, Y, strata=STRATA, sample_weight=weight, covariance=covariance)
    fit = jlogit.fit_conditional(X[rows], Y[rows], strata)
    right = jlogit.summary(fit, X[rows], Y[rows], strata=strata, covariance=covariance)
    assert_allclose(got.covariance, right.covariance, rtol=1e-5)
    assert_allclose(got.bic, right.bic)


def test_sandwiches_sum_the_gradients_of_sets():
    fit = jlogit.fit_conditional(X, Y, STRATA)
    bread = jlogit.summary(fit, X, Y, strata=STRATA).covariance
    residuals = Y - enumerated(X @ np.asarray(fit.model.coef, float))[1]
    factor = 20 / 19 * (len(Y) - 1) / (len(Y) - 3)
    for options, labels, scale in [
        ({"covariance": "robust"}, STRATA, 1),
        ({"groups": STRATA // 2}, STRATA // 2, factor),
    ]:
        sums = pd.DataFrame(residuals[:, None] * X).groupby(labels).sum().to_numpy()
        got = jlogit.summary(fit, X, Y, strata=STRATA, **options).covariance
        assert_allclose(got, scale * bread @ sums.T @ sums @ bread, rtol=1e-6)


def test_choices_among_alternatives_are_a_softmax():
    x = X[:150, :1]
    chosen = (x * [0, 1, -1] + np.random.default_rng(1).gumbel(size=(150, 3))).argmax(1)
    long = np.kron(np.c_[np.ones(150), x], np.eye(3)[:, 1:])
    strata, y = np.repeat(np.arange(150), 3), np.eye(3)[chosen].ravel()
    got, softmax = summarise(long, y, strata), jlogit.fit(x, chosen, num_classes=3)
    right = jlogit.summary(softmax, x, chosen)
    assert_allclose(got.z.coef, np.r_[right.z.intercept[1:], right.z.coef[0, 1:]], atol=1e-5)
    probs = jlogit.predict_conditional(got.estimate, long, strata)
    assert_allclose(probs, np.ravel(jlogit.predict_proba(softmax.model, x)), atol=1e-6)


def test_a_set_whose_sums_would_overflow_is_fitted():
    # One 2 x 2 table, whose conditional estimate matches the mean of Fisher's distribution.
    counts = [500, 100, 200, 500]
    x, y = np.repeat([1.0, 1, 0, 0], counts)[:, None], np.repeat([1, 0, 1, 0], counts)
    k = np.arange(601)
    log_choices = -special.gammaln([k + 1, 601 - k, 701 - k, k + 1]).sum(0)
    right = optimize.brentq(lambda b: special.softmax(log_choices + b * k) @ k - 500, 0, 5)
    assert_allclose(jlogit.fit_conditional(x, y, 0 * y).model.coef, [right], rtol=1e-6)


def test_constant_redundant_and_shifted_columns():
    # The first is constant within sets but for rounding.
    age = (STRATA + 0.1) * (X[:, 0] + 7) / (X[:, 0] + 7)
    x = pd.DataFrame({"age": age, "a": X[:, 0] + 1e6 * STRATA, "b": X[:, 1], "c": 2 * X[:, 1]})
    with pytest.warns(UserWarning, match="constant within every informative set in column 'age'"):
        got = summarise(x)
    assert got.marks == ("constant within sets", "", "not identified", "not identified")
    right = summarise(X[:, :2])
    assert_allclose([got.z.coef[1], got.aic], [right.z.coef[0], right.aic], rtol=1e-6)


def test_separation_is_reported_and_leaves_the_other_columns_their_limits():
    is_marked = Y & (np.arange(len(Y)) % 7 == 0)
    x = pd.DataFrame({"a": X[:, 0], "marker": is_marked})
    with pytest.warns(jlogit.ConvergenceWarning, match="separated in sets along column 'marker'"):
        fit = jlogit.fit_conditional(x, Y, STRATA)
    got = jlogit.summary(fit, x, Y, strata=STRATA)
    assert fit.status == Status.SEPARATED and got.marks == ("", "separated")
    right = summarise(X[~is_marked, :1], Y[~is_marked], STRATA[~is_marked])
    assert_allclose(got.z.coef[0], right.z.coef[0], rtol=1e-4)
    assert jlogit.profile_intervals(fit, x, Y, strata=STRATA).upper[1] == np.inf


def test_profile_and_likelihood_ratio_equal_the_enumerated_ones():
    x = X[:, :2]
    fit = jlogit.fit_conditional(x, Y, STRATA)

    def statistic(value):
        least = optimize.minimize_scalar(lambda b: -enumerated(x @ [value, b])[0].sum())
        return 2 * (least.fun - float(fit.objective))

    found = jlogit.profile_intervals(fit, x, Y, strata=STRATA, parameters="x0")
    assert_allclose([statistic(*found.lower), statistic(*found.upper)], 3.841459, atol=1e-4)
    got = jlogit.likelihood_ratio_test(fit, x, Y, drop=0, strata=STRATA)
    assert_allclose(got.statistic, statistic(0), atol=1e-4)


def test_nothing_compiles(compilations):
    with compilations() as events:
        fit = jlogit.fit_conditional(X[:77], Y[:77], STRATA[:77])
        repr(jlogit.summary(fit, X[:77], Y[:77], strata=STRATA[:77]))
        jlogit.predict_conditional(fit.model, X[:31], STRATA[:31])
    assert fit.converged and not events


def test_bad_input_is_named():
    fit = jlogit.fit_conditional(X, Y, STRATA)
    table, one_set = jlogit.summary(fit, X, Y, strata=STRATA), np.zeros(20_000)
    cases = {
        "strata has shape": lambda: jlogit.fit_conditional(X, Y, STRATA[1:]),
        "strata has missing": lambda: jlogit.fit_conditional(X, Y, np.where(Y, np.nan, 1)),
        "no set has both": lambda: jlogit.fit_conditional(X, Y, np.arange(len(Y))),
        "a case or is not": lambda: jlogit.fit_conditional(X, Y / 2, STRATA),
        "nothing to fit": lambda: jlogit.fit_conditional(STRATA[:, None], Y, STRATA),
        "sample_weight differs": lambda: jlogit.fit_conditional(X, Y, STRATA, sample_weight=1 + Y),
        "past the limit": lambda: jlogit.fit_conditional(
            one_set[:, None], np.arange(20_000) % 2, one_set
        ),
        "outside jit": lambda: jax.jit(lambda x: jlogit.fit_conditional(x, Y, STRATA))(X),
        "pass the strata": lambda: jlogit.summary(fit, X, Y),
        "not the data": lambda: jlogit.summary(fit, X, Y, strata=STRATA // 2),
        "groups differs": lambda: jlogit.summary(fit, X, Y, strata=STRATA, groups=Y),
        "for clusters": lambda: jlogit.summary(jlogit.fit(X, Y), X, Y, strata=STRATA),
        "not independent": lambda: jlogit.influence(fit, X, Y),
        "for a row alone": lambda: jlogit.predict_interval(table, X),
    }
    for message, call in cases.items():
        with pytest.raises(ValueError, match=message):
            call()
