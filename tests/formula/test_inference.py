"""Tests, intervals and effects of formulas, against R's figures, statsmodels and refits."""

import dataclasses
import io

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import jlogit
from evaluation import data
from jlogit import formula, links
from tests.formula.frames import in_polars, numbers, trial

TRIAL = trial()


def read(name):
    return pd.read_csv(io.StringIO("\n".join(data.lines(f"{name}.csv.gz"))))


def test_housing_is_as_polr():
    frame = read("housing")
    frame["Sat"] = pd.Categorical(frame.Sat, ["Low", "Medium", "High"], ordered=True)
    text = "Sat ~ relevel(Infl, 'Low') + relevel(Type, 'Tower') + relevel(Cont, 'Low')"
    result = formula.fit(text, frame, weights="Freq")
    right = [[-0.496135, 0.124847], [0.690708, 0.125472], [1.288819, 0.127156]]
    assert_allclose(numbers(result.summary())[:3], right, atol=2e-5)
    assert_allclose(result.log_likelihood, -1739.575, atol=1e-3)


def test_infert_is_as_clogit():
    frame = read("infert")
    result = formula.fit("case ~ spontaneous + induced + strata(stratum)", frame)
    assert_allclose(
        numbers(result.summary()), [[1.985876, 0.352444], [1.409012, 0.360712]], atol=1e-5
    )
    assert_allclose(result.log_likelihood, -64.20224, atol=1e-5)
    assert_allclose(np.log(result.predict(frame))[frame.case == 1].sum(), -64.20224, atol=1e-5)


@pytest.mark.parametrize("convert", [pd.DataFrame, in_polars])
def test_crossed_groups_are_as_glmer(convert):
    text = "r2 ~ Anger + Gender + btype + situ + (1 | id) + (1 | item)"
    result = formula.fit(text, convert(read("verbagg")))
    estimate = [0.19925, 0.05741, 0.32061, -1.05865, -2.10507, -1.05527]
    std_err = [0.40572, 0.01679, 0.19158, 0.25702, 0.25902, 0.21053]
    assert_allclose(numbers(result.summary()).T, [estimate, std_err], atol=2e-3)
    assert_allclose(result.variances()["estimate"], [1.33953, 0.49524], atol=2e-3)
    assert_allclose(result.log_likelihood, -4075.70, atol=0.01)
    assert len(result.group_effects().to_frame()) == 316 + 24


def test_contraception_and_cbpp_are_as_glmer():
    frame = read("contraception").assign(a=lambda f: f.age / 10, ch=lambda f: f.livch != "0")
    result = formula.fit("use ~ a + I(a^2) + ch + urban + (1 + urban | district)", frame)
    assert_allclose(numbers(result.summary())[-1], [0.77018, 0.16408], atol=2e-3)
    assert_allclose(result.variances()["estimate"], [0.61842, 0.73848, -0.794], atol=2e-3)
    text = "cbind(incidence, size - incidence) ~ factor(period) + (1 | herd)"
    assert_allclose(-2 * formula.fit(text, read("cbpp")).log_likelihood, 184.0527, atol=2e-3)


def test_binomial_counts_are_as_in_statsmodels():
    frame = TRIAL.assign(s=TRIAL.grade, f=TRIAL["count"])
    family = sm.families.Binomial(sm.families.links.CLogLog())
    right = smf.glm("s + f ~ site + dose", frame, family=family).fit(tol=1e-12)
    result = formula.fit("s + f ~ site + dose", frame, link=links.cloglog, information="expected")
    assert_allclose(numbers(result.summary()), np.c_[right.params, right.bse], rtol=1e-5)
    assert_allclose([result.aic, result.bic], [right.aic, right.bic_llf])
    ends = right.get_prediction(frame[:5]).conf_int(alpha=0.2)
    assert_allclose(
        numbers(result.predict_interval(frame[:5], level=0.8), ["lower", "upper"]), ends, 1e-5
    )


