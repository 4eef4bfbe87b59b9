"""A float64 table gets float64's answer, on either back end and with x64 off."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, special

import jlogit
from jlogit.sklearn import LogisticRegression

ROWS = 2000


def labelled(rng, scores):
    return rng.random(ROWS) < special.expit(scores)


def coded_gaps(rng):
    days, gap = rng.integers(0, 30, ROWS), rng.random(ROWS) < 0.3
    y = labelled(rng, np.where(gap, 0, (days - 15) / 6))
    return np.column_stack([np.where(gap, 9_999_999, days), gap]), y, [days * ~gap, gap]


def cubic_in_years(rng):
    t = rng.integers(2010, 2021, ROWS)
    z = (t - t.mean()) / t.std()
    return np.column_stack([t, t**2, t**3]), labelled(rng, z**3 - 2 * z), [z, z**2, z**3]


def dates_beside_ones(rng):
    t = 20_240_101 + rng.integers(0, 30, ROWS)
    z = (t - t.mean()) / t.std()
    return np.column_stack([np.ones(ROWS), t]), labelled(rng, z), [z]


def timestamps(rng):
    z = rng.normal(size=(2, ROWS))
    return np.column_stack([1.7e9 + 300 * z[0], z[1]]), labelled(rng, z[0] - z[1]), list(z)


def far_offsets(rng):
    z = rng.normal(size=(2, ROWS))
    return z.T, labelled(rng, z[0]), list(z)


def beyond_float32(rng):
    z = rng.normal(size=(2, ROWS))
    return z.T * [1e60, 1], labelled(rng, z[0]), list(z)


def optimum(columns, y):
    """By plain Newton steps on well-conditioned columns of the same span."""
    z, w = np.column_stack([np.ones(ROWS), *columns]), np.zeros(len(columns) + 1)
    for _ in range(20):
        p = special.expit(z @ w)
        w = w + np.linalg.solve(z.T * (p * (1 - p)) @ z, z.T @ (y - p))
    return -np.log(np.where(y, p, 1 - p)).sum(), p


OPTIONS = {dates_beside_ones: {"fit_intercept": False}}


@pytest.mark.parametrize("backend", ["numpy", "jax"])
@pytest.mark.parametrize(
    "table",
    [coded_gaps, cubic_in_years, dates_beside_ones, timestamps, far_offsets, beyond_float32],
)
def test_a_hard_table_reaches_the_optimum(table, backend):
    x, y, columns = table(np.random.default_rng(0))
    data = {"offset": np.full(ROWS, 1e6 + 0.3)} if table is far_offsets else {}
    objective, probs = optimum(columns, y)
    fit = jlogit.fit(x, y, **OPTIONS.get(table, {}), **data, backend=backend)
    assert fit.converged
    assert_allclose(fit.objective, objective, atol=1e-3)
    assert_allclose(
        jlogit.objective(fit.model, x, y, **data, backend=backend), objective, atol=1e-3
    )
    assert_allclose(jlogit.predict_proba(fit.model, x, **data, backend=backend), probs, atol=1e-4)
    if table is not beyond_float32:
        summary = jlogit.summary(fit, x, y, **data)
        assert_allclose(summary.log_likelihood, -objective, atol=1e-3)
        assert not any(summary.marks)


@pytest.mark.parametrize("backend", ["numpy", "jax"])
def test_sparse_rows_and_paths_reach_it_too(backend):
    x, y, columns = timestamps(np.random.default_rng(0))
    probs, rows = optimum(columns, y)[1], sparse.csr_array(x)
    model = jlogit.fit(rows, y, backend=backend).model
    assert_allclose(jlogit.predict_proba(model, rows, backend=backend), probs, atol=1e-4)
    path = jlogit.fit_path(x, y, l2=[10, 0], backend=backend)
    last = jax.tree.map(lambda leaf: leaf[-1], path.model)
    assert_allclose(jlogit.predict_proba(last, x), probs, atol=1e-4)


def test_a_model_stays_in_float64_only_if_float32_cannot_hold_it(tmp_path):
    x, y, columns = timestamps(np.random.default_rng(0))
    year = jlogit.fit(np.round(2015 + 3 * columns[0])[:, None], y).model
    assert isinstance(year.coef, jax.Array)
    assert not year.needs_float64
    probs = optimum(columns, y)[1]
    jlogit.save(tmp_path / "model", jlogit.fit(x, y).model)
    for model in jlogit.load(tmp_path / "model"), LogisticRegression(C=np.inf).fit(x, y).model_:
        assert model.needs_float64
        assert model.coef.dtype == np.float64
        # A release that had no flag stored such models too.
        for given in model, dataclasses.replace(model, needs_float64=False):
            for backend in "numpy", "jax":
                assert_allclose(jlogit.predict_proba(given, x, backend=backend), probs, atol=1e-4)
        for rounds in (
            lambda model: jax.jit(lambda model: model.coef)(model),
            lambda model: jax.jit(lambda x: jlogit.scores(model, x))(x),
            lambda model: jlogit.scores(jax.tree.map(jnp.asarray, model), x),
        ):
            with pytest.raises(ValueError, match=r"needs float64.*Centre the columns"):
                rounds(model)
        with jax.enable_x64():
            assert_allclose(jax.jit(jlogit.predict_proba)(model, x), probs, atol=1e-4)


def test_a_reference_class_keeps_the_digits():
    x, y, _ = timestamps(np.random.default_rng(0))
    model = jlogit.fit(x, y + (x[:, 1] > 1) * 1, num_classes=3, l2=1).model
    for shifted in jlogit.with_reference_class(model, 1), jlogit.without_reference_class(model):
        assert_allclose(jlogit.predict_proba(shifted, x), jlogit.predict_proba(model, x), atol=1e-6)


@pytest.mark.parametrize("is_hard", [False, True])
def test_a_compiled_fit_takes_float64_only_where_it_must(is_hard, monkeypatch):
    from jlogit.regression import _fit

    rng, dtypes, estimate = np.random.default_rng(1), [], _fit.estimate
    x, y, _ = (cubic_in_years if is_hard else far_offsets)(rng)
    if not is_hard:
        x = np.column_stack([x, 2015 + rng.integers(-5, 5, ROWS), np.eye(3)[np.arange(ROWS) % 3]])

    def watched(task, *args):
        dtypes.append(task.origin.dtype)
        return estimate(task, *args)

    monkeypatch.setattr(_fit, "estimate", watched)
    assert jlogit.fit(x, y, backend="jax").converged
    assert dtypes == [np.float64 if is_hard else np.float32]


@pytest.mark.parametrize(
    "options", [{}, {"covariance": "robust"}, {"groups": np.arange(ROWS) % 50}]
)
def test_errors_on_nearly_dependent_columns_are_those_of_a_sound_basis(options):
    x, y, columns = cubic_in_years(np.random.default_rng(0))
    got, right = (
        jlogit.summary(jlogit.fit(table, y), table, y, **options)
        for table in (x, np.column_stack(columns))
    )
    # The highest power's coefficient differs between the two bases by a factor alone.
    assert_allclose(got.z.coef[-1], right.z.coef[-1], rtol=1e-5)
    assert_allclose(got.aic, right.aic, atol=1e-3)


def test_a_tall_lasso_in_float32_has_the_probabilities_of_float64():
    rng = np.random.default_rng(0)
    x = sparse.random_array((9000, 2000), density=0.01, format="csr", random_state=rng)
    y = rng.logistic(size=9000) < x @ rng.normal(size=2000)
    fit = jlogit.fit(x, y, l1=0.5)
    with jax.enable_x64():
        right = np.asarray(jlogit.predict_proba(jlogit.fit(x, y, l1=0.5).model, x))
    assert_allclose(jlogit.predict_proba(fit.model, x), right, atol=1e-4)


@pytest.mark.parametrize("table", [coded_gaps, cubic_in_years, dates_beside_ones, timestamps])
def test_batches_reach_the_optimum(table):
    x, y, columns = table(np.random.default_rng(0))
    objective, probs = optimum(columns, y)
    fit = jlogit.fit_batches([(x[:900], y[:900]), (x[900:], y[900:])], **OPTIONS.get(table, {}))
    assert_allclose(fit.objective, objective, atol=1e-3)
    assert_allclose(jlogit.predict_proba(fit.model, x), probs, atol=1e-4)


@pytest.mark.parametrize("backend", ["numpy", "jax"])
def test_a_far_column_in_every_other_row_is_seen(backend):
    rng = np.random.default_rng(0)
    group, z = np.arange(2 * ROWS) % 2, rng.normal(size=2 * ROWS)
    y = rng.logistic(size=2 * ROWS) < group * z
    x, sound = (np.column_stack([group, group * v]) for v in (1.7e9 + 300 * z, z))
    got = jlogit.predict_proba(jlogit.fit(x, y, backend=backend).model, x)
    assert_allclose(got, jlogit.predict_proba(jlogit.fit(sound, y).model, sound), atol=1e-4)


@pytest.mark.parametrize(
    ("column", "backend"),
    [(lambda t: (30_000 + t).astype(np.int16), "numpy"), (lambda t: 1e-50 * t, "jax")],
    ids=["short integers", "tiny"],
)
def test_a_change_of_units_changes_no_probability(column, backend):
    rng = np.random.default_rng(0)
    t = rng.integers(-3, 4, (ROWS, 1))
    y = labelled(rng, t[:, 0])
    got = jlogit.predict_proba(jlogit.fit(column(t), y, backend=backend).model, column(t))
    assert_allclose(got, optimum([t], y)[1], atol=1e-4)


def test_one_huge_entry_is_not_taken_for_separation():
    x, y, _ = far_offsets(np.random.default_rng(0))
    x[5, 0], y[5] = 9.97e36, True
    with pytest.warns(jlogit.ConvergenceWarning, match="Replace or clip"):
        assert jlogit.fit(x, y).status == jlogit.Status.OUTLIERS


def test_a_float32_belief_does_not_round_such_a_model_in_silence():
    x, y, _ = timestamps(np.random.default_rng(0))
    with pytest.raises(ValueError, match="mean needs float64"):
        jlogit.bayes.normal_prior(2, mean=jlogit.fit(x, y).model)
    with pytest.warns(jlogit.ConvergenceWarning, match="Centre the columns"):
        jlogit.bayes.laplace(jlogit.bayes.normal_prior(2, scale=10.0, intercept_scale=1e9), x, y)
