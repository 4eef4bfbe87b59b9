"""Fits against known values, a float64 Newton solver and scikit-learn."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special, stats
from sklearn.linear_model import LogisticRegression

import jlogit
from evaluation import data, references
from jlogit import datasets, links
from tests.cases import DX, DY, gaussian, newton, pair

pytestmark = pytest.mark.usefixtures("either_backend")

WEIGHTS = np.array([2, 1, 0, 1, 1, 3, 1, 1])


def loss(fit, x, y, l2=0.0):
    assert fit.converged
    return references.objective(fit.model.coef, fit.model.intercept, x, y, l2)


@pytest.mark.parametrize(
    ("x", "y", "options", "right"),
    [
        (DX, DY, {}, (-1.098612, 2.197225)),
        (DX, DY, {"l2": 1}, (-0.334360, 0.668720)),
        (DX, DY == 1, {}, (-1.098612, 2.197225)),
        (DX, 2 * DY - 1, {}, (-1.098612, 2.197225)),
        (DX, DY, {"offset": 0.5 * DX[:, 0]}, (-1.098612, 1.697225)),
        (DX, DY, {"offset": 200 * DX[:, 0]}, (-1.098612, -197.802775)),
        (DX, DY, {"fit_intercept": False}, (0, 1.098612)),
        (DX, np.repeat([0.25, 0.75], 4), {}, (-1.098612, 2.197225)),
        (DX, DY, {"sample_weight": np.full(8, 1e-8)}, (-1.098612, 2.197225)),
        (DX, DY, {"sample_weight": np.full(8, 10**10)}, (-1.098612, 2.197225)),
        (np.arange(4)[:, None], [1, 1, 1, 0], {"l2": 1e8}, (1.098612, 0)),
    ],
)
def test_known_estimates(x, y, options, right):
    assert_allclose(pair(jlogit.fit(x, y, **options)), right, rtol=1e-6, atol=1e-5)


@pytest.mark.parametrize("solver", ["auto", "newton", "cg"])
def test_a_weight_repeats_a_row(solver):
    fit = jlogit.fit(DX, DY, l2=1, sample_weight=WEIGHTS, solver=solver)
    assert_allclose(pair(fit), (0.542652, 0.529717), atol=1e-5)


@pytest.mark.parametrize(
    ("link", "distribution"),
    [(links.probit, stats.norm), (links.cloglog, stats.gumbel_l), (links.cauchit, stats.cauchy)],
)
def test_other_links_reproduce_the_group_frequencies(link, distribution):
    low, high = distribution.ppf([0.25, 0.75])
    fit = jlogit.fit(DX, DY, link=link)
    assert_allclose(pair(fit), (low, high - low), atol=1e-5)
    assert jlogit.predict(fit.model, DX).tolist() == DX[:, 0].tolist()


def test_two_class_softmax_sums_to_zero():
    model = jlogit.fit(DX, DY, num_classes=2, l2=1).model
    assert_allclose(model.coef[0], [-1.010480 / 2, 1.010480 / 2], atol=1e-5)
    assert abs(model.intercept.sum()) < 1e-6


def test_intercept_only():
    fit = jlogit.fit(np.zeros((4, 0)), [1, 0, 0, 0])
    assert fit.model.intercept == pytest.approx(-np.log(3), abs=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
def test_a_column_far_from_zero(dtype):
    x = (1e6 + 1000 * DX).astype(dtype)
    fit = jlogit.fit(x, DY)
    assert fit.model.coef[0] == pytest.approx(0.002197225, rel=1e-5)
    assert_allclose(jlogit.predict_proba(fit.model, x), np.repeat([0.25, 0.75], 4), atol=1e-4)


@pytest.mark.parametrize(("unit", "dtype"), [(1, np.float64), (1e9, np.int64)])
def test_unix_time(unit, dtype):
    x, y = gaussian()
    x = (unit * np.column_stack([1.7e9 + 86400 * x[:, 0], x[:, 1:]])).astype(dtype)
    fit = jlogit.fit(x, y)
    assert fit.model.coef[0] * unit == pytest.approx(1.19913e-5, rel=1e-5)
    assert_allclose(
        [fit.objective, loss(fit, x, y), jlogit.objective(fit.model, x, y)], 532.668, atol=1e-3
    )


@pytest.mark.parametrize("solver", ["newton", "cg"])
@pytest.mark.parametrize("extra", ["sum", "constant", "copy"])
def test_redundant_columns_leave_the_loss_alone(extra, solver):
    x, y = gaussian()
    x = np.column_stack(
        [x, {"sum": x.sum(1), "constant": np.full(1000, 3.3), "copy": x[:, 0]}[extra]]
    )
    fit = jlogit.fit(x, y, solver=solver)
    assert loss(fit, x, y) == pytest.approx(532.668, abs=1e-3)
    assert np.abs(fit.model.coef).max() < 5


def test_nearly_collinear_columns_are_not_dropped():
    rng = np.random.default_rng(0)
    year = rng.integers(1990, 2021, 1000).astype(float)
    y = rng.random(1000) < special.expit(((year - 2005) / 10) ** 2 - 1)
    x = np.column_stack([year, year**2, rng.normal(size=1000)])
    assert loss(jlogit.fit(x, y), x, y) == pytest.approx(
        references.objective(*newton(x, y), x, y, 0), abs=0.01
    )


@pytest.mark.optimised
@pytest.mark.parametrize("outlier", [1e4, 1e6, 1e9])
@pytest.mark.parametrize("label", [True, False])
def test_an_outlier_is_not_taken_for_separation(outlier, label):
    x, y = gaussian()
    x[500, 0], y[500] = outlier, label
    # An outlier that agrees with the trend is fitted perfectly by the other rows' model.
    kept = np.arange(1000) != 500 if label else slice(None)
    right = references.objective(*newton(x[kept], y[kept]), x, y, 0)
    assert loss(jlogit.fit(x, y), x, y) == pytest.approx(right, abs=1e-3)


@pytest.mark.optimised
def test_raw_breast_cancer():
    table = datasets.breast_cancer()
    assert loss(jlogit.fit(table.x, table.y, l2=1), table.x, table.y, 1) == pytest.approx(
        53.7946, abs=1e-4
    )


@settings(max_examples=60)
@given(
    seed=st.integers(0, 10**6),
    l2=st.sampled_from([0, 1e-3, 1, 1e3]),
    spread=st.sampled_from([0, 2, 6]),
)
def test_random_problems_match_float64(seed, l2, spread):
    rng = np.random.default_rng(seed)
    z = rng.normal(size=(300, 5)) @ (np.eye(5) + rng.normal(size=(5, 5)))
    y = rng.random(300) < special.expit(z @ rng.normal(size=5) / 3 - 1)
    x = ((z + rng.normal(0, 20, 5)) * 10.0 ** rng.uniform(-spread, spread, 5)).astype(np.float32)
    weight, offset = rng.integers(0, 4, 300).astype(float), rng.normal(size=300)
    fit = jlogit.fit(x, y, l2=l2, sample_weight=weight, offset=offset)
    coef, intercept = newton(x, y, l2, weight, offset)
    assert fit.converged
    assert_allclose(jlogit.scores(fit.model, x), x @ coef + intercept, atol=2e-3)


@pytest.mark.parametrize("solver", ["newton", "cg"])
def test_softmax_matches_scikit_learn(solver):
    table = datasets.digits()
    x, y, weight = table.x[:600, 16:40], table.y[:600], 1.0 + np.arange(600) % 3
    fit = jlogit.fit(x, y, num_classes=10, l2=2, sample_weight=weight, solver=solver)
    peer = LogisticRegression(C=0.5, solver="newton-cholesky", tol=1e-10).fit(x, y, weight)
    assert_allclose(fit.model.coef, peer.coef_.T, atol=2e-4)
    assert_allclose(jlogit.predict_proba(fit.model, x), peer.predict_proba(x), atol=1e-4)


@pytest.mark.optimised
def test_unpenalised_softmax_with_offsets_has_a_zero_gradient():
    rng = np.random.default_rng(0)
    x, y, offset = (
        rng.normal(size=(200, 2)) + 5,
        rng.integers(3, size=200),
        rng.normal(size=(200, 3)),
    )
    model = jlogit.fit(x, y, num_classes=3, offset=offset).model
    errors = (
        special.softmax(x @ np.asarray(model.coef) + np.asarray(model.intercept) + offset, 1)
        - np.eye(3)[y]
    )
    assert_allclose(np.column_stack([x, np.ones(200)]).T @ errors, 0, atol=1e-3)
    assert_allclose([*model.coef.sum(1), model.intercept.sum()], 0, atol=1e-5)


@pytest.mark.slow
def test_letter():
    x, y = data.letter()
    peer = LogisticRegression(solver="newton-cholesky", tol=1e-9).fit(x.astype(float), y)
    right = references.objective(peer.coef_.T, peer.intercept_, x.astype(float), y, 1)
    assert loss(jlogit.fit(x, y, num_classes=26, l2=1), x, y, 1) == pytest.approx(right, rel=1e-7)


@pytest.mark.parametrize("kind", ["sorted", "ten positives", "rare feature", "collinear"])
def test_a_million_rows(kind):
    x, y = gaussian(1_000_003)
    if kind == "ten positives":
        y = np.isin(np.arange(len(y)), np.argsort(x[:, 0] + gaussian(len(y), 1)[0][:, 0])[-10:])
    elif kind == "rare feature":
        x[:, 2] = 0
        x[:7, 2], y[:7] = 1e-3, [1, 1, 1, 1, 1, 1, 0]
    elif kind == "collinear":
        x[:, 2] = x[:, 0] - x[:, 1]
    order = np.argsort(y, kind="stable")
    x, y = x[order], y[order]
    fit, (coef, intercept) = jlogit.fit(x, y), newton(x[:, : 2 if kind == "collinear" else 3], y)
    assert fit.converged
    assert_allclose(jlogit.scores(fit.model, x), x[:, : len(coef)] @ coef + intercept, atol=3e-3)


@pytest.mark.skipif(
    jax.default_backend() != "cpu", reason="an accelerator works in far larger blocks"
)
def test_a_tall_fit_holds_no_copy_of_x():
    x, y = jax.ShapeDtypeStruct((500_000, 100), jnp.float32), jax.ShapeDtypeStruct((500_000,), bool)
    memory = jax.jit(jlogit.fit).lower(x, y).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 0.25 * memory.argument_size_in_bytes


def test_a_wide_problem_forms_no_hessian():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(60, 30_000)), rng.random(60) < 0.5
    # With L2 the optimum lies in the span of the rows.
    u, s, _ = np.linalg.svd(x, full_matrices=False)
    right = references.objective(*newton(u * s, y, 100.0), u * s, y, 100)
    assert loss(jlogit.fit(x, y, l2=100), x, y, 100) == pytest.approx(right, rel=1e-5)


def test_warm_starts_save_steps_and_bad_ones_do_no_harm(either_backend):
    x, y = gaussian()
    cold = jlogit.fit(x, y)
    # In float64 one more step takes out the rounding of the start.
    assert jlogit.fit(x, y, init=cold.model).num_steps == 1 + (either_backend == "numpy")
    far = jlogit.fit(x, y, init=jlogit.Logistic(jnp.full(3, -1e4), jnp.array(1e3)))
    assert_allclose(far.model.coef, cold.model.coef, atol=1e-5)


def test_dtype_follows_x():
    with jax.enable_x64():
        wide = jlogit.fit(DX, DY)
        assert_allclose(pair(wide), (-np.log(3), np.log(9)), rtol=1e-12)
        assert jlogit.fit(DX.astype(np.float32), DY).model.coef.dtype == np.float32
    half = jlogit.fit(jnp.asarray(DX, jnp.bfloat16), DY)
    assert_allclose(pair(half), (-1.098612, 2.197225), atol=1e-5)


def test_new_values_do_not_compile_again(compilations, compiled):
    jax.clear_caches()
    with compilations() as first:
        jlogit.fit(DX[:7], DY[:7], l2=1, tol=1e-4)
    with compilations() as later:
        jlogit.fit(DX[1:] + 1, DY[:7], l2=0.5, tol=1e-3, max_steps=30)
    assert first
    assert not later
