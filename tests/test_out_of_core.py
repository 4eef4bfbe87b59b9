"""`fit_batches` reaches the optimum of `fit` without holding the data."""

import itertools
import re
import tracemalloc
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special
from sklearn.linear_model import LogisticRegression

import jlogit
from evaluation import references
from jlogit import datasets, likelihoods, links
from tests.cases import gaussian

X, Y = gaussian()
WEIGHT, OFFSET = np.arange(1000) % 3, np.sin(np.arange(1000))


def split(*arrays, edges=(0, 1, 1, 400, None)):
    return [tuple(a[i:j] for a in arrays) for i, j in itertools.pairwise(edges)]


@pytest.mark.parametrize(
    ("options", "convert"),
    [
        ({}, np.asarray),
        ({"l2": 3, "link": links.probit, "fit_intercept": False}, sparse.csr_array),
        ({"l1": [1, 1, 150], "l2": 1}, np.asarray),
    ],
)
def test_batches_give_the_fit_in_memory(options, convert):
    right = jlogit.fit(X, Y, sample_weight=WEIGHT, offset=OFFSET, **options)
    got = jlogit.fit_batches(split(convert(X), 2 * Y - 1, WEIGHT, OFFSET), **options)
    assert_allclose(got.model.coef, right.model.coef, atol=2e-5)
    assert_array_equal(got.model.coef == 0, right.model.coef == 0)
    assert_allclose(got.model.intercept, right.model.intercept, atol=2e-5)
    assert_allclose(got.objective, right.objective, rtol=1e-6)


@pytest.mark.parametrize("options", [{}, {"l1": 2}], ids=str)
def test_softmax_and_a_warm_start(options):
    y = Y + (X[:, 0] + np.cos(np.arange(1000)) > 0).astype(int)
    right = jlogit.fit(X, y, num_classes=3, **options)
    got = jlogit.fit_batches(split(X, y), num_classes=3, **options)
    assert_allclose(got.model.coef, right.model.coef, atol=1e-4)
    assert_allclose(got.model.intercept, right.model.intercept, atol=1e-4)
    again = jlogit.fit_batches(split(X, y), num_classes=3, init=got.model, **options)
    assert again.num_steps == 1


LEVELS = np.digitize(X @ [1, -1, 0.5] + 2 * np.cos(np.arange(1000)), [-1, 0, 1.5])
POISSON = likelihoods.from_log_prob(lambda score, y: y * score - jnp.exp(score))


@pytest.mark.parametrize("spare", [0, 3000], ids=["newton", "l-bfgs"])
@pytest.mark.parametrize(
    ("likelihood", "y", "l1"),
    [
        (likelihoods.Ordinal(4), LEVELS, None),
        (likelihoods.Ordinal(4, links.probit), LEVELS, 5),
        (likelihoods.Ordinal(2), Y, None),
        (POISSON, 3 * LEVELS, None),
        (likelihoods.Categorical(4), LEVELS, None),
    ],
    ids=["ordinal", "probit with l1", "two levels", "poisson", "softmax"],
)
def test_other_likelihoods_give_the_fit_in_memory(likelihood, y, l1, spare):
    x, offset = X + np.array([5, 0, 0]), 0.0 if likelihood.coef_shape else OFFSET
    options = {"likelihood": likelihood, "l2": 1, "l1": l1}
    right = jlogit.fit(x, y, sample_weight=WEIGHT, offset=offset, **options)
    x = sparse.hstack([x, sparse.csr_array((1000, spare))], "csr")
    batches = split(x, y, WEIGHT) if likelihood.coef_shape else split(x, y, WEIGHT, OFFSET)
    got = jlogit.fit_batches(batches, **options)
    assert got.model.likelihood == likelihood
    assert_allclose(got.objective, right.objective, rtol=1e-6)
    assert_allclose(got.model.coef[:3], right.model.coef, atol=2e-4)
    assert_allclose(got.model.intercept, right.model.intercept, atol=1e-3)
    if likelihood.has_thresholds:
        assert_allclose(got.model.thresholds, right.model.thresholds, atol=1e-3)
    assert jlogit.fit_batches(batches, init=got.model, **options).num_steps <= 2


def test_an_ordinal_fit_reports_an_empty_level_and_separation():
    with pytest.raises(ValueError, match="no rows of level 4"):
        jlogit.fit_batches(split(X, LEVELS), likelihood=likelihoods.Ordinal(5))
    x = np.column_stack([X, (np.arange(1000) < 40) & (LEVELS == 3)])
    with pytest.warns(jlogit.ConvergenceWarning, match="along column 3,"):
        jlogit.fit_batches(split(x, LEVELS), likelihood=likelihoods.Ordinal(4))


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_a_row_of_weight_zero_may_hold_anything(convert):
    counts = WEIGHT > 0
    x, y = np.where(counts[:, None], X, np.nan), np.where(counts, Y, -100)
    got = jlogit.fit_batches(split(convert(x), y, WEIGHT, np.where(counts, OFFSET, np.inf)))
    right = jlogit.fit_batches([(X[counts], Y[counts], WEIGHT[counts], OFFSET[counts])])
    assert_allclose(got.model.coef, right.model.coef, rtol=1e-6)


