"""Multilevel fits, against lme4's figures and against Laplace's approximation by dense matrices."""

import dataclasses

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, linalg, sparse, special, stats

import jlogit
from evaluation import multilevel
from evaluation.multilevel import Study
from jlogit import ConvergenceWarning, GroupTerm, Status, links
from jlogit.regression._multilevel import crossings, elimination
from tests.storage.same import assert_same

RNG, ROWS = np.random.default_rng(0), 400
X = RNG.normal(size=(ROWS, 2))
WARD, RATER = np.arange(ROWS) % 24, RNG.integers(7, size=ROWS)
CLINIC = WARD % 6
BY_WARD, SLOPE, BY_RATER, BY_CLINIC = (RNG.normal(size=24)[g] for g in (WARD, WARD, RATER, CLINIC))
NOISE = RNG.logistic(size=ROWS)
Y = X @ [1, -0.5] + BY_WARD + SLOPE * X[:, 0] + BY_RATER + BY_CLINIC > NOISE
TRIALS = RNG.integers(1, 9, ROWS)
SHARES = RNG.binomial(TRIALS, special.expit(X[:, 0] + BY_WARD)) / TRIALS

STUDIES = {
    "intercepts": Study(X, Y, [(WARD, None)]),
    "slopes": Study(X, Y, [(WARD, X[:, :1])]),
    "nested": Study(X, Y, [(CLINIC, None), (WARD, None)]),
    "crossed": Study(X, Y, [(RATER, None), (WARD, None)]),
    "all_three": Study(X, Y, [(WARD, X[:, :1]), (RATER, None), (CLINIC, None)]),
    "counts": Study(X, SHARES, [(WARD, None)], TRIALS),
    "a_level_for_each_count": Study(X[:60], SHARES[:60], [(np.arange(60), None)], TRIALS[:60]),
}


def fitted(study, **options):
    terms = [GroupTerm(*term) for term in study.terms]
    return jlogit.fit_multilevel(study.x, study.y, terms, sample_weight=study.weight, **options)


def errors(fit):
    return np.sqrt(fit.covariance.diagonal())


@pytest.fixture(scope="module")
def crossed():
    terms = [GroupTerm(WARD, X[:, :1], name="ward"), GroupTerm(RATER, name="rater")]
    return jlogit.fit_multilevel(X, Y, terms)


def assert_like_glmer(fit, log_likelihood, estimate, std_err, variances, units=1):
    assert fit.converged
    assert not fit.is_singular
    assert fit.log_likelihood == pytest.approx(log_likelihood, abs=0.005)
    assert_allclose(fit.estimate * units, estimate, atol=0.001)
    assert_allclose(errors(fit) * units, std_err, atol=0.005)
    assert_allclose(fit.variances.estimate, variances, atol=0.001)


def test_crossed_verbagg_matches_glmer():
    estimate = [0.19925, 0.05741, 0.32061, -1.05865, -2.10507, -1.05527]
    std_err = [0.40572, 0.01679, 0.19158, 0.25702, 0.25902, 0.21053]
    assert_like_glmer(fitted(multilevel.verbagg()), -4075.70, estimate, std_err, [1.33953, 0.49524])


def test_contraception_matches_glmer():
    estimate = [-1.006374, 0.06256, -0.4635, 0.860382, 0.692922]
    std_err = [0.167892, 0.07840, 0.0716, 0.147353, 0.119668]
    fit, decades = fitted(multilevel.contraception()), [1, 10, 100, 1, 1]
    assert_like_glmer(fit, -2373.1858 / 2, estimate, std_err, [0.473985], decades)


def test_contraception_with_correlated_slopes_matches_glmer():
    estimate = [-1.03723, 0.05791, -0.45535, 0.87229, 0.77018]
    std_err = [0.18011, 0.07983, 0.07294, 0.15015, 0.16408]
    fit, decades = fitted(multilevel.contraception(urban_varies=True)), [1, 10, 100, 1, 1]
    assert_like_glmer(fit, -1180.488, estimate, std_err, [0.61842, 0.73848, -0.794], decades)


