"""Tables, tests, profiles, predictions' intervals and diagnostics, against R and statsmodels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import optimize, sparse, special

import jlogit
from jlogit import likelihoods, links
from tests.regression.test_published import read

RNG = np.random.default_rng(0)
X, OFFSET, GROUPS = RNG.normal(size=(150, 3)), RNG.normal(size=150), RNG.integers(40, size=150)
LATENT = X @ [1.0, -0.5, 0] + RNG.logistic(size=150)
Y, CLASSES = (LATENT > 0).astype(int), np.digitize(LATENT, [-1, 1])
ONES_X = sm.add_constant(X)
KINDS = {
    "probit": (Y, {"link": links.probit}),
    "softmax": (CLASSES, {"num_classes": 3}),
    "ordinal": (CLASSES, {"likelihood": likelihoods.Ordinal(3)}),
}
CRITICAL = 3.841459


def log_probs(kind, parameters, x=X):
    """Each class's, for parameters in the order of a summary."""
    if kind == "ordinal":
        below = special.expit(parameters[:2] - (x @ parameters[2:])[:, None])
        return np.log(np.diff(below, prepend=0, append=1))
    scores = np.c_[np.ones(len(x)), x] @ parameters.reshape(-1, x.shape[1] + 1).T
    if kind == "probit":
        return special.log_ndtr(scores * [-1, 1])
    return special.log_softmax(np.c_[np.zeros(len(x)), scores], 1)


def jacobian(function, point):
    steps = 1e-6 * np.eye(len(point))
    return np.stack([function(point + h) - function(point - h) for h in steps], -1) / 2e-6


def least(loss, start, held=(), value=0.0):
    """The minimum of `loss` with the parameters `held` at `value`."""
    is_free = ~np.isin(np.arange(len(start)), held)
    return optimize.minimize(lambda p: loss(np.where(is_free, p, value)), start, tol=1e-7).fun


@pytest.fixture(scope="module", params=KINDS)
def case(request):
    y, options = KINDS[request.param]
    fit = jlogit.fit(X, y, **options)
    return request.param, y, fit, jlogit.summary(fit, X, y)


def test_a_frame_holds_the_table_in_its_order():
    peer = sm.MNLogit(CLASSES, ONES_X).fit(disp=0)
    table = jlogit.summary(jlogit.fit(X, CLASSES, num_classes=3), X, CLASSES)
    frame = table.to_frame(odds_ratios=True)
    assert list(frame.index[3:5]) == ["1: x2", "2: intercept"]
    right = [peer.params.T.ravel(), peer.pvalues.T.ravel(), np.exp(peer.conf_int()[..., 1].ravel())]
    assert_allclose(frame[["estimate", "p_value", "odds_ratio_upper"]].T, right, atol=1e-5)
    effects = table.marginal_effects.to_frame()
    assert_allclose(effects.estimate["2: x1"], peer.get_margeff().margeff[1, 2], atol=1e-6)
    bare = jlogit.summary(jlogit.fit(X, CLASSES, num_classes=3), X, CLASSES, marginal_effects=False)
    assert bare.marginal_effects is None
    assert repr(bare) == repr(table)
    with pytest.raises(ValueError, match="only under the logit link"):
        jlogit.summary(jlogit.fit(X, Y, link=links.probit), X, Y).to_frame(odds_ratios=True)


def test_wald_tests_equal_statsmodels():
    peer = sm.Logit(Y, ONES_X).fit(disp=0, cov_type="cluster", cov_kwds={"groups": GROUPS})
    table = jlogit.summary(jlogit.fit(X, Y), X, Y, groups=GROUPS)
    matrix = np.array([[0, 1, 2, 0], [1, 0, 0, -1.0]])
    for hypothesis, value, same in [
        (["x1", "x2", "x1"], 0, np.eye(4)[2:]),
        (matrix, [0.5, 0], (matrix, [0.5, 0])),
        ([*matrix, matrix.sum(0)], [0.5, 0, 0.5], (matrix, [0.5, 0])),
    ]:
        got, right = (
            jlogit.wald_test(table, hypothesis, value=value),
            peer.wald_test(same, scalar=True),
        )
        assert got.degrees_of_freedom == 2
        assert_allclose([got.statistic, got.p_value], [right.statistic, right.pvalue], rtol=1e-5)