def test_the_columns_of_frames_are_remembered_and_must_agree():
    frame = pytest.importorskip("pandas").DataFrame(X, columns=list("abc"))
    model = jlogit.fit_batches([(X, Y), (frame, Y)]).model
    assert model.feature_names == ("a", "b", "c")
    swapped = frame[list("bac")], Y
    with pytest.raises(ValueError, match="in batch 1, x has the columns 'b', 'a' in other places"):
        jlogit.fit_batches([(frame, Y), swapped])
    with pytest.raises(ValueError, match="in other places"):
        jlogit.fit_batches([swapped], init=model)


def test_the_source_may_itself_call_jlogit():
    model = jlogit.Logistic(np.ones(3), 0.0)

    def batches():
        for x, y in split(X, Y, edges=(0, 500, None)):
            scores = jlogit.scores(model, x)
            assert isinstance(scores, jnp.ndarray)
            yield scores[:, None], y

    assert jlogit.fit_batches(batches).converged


def test_raw_and_redundant_columns():
    table = datasets.breast_cancer()
    fit = jlogit.fit_batches(split(table.x, table.y), l2=1)
    assert float(fit.objective) == pytest.approx(53.7946, abs=1e-4)
    x = np.column_stack([1.7e9 + 86400 * X[:, 0], X[:, 1:], X[:, 1] + X[:, 2], np.ones(1000)])
    model = jlogit.fit_batches(split(x, Y)).model
    assert float(model.coef[0]) == pytest.approx(1.19913e-5, rel=1e-4)
    assert float(jlogit.objective(model, x, Y)) == pytest.approx(532.668, abs=2e-3)


@pytest.mark.parametrize(
    ("convert", "spare"), [(np.asarray, 0), (sparse.csr_array, 0), (sparse.csr_array, 3000)]
)
def test_a_minute_of_unix_time_after_padding_is_not_taken_for_the_intercept(convert, spare):
    weight = np.arange(1000) >= 200
    x = np.column_stack([1.7e9 + 60 * X[:, 0], X[:, 1:], np.zeros((1000, spare))])
    right = jlogit.fit_batches([(X[weight] * [60, 1, 1], Y[weight])], l2=1)
    got = jlogit.fit_batches(split(convert(x * weight[:, None]), Y, weight), l2=1)
    assert_allclose(got.model.coef[:3], right.model.coef, rtol=1e-3)
    probs = jlogit.predict_proba(right.model, X * [60, 1, 1])
    assert_allclose(jlogit.predict_proba(got.model, x), probs, atol=1e-3 if spare else 1e-4)


def test_a_large_offset_costs_no_steps():
    right = jlogit.fit_batches([([], []), (X, Y)], tol=None, max_steps=None)
    got = jlogit.fit_batches([(X, Y, None, -200)])
    assert got.num_steps == right.num_steps
    assert_allclose(got.model.intercept, right.model.intercept + 200, atol=1e-4)
    assert jlogit.fit_batches([(X, Y)], tol=0).converged


def test_wide_fits_go_on_while_correlated_columns_gain():
    x = X[:, :1] + 3e-4 * X[:, [2, 1]]
    right = jlogit.fit_batches([(x, Y)], l2=1e-6)
    got = jlogit.fit_batches([(sparse.hstack([x, sparse.csr_array((1000, 3000))]), Y)], l2=1e-6)
    assert float(got.objective) == pytest.approx(float(right.objective), abs=1e-3)


def test_the_manuals_parquet_example(tmp_path, monkeypatch):
    arrow, parquet = map(pytest.importorskip, ["pyarrow", "pyarrow.parquet"])
    pytest.importorskip("pandas")
    page = (Path(__file__).parent.parent / "docs/scaling.md").read_text()
    monkeypatch.chdir(tmp_path)
    order = np.argsort(Y)
    table = arrow.table([*X[order].T, Y[order]], ["a", "b", "c", "label"])
    parquet.write_table(table, "rows.parquet", row_group_size=300)
    namespace = {"jlogit": jlogit}
    exec(re.findall(r"```py\n(.*?)```", page, re.DOTALL)[0], namespace)
    assert_allclose(
        namespace["fit"].model.coef, jlogit.fit_batches([(X, Y)], l2=1).model.coef, 1e-6
    )