def test_the_counts_of_cbpp_match_glmer():
    fit = fitted(multilevel.cbpp())
    assert -2 * fit.log_likelihood == pytest.approx(184.0527, abs=0.001)
    assert_allclose(fit.estimate, [-1.39855, -0.99234, -1.12868, -1.58030], atol=5e-4)
    assert fit.model.terms[0].std == pytest.approx(0.64223, abs=5e-4)


def derivatives(function, point, step=1e-3):
    """The gradient and the Hessian, by central differences of values."""
    moves, middle = step * np.eye(len(point)), function(point)

    def second(move):
        return (function(point + move) - 2 * middle + function(point - move)) / step**2

    gradient = np.array([function(point + m) - function(point - m) for m in moves]) / (2 * step)
    hessian = np.diag([second(move) for move in moves])
    for i, j in zip(*np.triu_indices(len(point), 1), strict=True):
        hessian[i, j] = (second(moves[i] + moves[j]) - hessian[i, i] - hessian[j, j]) / 2
        hessian[j, i] = hessian[i, j]
    return gradient, hessian


def assert_is_the_maximum(function, point, fit):
    """Returns the errors that the function's curvature gives."""
    gradient, hessian = derivatives(function, point)
    assert (np.linalg.eigvalsh(hessian) < 0).all()
    covariance, count = np.linalg.inv(-hessian), len(fit.estimate)
    assert gradient @ covariance @ gradient < 1e-6
    assert_allclose(fit.covariance, covariance[:count, :count], atol=1e-4, rtol=1e-3)
    return np.sqrt(covariance.diagonal())


@pytest.mark.parametrize("name", STUDIES)
def test_the_fit_is_the_maximum_of_the_dense_approximation(name):
    study = STUDIES[name]
    fit = fitted(study)
    assert fit.converged
    assert not fit.is_singular

    def laplace(params):
        """The parameters are those of the tables: weights, then deviations and any correlation."""
        roots, rest = [], list(params[3:])
        for _, slopes in study.terms:
            if slopes is None:
                roots.append(np.array([[rest.pop(0)]]))
            else:
                first, second, r = (rest.pop(0) for _ in range(3))
                roots.append(np.array([[first, 0], [second * r, second * np.sqrt(1 - r**2)]]))
        return multilevel.dense_laplace(study, params[0] + study.x @ params[1:3], roots)

    point = np.append(fit.estimate, fit.variances.estimate)
    std_err = assert_is_the_maximum(lambda params: laplace(params).log_likelihood, point, fit)
    assert_allclose(fit.variances.std_err, std_err[3:], rtol=2e-3)
    right, trials = laplace(point), 1 if study.weight is None else study.weight
    choices = np.log(special.binom(trials, trials * study.y)).sum()
    assert fit.log_likelihood == pytest.approx(right.log_likelihood + choices, abs=1e-7)
    for term, effects, std_err in zip(fit.model.terms, right.effects, right.std_err, strict=True):
        assert_allclose(term.estimate, effects, atol=1e-5)
        assert_allclose(term.std_err, std_err, atol=1e-5)


@pytest.mark.parametrize(
    ("link", "cdf"), [(links.probit, stats.norm), (links.cloglog, stats.gumbel_l)], ids=["p", "c"]
)
def test_other_links_use_fishers_information_as_lme4_does(link, cdf):
    fit = fitted(STUDIES["intercepts"], link=link)

    def laplace(params):
        mode, sd = np.zeros(24), params[3]
        for _ in range(60):
            scores = params[0] + X @ params[1:3] + sd * mode[WARD]
            p, density = cdf.cdf(scores), cdf.pdf(scores)
            ratio = density / (p * cdf.sf(scores))
            precision = 1 + sd**2 * np.bincount(WARD, density * ratio)
            mode += 0.8 * (sd * np.bincount(WARD, (Y - p) * ratio) - mode) / precision
        return stats.bernoulli.logpmf(Y, p).sum() - (mode**2 + np.log(precision)).sum() / 2

    point = np.append(fit.estimate, fit.variances.estimate)
    assert fit.log_likelihood == pytest.approx(laplace(point), abs=1e-6)
    assert_is_the_maximum(laplace, point, fit)


