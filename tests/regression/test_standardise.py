"""Penalties on standardised columns, and the one-standard-error rule."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import jlogit

RNG = np.random.default_rng(0)
UNIT = RNG.normal(size=(120, 4)) * (RNG.random((120, 4)) < 0.7)
Y, WEIGHT = UNIT @ [1, -1, 0.3, 0] + RNG.logistic(size=120) > 0, RNG.integers(3, size=120)
X = np.c_[UNIT * [1e-3, 1, 50, 2] + [0, 30, 0, 0], np.full(120, 0.1)]


def spread(weight=None):
    return np.append(np.cov(X[:, :4].T, ddof=0, fweights=weight).diagonal() ** 0.5, 1)


@pytest.mark.parametrize(
    ("form", "backend"), [(np.array, "numpy"), (np.array, "jax"), (sparse.csr_array, "jax")]
)
def test_a_fit_is_that_of_the_scaled_columns_in_the_given_units(form, backend):
    options = {"l1": 3.0, "l2": 5.0, "sample_weight": WEIGHT}
    x = np.where(WEIGHT[:, None] > 0, X, np.nan)
    got = jlogit.fit(form(x), Y, standardise=True, backend=backend, **options)
    right = jlogit.fit(X / spread(WEIGHT), Y, **options)
    assert_allclose(got.model.coef * spread(WEIGHT), right.model.coef, atol=1e-4)
    # A sparse column is not centred, so its variance in float32 loses (mean / spread)**2.
    assert_allclose(got.l1, 3 * spread(WEIGHT), rtol=1e-5 if form is np.array else 5e-4)
    assert_allclose(got.objective, right.objective, rtol=1e-5)


def test_a_wide_lasso_is_standardised_too():
    x = np.c_[X[:, :4], np.random.default_rng(1).normal(scale=9, size=(120, 300))]
    got, right = jlogit.fit(x, Y, l1=9.0, standardise=True), jlogit.fit(x / x.std(0), Y, l1=9.0)
    assert_allclose(got.model.coef * x.std(0), right.model.coef, atol=1e-5)


@pytest.mark.parametrize("name", ["l1", "l2"])
def test_an_automatic_path_is_that_of_the_scaled_columns(name):
    options = {name: "auto", "num_penalties": 4}
    got = jlogit.fit_path(X, Y, standardise=True, **options)
    right = jlogit.fit_path(X / spread(), Y, **options)
    assert_allclose(got.model.coef * spread(), right.model.coef, atol=1e-5)


def test_each_fold_is_standardised_by_its_own_training_rows():
    folds = np.arange(120) % 3
    got = jlogit.cross_validate(X, Y, folds, l1=[6.0, 1.0], standardise=True)
    for k in range(3):
        x = X / spread((folds != k).astype(int))
        right = jlogit.cross_validate(x, Y, folds, l1=[6.0, 1.0])
        assert_allclose(got.log_loss[k], right.log_loss[k], rtol=1e-5)


@pytest.mark.slow
def test_the_derivative_in_x_sees_that_scale_does_not_matter():
    x = np.float32(UNIT)

    def objective(factor):
        return jlogit.fit(x * factor, Y, l2=20.0, standardise=True).objective

    # With the scales held fixed it would be about -8.
    assert abs(jax.grad(objective)(1.0)) < 1e-3


def test_the_one_standard_error_rule_takes_the_strongest_penalty_in_any_order():
    l1 = np.array([1.0, 30.0, 6.0, 0.1, 3.0])
    search = jlogit.cross_validate(UNIT, Y, 4, groups=np.arange(120) % 9, l1=l1)
    loss, weight = np.asarray(search.log_loss), np.asarray(search.held_out_weight)
    mean, std_err = (
        weight @ loss / 120,
        np.sqrt(np.cov(loss.T, aweights=weight, ddof=0).diagonal() / 3),
    )
    assert_allclose(search.std_err, std_err, rtol=1e-5)
    right = l1[mean <= (mean + std_err)[mean.argmin()]].max()
    assert l1[mean.argmin()] < right < l1.max()
    assert search.one_se_l1 == jax.jit(lambda search: search.one_se_l1)(search) == right
    alone = jlogit.cross_validate(UNIT, Y, np.arange(120) % 2 - 1, l2=l1)
    assert alone.one_se_index == -1 and np.isnan(alone.one_se_l2)