def test_profiles_and_ratios_equal_those_of_a_general_optimiser(case):
    kind, y, fit, table = case

    def loss(parameters):
        return -log_probs(kind, parameters)[np.arange(len(y)), y].sum()

    start, found = table.parameters, jlogit.profile_intervals(fit, X, y)
    for j, end in (0, found.lower[0]), (len(start) - 2, found.upper[-2]):
        assert_allclose(2 * (least(loss, start, j, end) - loss(start)), CRITICAL, atol=1e-4)
    held = [j for j, name in enumerate(table.parameter_names) if name[-2:] in ("x1", "x2")]
    restricted, smaller = least(loss, start, held), jlogit.fit(5 - X[:, :1], y, **KINDS[kind][1])
    for options in {"drop": ["x1", 2]}, {"nested": (smaller, 5 - X[:, :1])}:
        got = jlogit.likelihood_ratio_test(fit, sparse.csr_array(X), y, **options)
        assert_allclose(got.statistic, 2 * (restricted - loss(start)), atol=1e-6)
        assert_allclose(got.aic, 2 * restricted + 2 * (len(start) - len(held)))
        assert got.degrees_of_freedom == len(held)
    assert jlogit.wald_test(table, ["x1", "x2"]).degrees_of_freedom == len(held)


def test_predictions_have_the_delta_methods_errors(case):
    kind, _, _, table = case
    got, x = jlogit.predict_interval(table, sparse.csr_array(X[:5]), level=0.9), X[:5]
    shown = 1 if kind == "probit" else slice(None)
    scale, back = (special.ndtri, special.ndtr) if shown == 1 else (special.logit, special.expit)

    def probs(parameters):
        return np.exp(log_probs(kind, parameters, x))[:, shown]

    def std_err(function):
        slopes = jacobian(function, table.parameters)
        return np.sqrt((slopes @ table.covariance * slopes).sum(-1))

    assert_allclose([got.estimate, got.std_err], [probs(table.parameters), std_err(probs)], 1e-6)
    margin = 1.644854 * std_err(lambda parameters: scale(probs(parameters)))
    right = [back(scale(got.estimate) + side * margin) for side in (-1, 1)]
    assert_allclose([got.lower, got.upper], right, rtol=1e-5)


def test_cooks_distance_is_a_scoring_step_without_the_row(case):
    kind, y, fit, table = case
    slopes = jacobian(lambda parameters: log_probs(kind, parameters), table.parameters)
    each = np.einsum("nk,nki,nkj->nij", np.exp(log_probs(kind, table.parameters)), slopes, slopes)
    total, got = each.sum(0), jlogit.influence(fit, X, y)
    steps = np.linalg.solve(total - each, slopes[np.arange(len(y)), y, :, None])[..., 0]
    assert_allclose(got.cooks_distance, (steps @ total * steps).sum(1) / len(total), rtol=1e-5)
    assert_allclose(got.leverage, np.einsum("nij,ji->n", each, np.linalg.inv(total)), rtol=1e-5)
    assert_allclose((got.deviance_residual**2).sum(), table.deviance)


def test_successes_out_of_trials_equal_glm():
    frame = read("cbpp")
    x = np.c_[frame.period == 2, frame.period == 3, frame.period == 4, frame.herd]
    y, data = frame.incidence / frame["size"], {"sample_weight": frame["size"]}
    fit = jlogit.fit(x, y, link=links.cloglog, **data)
    table = jlogit.summary(fit, x, y, weights="trials", information="expected", **data)
    assert_allclose([table.log_likelihood, table.aic, table.bic], [-97.75218, 205.50436, 215.63112])
    test = jlogit.likelihood_ratio_test(fit, x, y, drop=3, weights="trials", **data)
    assert_allclose(
        [test.statistic, test.deviance, test.aic], [2.554034, 114.10169, 206.0584], 1e-6
    )
    # R interpolates its profiles.
    upper = jlogit.profile_intervals(fit, x, y, **data).upper
    assert_allclose(upper, [-0.685622, -0.584895, -0.679403, -0.932657, 0.008515], atol=2e-4)
    right = [[0.1542747, 0.0524022, -1.176977, -1.102153], [0.0976582, 0.0699552, 1.471554, 1.7077]]
    assert_allclose(jlogit.influence(fit, x, y, **data).to_frame()[:2], right, atol=1e-6)
    assert_allclose(jlogit.predict_interval(table, x[:2]).upper, [0.3785222, 0.1698603], atol=1e-6)


