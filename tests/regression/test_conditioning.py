"""A fit on nearly dependent columns is at its optimum, or its status names them."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, sparse, special

import jlogit
from jlogit import ConvergenceWarning, Status, likelihoods

ROWS = 2000


def optimum(x, y):
    """The least objective, from columns that span the same scores and are well conditioned."""
    z = np.linalg.qr(np.column_stack([np.ones(ROWS), x]))[0]

    def objective(coef):
        scores = z @ coef
        return np.logaddexp(0, scores).sum() - scores @ y, (special.expit(scores) - y) @ z

    return optimize.minimize(objective, np.zeros(z.shape[1]), jac=True, tol=1e-9).fun


def coded(code=9_999_999, share=0.3):
    r = np.random.default_rng(0)
    days, gap = r.integers(0, 30, ROWS), r.random(ROWS) < share
    y = r.random(ROWS) < special.expit(np.where(gap, 0, (days - 15) / 6))
    return np.column_stack([np.where(gap, code, days), gap]), y, np.column_stack([days * ~gap, gap])


def powers(first, degree):
    r = np.random.default_rng(0)
    t = r.integers(first, 2021, ROWS)
    z = (t - t.mean()) / t.std()
    y = r.random(ROWS) < special.expit(z**3 - 2 * z if degree == 3 else z**2 - 1)
    return t[:, None] ** np.arange(1, degree + 1), y, z[:, None] ** np.arange(1, degree + 1)


def dates():
    r = np.random.default_rng(0)
    t = 20240101 + r.integers(0, 30, ROWS)
    z = (t - t.mean()) / t.std()
    return np.column_stack([np.ones(ROWS), t]), r.random(ROWS) < special.expit(z), z


A, B, C, NOISE = np.random.default_rng(1).normal(size=(4, ROWS))
Y = A - B + NOISE > 0
LEVELS = np.digitize(A, [-1, 0, 1])[:, None] == np.arange(4)
SHARES = special.softmax(np.column_stack([A, B, C]).astype(np.float32), 1)
# Each has four columns, so that one compiled program serves them all.
HIDDEN = {
    "code": (np.column_stack([coded()[0], B, C]), coded()[1], [0, 1]),
    "huge code": (np.column_stack([coded(1e10)[0], B, C]), coded()[1], [0, 1]),
    "common code": (np.column_stack([coded(1e9, 0.7)[0], B, C]), coded(1e9, 0.7)[1], [0, 1]),
    "twins": (np.column_stack([C, A, A + 1e-6 * B, C**2]), Y, [1, 2]),
    "twins and a constant": (np.column_stack([A, A + 1e-6 * B, C, 0 * C + 1]), Y, [0, 1]),
    "far column": (np.column_stack([A, C, 1.7e9 + 60 * B, C**2]), Y, [2]),
}
REDUNDANT = {
    "sum": (np.column_stack([A, B, C, A + B]), np.column_stack([A, B, C])),
    "far sum": (np.column_stack([A + 1e3, B + 1e3, C, A + B + 2e3]), np.column_stack([A, B, C])),
    "dummies": (LEVELS, LEVELS[:, 1:]),
    "total of shares": (np.column_stack([A, B, C, SHARES.sum(1)]), np.column_stack([A, B, C])),
}
OPTIONS = {
    "newton": {},
    "cg": {"solver": "cg"},
    "l1": {"l1": 1e-12},
    "softmax": {"num_classes": 2},
    "ordinal": {"likelihood": likelihoods.Ordinal(2)},
    "firth": {"firth": True},
}
ROUTES = [*(("numpy", kind) for kind in OPTIONS), ("jax", "newton"), ("jax", "sparse")]


def fit_in_float32(backend, kind, x, y):
    x = x.astype(np.float32)
    x = sparse.csr_array(x) if kind == "sparse" else x
    return jlogit.fit(x, y.astype(int), backend=backend, **OPTIONS.get(kind, {}))


@pytest.mark.parametrize("kind", OPTIONS)
@pytest.mark.parametrize(
    ("table", "right"), [(coded(), 1150.684), (powers(2010, 3), 1236.805), (dates(), 1174.482)]
)
def test_float64_reaches_the_optimum(table, right, kind):
    x, y, tame = table
    assert_allclose(optimum(tame, y), right, atol=1e-3)
    options = OPTIONS[kind] | {"fit_intercept": not (x[:, 0] == 1).all()}
    result = jlogit.fit(x, y.astype(int), **options)
    assert result.converged
    assert_allclose(result.objective, right, atol=5e-3 if kind == "firth" else 1e-3)


@pytest.mark.parametrize(("backend", "kind"), ROUTES)
@pytest.mark.parametrize("name", HIDDEN)
def test_an_effect_that_float32_hides_is_reported_with_its_columns(name, backend, kind):
    x, y, columns = HIDDEN[name]
    named = ", ".join(map(str, columns))
    with pytest.warns(ConvergenceWarning, match=rf"columns? {named}\. .* float64 NumPy array"):
        result = fit_in_float32(backend, kind, x, y)
    assert result.status == Status.IMPRECISE
    assert np.flatnonzero(result.separating_features).tolist() == columns


def test_a_date_beside_a_constant_is_reported_and_has_no_derivative():
    x, y, _ = dates()

    def slope(weight):
        result = jlogit.fit(x.astype(np.float32), y, fit_intercept=False, sample_weight=weight)
        return result.model.coef[1], result.status

    gradient, status = jax.jit(jax.grad(slope, has_aux=True))(np.ones(ROWS, np.float32))
    assert status == Status.IMPRECISE
    assert np.isnan(gradient).all()


@pytest.mark.parametrize(("backend", "kind"), [route for route in ROUTES if route[1] != "firth"])
@pytest.mark.parametrize("name", REDUNDANT)
def test_dependence_within_rounding_is_redundant(name, backend, kind):
    x, tame = REDUNDANT[name]
    result = fit_in_float32(backend, kind, x, Y)
    assert result.converged
    # Rounding picks the point on the flat direction. Up to here it costs a score only 1e-5.
    assert np.abs(result.model.coef).max() < 100
    assert_allclose(result.objective, optimum(tame, Y), atol=0.01)


@pytest.mark.parametrize("backend", ["numpy", "jax"])
def test_weak_directions_that_are_resolved_or_penalised_converge(backend):
    x, y, tame = powers(1990, 2)
    others = np.column_stack([B, C])
    result = fit_in_float32(backend, "newton", np.column_stack([x, others]), y)
    assert result.converged
    assert_allclose(result.objective, optimum(np.column_stack([tame, others]), y), atol=0.01)
    for x, y in [HIDDEN["code"][:2], HIDDEN["twins"][:2], (LEVELS, Y)]:
        result = jlogit.fit(x.astype(np.float32), y, l2=1e-3, backend=backend)
        assert result.converged
        assert_allclose(result.objective, jlogit.fit(1.0 * x, y, l2=1e-3).objective, atol=0.02)


def test_rows_without_weight_change_no_step():
    x = np.column_stack([A, B, C]).astype(np.float32)
    plain = jlogit.fit(x, Y, backend="numpy")
    weight = np.arange(5 * ROWS) < ROWS
    padded = jlogit.fit(np.tile(x, (5, 1)), np.tile(Y, 5), sample_weight=weight, backend="numpy")
    assert padded.num_steps == plain.num_steps
    assert_allclose(padded.model.coef, plain.model.coef, rtol=1e-6)


@pytest.mark.optimised
@pytest.mark.skipif(jax.__version__ != "0.10.2", reason="each compiler has its own count")
def test_a_small_fit_compiles_to_few_kernels():
    x, y = np.zeros((512, 8), np.float32), np.zeros(512, np.float32)
    program = jax.jit(lambda x, y: jlogit.fit(x, y, l2=1.0)).lower(x, y).compile()
    assert program.as_text().count(" fusion(") <= 190
