"""Fits that have no answer, or bad input, say so."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize, sparse, special

import jlogit
from jlogit import ConvergenceWarning, Status, links
from tests.cases import DX, DY, gaussian, newton

pytestmark = pytest.mark.usefixtures("either_backend")

QUASI_X, QUASI_Y = np.array([0.0, 0, 0, 0, 1, 1])[:, None], np.array([0, 1, 0, 1, 1, 1])
traced_fit = jax.jit(jlogit.fit, static_argnames=["num_classes", "solver", "fit_intercept"])


@pytest.mark.parametrize(
    "link", [links.logit, links.probit, links.cloglog, links.cauchit], ids=repr
)
def test_quasi_separation_names_the_column(link):
    with pytest.warns(ConvergenceWarning, match="no finite estimate.*column 0"):
        fit = jlogit.fit(QUASI_X, QUASI_Y, link=link)
    assert not fit.converged
    assert fit.model.intercept == pytest.approx(float(link(0.5)), abs=1e-3)
    assert "column 'dose'" in fit.explain(["dose"])


@pytest.mark.parametrize("scale", [1, 30])
def test_separation_is_found_from_a_warm_start_far_along_it(scale):
    first = traced_fit(1 - QUASI_X, QUASI_Y)
    init = jax.tree.map(lambda leaf: scale * leaf, first.model)
    assert traced_fit(1 - QUASI_X, QUASI_Y, init=init).status == Status.SEPARATED


@pytest.mark.parametrize("rows", [1000, pytest.param(300_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("value", [1e-6, 1, 1e6])
def test_a_rare_separating_column_is_the_only_one_named(rows, value):
    x, y = gaussian(rows)
    x[:, 1] = 0
    x[np.flatnonzero(y)[:3], 1] = value
    fit = traced_fit(x, y)
    assert fit.status == Status.SEPARATED
    assert fit.separating_features.tolist() == [False, True, False]


def test_more_columns_than_rows():
    rng = np.random.default_rng(0)
    with pytest.warns(ConvergenceWarning, match="no finite estimate"):
        jlogit.fit(rng.normal(size=(50, 200)), rng.random(50) < 0.5)


def is_separated(x, y, classes):
    """By linear programming: some direction helps a row against a rival class and hurts none."""
    z, eye = np.column_stack([x, np.ones(len(x))]), np.eye(classes)
    margins = np.concatenate([np.einsum("nk,nd->nkd", eye[y] - eye[k], z) for k in range(classes)])
    margins = margins.reshape(len(margins), -1)
    best = optimize.linprog(-margins.sum(0), -margins, np.zeros(len(margins)), bounds=(-1, 1))
    return -best.fun > 1e-7


@pytest.mark.parametrize(("classes", "solver"), [(None, "newton"), (None, "cg"), (3, "newton")])
@settings(max_examples=120)
@given(seed=st.integers(0, 10**6), strength=st.sampled_from([0.5, 2, 5]), discrete=st.booleans())
def test_separation_agrees_with_linear_programming(classes, solver, seed, strength, discrete):
    rng, count = np.random.default_rng(seed), classes or 2
    x = rng.integers(2, size=(40, 4)) if discrete else rng.normal(size=(40, 4))
    x = x.astype(np.float32)
    probs = special.softmax(strength * (x - x.mean(0)) @ rng.normal(size=(4, count)), 1)
    y = (rng.random((40, 1)) > probs.cumsum(1)[:, :-1]).sum(1)
    y[:count] = range(count)
    right = Status.SEPARATED if is_separated(x, y, count) else Status.CONVERGED
    options = {"num_classes": classes, "solver": solver}
    init = jlogit.Logistic(
        *(np.zeros(s, np.float32) for s in ([(4, 3), 3] if classes else [4, ()]))
    )
    for _ in ("cold", "warm"):
        fit = traced_fit(x, y, init=init, **options)
        assert fit.status == right
        init = jax.device_get(fit.model)


def test_any_penalty_makes_separated_data_converge():
    fit = jlogit.fit(QUASI_X, QUASI_Y, l2=1e-6)
    # With an intercept near zero, the slope solves 2 / (1 + exp(w)) = l2 w.
    right = optimize.brentq(lambda w: 2 * special.expit(-w) - 1e-6 * w, 1, 30)
    assert fit.model.coef[0] == pytest.approx(right, rel=1e-4)


def test_each_fit_of_a_batch_has_its_own_status():
    ys = jnp.array([DY, DX[:, 0], DY + 1, 0 * DY])
    fits = jax.vmap(lambda y: jlogit.fit(DX, y))(ys)
    assert fits.status.tolist() == [Status.CONVERGED, Status.SEPARATED, *[Status.INVALID_INPUT] * 2]
    assert_allclose(
        [fits.model.intercept[0], fits.model.coef[0, 0]], (-1.098612, 2.197225), atol=1e-5
    )
    assert np.isnan(fits.model.coef[2:]).all()


def test_an_empty_class_is_named():
    with pytest.warns(ConvergenceWarning, match="no rows of class 1"):
        fit = jlogit.fit(DX, 2 * DY, num_classes=3, l2=1)
    assert fit.status == Status.EMPTY_CLASS
    assert jlogit.predict_proba(fit.model, DX)[:, 1].max() < 1e-4


@pytest.mark.parametrize(("empty", "penalty"), [(0, {}), (2, {"l1": 2.0, "solver": "cg"})], ids=str)
def test_a_fit_with_an_empty_class_has_the_gradient_of_the_fit_without_it(empty, penalty):
    x, y = gaussian(60)
    y = y + 1 * (x[:, 2] > 0.5)
    labels = y + (y >= empty)

    def loss(l2, weight, classes, y):
        fit = jlogit.fit(x, y, num_classes=classes, l2=l2, sample_weight=weight, **penalty)
        return -jlogit.log_likelihood(fit.model, x[::-1], y).mean(), fit.status

    evaluate = jax.jit(jax.value_and_grad(loss, (0, 1), has_aux=True), static_argnums=2)
    (value, status), gradients = evaluate(1.0, jnp.ones(60), 4, labels)
    (right, _), right_gradients = evaluate(1.0, jnp.ones(60), 3, y)
    assert status == Status.EMPTY_CLASS
    assert value == pytest.approx(float(right), rel=1e-4)
    for got, expected in zip(gradients, right_gradients, strict=True):
        assert_allclose(got, expected, rtol=1e-3, atol=1e-5, equal_nan=False)


def test_one_class_without_an_intercept_has_an_estimate_or_is_separated():
    x, y = gaussian(200)
    differences, ones = x * (2 * y - 1)[:, None], np.ones(200, int)
    # Turning a pair round changes the sign of its row and its label, and not its likelihood.
    right = sm.Logit(y, x).fit(disp=0)
    fit = jlogit.fit(differences, ones, fit_intercept=False)
    assert_allclose(fit.model.coef, right.params, atol=1e-5)
    table = jlogit.summary(fit, differences, ones)
    assert_allclose(table.std_err.coef, right.bse, rtol=1e-4)
    assert table.null_deviance == pytest.approx(400 * np.log(2))
    batched = jlogit.fit_batches([(differences, ones)], fit_intercept=False)
    assert_allclose(batched.model.coef, right.params, atol=1e-5)
    with pytest.warns(ConvergenceWarning, match="separated"):
        jlogit.fit(abs(differences), ones, fit_intercept=False)


def test_counts_are_told_to_pass_proportions_which_fit_as_the_single_trials_do():
    x, successes, trials = np.array([[0.0], [1], [2]]), np.array([1, 2, 6]), np.array([4, 4, 7])
    for y in (successes, np.column_stack([successes, trials - successes])):
        for call in (jlogit.fit, lambda x, y: jlogit.fit_batches([(x, y)])):
            with pytest.raises(ValueError, match=r"successes / trials.*sample_weight"):
                call(x, y)
    fit = jlogit.fit(x, successes / trials, sample_weight=trials)
    single = np.concatenate([np.arange(n) < k for k, n in zip(successes, trials, strict=True)])
    assert_allclose(fit.model.coef, newton(x.repeat(trials, 0), single)[0], atol=1e-5)


@pytest.mark.parametrize(
    "call",
    [
        jlogit.fit,
        jlogit.fit_path,
        jlogit.cross_validate,
        lambda x, y: jlogit.as_sparse(x),
        lambda x, y: jlogit.fit_batches([(x, y)], l2=1),
        lambda x, y: jlogit.fit(x[:, : 2**26], y, num_classes=16),
    ],
)
def test_a_billion_sparse_coefficients_are_refused(call):
    x = sparse.csr_array((np.ones(8), (np.arange(8), np.arange(8))), (8, 2**30))
    with pytest.raises(ValueError, match=r"past the limit.*hash them into fewer"):
        call(x, DY)


@pytest.mark.parametrize(
    ("classes", "limit"), [(None, "268,435,456"), (2, "268,435,456"), (3, "536,870,912 coef")]
)
def test_a_sparse_fit_is_told_the_limit_that_binds(classes, limit):
    with pytest.raises(ValueError, match=f"past the limit of {limit}"):
        jlogit.fit(sparse.csr_array((8, 2**30)), DY, num_classes=classes)


def test_separation_is_told_only_remedies_that_the_call_takes():
    with pytest.warns(ConvergenceWarning, match="l2=1 or firth=True"):
        fit = jlogit.fit(QUASI_X, QUASI_Y)
    with pytest.warns(ConvergenceWarning, match=r"l2=1\.$"):
        jlogit.fit_batches([(QUASI_X, QUASI_Y)])
    # An estimator holds the same record, and has no `l2`.
    assert "l2" not in fit.explain() + str(jlogit.summary(fit, QUASI_X, QUASI_Y))


def test_running_out_of_steps_warns():
    with pytest.warns(ConvergenceWarning, match="raise max_steps"):
        assert jlogit.fit(*gaussian(), max_steps=1).status == Status.MAX_STEPS


def test_an_estimate_that_float32_cannot_hold_warns():
    x, y = gaussian()
    x = np.add(x, [4e6, 0, 0], dtype=np.float32)
    with pytest.warns(ConvergenceWarning, match="Subtract the column's mean"):
        assert jlogit.fit(x, y).status == Status.IMPRECISE


def with_entry(values, entry):
    values = np.array(values, float)
    values[3] = entry
    return values


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": with_entry(DX, np.nan)}, r"x\[3, 0\] is nan"),
        ({"x": with_entry(DX, np.inf)}, r"x\[3, 0\] is inf"),
        (
            {"x": with_entry(DX, 1).astype("f4"), "sample_weight": with_entry(DY + 1, 1e300)},
            "in float32",
        ),
        ({"x": np.ma.masked_equal(DX, 1)}, "masked"),
        ({"x": DX[:, 0]}, r"x\[:, None\]"),
        ({"x": DX.astype(str)}, "encode it"),
        ({"x": DX[:0], "y": DY[:0]}, "nothing to fit"),
        ({"y": 0 * DY}, "only one class"),
        ({"y": DY + 1}, r"y\[0\] is 2.*num_classes"),
        ({"y": with_entry(DY, -1)}, "mixes -1 with 0"),
        ({"y": DY[:, None]}, r"y.ravel\(\)"),
        ({"y": np.eye(3)[DY], "num_classes": 3}, "argmax"),
        ({"y": DY[:7]}, "one label per row"),
        ({"y": DY + 1, "num_classes": 2}, "integers 0 to 1"),
        ({"num_classes": 1}, "at least 2"),
        ({"num_classes": 2, "link": links.probit}, "for binary and ordered"),
        ({"link": "probit"}, "jlogit.links"),
        ({"sample_weight": with_entry(np.ones(8), -1)}, r"sample_weight\[3\] is -1.0.*negative"),
        ({"sample_weight": np.zeros(8)}, "every sample_weight is zero"),
        ({"sample_weight": DY}, "one class.*positive weight"),
        ({"sample_weight": np.ones(7)}, "one weight per row"),
        ({"offset": with_entry(DY, np.nan)}, r"offset\[3\] is nan"),
        ({"offset": DX}, "one offset per score"),
        ({"l2": -1}, "l2 must not be negative"),
        ({"l2": [1, 2]}, "one per feature"),
        ({"init": jlogit.Logistic(np.zeros(2), 0.0)}, "init has 2"),
        ({"init": jlogit.Logistic(np.array([np.nan]), 0.0)}, r"init.coef\[0\] is nan"),
        ({"solver": "lbfgs"}, "choose 'auto'"),
        ({"x": np.zeros((8, 30_000)), "solver": "newton"}, "past the limit"),
        ({"tol": -1}, "tol is -1"),
        ({"max_steps": 0}, "at least 1"),
    ],
)
def test_bad_input_names_the_cause(change, message):
    with pytest.raises(ValueError, match=message):
        jlogit.fit(**({"x": DX, "y": DY} | change))


def test_one_nan_among_many_rows_is_found():
    x, y = gaussian(300_000)
    x[123_457, 2] = np.nan
    assert traced_fit(x, y).status == Status.INVALID_INPUT