@pytest.mark.parametrize(
    "settings",
    [
        {"_PER_PAIR": 0},
        {"_PER_PAIR": 0, "_PAIRS_AT_ONCE": 1, "_MOST_KEPT": 0},
        {"_PER_PAIR": 1e9, "_NUMBERS_AT_ONCE": 1},
        {"_PER_PAIR": 2},
    ],
    ids=["pairs", "pairs_in_parts", "blocks", "both"],
)
def test_elimination_agrees_with_the_dense_matrix(settings, monkeypatch):
    for name, value in settings.items():
        monkeypatch.setattr(crossings, name, value)
    rng = np.random.default_rng(0)
    inner, other = np.append(np.arange(60), rng.geometric(0.1, 240) % 60), np.arange(300) % 7
    groups = [inner, inner, inner % 20, inner % 4, other, other, rng.permutation(300) % 5]
    pattern = elimination.Pattern(groups, 4)
    a, weight, values = rng.normal(size=(7, 300)), rng.random(300), rng.normal(size=pattern.size)
    dense = np.hstack([np.eye(g.max() + 1)[g] * z[:, None] for g, z in zip(groups, a, strict=True)])
    precision = np.eye(pattern.size) + dense.T * weight @ dense
    factor, inverse = elimination.Factor(pattern, a, weight), linalg.inv(precision)
    assert factor.log_determinant() == pytest.approx(np.linalg.slogdet(precision)[1])
    assert_allclose(factor.solve(values), inverse @ values, atol=1e-12)
    found = list(factor.row_covariances())
    assert len(found) == 28
    for i, j, covariances in found:
        assert_allclose(covariances, inverse[pattern.effects[i], pattern.effects[j]], atol=1e-12)