def test_offsets_and_ignored_rows_equal_statsmodels():
    weight = np.arange(150) % 5 > 0
    x, data = np.where(weight[:, None], X, np.nan), {"sample_weight": weight, "offset": OFFSET}
    y, family, offset = Y[weight], sm.families.Binomial(), OFFSET[weight]
    peer = sm.GLM(y, ONES_X[weight], family, offset).fit(tol=1e-13)
    fit = jlogit.fit(x, Y, **data)
    got, right = jlogit.influence(fit, x, Y, **data).to_frame(), peer.get_influence()
    columns = right.hat_matrix_diag, right.cooks_distance[0], peer.resid_deviance
    assert_allclose(got[weight].T, [*columns, peer.resid_pearson], atol=1e-6)
    assert not got[~weight].to_numpy().any()
    found = jlogit.predict_interval(jlogit.summary(fit, x, Y, **data), X[weight], offset=offset)
    right = peer.get_prediction(ONES_X[weight], offset=offset).conf_int()
    assert_allclose(np.c_[found.lower, found.upper], right, atol=1e-6)
    test = jlogit.likelihood_ratio_test(fit, x, Y, drop=[0, 1, 2], **data)
    assert_allclose(test.statistic, peer.null_deviance - peer.deviance)


@pytest.mark.filterwarnings("ignore::jlogit.ConvergenceWarning")
@pytest.mark.parametrize("firth", [False, True])
def test_separated_data_has_one_sided_or_penalised_profiles(firth):
    frame = read("endometrial")
    x, y = frame[["NV", "PI", "EH"]], frame.HG.to_numpy()
    z, fit = sm.add_constant(x.to_numpy()), jlogit.fit(x, y, firth=firth)

    def loss(parameters):
        scores = z @ parameters
        information = z.T * (special.expit(scores) * special.expit(-scores)) @ z
        prior = np.linalg.slogdet(information)[1] / 2 if firth else 0
        return -special.log_expit((2 * y - 1) * scores).sum() - prior

    start, found = np.array([4, 3, 0, -3.0]), jlogit.profile_intervals(fit, x, y)
    ends, lowest = np.c_[found.lower, found.upper], least(loss, start)
    assert np.argwhere(ends == np.inf).tolist() == ([] if firth else [[1, 1]])
    for j, k in np.argwhere(ends != np.inf):
        assert_allclose(2 * (least(loss, start, j, ends[j, k]) - lowest), CRITICAL, atol=1e-3)
    got = jlogit.likelihood_ratio_test(fit, x, y, drop="NV")
    assert_allclose(got.statistic, 2 * (least(loss, start, 1) - lowest), atol=1e-3)
    assert got.kind.startswith("penalised") == firth


@pytest.mark.filterwarnings("ignore::jlogit.ConvergenceWarning")
@pytest.mark.parametrize("seed", range(3))
def test_an_end_is_infinite_where_a_linear_program_says_so(seed):
    x = np.random.default_rng(seed).normal(size=(14, 3)).round(1)
    y = x[:, 0] + 0.3 * x[:, 1] > 0.05
    found = jlogit.profile_intervals(jlogit.fit(x, y), x, y)
    margins = (2 * y - 1)[:, None] * sm.add_constant(x)
    for side, ends in (-1, found.lower), (1, found.upper):
        best = [optimize.linprog(-side * e, -margins, 0 * y, bounds=(-1, 1)).fun for e in np.eye(4)]
        assert (ends == side * np.inf).tolist() == [value < -1e-9 for value in best]
        assert not np.isnan(ends).any()


@pytest.mark.filterwarnings("ignore::jlogit.ConvergenceWarning")
def test_a_separated_softmax_of_two_classes_has_the_binary_profiles():
    x, y = X[:14], (X[:14, 0] > 0.3 * X[:14, 1]).astype(int)
    got, right = (
        jlogit.profile_intervals(jlogit.fit(x, y, num_classes=k), x, y, parameters="x0")
        for k in (2, None)
    )
    assert_allclose([got.lower, got.upper], [right.lower, right.upper], rtol=1e-4)
    assert 0 < got.lower[0] < got.upper[0] == np.inf


