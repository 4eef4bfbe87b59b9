"""Penalty paths and cross-validation."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.linear_model import LogisticRegression

import jlogit
from evaluation import references
from jlogit.regression import _folds
from tests.cases import gaussian, newton

pytestmark = pytest.mark.usefixtures("either_backend")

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


def test_a_fold_that_lacks_a_class_has_no_part_in_the_choice():
    y, folds = np.where(np.arange(200) < 10, 2, Y), np.arange(200) // 40
    l2 = np.array([1e4, 100, 3])
    with pytest.warns(jlogit.ConvergenceWarning, match="EMPTY_CLASS.*3 penalties in 4 folds"):
        result = jlogit.cross_validate(X, y, folds, l2=l2, num_classes=3)
    right = np.zeros(3)
    for k, j in np.ndindex(4, 3):
        held = folds == k + 1
        peer = LogisticRegression(C=1 / l2[j], tol=1e-8).fit(X[~held], y[~held])
        right[j] -= peer.predict_log_proba(X[held])[np.arange(40), y[held]].mean() / 4
    assert_allclose(result.mean_log_loss, right, rtol=1e-4)
    assert result.best_l2 == 3

    # Where every fold lacks a class, each is scored on the classes that it has seen.
    y = np.where(np.arange(200) == 0, 2, Y)
    pairs = [
        (np.arange(1, 200)[folds[1:] != k], np.append(0, np.flatnonzero(folds == k)))
        for k in range(1, 5)
    ]
    with pytest.warns(jlogit.ConvergenceWarning, match="EMPTY_CLASS"):
        result = jlogit.cross_validate(X, y, pairs, l2=l2, num_classes=3)
    # Two softmax classes share the difference, and so halve its penalty.
    right = [
        sum(
            references.objective(*newton(X[a], Y[a], v / 2), X[b[1:]], Y[b[1:]], 0)
            for a, b in pairs
        )
        for v in l2
    ]
    assert_allclose(160 * result.mean_log_loss, right, rtol=1e-4)


def test_a_fold_of_one_class_spoils_neither_the_choice_nor_its_gradient():
    y, folds = Y & (np.arange(200) < 50), np.arange(200) // 50
    with pytest.warns(jlogit.ConvergenceWarning, match="3 penalties in 3 folds"):
        result = jlogit.cross_validate(X, y, folds, l2=L2, sample_weight=np.ones(200))

    def right(l2):
        models = [newton(X[folds != k], y[folds != k], l2) for k in (1, 2, 3)]
        parts = zip(models, np.split(X, 4)[1:], np.split(y, 4)[1:], strict=True)
        return sum(references.objective(*model, a, b, 0) for model, a, b in parts) / 150

    assert_allclose(result.mean_log_loss, list(map(right, L2)), rtol=1e-5)
    slope = jax.jit(jax.grad(lambda v: jlogit.cross_validate(X, y, folds, l2=v).mean_log_loss[0]))
    assert slope(3.0) == pytest.approx((right(3.01) - right(2.99)) / 0.02, rel=1e-2)


@pytest.mark.parametrize(
    ("failed", "mean"),
    [
        (np.s_[0, 3], [4, 5, 6, np.nan]),
        (np.s_[0, 1:], [6, 7, 8, 9]),
        (np.s_[:, 0], [np.nan, 5, 6, 7]),
        (np.s_[:, :], [np.nan] * 4),
    ],
)
def test_a_failed_fit_costs_its_penalty_unless_its_fold_mostly_fails(failed, mean):
    status = np.zeros((3, 4), int)
    status[failed] = jlogit.Status.SEPARATED
    losses = np.arange(12.0).reshape(3, 4)
    result = jlogit.regression.CrossValidation(np.ones(4), None, losses, np.ones(3), status)
    assert_allclose(jax.jit(lambda r: r.mean_log_loss)(result), mean)


def test_stratified_folds_share_a_rare_class_and_groups_stay_whole():
    y = np.arange(200) % 20 == 0
    train, test = _folds.memberships(5, y, None, None)
    assert_array_equal(train, ~test)
    assert (test.sum(1).tolist(), (test & y).sum(1).tolist()) == ([40] * 5, [2] * 5)
    groups = np.array(list("abcdefgh")).repeat([60, 50, 20, 20, 20, 10, 10, 10])
    _, test = _folds.memberships(3, y, None, groups)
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