def test_alike_groups_have_a_variance_of_exactly_zero_and_the_pooled_fit():
    x, y = np.tile(X[:40], (10, 1)), np.tile(Y[:40], 10)
    fit = jlogit.fit_multilevel(x, y, GroupTerm(np.arange(400) // 40))
    pooled = jlogit.summary(jlogit.fit(x, y), x, y)
    assert fit.converged
    assert fit.is_singular
    assert (fit.variances.estimate.tolist(), fit.variances.marks) == ([0], ("at zero",))
    assert not np.any(fit.model.terms[0].estimate)
    assert fit.log_likelihood == pytest.approx(pooled.log_likelihood)
    assert_allclose(fit.summary().std_err.coef, pooled.std_err.coef, rtol=1e-4)
    assert "at zero" in str(fit.summary())


@pytest.mark.parametrize("sign", [1, -1])
def test_a_correlation_at_its_limit_is_exact_and_marked(sign):
    # These proportions have no noise, and each group's slope is a multiple of its intercept.
    y = special.expit(X[:, 0] + BY_WARD * (1 + sign * X[:, 0] / 2))
    study = Study(X, y, [(WARD, X[:, :1])], np.full(ROWS, 4))
    fit = fitted(study)
    assert fit.converged
    assert fit.variances.estimate[2] == sign
    assert fit.variances.marks == ("singular", "singular", "at its limit")

    def laplace(params):
        root = np.array([[params[3], 0], params[4:]])
        return multilevel.dense_laplace(study, params[0] + X @ params[1:3], [root]).log_likelihood

    assert_is_the_maximum(laplace, np.r_[fit.estimate, fit.model.terms[0].std * [1, sign], 0], fit)


def assert_same_fit(fit, right):
    assert fit.log_likelihood == pytest.approx(right.log_likelihood, abs=1e-6)
    assert_allclose(fit.estimate, right.estimate, atol=1e-4)
    assert_allclose(fit.covariance, right.covariance, atol=1e-4)
    assert_allclose(fit.variances.estimate, right.variances.estimate, atol=1e-4)


def test_a_weight_repeats_its_row_and_zero_hides_anything():
    weight = np.arange(ROWS) % 5
    x, labels = np.where(weight[:, None], X, np.nan), np.where(weight, WARD, np.nan)
    fit = fitted(Study(x, np.where(weight, Y, 7), [(labels, x[:, :1])], weight))
    rows = np.repeat(np.arange(ROWS), weight)
    repeated = fitted(Study(X[rows], Y[rows], [(WARD[rows], X[rows, :1])]))
    assert_same_fit(fit, repeated)
    assert fit.summary().bic == pytest.approx(repeated.summary().bic)


def test_an_offset_moves_the_weights_by_itself():
    study = STUDIES["crossed"]
    fit, plain = fitted(study, offset=100 + 2 * X[:, 1]), fitted(study)
    assert_same_fit(dataclasses.replace(fit, estimate=fit.estimate + np.array([100, 0, 2])), plain)


def test_the_order_of_rows_and_the_form_of_the_input_do_not_matter(crossed):
    rows = np.random.default_rng(0).permutation(ROWS)
    pairs = list(zip(CLINIC[rows].astype(str), WARD[rows] // 6, strict=True))
    terms = [GroupTerm(pairs, X[rows, :1]), GroupTerm(pd.Categorical(RATER[rows].astype(str)))]
    fit = jlogit.fit_multilevel(sparse.csr_array(X[rows]), 2 * Y[rows] - 1, terms)
    assert_same_fit(fit, crossed)


def test_raw_columns_give_the_fit_of_scaled_ones(crossed):
    units = np.array([1e4, 1e-6])
    x = X * units + [1.7e9, 0]
    terms = [GroupTerm(WARD, x[:, :1]), GroupTerm(RATER)]
    fit = jlogit.fit_multilevel(x, Y, terms)
    assert fit.log_likelihood == pytest.approx(crossed.log_likelihood, abs=1e-6)
    assert_allclose(fit.estimate[1:] * units, crossed.estimate[1:], atol=1e-4)
    assert_allclose(errors(fit)[1:] * units, errors(crossed)[1:], atol=1e-4)
    right = jlogit.predict_multilevel(crossed.model, X, [GroupTerm(WARD, X[:, :1]), terms[1]])
    assert_allclose(jlogit.predict_multilevel(fit.model, x, terms), right, atol=1e-4)
    with pytest.raises(ValueError, match="x64"):
        jax.jit(jlogit.predict_multilevel)(fit.model, x, terms)


def test_collinear_columns_have_no_errors_and_leave_the_rest():
    plain, study = fitted(STUDIES["intercepts"]), Study(np.c_[X, 2 * X[:, 1]], Y, [(WARD, None)])
    fit = fitted(study)
    assert fit.marks == ("", "", "not identified", "not identified")
    assert_allclose(errors(fit), [*errors(plain)[:2], np.nan, np.nan], rtol=1e-4)
    assert fit.summary().aic == pytest.approx(plain.summary().aic)


def test_a_separating_column_is_marked_and_the_rest_is_the_fit_without_its_rows():
    flag = Y & (np.arange(ROWS) < 30)
    with pytest.warns(ConvergenceWarning, match="separated along column 2"):
        fit = fitted(Study(np.c_[X, flag], Y, [(WARD, None)]))
    rest = fitted(Study(X, Y, [(WARD, None)], 1 - flag))
    assert fit.marks == ("", "", "", "separated")
    assert_allclose(fit.estimate[:3], rest.estimate, atol=1e-4)
    assert_allclose(errors(fit), [*errors(rest), np.nan], atol=1e-4)


@pytest.mark.parametrize(
    ("y", "slopes"), [(WARD < 9, None), (X[:, 0] > BY_WARD, None), (X[:, 0] * SLOPE > 0, X[:, :1])]
)
def test_groups_that_separate_the_classes_give_no_estimate(y, slopes):
    with pytest.warns(ConvergenceWarning, match="effects of 'ward' separate the classes"):
        fit = jlogit.fit_multilevel(X, y, GroupTerm(WARD, slopes, name="ward"))
    assert fit.status == Status.SEPARATED
    assert np.isnan([*errors(fit), *fit.variances.std_err]).all()


def test_a_poor_approximation_warns():
    y = (WARD < 9) ^ np.isin(np.arange(ROWS), [0, 24, 48, 72])
    with pytest.warns(ConvergenceWarning, match="approximation may be far off"):
        jlogit.fit_multilevel(X[:, :0], y, GroupTerm(WARD))


def test_an_unfinished_fit_warns_and_has_no_errors():
    with pytest.warns(ConvergenceWarning, match="raise max_steps"):
        fit = fitted(STUDIES["slopes"], max_steps=1)
    assert np.isnan(fit.covariance).all()
    assert "DID NOT CONVERGE" in str(fit.summary())


NEW_X = np.array([[0.5, 1.0], [-1.0, 0.0], [2.0, 0.3], [1.0, 1.0]])
NEW_TERMS = [GroupTerm(np.array([3, 3, 99, -1]), NEW_X[:, :1]), GroupTerm(np.array([2, 7, 2, 9]))]


def test_seen_groups_have_their_effects_and_new_ones_are_integrated(crossed):
    ward, rater = crossed.model.terms
    z, (new_ward, new_rater) = np.c_[np.ones(4), NEW_X[:, 0]], np.array([[0, 0, 1, 1], [0, 1] * 2])
    mean = crossed.estimate[0] + NEW_X @ crossed.estimate[1:]
    mean += (1 - new_ward) * (z @ ward.estimate[3]) + (1 - new_rater) * rater.estimate[2, 0]
    sd = np.sqrt(new_ward * (z @ ward.covariance * z).sum(1) + new_rater * rater.std**2)
    mean = np.asarray(mean)
    right = integrate.quad_vec(lambda u: special.expit(mean + sd * u) * stats.norm.pdf(u), -9, 9)[0]
    arguments = crossed.model, NEW_X, NEW_TERMS
    assert_allclose(jlogit.multilevel_scores(*arguments), [mean, sd], atol=1e-5)
    assert_allclose(jlogit.predict_multilevel(*arguments), right, atol=1e-5)
    assert_allclose(jax.jit(jlogit.predict_multilevel)(*arguments), right, atol=1e-5)
    typical = jlogit.predict_multilevel(*arguments, unseen="zero", offset=np.ones(4))
    assert_allclose(typical, special.expit(mean + 1), atol=1e-5)


def test_predictions_differentiate_and_a_traced_nan_spoils_only_its_row(crossed):
    def probability(x):
        terms = [dataclasses.replace(NEW_TERMS[0], slopes=x[:, :1]), NEW_TERMS[1]]
        return jlogit.predict_multilevel(crossed.model, x, terms)

    x, move = NEW_X * np.array([1, np.nan, 1, 1])[:, None], np.array([0.01, 0])
    slopes = jax.jit(jax.grad(lambda x: probability(x).sum()))(NEW_X)[:, 0]
    right = (probability(NEW_X + move) - probability(NEW_X - move)) / 0.02
    assert_allclose(slopes, right, atol=1e-3)
    assert np.isnan(jax.jit(probability)(x)).tolist() == [False, True, False, False]


def test_fitting_and_predicting_compile_nothing(compilations):
    with compilations() as events:
        fit = fitted(STUDIES["crossed"])
        str(fit.summary())
        jlogit.predict_multilevel(fit.model, X[:13])
    assert not events


def test_names_reach_the_tables_and_survive_a_file(tmp_path):
    frame = pd.DataFrame({"dose": X[:, 0], "age": X[:, 1], "ward": [f"<w{k}>" for k in WARD]})
    x, terms = frame[["dose", "age"]], GroupTerm(frame["ward"], frame[["dose"]])
    fit = jlogit.fit_multilevel(x, Y, terms)
    assert list(fit.summary().to_frame().index) == ["intercept", "dose", "age"]
    assert "ward: cor(intercept, dose)" in str(fit.summary())
    effects = fit.model.terms[0].to_frame().set_index(["level", "column"])["estimate"]
    right = fitted(STUDIES["slopes"]).model.terms[0].estimate[11, 1]
    assert effects["<w11>", "dose"] == pytest.approx(float(right), abs=1e-4)

    jlogit.save(tmp_path / "fit", (fit, fit.summary()))
    loaded, table = jlogit.load(tmp_path / "fit")
    assert_same(loaded, fit)
    assert str(table) == str(fit.summary())
    probs = jax.jit(jlogit.multilevel_scores)(loaded.model, X, loaded.model.locate(terms))
    assert_allclose(probs, jlogit.multilevel_scores(fit.model, x, terms), atol=1e-5)
    with pytest.raises(ValueError, match="the model's term is 'ward'"):
        jlogit.predict_multilevel(loaded.model, x, GroupTerm(frame["ward"], frame[["age"]]))


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        (WARD, "pass jlogit.GroupTerm"),
        (GroupTerm(0 * WARD, name="site"), "'site' has one level"),
        (GroupTerm(np.arange(ROWS)), "one row of one class"),
        (GroupTerm(WARD[1:]), "one label per row"),
        (GroupTerm(np.where(WARD, WARD, np.nan)), "missing values"),
        (GroupTerm(["a", 1] * (ROWS // 2)), "mixes types"),
        (GroupTerm(WARD, X[:, 0]), r"values\[:, None\]"),
        (GroupTerm(WARD, X * np.inf), r"terms\[0\].slopes\[0, 0\] is inf"),
        (GroupTerm(WARD, intercept=False), "has no columns"),
        (GroupTerm(WARD, np.ones((ROWS, 1))), "constant beside the intercept"),
        (GroupTerm(WARD, WARD[:, None] % 2), "cannot tell apart"),
        ([GroupTerm(WARD), GroupTerm(-WARD)], "cannot tell apart"),
        (GroupTerm(WARD, RNG.normal(size=(ROWS, 32))), "past the limit of 32"),
    ],
)
def test_a_bad_term_names_the_cause(terms, message):
    with pytest.raises(ValueError, match=message):
        jlogit.fit_multilevel(X, Y, terms)


def test_bad_rows_traces_and_sizes_are_refused():
    with pytest.raises(ValueError, match=r"x\[0, 0\] is nan"):
        jlogit.fit_multilevel(X * np.nan, Y, GroupTerm(WARD))
    with pytest.raises(ValueError, match="bad label"):
        jlogit.fit_multilevel(X, 2 * Y, GroupTerm(WARD))
    with pytest.raises(ValueError, match="outside jit"):
        jax.eval_shape(lambda x: jlogit.fit_multilevel(x, Y, GroupTerm(WARD)), X)
    with pytest.raises(ValueError, match="1,000 features"):
        jlogit.fit_multilevel(np.zeros((ROWS, 1001)), Y, GroupTerm(WARD))
    rows = np.arange(10_000)
    terms = [GroupTerm(rows // 2), GroupTerm(rows % 4001)]
    with pytest.raises(ValueError, match=r"4,001 effects.*past the limit of 4,000"):
        jlogit.fit_multilevel(rows[:, None], rows % 3 == 0, terms)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        (NEW_TERMS[:1], "the model has 2 terms"),
        (NEW_TERMS[::-1], "the columns"),
        (None, "the columns"),
        ([NEW_TERMS[0], GroupTerm(["2"] * 4)], "the same type"),
        ([NEW_TERMS[0], GroupTerm([2] * 4, name="ward")], "the model's term is 'rater'"),
    ],
)
def test_a_prediction_refuses_other_terms_than_the_fits(crossed, terms, message):
    with pytest.raises(ValueError, match=message):
        jlogit.predict_multilevel(crossed.model, NEW_X, terms)


@pytest.mark.parametrize(("first", "second"), [("f4", "f8"), ("f8", "f4")])
def test_a_fractional_label_is_the_same_in_either_precision(first, second):
    labels = WARD / 3
    model = jlogit.fit_multilevel(X, Y, GroupTerm(labels.astype(first))).model
    (located,) = model.locate(GroupTerm(labels.astype(second)))
    assert located.groups.tolist() == WARD.tolist()
    assert model.locate(GroupTerm([1 / 3 + 1e-5]))[0].groups.tolist() == [-1]


def test_the_plain_predictions_name_the_call_for_groups(crossed):
    with pytest.raises(ValueError, match="use predict_multilevel"):
        jlogit.predict_proba(crossed.model, X)