def test_clusters_of_binomial_counts_are_as_in_statsmodels():
    frame = TRIAL.assign(s=TRIAL.grade, f=TRIAL["count"])[:60]
    model = smf.glm("s + f ~ site + dose", frame, family=sm.families.Binomial())
    right = model.fit(cov_type="cluster", cov_kwds={"groups": frame.ward})
    result = formula.fit("s + f ~ site + dose", frame, groups="ward")
    assert_allclose(result.summary()["std_err"], right.bse, rtol=1e-5)


def test_wald_tests_with_clusters_are_as_in_statsmodels():
    text, options = "y ~ site * dose + I(age ** 2)", {"cov_kwds": {"groups": TRIAL.ward}}
    right = smf.logit(text, TRIAL).fit(disp=0, cov_type="cluster", **options)
    result = formula.fit(text, TRIAL, groups="ward")
    for ours, theirs in [
        ("dose : site", "site[T.north]:dose = 0, site[T.west]:dose = 0"),
        (["I(age^2)", "Intercept"], "I(age ** 2) = 0, Intercept = 0"),
        ("site[T.north] = site[T.west] = 1e-2",) * 2,
        ("2 * site[T.west] - site[T.west]:dose = 1, dose = 0.1",) * 2,
    ]:
        test = right.wald_test(theirs, scalar=True)
        found = result.wald_test(ours)
        assert_allclose([found.statistic, found.p_value], [test.statistic, test.pvalue], 1e-5)
    assert_allclose(result.summary(level=0.8)["lower"][0], right.conf_int(0.2).iloc[0, 0], 1e-6)
    assert result.drop1()["statistic"][1] == result.wald_test("site:dose").statistic
    for call in result.profile_intervals, lambda: result.drop1(test="likelihood-ratio"):
        with pytest.raises(ValueError, match="would ignore this fit's cluster errors"):
            call()
    with pytest.raises(ValueError, match="is not a term, a coefficient or a linear equation"):
        result.wald_test("site[T.south] = 0")


@pytest.mark.parametrize(
    ("response", "rest", "options"),
    [
        ("y", "", {"weights": "count", "offset": "time"}),
        ("grade", "", {}),
        ("grade", "", {"ordered": True}),
        ("y", "", {"strata": "ward"}),
        ("y", "+ (1 | ward)", {}),
    ],
)
def test_drop1_equals_refitting_on_the_same_rows(response, rest, options):
    frame = TRIAL.assign(age=TRIAL.age.mask(TRIAL.index < 20))
    result = formula.fit(f"{response} ~ age + site * dose {rest}", frame, **options)
    table = result.drop1().to_frame()
    assert list(table.index) == ["age", "site:dose"]
    for term, others in ("age", "site * dose"), ("site:dose", "age + site + dose"):
        smaller = formula.fit(f"{response} ~ {others} {rest}", frame.dropna(), **options)
        statistic = 2 * (result.log_likelihood - smaller.log_likelihood)
        assert_allclose(table.loc[term, ["statistic", "aic"]], [statistic, smaller.aic], atol=1e-5)
        for test in smaller.likelihood_ratio_test(result), result.likelihood_ratio_test(smaller):
            assert_allclose(
                [test.p_value, test.degrees_of_freedom], table.loc[term, ["p_value", "df"]], 1e-4
            )
    with pytest.raises(ValueError, match="different rows, 300 and 280"):
        result.likelihood_ratio_test(formula.fit(f"{response} ~ dose {rest}", frame, **options))
    with pytest.raises(ValueError, match="not nested"):
        result.likelihood_ratio_test(
            formula.fit(f"{response} ~ male {rest}", frame.dropna(), **options)
        )