def test_redundant_and_nearly_collinear_columns():
    x = np.c_[X[:, :2], 2 * X[:, 1]]
    fit, right = jlogit.fit(x, Y), jlogit.profile_intervals(jlogit.fit(x[:, :2], Y), x[:, :2], Y)
    assert_allclose(jlogit.profile_intervals(fit, x, Y).upper, [*right.upper[:2], np.nan, np.nan])
    assert jlogit.likelihood_ratio_test(fit, x, Y, drop=2).degrees_of_freedom == 0
    assert jlogit.likelihood_ratio_test(fit, x, Y, drop=[1, 2]).degrees_of_freedom == 1
    errors = jlogit.predict_interval(jlogit.summary(fit, x, Y), [[1, 0, 0], [1, 1, 0]]).std_err
    assert np.isnan(errors).tolist() == [False, True]

    years, found = (10 * X[:, :1]).round(), []
    for x in (years + 2000) ** [1, 2, 3], years ** [1, 2, 3]:
        fit = jlogit.fit(x, Y)
        test = jlogit.likelihood_ratio_test(fit, x, Y, nested=(jlogit.fit(years, Y), years))
        found.append([test.statistic, jlogit.profile_intervals(fit, x, Y).upper[3]])
    assert_allclose(*found, rtol=1e-5)


def test_a_row_that_fixes_a_parameter_has_no_cooks_distance():
    x, y = np.c_[X, np.arange(150) == 0], np.append(0.5, Y[1:])
    got = jlogit.influence(jlogit.fit(x, y), x, y)
    assert_allclose(got.leverage[0], 1)
    assert np.flatnonzero(np.isnan(got.cooks_distance)).tolist() == [0]


def test_nothing_compiles(case, compilations):
    kind, y, x = case[0], case[1][:61], X[:61, :2]
    with compilations() as events:
        fit = jlogit.fit(x, y, **KINDS[kind][1])
        table = jlogit.summary(fit, x, y)
        table.to_frame(), jlogit.wald_test(table, "x0"), jlogit.predict_interval(table, x)
        jlogit.likelihood_ratio_test(fit, x, y, drop=0), jlogit.influence(fit, x, y)
        jlogit.profile_intervals(fit, x, y, parameters="x0")
    assert not events


@pytest.mark.filterwarnings("ignore::jlogit.ConvergenceWarning")
def test_what_has_no_answer_is_refused():
    fit, first, weight = jlogit.fit(X, Y), X[:, :1], 0.5 + Y
    table, few = jlogit.summary(fit, X, Y), jlogit.summary(fit, X, Y, groups=GROUPS % 3)
    named = pd.DataFrame(X, columns=["a", "b", "c"])

    def nested(x, y=Y, **options):
        return jlogit.likelihood_ratio_test(fit, X, Y, nested=(jlogit.fit(x, y, **options), x))

    def summarise(x, y=Y, **options):
        return jlogit.summary(jlogit.fit(x, y), x, y, **options)

    cases = {
        "different rows": lambda: nested(first[1:], Y[1:]),
        "in nested, this is not the data": lambda: nested(first, Y[::-1]),
        "not nested": lambda: nested(first**2),
        "in nested, .* without l1 or l2": lambda: nested(first, l2=1),
        "differ in their likelihood": lambda: nested(first, link=links.probit),
        "either drop": lambda: jlogit.likelihood_ratio_test(fit, X, Y),
        "from 0 to 2": lambda: jlogit.likelihood_ratio_test(fit, X, Y, drop=3),
        "holds flags": lambda: jlogit.likelihood_ratio_test(fit, X, Y, drop=[True, False, True]),
        "without l1 or l2": lambda: jlogit.profile_intervals(jlogit.fit(X, Y, l1=1), X, Y),
        "not the data": lambda: jlogit.profile_intervals(jlogit.fit(X, Y, firth=True), X, 1 - Y),
        "sampling weights": lambda: jlogit.profile_intervals(
            jlogit.fit(X, Y, sample_weight=weight), X, Y, sample_weight=weight
        ),
        "at its optimum": lambda: jlogit.influence(jlogit.fit(X, Y, max_steps=1), X, Y),
        "needs whole numbers": lambda: summarise(X, Y / 2, weights="trials"),
        "'x7' is no name": lambda: jlogit.wald_test(table, "x7"),
        "rows of 4 numbers": lambda: jlogit.wald_test(table, [1, -1]),
        "contradict": lambda: jlogit.wald_test(table, ["x0", "x0"], value=[0, 1]),
        "singular": lambda: jlogit.wald_test(few, np.eye(4)),
        r"no standard error \(not identified": lambda: jlogit.wald_test(
            summarise(X[:, [0, 0]]), "x0"
        ),
        "result of jlogit.summary": lambda: jlogit.wald_test(fit, "x0"),
        r"x\[0, 0\] is nan": lambda: jlogit.predict_interval(table, np.nan * X),
        "other places": lambda: jlogit.predict_interval(summarise(named), named[["b", "a", "c"]]),
    }
    for message, call in cases.items():
        with pytest.raises(ValueError, match=message):
            call()
