"""A class without weight: in a bootstrap sample, under `class_weight`, or in a fold."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special
from sklearn import linear_model, naive_bayes
from sklearn.ensemble import AdaBoostClassifier, BaggingClassifier
from sklearn.kernel_approximation import Nystroem
from sklearn.model_selection import KFold

from jlogit.sklearn import (
    GenerativeClassifier,
    KernelLogisticRegression,
    LogisticRegression,
    LogisticRegressionCV,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore::FutureWarning:sklearn"),
    pytest.mark.usefixtures("either_backend"),
]

RNG = np.random.default_rng(0)
X = RNG.normal(size=(200, 3))
RARE = np.arange(200) < 2
Y3 = np.where(np.arange(200) < 10, 1, 2 * (RNG.random(200) < special.expit(2 * X[:, 0])))
EXACT = {"tol": 1e-10, "max_iter": 10_000}


@pytest.mark.parametrize("options", [{}, {"fit_intercept": False}])
def test_bagging_a_rare_class_equals_scikit_learns(options):
    ours, peer = (
        BaggingClassifier(model, random_state=1).fit(X, RARE)
        for model in (
            LogisticRegression(**options),
            linear_model.LogisticRegression(**options, **EXACT),
        )
    )
    assert any(not RARE[rows].any() for rows in ours.estimators_samples_)
    assert_allclose(ours.predict_proba(X), peer.predict_proba(X), atol=1e-5)
    assert np.isfinite(ours.decision_function(X)).all()


@pytest.mark.filterwarnings("ignore:divide by zero:RuntimeWarning:sklearn")
def test_boosting_equals_scikit_learns():
    ours, peer = (
        AdaBoostClassifier(model, n_estimators=4).fit(X, Y3, Y3 != 1)
        for model in (LogisticRegression(C=50), linear_model.LogisticRegression(C=50, **EXACT))
    )
    assert_allclose(ours.predict_proba(X), peer.predict_proba(X), atol=1e-6)


@pytest.mark.parametrize("x", [X, sparse.csr_array(X)], ids=["dense", "sparse"])
def test_the_other_classes_keep_their_softmax(x):
    options = {"C": 0.1, "class_weight": {1: 0}}
    ours = LogisticRegression(**options).fit(x, Y3)
    peer = linear_model.LogisticRegression(**options, **EXACT).fit(x, Y3)
    assert_allclose(ours.coef_, peer.coef_, atol=1e-5)
    assert_allclose(ours.predict_proba(x), peer.predict_proba(x), atol=1e-5)
    assert "has the class '1'" in ours.summary().notes[0]


def test_an_empty_class_stays_impossible_on_far_columns_under_l1():
    y = np.where(Y3 == 1, 1, np.array([0, 2, 3])[(X + RNG.gumbel(size=X.shape)).argmax(1)])
    x = X + 1e4 * np.array([-1, -1, -1])
    model = LogisticRegression(l1_ratio=1, class_weight={1: 0}).fit(x, y)
    assert model.predict_proba(x)[:, 1].max() < 2e-16


def test_the_kernel_model_of_the_other_classes_equals_scikit_learns():
    ours = KernelLogisticRegression(gamma=0.5).fit(X, Y3, Y3 != 1)
    features = Nystroem(gamma=0.5, n_components=200).fit_transform(X)
    peer = linear_model.LogisticRegression(**EXACT).fit(features, Y3, Y3 != 1)
    assert_allclose(ours.predict_proba(X), peer.predict_proba(features), atol=1e-4)


@pytest.mark.parametrize("priors", [None, [0.6, 0.2, 0.2]])
def test_naive_bayes_of_the_other_classes_equals_scikit_learns(priors):
    ours = GenerativeClassifier("gaussian", priors=priors).fit(X, Y3, Y3 != 1)
    peer = naive_bayes.GaussianNB(priors=priors and [0.75, 0.25], var_smoothing=0)
    right = peer.fit(X[Y3 != 1], Y3[Y3 != 1]).predict_proba(X)
    assert_allclose(ours.predict_proba(X), np.insert(right, 1, 0, axis=1), atol=1e-9)
    assert_allclose(ours.means_, np.insert(peer.theta_, 1, np.nan, axis=0))


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (LogisticRegression(), Y3),
        (LogisticRegression(link="cloglog"), RARE),
        (KernelLogisticRegression(), Y3),
        (GenerativeClassifier("gaussian"), Y3),
    ],
    ids=["softmax", "cloglog", "kernel", "gaussian"],
)
@pytest.mark.parametrize("label", [0, 1])
def test_the_only_class_with_weight_is_certain(model, y, label):
    model.fit(X, y, y == label)
    assert_allclose(model.predict_proba(X)[:, label], 1, atol=1e-14)
    assert_array_equal(model.predict(X), label)


@pytest.mark.parametrize("y", [Y3, RARE], ids=["third class", "one class left"])
def test_a_training_fold_without_a_class_does_not_decide(y):
    options = {"scoring": "neg_log_loss", "use_legacy_attributes": False, "l1_ratios": [0.0]}
    options |= {"Cs": [1e-4, 0.05, 0.36, 21], "cv": KFold(5)}
    ours = LogisticRegressionCV(**options).fit(X, y)
    right = []
    for C in options["Cs"]:
        # Only rows of the classes that a fold has seen can tell one penalty from another.
        total = 0
        for train, test in KFold(5).split(X):
            seen = test[np.isin(y[test], y[train])]
            if len(set(y[train])) > 1:
                doubled = 2 if len(set(y[train])) < len(set(y)) else 1
                peer = linear_model.LogisticRegression(C=doubled * C, **EXACT).fit(
                    X[train], y[train]
                )
                own = np.searchsorted(peer.classes_, y[seen])
                total += peer.predict_log_proba(X[seen])[np.arange(len(seen)), own].sum() / 40
        right.append(total)
    scores = ours.scores_.sum(0).ravel()
    assert_allclose(scores - scores[0], np.subtract(right, right[0]), atol=1e-5)
    assert options["Cs"][np.argmax(right)] == ours.C_


def test_an_average_of_folds_leaves_out_those_without_a_class():
    folds = list(KFold(5).split(X))
    every, whole = (
        LogisticRegressionCV(Cs=[0.1, 1], cv=cv, refit=False).fit(X, Y3)
        for cv in (folds, folds[1:])
    )
    assert_array_equal(every.predict_proba(X), whole.predict_proba(X))