def test_a_profile_interval_ends_where_an_offset_costs_the_critical_value():
    result = formula.fit("y ~ site + dose", TRIAL)
    table = result.profile_intervals(["dose", "Intercept"]).to_frame()
    assert list(table.index) == ["dose", "Intercept"]
    for end in table.loc["dose", ["lower", "upper"]]:
        fixed = formula.fit("y ~ site", TRIAL, offset=end * TRIAL.dose)
        assert_allclose(2 * (result.log_likelihood - fixed.log_likelihood), 3.841459, atol=1e-4)


def test_nested_groups_may_reuse_labels_and_new_groups_are_averaged():
    frame = TRIAL.assign(room=TRIAL.ward % 4, floor=pd.Categorical(TRIAL.ward // 4))
    result = formula.fit("y ~ dose + (1 | floor / room)", frame)
    right = formula.fit("y ~ dose + (1 | floor) + (1 | ward)", frame)
    assert_allclose(result.log_likelihood, right.log_likelihood, atol=1e-6)
    new = frame[:3].assign(floor=[frame.floor[0], 99, None])
    probs = result.predict(new)
    assert_allclose(
        probs[:2], [right.predict()[0], result.predict(new[["dose"]], use_groups=False)[1]], 1e-4
    )
    assert np.isnan(probs[2])
    assert "4:3" in result.group_effects()["level"]


def test_a_double_bar_gives_each_column_a_variance_of_its_own():
    frame = TRIAL.assign(north=1.0 * (TRIAL.site == "north"), west=1.0 * (TRIAL.site == "west"))
    result = formula.fit("y ~ dose + (site || ward)", frame)
    right = formula.fit("y ~ dose + (1 | ward) + (0 + north | ward) + (0 + west | ward)", frame)
    assert_allclose(result.variances()["estimate"], right.variances()["estimate"], atol=1e-6)
    assert_allclose(result.predict(frame[:5]), right.predict()[:5], atol=1e-6)
    test = result.likelihood_ratio_test(formula.fit("y ~ dose + (1 | ward)", frame))
    assert test.degrees_of_freedom == 2
    assert "cannot fall below zero" in test.notes[0]


def test_a_variance_at_zero_is_reported():
    frame = pd.concat([TRIAL.assign(copy=k) for k in range(3)])
    result = formula.fit("y ~ dose + (1 | copy)", frame)
    assert result.variances()["estimate"] == [0]
    assert "singular" in repr(result)
    assert_allclose(result.log_likelihood, formula.fit("y ~ dose", frame).log_likelihood)


def with_parameters(result, values):
    """The result with other coefficients, laid out as in its table."""
    model = result.table.estimate
    if model.thresholds is not None:
        parts = {"thresholds": values[:2], "coef": values[2:]}
    elif model.coef.ndim == 2:
        values = np.c_[np.zeros(len(model.coef) + 1), values.reshape(2, -1).T]
        parts = {"intercept": values[0], "coef": values[1:]}
    else:
        parts = {"intercept": values[0], "coef": values[1:]}
    table = dataclasses.replace(result.table, estimate=dataclasses.replace(model, **parts))
    return dataclasses.replace(result, table=table)


@pytest.mark.parametrize(
    ("response", "options"),
    [("y", {"link": links.probit, "groups": "ward"}), ("grade", {}), ("grade", {"ordered": True})],
)
def test_effects_are_differences_of_predictions_with_delta_method_errors(response, options):
    result = formula.fit(
        f"{response} ~ log(dose) * site + I(dose^2):male", TRIAL, weights="count", **options
    )
    changes = [({"dose": TRIAL.dose + 1e-4}, {"dose": TRIAL.dose - 1e-4}, 2e-4)]
    changes += [({"site": site}, {"site": "east"}, 1) for site in ("north", "west")]
    changes += [({"male": True}, {"male": False}, 1)]
    designs = [[result.arrays(TRIAL.assign(**side)).x for side in sides] for *sides, _ in changes]

    def effects(values):
        model = with_parameters(result, values).table.estimate
        with jax.enable_x64():
            probs = np.array([[jlogit.predict_proba(model, x) for x in pair] for pair in designs])
        means = np.average(probs[:, 0] - probs[:, 1], 1, TRIAL["count"])
        return (means.T / [step for *_, step in changes]).ravel()

    values, table = result.summary()["estimate"], result.effects()
    steps = 1e-5 * np.eye(len(values))
    jacobian = np.transpose([effects(values + h) - effects(values - h) for h in steps]) / 2e-5
    errors = np.sqrt(np.diag(jacobian @ result.summary().covariance @ jacobian.T))
    assert_allclose(numbers(table), np.c_[effects(values), errors], rtol=1e-4)
    assert [name.split(": ")[-1] for name in table["name"][:4]] == [
        *("dose", "site[T.north]", "site[T.west]", "male")
    ]


def test_effects_at_the_bounds_of_a_spline_near_zero_and_across_steps():
    frame = TRIAL.assign(tiny=np.exp(-2 * TRIAL.dose))
    result = formula.fit("y ~ log(tiny) + age + I((age > 50) * 1.0) + bs(time, df=4)", frame)
    table, probs, coef = result.effects().to_frame(), result.predict(), result.table.estimate.coef
    slope = probs * (1 - probs)
    assert_allclose(
        table.estimate[:2], [(slope * coef[0] / frame.tiny).mean(), slope.mean() * coef[1]], 1e-5
    )
    assert list(table.mark) == ["", "leaves out the steps that it makes", ""]
    low, high = ((frame.time + h).clip(frame.time.min(), frame.time.max()) for h in (-1e-6, 1e-6))
    rise = result.predict(frame.assign(time=high)) - result.predict(frame.assign(time=low))
    assert_allclose(table.estimate["time"], (rise / (high - low)).mean(), 1e-4)


def test_the_effect_of_a_raw_years_powers_is_that_of_a_centred_one():
    frame = TRIAL.assign(year=2000 + TRIAL.ward)
    raw, centred = (formula.fit(f"y ~ poly(year, 2, raw={raw})", frame) for raw in (True, False))
    assert_allclose(numbers(raw.effects()), numbers(centred.effects()), rtol=1e-4)


def test_a_banded_or_numbered_variable_has_contrasts():
    result = formula.fit(
        "y ~ cut(age, c(0, 40, 60, 99)) + C(count, Treatment(2)) + floor(dose)", TRIAL
    )
    table = result.effects().to_frame()
    assert list(table.index) == [
        *("age[T.(40, 60]]", "age[T.(60, 99]]", "count[T.1]", "count[T.3]", "count[T.4]", "dose")
    ]
    means = [result.predict(TRIAL.assign(age=age)).mean() for age in (70, 30)]
    assert_allclose(
        result.contrast({"age": 70}, {"age": 30})["estimate"], [*means, table.estimate.iloc[1]]
    )
    assert table.mark["dose"] == "has no slope; use contrast"
    with pytest.raises(ValueError, match="no term reads 'site'"):
        result.contrast({"site": "west"})


def test_effects_follow_a_groups_own_slope_and_a_choice_of_rows():
    result = formula.fit("y ~ dose + site + (1 + dose | ward)", TRIAL)
    is_west, at = TRIAL.site == "west", {"site": "east"}
    low, high = (result.predict(TRIAL.assign(dose=TRIAL.dose + h, **at)) for h in (-1e-4, 1e-4))
    found = result.effects("dose", at=at, where=is_west)["estimate"]
    assert_allclose(found, (high - low)[is_west].mean() / 2e-4, 1e-5)


@pytest.mark.parametrize(
    "text", ["grade ~ C(count, Sum) + site * dose", "y ~ C(count) + dose + site + (1 | ward)"]
)
def test_the_effects_of_a_factors_levels_are_their_contrasts(text):
    result, where = formula.fit(text, TRIAL), TRIAL["count"] != 3
    found = numbers(result.effects("count", at={"dose": 2}, where=where)).reshape(-1, 3, 2)
    for k, count in enumerate([2, 3, 4]):
        right = result.contrast({"count": count, "dose": 2}, {"count": 1, "dose": 2}, where=where)
        assert_allclose(found[:, k], numbers(right)[2::3], rtol=1e-9)


def test_an_offset_that_is_named_moves_with_its_variable():
    named, term = formula.fit("y ~ time", TRIAL, offset="time"), "y ~ time + offset(time)"
    assert_allclose(numbers(named.effects()), numbers(formula.fit(term, TRIAL).effects()))


def test_penalties_and_grouped_folds_reach_the_array_calls():
    frame, grid = TRIAL.assign(age=TRIAL.age.mask(TRIAL.index < 9)), [10.0, 1.0]
    x, y = np.c_[TRIAL.age, TRIAL.site == "north", TRIAL.site == "west"][9:], TRIAL.y[9:]
    result = formula.fit("y ~ age + site", frame, l2={"site": 30.0}, standardise=True)
    right = jlogit.fit(x, y, l2=[0, 30, 30], standardise=True)
    assert_allclose(result.model.coef, right.model.coef, rtol=1e-5)
    for ours, theirs in [
        ({"groups": "ward"}, {"groups": TRIAL.ward[9:]}),
        ({"folds": "count"}, {"folds": TRIAL["count"][9:].to_numpy()}),
        ({"folds": "site"}, {"folds": pd.factorize(TRIAL.site[9:], sort=True)[0]}),
    ]:
        search = formula.cross_validate("y ~ age + site", frame, l1=grid, **ours)
        assert_allclose(search.log_loss, jlogit.cross_validate(x, y, l1=grid, **theirs).log_loss)


def test_separation_is_named_by_column_and_firth_cures_it():
    frame = TRIAL.assign(y=TRIAL.y | (TRIAL.site == "west"))
    with pytest.warns(jlogit.ConvergenceWarning, match=r"site\[T.west\]"):
        result = formula.fit("y ~ site + dose", frame)
    assert not result.converged
    assert "separated" in result.effects()["mark"][1]
    assert result.profile_intervals("site[T.west]")["upper"] == np.inf
    assert np.isfinite(
        formula.fit("y ~ site + dose", frame, firth=True).profile_intervals()["upper"]
    ).all()


@pytest.mark.parametrize(("response", "ordered"), [("y", None), ("grade", False), ("grade", True)])
def test_nothing_compiles(compilations, response, ordered):
    with compilations() as events:
        result = formula.fit(f"{response} ~ dose + site", in_polars(TRIAL), ordered=ordered)
        tables = result.drop1(), result.effects(), result.influence(), result.predict_interval()
        for table in (*tables, result.summary(), result.profile_intervals("dose")):
            assert len(table.to_frame()) and repr(table) and table._repr_html_()
        result.predict(TRIAL), result.wald_test("site"), bool(result.converged)
    assert not events


def test_the_model_and_its_arrays_go_into_jit():
    frame = TRIAL.assign(dose=TRIAL.dose.mask(TRIAL.index == 2), ward=TRIAL.ward.astype(str))
    single, mixed = (
        formula.fit(f"y ~ dose + offset(time) {rest}", frame) for rest in ("", "+ (1 | ward)")
    )
    rows = single.arrays(frame)
    probs = jax.jit(jlogit.predict_proba)(single.model, rows.x, offset=rows.offset)
    assert_allclose(probs, single.predict()[rows.rows], atol=1e-5)
    rows = mixed.arrays(frame)
    probs = jax.jit(jlogit.predict_multilevel)(mixed.model, rows.x, rows.terms, offset=rows.offset)
    assert_allclose(probs, mixed.predict()[rows.rows], atol=1e-5)
