"""Sparse input gives the dense result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.sparse import BCOO
from numpy.testing import assert_allclose
from scipy import sparse, special
from sklearn.linear_model import LogisticRegression

import jlogit
from evaluation import data, references
from jlogit._matrix import padding, to_scipy
from tests.cases import gaussian

pytestmark = pytest.mark.usefixtures("compiled")

RNG = np.random.default_rng(0)
# Short rows, a few long ones, an empty row and an empty column.
X = RNG.normal(size=(300, 40)) * (
    RNG.random((300, 40)) < RNG.choice([0.05, 0.2, 1], (300, 1), p=[0.6, 0.37, 0.03])
)
X[5], X[:, 7] = 0, 0
Y = RNG.random(300) < special.expit(X @ RNG.normal(size=40))
CONVERTED = jlogit.as_sparse(sparse.csr_array(X))


def untidy(x):
    """A CSR matrix with each entry split in two and its indices reversed."""
    rows, columns = np.nonzero(x[:, ::-1])
    columns = x.shape[1] - 1 - columns
    starts = 2 * np.append(0, np.cumsum((x != 0).sum(1)))
    return sparse.csr_matrix((x[rows, columns].repeat(2) / 2, columns.repeat(2), starts), x.shape)


@pytest.mark.parametrize(
    "convert",
    [
        untidy,
        sparse.csc_matrix,
        sparse.coo_array,
        sparse.lil_array,
        lambda x: BCOO.fromdense(x, nse=5000),
        lambda x: BCOO.fromdense(x, n_batch=1),
    ],
)
def test_every_format_gives_the_same_scores(convert):
    model, matrix = jlogit.Logistic(RNG.normal(size=(40, 3)), np.ones(3)), convert(X)
    stored = getattr(matrix, "nnz", None)
    assert_allclose(jlogit.scores(model, matrix), X @ model.coef + 1, atol=1e-5)
    assert_allclose(to_scipy(jlogit.as_sparse(matrix)).toarray(), X, rtol=1e-6)
    assert getattr(matrix, "nnz", None) == stored


@pytest.mark.parametrize(("classes", "spare"), [((), 0), ((3,), 0), ((), 21)])
def test_a_matrix_of_ones_has_the_dense_products(classes, spare):
    ones, matrix = np.pad(1.0 * (X != 0), (0, spare)), jlogit.as_sparse(sparse.csr_array(X != 0))
    if spare:
        room = padding.room_of(matrix)
        by_rows, by_columns = (np.maximum(part + np.array([spare, 0]), 1) for part in room[:2])
        room = room._replace(by_rows=by_rows, by_columns=by_columns)
        matrix = jax.device_put(padding.padded(jax.device_get(matrix), ones.shape, room))
    for layout, dense in (matrix.by_rows, ones), (matrix.by_columns.squared(), ones.T):
        assert all(bucket.tails is not None for bucket in layout.buckets)
        operand = np.random.default_rng(1).normal(size=(dense.shape[1], *classes))
        assert_allclose(jax.jit(layout.times)(operand), dense @ operand, atol=2e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"l2": 1},
        {"l2": 1, "solver": "cg", "fit_intercept": False},
        {"l1": 1},
        {"l2": 1, "num_classes": 2},
        {"firth": True},
    ],
    ids=str,
)
def test_fits_match_dense_ones(options):
    options = {"sample_weight": 1 + np.arange(300) % 3, **options}
    got, right = (
        jax.jit(lambda x: jlogit.fit(x, Y, **options))(CONVERTED),
        jlogit.fit(X, Y, **options),
    )
    assert got.converged
    assert_allclose(got.model.coef, right.model.coef, atol=5e-4)


def test_summary_and_derivatives_match_dense_ones():
    def slope(x):
        return jax.grad(lambda l2: jlogit.objective(jlogit.fit(x, Y, l2=l2).model, x, Y))(1.0)

    assert_allclose(slope(CONVERTED), slope(X), rtol=1e-4)
    fit = jlogit.fit(X, Y, l2=1)
    assert_allclose(
        jlogit.summary(fit, CONVERTED, Y).std_err.coef,
        jlogit.summary(fit, X, Y).std_err.coef,
        rtol=1e-4,
    )


def test_a_full_column_of_unix_time():
    x, y = gaussian()
    x[:, 0] = 1.7e9 + 86400 * x[:, 0]
    matrix = sparse.csr_array(x)
    fit = jlogit.fit(matrix, y)
    assert fit.model.coef[0] == pytest.approx(1.19913e-5, rel=1e-4)
    assert jlogit.objective(fit.model, matrix, y) == pytest.approx(532.668, abs=2e-3)


def test_a_constant_column_that_float32_rounds_changes_nothing():
    x, y = gaussian()
    x = sparse.csr_array(np.column_stack([x, np.full(len(x), 7.1)]))
    model = jlogit.fit(x, y).model
    assert model.coef[-1] == 0
    assert float(jlogit.objective(model, x, y)) == pytest.approx(532.668, abs=2e-3)


@pytest.mark.optimised
def test_a_row_of_outliers_does_not_end_a_fit_early():
    x, y = gaussian()
    x = x.copy()
    x[0] = -1e10
    right = jlogit.fit_batches([(x, y)], l2=1)
    assert_allclose(jlogit.fit(sparse.csr_array(x), y, l2=1).objective, right.objective, atol=0.05)


def test_a_rare_separating_column_is_named():
    x, y = gaussian(20_000)
    x[:, 1] = 0
    x[np.flatnonzero(y)[:2], 1] = 1
    with pytest.warns(jlogit.ConvergenceWarning, match="along column 1,"):
        jlogit.fit(sparse.csr_array(x), y)


def test_a_matrix_of_zeros():
    fit = jlogit.fit(sparse.csr_array((4, 3)), [1, 0, 0, 0], l2=1)
    assert_allclose([*fit.model.coef, fit.model.intercept], [0, 0, 0, -np.log(3)], atol=1e-6)


def test_memory_follows_the_non_zeros():
    matrix = sparse.random_array((200_000, 1_000_000), density=1e-6, rng=0).tolil()
    matrix[0, :100_000] = 1
    converted, y = jlogit.as_sparse(matrix), jnp.zeros(200_000, bool)
    memory = jax.jit(lambda x: jlogit.fit(x, y, l2=1)).lower(converted).compile().memory_analysis()
    assert memory.argument_size_in_bytes + memory.temp_size_in_bytes < 100 * (
        matrix.nnz + sum(matrix.shape)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("load", "solver"),
    [(lambda: data.libsvm("w8a.gz", 300), "newton-cholesky"), (data.polarity, "newton-cg")],
    ids=["w8a", "polarity"],
)
def test_public_sets_match_scikit_learn(load, solver):
    x, y = load()
    fit, peer = jlogit.fit(x, y, l2=1), LogisticRegression(solver=solver, tol=1e-9).fit(x, y)
    right = references.objective(peer.coef_[0], peer.intercept_[0], x, y, 1)
    assert references.objective(fit.model.coef, fit.model.intercept, x, y, 1) == pytest.approx(
        right, rel=1e-6
    )


def test_bad_input_names_the_cause():
    with pytest.raises(ValueError, match=r"x\[1, 2\] is nan"):
        jlogit.as_sparse(sparse.coo_array(([1, np.nan], ([0, 1], [0, 2]))))
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(jlogit.fit)(BCOO.fromdense(X), Y)
