"""What every classifier promises about the caller's rows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone

import jlogit
from jlogit import bayes, expfam, online
from jlogit._matrix import aligned_empty
from jlogit.expfam import kernels
from jlogit.sklearn import (
    BayesianLogisticRegression,
    GenerativeClassifier,
    KernelLogisticRegression,
    LogisticRegression,
    LogisticRegressionCV,
)

pd, pl = pytest.importorskip("pandas"), pytest.importorskip("polars")

RNG = np.random.default_rng(0)
X = RNG.poisson(3, (64, 2)).astype(float)
Y = (X[:, 0] - X[:, 1] + RNG.logistic(size=64) > 0).astype(int)
WEIGHT = (np.arange(64) >= 4).astype(float)
SPOILED = np.vstack([[[np.nan, 1], [np.inf, -np.inf], [1e300, 0], [-5, 1]], X[4:]])
FRAME = pd.DataFrame(X, columns=["age", "dose"])

ESTIMATORS = [
    LogisticRegression(),
    LogisticRegressionCV(Cs=[0.1, 1], cv=2, scoring="neg_log_loss"),
    BayesianLogisticRegression(method="laplace", learner=online.adf()),
    GenerativeClassifier("poisson"),
    KernelLogisticRegression(),
]
each_estimator = pytest.mark.parametrize("estimator", ESTIMATORS, ids=lambda e: type(e).__name__)


@each_estimator
@pytest.mark.parametrize("table", [np.array, sparse.csr_array, pd.DataFrame])
def test_a_row_of_weight_zero_may_hold_anything(estimator, table):
    x, y = table(SPOILED), np.concatenate([[np.nan, 0.5], Y[2:]])
    sound = np.concatenate([Y[[4, 4]], Y[2:]])
    got, right = clone(estimator).fit(x, y, WEIGHT), clone(estimator).fit(table(X), sound, WEIGHT)
    assert_allclose(got.predict_proba(X), right.predict_proba(X), atol=1e-6)
    assert got.score(x, y, WEIGHT) == pytest.approx(right.score(X[4:], Y[4:]), abs=1e-6)
    assert_array_equal(x.toarray() if sparse.issparse(x) else x, SPOILED)
    with pytest.raises(ValueError, match="NaN"):
        clone(estimator).fit(x, Y, np.arange(64) != 1)


@each_estimator
def test_an_ignored_label_is_a_class_that_is_never_predicted(estimator):
    model = clone(estimator).fit(SPOILED, np.where(WEIGHT, Y, -100), WEIGHT)
    assert model.classes_.tolist() == [-100, 0, 1]
    assert set(model.predict(X)) == {0, 1}


@pytest.mark.parametrize(
    "labels",
    [
        pd.Series([None, *Y[1:]], dtype="Int64"),
        pd.Series([None, *np.where(Y, "yes", "no")[1:]], dtype="category"),
        pl.Series([None, *Y[1:].astype(bool).tolist()]),
        np.array([-100, *np.where(Y, "yes", "no")[1:].tolist()], object),
    ],
)
def test_an_ignored_label_may_be_missing(labels):
    model = LogisticRegression().fit(X, labels, WEIGHT)
    assert_allclose(model.coef_, LogisticRegression().fit(X[4:], Y[4:]).coef_, atol=1e-6)


def test_a_stream_and_a_summary_ignore_a_label_that_is_no_class():
    y = np.where(WEIGHT, Y, -100)
    got, right = (
        clone(ESTIMATORS[2])
        .partial_fit(x, labels, [0, 1], WEIGHT)
        .partial_fit(x, labels, None, WEIGHT)
        for x, labels in ((SPOILED, y), (X, Y))
    )
    assert_allclose([*got.coef_[0], got.log_evidence_], [*right.coef_[0], right.log_evidence_])
    model = LogisticRegression().fit(SPOILED, Y, WEIGHT)
    right = LogisticRegression().fit(X[4:], Y[4:]).summary().std_err.coef
    for table in model.summary(), model.summary(SPOILED, y, WEIGHT):
        assert_allclose(table.std_err.coef, right, rtol=1e-5)


def test_only_the_columns_of_counted_rows_are_blamed():
    frame = FRAME.assign(age=SPOILED[:, 0], dose=np.append(X[:-1, 1], np.nan))
    with pytest.raises(ValueError, match="missing values in the column 'dose';"):
        LogisticRegression().fit(frame, Y, WEIGHT)


@each_estimator
def test_integer_categories_are_numbers_with_a_warning(estimator):
    frame = FRAME.astype({"dose": int}).astype({"dose": "category"})
    with pytest.warns(UserWarning, match="categorical column 'dose'.* OneHotEncoder") as caught:
        model = clone(estimator).fit(frame, Y)
    assert caught[0].filename == __file__
    right = clone(estimator).fit(FRAME, Y).predict_proba(FRAME)
    assert_allclose(model.predict_proba(frame), right, atol=1e-6)
    with pytest.raises(ValueError, match="missing values in the column 'age';"):
        model.predict(frame.assign(age=np.nan))


@pytest.mark.parametrize(
    ("estimator", "method"),
    [*((estimator, "fit") for estimator in ESTIMATORS), (ESTIMATORS[2], "partial_fit")],
)
def test_the_callers_arrays_may_be_written_to_afterwards(estimator, method):
    # JAX would adopt a buffer like this one without a copy.
    x, y, weight = aligned_empty(X.shape, X.dtype), Y.astype(np.int32), np.ones(64)
    x[:] = X
    model = getattr(clone(estimator), method)(x, y, sample_weight=weight)
    x[:], y[:], weight[:] = 7, 0, 3
    right = getattr(clone(estimator), method)(X, Y)
    assert_array_equal(model.predict_proba(X), right.predict_proba(X))
    if method == "partial_fit":
        assert_array_equal(model.partial_fit(X, Y).coef_, right.partial_fit(X, Y).coef_)


@pytest.mark.parametrize("estimator", ESTIMATORS[:2], ids=["plain", "search"])
@pytest.mark.parametrize("table", [np.array, sparse.csr_array])
@pytest.mark.parametrize("change", [lambda v: -v, lambda v: v[::-1], lambda v: v + 1e-9])
def test_a_summary_refuses_rows_that_changed(estimator, table, change):
    x, y, weight = table(X), Y.copy(), np.ones(64)
    model = clone(estimator).fit(x, y, weight)
    right = str(model.summary())
    y[:], weight[:] = 0, 2
    assert str(model.summary()) == right
    values = x.data if sparse.issparse(x) else x
    values[:] = change(values)
    with pytest.raises(ValueError, match=r"changed since the fit; call summary\(X, y\)"):
        model.summary()
    assert str(model.summary(X, Y)) == right


@pytest.mark.parametrize(
    ("estimator", "predict"),
    [
        (ESTIMATORS[0], lambda model, x: jlogit.predict_proba(model.model_, x)),
        (ESTIMATORS[0], lambda model, x: jlogit.predict_proba(model.result_.model, x)),
        (ESTIMATORS[1], lambda model, x: jlogit.predict_proba(model.result_.model, x)),
        (ESTIMATORS[2], lambda model, x: bayes.predict_proba(model.posterior_, x)),
        (
            ESTIMATORS[2],
            lambda model, x: bayes.predict_proba(model.partial_fit(x, Y).posterior_, x),
        ),
        (ESTIMATORS[3], lambda model, x: expfam.predict_proba(model.joint_, x)[:, 1]),
        (ESTIMATORS[4], lambda model, x: kernels.predict_proba(model.model_, x)),
    ],
)
def test_the_functional_model_knows_the_columns(estimator, predict):
    model = clone(estimator).fit(FRAME, Y)
    assert_allclose(predict(model, FRAME), model.predict_proba(FRAME)[:, 1], atol=1e-4)
    with pytest.raises(ValueError, match=r"'dose', 'age' in other places|same order"):
        predict(model, FRAME[["dose", "age"]])
    predict(model.fit(X, Y), X)


def test_a_refit_on_an_array_forgets_the_columns():
    model = LogisticRegression().fit(FRAME, Y)
    assert model.model_.feature_names == ("age", "dose")
    assert model.fit(X, Y).model_.feature_names is None


@pytest.mark.parametrize("y", [X, pd.DataFrame(X), np.linspace(0, 1, 64)])
def test_counts_and_proportions_get_advice(y):
    with pytest.raises(ValueError, match=r"each row twice.* proportions, successes / trials"):
        LogisticRegression().fit(X, y)
