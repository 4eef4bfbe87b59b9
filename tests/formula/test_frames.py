"""Untidy frames, and formulas as people type them."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal

from jlogit import formula, likelihoods
from tests.formula.frames import in_polars, numbers, trial

TRIAL = trial()


def assert_same_fit(result, other):
    assert_allclose(numbers(result.summary()), numbers(other.summary()), rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("convert", [pd.DataFrame, in_polars])
@pytest.mark.parametrize(
    "terms", ["np.log(dose) * site + center(age)", "0 + site + site:dose + C(count, Sum)"]
)
def test_names_and_numbers_are_those_of_statsmodels(convert, terms):
    right = smf.logit(f"y ~ {terms}", TRIAL).fit(disp=0)
    result = formula.fit(f"y ~ {terms}", convert(TRIAL))
    table = result.summary().to_frame()
    assert type(table) is type(convert(TRIAL))
    table = table if convert is pd.DataFrame else table.to_pandas().set_index("name")
    assert_allclose(table.estimate[right.params.index], right.params, atol=1e-7)
    assert_allclose(table.std_err[right.params.index], right.bse, rtol=1e-6)
    assert_allclose(
        [result.log_likelihood, result.aic, result.bic], [right.llf, right.aic, right.bic]
    )
    assert_allclose(result.predict(convert(TRIAL[:7])), right.predict(TRIAL[:7]), atol=1e-8)


@pytest.mark.parametrize("terms", ["site:male + dose", "0 + male + site", "I(age > 50):dose"])
def test_a_boolean_without_its_margins_has_both_levels_as_in_statsmodels(terms):
    right = smf.logit(f"y ~ {terms}", TRIAL).fit(disp=0)
    assert_allclose(formula.fit(f"y ~ {terms}", TRIAL).aic, right.aic)


def test_a_booleans_column_has_its_plain_name():
    frame = TRIAL.assign(female=pd.Categorical(TRIAL.age > 50))
    names = formula.fit("y ~ female * male", frame).summary()["name"]
    assert names == ["Intercept", "female[T.True]", "male", "female[T.True]:male"]


def with_gaps():
    frame = TRIAL.astype({"age": "Int64", "male": "boolean", "site": "string", "count": float})
    for row, name in enumerate(["dose", "age", "site", "male", "y", "count", "time", "ward"]):
        frame[name] = frame[name].mask(frame.index == 3 * row)
    return frame.assign(unused=np.nan).set_axis([5, 1, 5] * 100)


@pytest.mark.parametrize("convert", [pd.DataFrame, in_polars, lambda f: f.astype(object)])
@pytest.mark.parametrize("by_name", [True, False])
def test_dropped_rows_leave_weights_offsets_and_clusters_aligned(convert, by_name):
    frame, text = convert(with_gaps()), "y ~ scale(dose) + bs(age, df=4) + site + male"
    names = {"weights": "count", "offset": "time", "groups": "ward"}
    result = formula.fit(text, frame, **{k: v if by_name else frame[v] for k, v in names.items()})
    right = formula.fit(text, TRIAL.drop(index=range(0, 24, 3)), **names)
    assert_same_fit(result, right)
    assert result.num_dropped == 8
    assert "292 of 300 used; 8 dropped for missing values" in repr(result)
    probs = result.predict(frame, offset=None if by_name else frame["time"])
    assert np.flatnonzero(np.isnan(probs)).tolist() == [0, 3, 6, 9, 18]
    assert_allclose(probs[24:], right.predict(TRIAL)[24:])
    assert np.flatnonzero(np.isnan(result.influence()["leverage"])).tolist() == [*range(0, 24, 3)]


def test_polars_nan_and_null_are_both_missing():
    frame = in_polars(TRIAL).with_columns(dose=pl.Series([np.nan, None, *TRIAL.dose[2:]]))
    frame = frame.with_columns(pl.col("site").cast(pl.Categorical), pl.col("age").cast(pl.Int8))
    text = "y ~ dose + site + I(age * age)"
    assert_same_fit(formula.fit(text, frame), formula.fit(text, TRIAL[2:]))


def test_levels_keep_their_order_and_those_without_rows_have_no_column():
    levels = ["none", "west", "rare", "north", "east"]
    frame = TRIAL.assign(site=pd.Categorical(TRIAL.site, levels, ordered=True))
    frame.loc[0, ["site", "dose"]] = "rare", np.nan
    for given in (
        frame,
        in_polars(frame).with_columns(pl.col("site").cast(pl.String).cast(pl.Enum(levels))),
    ):
        result = formula.fit("y ~ site + dose", given)
        assert result.terms["site"] == ("site[T.north]", "site[T.east]")
        assert result.reference_levels == {"site": "west"}
        assert_allclose(result.predict(TRIAL)[1:], result.predict()[1:])
        for unseen in "rare", "south":
            with pytest.raises(ValueError, match=f"site has the unknown level '{unseen}'"):
                result.predict({"site": [unseen], "dose": [1.0]})


@pytest.mark.parametrize(
    "term",
    [
        *("scale(dose)", "poly(dose, 2)", "bs(dose, df=5)", "ns(dose, 3)", "C(count)"),
        *("I(dose - dose.mean())", "I(dose > np.median(dose))", "pd.qcut(dose, 3)"),
        *("cut(dose, 3, labels=False)", "np.where(age > 50, 'old', 'young')", "site.str[0]"),
    ],
)
def test_a_row_alone_is_coded_as_it_was_among_all(term):
    result = formula.fit(f"y ~ {{{term}}}", TRIAL)
    for row in 0, 17:
        assert_allclose(result.predict(TRIAL[row : row + 1]), result.predict()[row], rtol=1e-12)


def test_a_term_that_depends_on_other_rows_refuses_new_ones():
    result = formula.fit("y ~ dose.rank() + age", TRIAL)
    assert np.isfinite(result.predict()).all()
    for call in lambda: result.predict(TRIAL[:5]), result.effects:
        with pytest.raises(ValueError, match=r"dose.rank\(\) in one row depends on the other"):
            call()


@pytest.mark.parametrize(
    "term", ["I(time.rank() > 296)", "I(site.astype('category').cat.codes)", "pd.get_dummies(site)"]
)
def test_a_dependence_on_other_rows_that_a_sample_hides_refuses_new_ones(term):
    result = formula.fit(f"y ~ {term}", TRIAL, l2=1.0)
    with pytest.raises(ValueError, match="depends on the other rows"):
        result.predict(TRIAL.nlargest(2, "time"))


def test_the_callers_variables_are_read_once_and_aligned():
    def capped(values):
        return np.minimum(values, 6)

    cutoff, extra, C = [50], TRIAL.time.to_numpy(), 1.0  # noqa: F841
    frame = TRIAL.assign(dose=TRIAL.dose.mask(TRIAL.index == 1))
    result = formula.fit("y ~ capped(dose) + I(age > cutoff[0]) + extra + C(site)", frame)
    by_hand = frame.assign(a=np.minimum(frame.dose, 6), b=frame.age > 50)
    right = formula.fit("y ~ a + b + time + site", by_hand)
    assert_same_fit(result, right)
    cutoff[0] = 0
    assert_allclose(result.predict(frame.assign(extra=frame.time)), right.predict(by_hand))
    with pytest.raises(ValueError, match="no column 'extra'"):
        result.predict(frame)


@pytest.mark.parametrize(
    ("typed", "plain"),
    [
        ("y ~ I(2 * dose^2) + factor(count)", "y ~ I(2 * dose * dose) + C(count)"),
        ("y ~ (dose + male)^2", "y ~ dose * male"),
        ("y ~ as.factor(count) - 1", "y ~ 0 + C(count)"),
        ("y ~ relevel(site, ref='west')", "y ~ C(site, Treatment('west'))"),
        (
            "y ~ ifelse(male, 2, 0) + I(male + (age > 50))",
            "y ~ I(2 * male) + I(1 * male + (age > 50))",
        ),
        ("class ~ log(`dose (mg)`) + log(lab.age)", "y ~ log(dose) + log(age)"),
        ("`class` ~ C(`yield`) + I(Q('dose (mg)') / `dose (mg)`^2)", "y ~ site + I(1 / dose)"),
        ("y ~ I(odd == 'a) | ~ ^')", "y ~ I(site == 'west')"),
        ("y ~ log(dose_\N{MICRO SIGN}g)", "y ~ log(dose)"),
        ("y ~ dose.map(lambda d: d / 2)", "y ~ I(dose / 2)"),
        ("y ~ pmax(dose, 2, time) + time", "y ~ pmax(pmax(dose, 2), time) + time"),
        ("y ~ log(dose, 10) + log(age, base=2)", "y ~ log10(dose) + log2(age)"),
        ("y ~ site * log(dose) - site:log(dose) - age", "y ~ site + log(dose)"),
    ],
)
def test_other_spellings(typed, plain):
    frame = TRIAL.assign(**{"dose (mg)": TRIAL.dose, "lab.age": TRIAL.age, "class": TRIAL.y})
    frame = frame.assign(**{"yield": TRIAL.site}, odd=TRIAL.site.replace("west", "a) | ~ ^"))
    frame["dose_\N{MICRO SIGN}g"] = TRIAL.dose
    assert_same_fit(formula.fit(typed, frame), formula.fit(plain, TRIAL))


def test_terms_stand_for_options_and_a_dot_for_the_other_columns():
    frame = TRIAL[["y", "dose", "site", "age", "time", "count", "ward"]]
    result = formula.fit("y ~ . - age + offset(log(time)) + cluster(ward)", frame, weights="count")
    options = {"offset": np.log(frame.time), "groups": "ward", "weights": frame["count"].tolist()}
    right = formula.fit("y ~ dose + site", frame, **options)
    assert_same_fit(result, right)
    assert_allclose(result.predict(frame), right.predict())
    with pytest.raises(ValueError, match="pass offset= for these rows"):
        right.predict(frame)


def test_numbered_columns_are_not_taken_for_the_intercept():
    frame = TRIAL[["y", "dose", "age"]].set_axis(["y", 0, 1], axis=1)
    result, right = formula.fit("y ~ .", frame), formula.fit("y ~ ns(dose) + age", TRIAL)
    assert_same_fit(result, right)
    assert_allclose(result.predict({0: 2.0, 1: 30}), right.predict({"dose": 2.0, "age": 30}))


def test_the_table_names_the_event():
    right = formula.fit("y ~ dose", TRIAL).summary()["estimate"]
    text = np.where(TRIAL.y, "well", "ill")
    backwards = pd.Categorical(text, ["well", "other", "ill"])
    for y, options, sign, title in [
        (TRIAL.y == 1, {}, 1, "True against False"),
        (TRIAL.y + 1.0, {}, 1, "2 against 1"),
        (text, {}, 1, "well against ill"),
        (text, {"event": "ill"}, -1, "ill against well"),
        (backwards, {}, -1, "ill against well"),
    ]:
        result = formula.fit("y ~ dose", TRIAL.assign(y=y), **options)
        assert_allclose(result.summary()["estimate"], sign * right)
        assert f"Response: y = {title}" in repr(result)


def test_rows_without_weight_or_trials_are_ignored_whatever_they_hold():
    frame = TRIAL.assign(s=TRIAL.y * TRIAL["count"] // 2, n=TRIAL["count"])
    frame.loc[0, ["s", "n", "site", "dose"]] = 0, 0, "nowhere", 0.0
    right = formula.fit("cbind(s, n - s) ~ site + log(dose)", frame[1:])
    for left, options in ("cbind(s, n - s)", {}), ("s / n", {"weights": "n"}):
        result = formula.fit(f"{left} ~ site + log(dose)", frame, **options)
        assert_same_fit(result, right)
        assert_allclose(result.aic, right.aic)
        assert "1 dropped for having no weight" in repr(result)


@pytest.mark.parametrize("left", ["s / n", "I(s / n)", "1 - s / n"])
def test_proportions_that_are_all_0_or_1_still_have_trials(left):
    frame = TRIAL.assign(s=TRIAL.y * (TRIAL["count"] + 1), n=TRIAL["count"] + 1)
    right = formula.fit("cbind(s, n - s) ~ dose", frame, covariance="robust")
    result = formula.fit(f"{left} ~ dose", frame, weights="n", covariance="robust")
    assert_allclose(result.summary()["std_err"], right.summary()["std_err"])
    assert_allclose(result.bic, right.bic)


def test_a_prediction_in_an_empty_cell_warns():
    frame = TRIAL[~((TRIAL.site == "east") & TRIAL.male)]
    result = formula.fit("y ~ site * male + dose", frame)
    assert_allclose(result.predict(frame), result.predict())
    with pytest.warns(UserWarning, match=f"prediction of {300 - len(frame)} rows"):
        result.predict(TRIAL)


def test_frames_without_a_complete_row_give_nan_and_the_frame_is_not_shared():
    frame = TRIAL.copy()
    result = formula.fit("grade ~ dose + site", frame)
    before = result.predict()
    frame.loc[:, "dose"] = 1.0
    assert_array_equal(result.predict(), before)
    assert result.predict(TRIAL[:0]).shape == (0, 3)
    assert np.isnan(result.predict({"dose": [None], "site": ["east"]})).all()
    with pytest.raises(ValueError, match=r"dose held numbers in the fit, and here holds '1\.5'"):
        result.predict({"dose": ["1.5"], "site": ["east"]})


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("dose + age", {}, "response ~ terms"),
        ("y ~ dos", {}, r"no column 'dos' \(it has 'dose'\)"),
        ("y ~ patient", {}, "it is in the index"),
        ("y ~ dose +", {}, "cannot read the terms"),
        ("y ~ lg(dose)", {}, "no function or variable named 'lg'"),
        (
            "y ~ log(count - 1)",
            {},
            r"log\(count - 1\) is not finite in \d+ rows, first where count = 1",
        ),
        ("y ~ cut(age, c(30, 50, 90))", {}, "is missing in"),
        ("y ~ dose + log(dose)^2", {}, r"write I\(log\(dose\)\^2\)"),
        ("y ~ dose + (dose - age)^2", {}, r"write I\(\(dose - age\)\^2\)"),
        ("y ~ age + (age - 50)^2", {}, r"'50' has no meaning .* inside I\(\)"),
        ("y ~ age / 10", {}, "'10' has no meaning"),
        ("y ~ (age >= 50)", {}, "'>=' has no meaning"),
        ("y ~ age - mean(age)", {}, "To subtract, write I"),
        ("y ~ . - wards", {}, r"no column 'wards' \(it has 'ward'\)"),
        ("y ~ np.maximum(dose, age, time)", {}, "np.maximum takes 2"),
        ("y ~ I(male and age > 50)", {}, "do not work row by row"),
        ("y ~ I(male & age > 50)", {}, "bind more tightly"),
        ("y ~ dose + 1 | ward", {}, "misplaced"),
        ("y ~ dose * offset(time)", {}, "term of its own"),
        ("y ~ same", {}, "only the level 'a'"),
        ("y ~ day", {}, "day holds times"),
        ("y ~ mixed", {}, "mixes values of the types 'float', 'str'"),
        ("y ~ relevel(site, 'south')", {}, "no fitted row has the level 'south'"),
        ("y ~ empty", {}, "300 in empty"),
        ("y ~ empty.fillna(0)", {}, "rows that lack empty are dropped before"),
        ("y ~ I(TRIAL.dose * age)", {}, "reads the frame TRIAL"),
        ("same ~ dose", {}, "at least two classes"),
        ("dose ~ age", {}, "holds fractions"),
        ("age ~ dose", {}, "different numbers"),
        ("cbind(y, y - count) ~ dose", {}, "y - count must hold whole numbers"),
        ("site ~ dose", {"ordered": True}, "only order is the alphabet's"),
        ("grade ~ dose", {"likelihood": likelihoods.Ordinal(4)}, "has the 3 classes"),
        ("y ~ dose", {"event": "yes"}, "event is 'yes'"),
        ("y ~ dose", {"weights": np.ones(5)}, "frame's 300 rows"),
        ("y ~ dose", {"weights": 7 - TRIAL.index.to_numpy()}, "weight of row 8 is -1"),
        ("y ~ dose", {"offset": TRIAL.time[::-1]}, "index is not the frame's"),
        ("y ~ dose + (1 | ward)", {"l2": 1.0}, "group terms does not take l2"),
        ("y ~ dose + (1 | ward)", {"information": "expected"}, "not take information"),
        ("y ~ dose", {"l1": "auto"}, "cross_validate chooses one"),
        (
            "cbind(y, count) ~ dose",
            {"weights": "count", "weight_kind": "frequency", "covariance": "robust"},
            "repeat the rows",
        ),
        ("grade ~ dose + (1 | ward)", {}, "more than two classes"),
        ("y ~ dose", {"strata": "ward", "firth": True}, "strata does not take firth"),
    ],
)
def test_errors_name_their_cause(text, options, message):
    frame = TRIAL.assign(same="a", empty=np.nan, day=pd.Timestamp("2020-01-01"))
    frame = frame.rename_axis("patient")
    with pytest.raises(ValueError, match=message):
        formula.fit(text, frame.assign(mixed=[1.5, "n/a"] * 150), **options)
