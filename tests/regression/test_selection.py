"""Penalty paths and cross-validation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import jlogit
from benchmarks import references
from jlogit.regression import _folds
from tests.cases import gaussian, newton

X, Y = gaussian(200)
L2 = np.array([100, 3, 0.1])


def test_a_path_equals_separate_fits_and_compiles_once(compilations):
    path = jlogit.fit_path(X, Y, l2=L2)
    assert_allclose(path.model.coef, [newton(X, Y, l2)[0] for l2 in L2], atol=1e-5)
    assert_allclose(path.l2[:, 0], L2)
    with compilations() as compiled:
        jlogit.fit_path(X, Y, l2=2 * L2)
    assert not compiled


@pytest.mark.parametrize("l2", [[8, 4, 2, 1, 0.5, 0.25], [1, 2, 1, 1, 0, 1e4]], ids=str)
def test_a_path_may_be_smooth_or_turn_repeat_and_jump(l2):
    path = jlogit.fit_path(X, Y, l2=np.array(l2, float))
    assert_allclose(path.model.coef, [newton(X, Y, value)[0] for value in l2], atol=1e-5)


@pytest.mark.parametrize(
    "options", [{}, {"offset": 3 * X[:, 0] ** 2}, {"num_classes": 2}], ids=list
)
def test_the_automatic_l1_grid_starts_where_the_first_coefficient_enters(options):
    path = jlogit.fit_path(10 * X + 50, Y, l1="auto", num_penalties=100, **options)
    counts = (np.asarray(path.model.coef) != 0).reshape(100, 3, -1).any(2).sum(1)
    assert (counts[0], counts[1], counts[-1]) == (0, 1, 3)


def test_the_automatic_l2_grid_spans_null_to_unpenalised():
    coef, right = jlogit.fit_path(sparse.csr_array(X), Y).model.coef, newton(X, Y)[0]
    assert np.abs(coef[0] / right).max() < 0.1
    assert_allclose(coef[-1], right, rtol=1e-3)


def test_a_failure_along_a_path_warns():
    with pytest.warns(jlogit.ConvergenceWarning, match="1 of 3 fits failed; number 2: no finite"):
        jlogit.fit_path(X, X[:, 0] > 0, l2=[1, 1e-3, 0])


def test_held_out_losses_match_refits():
    folds, weight = np.arange(200) % 4, 1.0 + np.arange(200) % 3
    result = jlogit.cross_validate(X, Y, folds, l2=L2, sample_weight=weight)
    right = np.zeros((4, 3))
    for k, j in np.ndindex(4, 3):
        model = newton(X[folds != k], Y[folds != k], L2[j], weight[folds != k])
        held = np.flatnonzero(folds == k).repeat(weight[folds == k].astype(int))
        right[k, j] = references.objective(*model, X[held], Y[held], 0)
    assert_allclose(result.log_loss * result.held_out_weight[:, None], right, rtol=1e-5)
    assert_allclose(result.mean_log_loss, right.sum(0) / weight.sum(), rtol=1e-5)
    assert result.best_l2 == pytest.approx(L2[right.sum(0).argmin()])
    pairs = ((np.flatnonzero(folds != k), np.flatnonzero(folds == k)) for k in range(4))
    assert_allclose(
        jlogit.cross_validate(X, Y, pairs, l2=L2, sample_weight=weight).log_loss, result.log_loss
    )


def test_stratified_folds_share_a_rare_class_and_groups_stay_whole():
    y = np.arange(200) % 20 == 0
    train, test = _folds.memberships(5, y, None)
    assert_array_equal(train, ~test)
    assert (test.sum(1).tolist(), (test & y).sum(1).tolist()) == ([40] * 5, [2] * 5)
    groups = np.array(list("abcdefgh")).repeat([60, 50, 20, 20, 20, 10, 10, 10])
    _, test = _folds.memberships(3, y, groups)
    assert all(test[:, groups == name].any(1).sum() == 1 for name in "abcdefgh")
    assert sorted(test.sum(1)) == [60, 70, 70]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jlogit.fit_path(X, Y, l2=[1, -1, 1]), "l2 must not be negative"),
        (lambda: jlogit.fit_path(X, Y, l1=[1, 2], l2=L2), "must broadcast"),
        (lambda: jlogit.fit_path(X, Y, l1="grid"), "'auto'"),
        (lambda: jlogit.cross_validate(X, Y, 1), "from 2"),
        (lambda: jlogit.cross_validate(X, Y, np.zeros(5, int)), "each of the 200 rows"),
        (lambda: jlogit.cross_validate(X, Y, [([0], [200])]), "row indices"),
        (lambda: jlogit.cross_validate(X, Y, 1 * Y, l2=L2), "in fold 0, y holds only one class"),
    ],
)
def test_bad_input_names_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
