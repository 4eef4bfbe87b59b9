"""The kernel estimator against logistic regression on an exact feature map."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import linear_model
from sklearn.datasets import make_moons
from sklearn.exceptions import ConvergenceWarning
from sklearn.kernel_approximation import Nystroem
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from jlogit.expfam import kernels
from jlogit.sklearn import KernelLogisticRegression

X, Y = make_moons(150, noise=0.2, random_state=0)
NEW = make_moons(40, noise=0.3, random_state=1)[0]


@pytest.mark.parametrize("options", [{"gamma": 2.0}, {"kernel": kernels.RBF(0.5)}])
def test_the_exact_fit_equals_scikit_learns_on_all_landmarks(options):
    shared = {"C": 3.0, "class_weight": {0: 2.0}}
    model = pickle.loads(pickle.dumps(KernelLogisticRegression(**options, **shared).fit(X, Y)))
    linear = linear_model.LogisticRegression(**shared, tol=1e-10, solver="newton-cg")
    right = make_pipeline(Nystroem(gamma=2.0, n_components=150), linear).fit(X, Y)
    assert_allclose(model.decision_function(NEW), right.decision_function(NEW), atol=1e-4)


def test_a_search_compiles_nothing_new(compilations):
    for rows in 100, 140:
        KernelLogisticRegression().fit(X[:rows], Y[:rows]).predict(X[:40])
    with compilations() as events:
        search = GridSearchCV(KernelLogisticRegression(), {"gamma": [1e-3, 3]}, cv=4).fit(X, Y)
    assert not events
    assert search.best_params_ == {"gamma": 3}


@pytest.mark.parametrize(
    ("kind", "size", "tolerance"), [("nystrom", 99, 1e-3), ("fourier", 10_000, 0.015)]
)
def test_an_approximation_is_close_and_seeded(kind, size, tolerance):
    options = {"n_components": size, "approximation": kind, "random_state": 0}
    first, second, exact = (
        KernelLogisticRegression(**chosen).fit(X, Y).predict_proba(NEW)
        for chosen in (options, options, {})
    )
    assert_array_equal(first, second)
    assert_allclose(first, exact, atol=tolerance)


def test_sparse_rows_give_the_dense_fit():
    dense, stored = (KernelLogisticRegression().fit(x, Y) for x in (X, sparse.csr_array(X)))
    assert_array_equal(stored.predict_proba(sparse.csr_array(NEW)), dense.predict_proba(NEW))
    with pytest.raises(ValueError, match="reduce the columns"):
        KernelLogisticRegression().fit(sparse.eye_array(300, 2**20).tocsr(), [0, 1] * 150)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"n_components": 150}], ids=str)
def test_float32_agrees_with_float64_at_a_weak_penalty(options):
    narrow, wide = (
        KernelLogisticRegression(C=1e3, **options).fit(X.astype(dtype), Y).predict_proba(2 * NEW)
        for dtype in (np.float32, np.float64)
    )
    assert_allclose(narrow, wide, atol=1e-3)


def test_too_many_rows_name_the_alternative():
    with pytest.raises(ValueError, match=r"n_components is 10,001, .* approximation='fourier'"):
        KernelLogisticRegression(n_components=10_001).fit(np.zeros((10_002, 1)), [0, 1] * 5_001)
    with pytest.raises(ValueError, match="set n_components"):
        KernelLogisticRegression().fit(np.zeros((10_001, 1)), np.arange(10_001) % 2)
    with pytest.raises(ValueError, match="lower n_components"):
        KernelLogisticRegression(n_components=10_000).fit(np.zeros((500_000, 1)), [0, 1] * 250_000)


def test_running_out_of_steps_warns_in_the_estimators_terms():
    with pytest.warns(ConvergenceWarning, match="raise max_iter or lower C"):
        KernelLogisticRegression(max_iter=1).fit(X, Y)
