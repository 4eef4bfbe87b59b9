"""Data frames: names, label types and columns that do not match."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from jlogit.sklearn import ConvergenceWarning, LogisticRegression

pd, pl = pytest.importorskip("pandas"), pytest.importorskip("polars")

RNG = np.random.default_rng(0)
COLUMNS = {"age": RNG.normal(50, 10, 150), "dose <mg>": RNG.integers(0, 5, 150)}
SITE = RNG.choice(["north", "south", "west"], 150)
Y = RNG.random(150) < special.expit((COLUMNS["age"] - 50) / 10 + (SITE == "west"))
WORDS = np.where(Y, "yes", "no").tolist()

frames = pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame], ids=["pandas", "polars"])


@frames
def test_names_reach_the_table(frame):
    model = LogisticRegression().fit(frame(COLUMNS), WORDS)
    assert model.feature_names_in_.tolist() == list(COLUMNS)
    assert model.summary().parameter_names == ("intercept", "age", "dose <mg>")


@frames
def test_separation_names_the_column(frame):
    x = frame(COLUMNS | {"biopsy": Y & (SITE == "west")})
    with pytest.warns(ConvergenceWarning, match=r"separated along column 'biopsy', so .* finite C"):
        LogisticRegression(C=np.inf).fit(x, Y)


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (pd.Series(WORDS), ["no", "yes"]),
        (pd.Series(WORDS, dtype="string"), ["no", "yes"]),
        (pd.Series(pd.Categorical(WORDS, ["yes", "unused", "no"])), ["no", "yes"]),
        (pd.Categorical(WORDS), ["no", "yes"]),
        (pd.Series(Y), [False, True]),
        (pd.Series(Y, dtype="boolean"), [False, True]),
        (pd.Series(Y, dtype="category"), [False, True]),
        (pd.Series(Y + 1, dtype="Int64"), [1, 2]),
        (pl.Series(WORDS), ["no", "yes"]),
        (pl.Series(WORDS, dtype=pl.Categorical), ["no", "yes"]),
        (pl.Series(WORDS, dtype=pl.Enum(["yes", "no"])), ["no", "yes"]),
        (pl.Series(Y), [False, True]),
    ],
)
def test_labels_come_back_as_given(labels, classes):
    x = pd.DataFrame(COLUMNS)
    model, plain = (LogisticRegression().fit(x, y) for y in (labels, Y.astype(int)))
    assert repr(model.classes_.tolist()) == repr(classes)
    assert_array_equal(model.predict(x), np.array(classes)[plain.predict(x)])
    assert model.score(x, labels) == plain.score(x, Y)


@frames
@pytest.mark.parametrize("method", ["predict", "predict_proba", "decision_function"])
def test_other_columns_are_refused(frame, method):
    call = getattr(LogisticRegression().fit(frame(COLUMNS), Y), method)
    with pytest.raises(ValueError, match="same order"):
        call(frame(dict(reversed(COLUMNS.items()))))
    with pytest.raises(ValueError, match="missing:\n- dose <mg>"):
        call(frame({"age": COLUMNS["age"]}))


def test_reordered_columns_are_refused_whatever_their_names():
    x = pd.DataFrame(dict(zip([2019, 2020], COLUMNS.values(), strict=True)))
    model = LogisticRegression().fit(x, Y)
    assert model.summary().feature_names == ("2019", "2020")
    with pytest.raises(ValueError, match="same order"):
        model.predict(x[[2020, 2019]])


@frames
def test_unusable_columns_are_named(frame):
    with pytest.raises(ValueError, match=r"categories in the column 'site'; .* ColumnTransformer"):
        LogisticRegression().fit(frame(COLUMNS | {"site": SITE}), Y)
    with pytest.raises(ValueError, match="missing values in the column 'weight';"):
        LogisticRegression().fit(frame(COLUMNS | {"weight": [None] + [70.0] * 149}), Y)
    with pytest.raises(ValueError, match="dates or times in the column 'seen';"):
        dates = np.arange(150).astype("datetime64[ms]")
        LogisticRegression().fit(frame(COLUMNS | {"seen": dates}), Y)
    with pytest.raises(ValueError, match="missing labels"):
        LogisticRegression().fit(frame(COLUMNS), frame({"y": [None, *WORDS[1:]]})["y"])


@pytest.mark.parametrize("route", ["formula", "pandas", "polars"])
def test_categories_give_statsmodels_table(route):
    formulaic, smf = map(pytest.importorskip, ["formulaic", "statsmodels.formula.api"])
    columns = {"site": SITE, "age": COLUMNS["age"]}
    data, model = pd.DataFrame(columns), LogisticRegression(C=np.inf)
    right = smf.logit("y ~ site + age", data.assign(y=Y.astype(int))).fit(disp=False)
    if route == "formula":
        x = formulaic.model_matrix("site + age", data)
        table = model.set_params(fit_intercept=False).fit(x, Y).summary()
        assert table.parameter_names == tuple(right.params.index)
    else:
        encoder = make_column_transformer(
            (OneHotEncoder(drop="first", sparse_output=False), ["site"]),
            remainder="passthrough",
            verbose_feature_names_out=False,
        ).set_output(transform=route)
        make_pipeline(encoder, model).fit(data if route == "pandas" else pl.DataFrame(columns), Y)
        table = model.summary()
        assert table.feature_names == ("site_south", "site_west", "age")
    assert_allclose(table.estimate.coef[-3:], right.params.iloc[1:], rtol=1e-5)
    assert_allclose(table.std_err.coef[-3:], right.bse.iloc[1:], rtol=1e-5)