@pytest.mark.parametrize(("l1", "l2"), [(0, 1), (0.3, 0)])
def test_wide_sparse_batches_match_scikit_learn(l1, l2):
    rng = np.random.default_rng(0)
    x = sparse.random_array((500, 3000), density=0.01, rng=rng, format="csr")
    y = rng.random(500) < special.expit(x @ rng.normal(size=3000))
    peer = LogisticRegression(
        C=1 / (l1 + l2), l1_ratio=l1 / (l1 + l2), solver="liblinear", fit_intercept=False, tol=1e-8
    ).fit(x, y)
    model = jlogit.fit_batches(split(x, y), l1=l1, l2=l2, fit_intercept=False).model
    right = references.objective(peer.coef_[0], 0, x, y, l2, l1)
    assert references.objective(model.coef, 0, x, y, l2, l1) == pytest.approx(right, rel=1e-5)
    with pytest.raises(ValueError, match="every feature a positive l2"):
        jlogit.fit_batches([(x, y)])


def test_a_wide_lasso_takes_few_passes():
    rng, passes = np.random.default_rng(0), itertools.count()
    x = sparse.random_array((500, 3000), density=0.01, rng=rng, format="csr")
    y = rng.random(500) < special.expit(x @ rng.normal(size=3000))
    jlogit.fit_batches(lambda: (next(passes), [(x, y)])[1], l1=0.3)
    assert next(passes) < 80


@pytest.mark.parametrize(
    ("width", "message"), [(10**6, "a positive l2"), (10**8, "online.adf"), (2**30, "40,000,000")]
)
def test_too_many_parameters_are_refused_at_the_first_batch(width, message):
    with pytest.raises(ValueError, match=message):
        jlogit.fit_batches([(sparse.csr_array((2, width)), [0, 1]), "never read"])


def test_separation_and_an_empty_class_are_reported():
    x = np.column_stack([X, (np.arange(1000) < 9) & Y])
    with pytest.warns(jlogit.ConvergenceWarning, match="along column 3,"):
        jlogit.fit_batches(split(x, Y))
    far = jlogit.Logistic(np.array([1, -1, 0.5, 2000]), 0.0)
    with pytest.warns(jlogit.ConvergenceWarning, match="along column 3,"):
        jlogit.fit_batches(split(x, Y), init=far)
    with pytest.warns(jlogit.ConvergenceWarning, match="no rows of class 2"):
        jlogit.fit_batches(split(X, Y), num_classes=3, l2=1)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_an_outlier_is_not_taken_for_separation(convert):
    x = X.copy()
    x[0, 0] = 1e9 if Y[0] else -1e9
    right, got = jlogit.fit_batches([(X[1:], Y[1:])]), jlogit.fit_batches(split(convert(x), Y))
    assert_allclose(got.model.coef, right.model.coef, atol=1e-5)


def test_a_penalty_on_a_large_column_rules_out_separation():
    assert jlogit.fit_batches([(1e9 * X, X[:, 0] > 0.3)], l2=1).converged


def test_a_long_first_row_does_not_fill_a_sparse_matrix():
    x = sparse.vstack([np.ones((1, 3000)), sparse.eye(3000)], "csr")
    batches = [(x, np.arange(3001) % 2)]
    tracemalloc.start()
    jlogit.fit_batches(batches, l2=1)
    used = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert used < 50e6


def test_memory_is_flat_in_the_size_of_a_mapped_file(tmp_path):
    def peak(copies):
        np.save(tmp_path / "x.npy", np.tile(X.astype(np.float32), (copies, 1)))
        np.save(tmp_path / "y.npy", np.tile(Y.astype(np.int64), copies))
        np.save(tmp_path / "w.npy", np.ones(1000 * copies, np.float32))
        mapped = [np.load(tmp_path / f"{name}.npy", mmap_mode="r") for name in "xyw"]
        tracemalloc.start()
        fit = jlogit.fit_batches([mapped])
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert float(fit.objective) / copies == pytest.approx(532.668, abs=1e-3)
        return used

    assert peak(70) * 1.2 > peak(400)


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        (iter(split(X, Y)), "read only once"),
        ([], "nothing to fit"),
        ((X, Y), "expected a tuple"),
        ([(X, Y), (X[:, :2], Y)], "in batch 1, x has 2 features"),
        ([(X, Y), (sparse.csr_array(X), Y)], "dense and sparse"),
        ([(X, Y[:5])], "one label per row"),
        ([(X, Y), (np.where(X > 3, np.nan, X), Y)], r"in batch 1, x\[\d+, \d\] is nan"),
        ([(X, Y), (X, 2 * Y - 1)], "mixes -1 with 0"),
        ([(X, Y + 1)], "bad label"),
        ([(X, Y, -WEIGHT)], "must not be negative"),
        ([(X, 0 * Y)], "only one class"),
        (lambda sizes=iter([500, 400]): [(X[: (n := next(sizes))], Y[:n])], "must not change"),  # noqa: B008
    ],
)
def test_bad_input_names_the_cause(batches, message):
    with pytest.raises(ValueError, match=message):
        jlogit.fit_batches(batches)
