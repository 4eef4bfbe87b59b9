"""L1 and elastic net against their optimality conditions, and Firth's estimate."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.test_util import check_grads
from numpy.testing import assert_allclose
from scipy import optimize, sparse, special, stats
from sklearn.linear_model import LogisticRegression

import jlogit
from evaluation import references
from jlogit import datasets, links
from tests.cases import DX, DY, gaussian, newton, pair

pytestmark = pytest.mark.usefixtures("either_backend")


def violation(model, x, y, l1, l2):
    """The worst breach of the optimality conditions, in standard deviations of the gradient."""
    coef = np.asarray(model.coef, float).reshape(x.shape[1], -1)
    scores = x @ coef + np.asarray(model.intercept, float)
    classes = model.num_classes
    errors = (
        special.softmax(scores, 1) - np.eye(classes)[y]
        if classes
        else special.expit(scores) - y[:, None]
    )
    l1, centred = np.broadcast_to(l1, len(coef))[:, None], x - x.mean(0)
    slopes = centred.T @ errors + l2 * coef
    breach = np.where(coef == 0, np.maximum(np.abs(slopes) - l1, 0), slopes + l1 * np.sign(coef))
    return max(
        np.abs(breach / np.linalg.norm(centred, axis=0)[:, None]).max(),
        np.abs(errors.sum(0)).max() / len(x) ** 0.5,
    )


@pytest.mark.parametrize(
    ("classes", "solver", "features"),
    [(None, "newton", 12), (None, "cg", 150), (4, "newton", 12), (3, "cg", 12)],
)
@settings(max_examples=40)
@given(
    seed=st.integers(0, 10**6),
    l1=st.sampled_from([0.05, 1, 10]),
    l2=st.sampled_from([0, 0.5]),
    mixing=st.sampled_from([0, 3]),
)
def test_l1_meets_its_optimality_conditions(classes, solver, features, seed, l1, l2, mixing):
    rng, count = np.random.default_rng(seed), classes or 2
    x = rng.normal(size=(100, features)) + mixing * rng.normal(size=(100, 1))
    y = (x[:, :4] @ rng.normal(size=(4, count)) / 2 + rng.gumbel(size=(100, count))).argmax(1)
    y[:count] = range(count)
    x[:, -1] = x[:, 0]
    x = ((x + 3) * 10 ** rng.uniform(-1, 1, features)).astype(np.float32).astype(float)
    fit = jlogit.fit(x, y, num_classes=classes, l1=l1, l2=l2, solver=solver)
    assert violation(fit.model, x, y, l1, l2) < 1e-3
    assert classes is None or abs(fit.model.intercept.sum()) < 1e-4


@pytest.mark.parametrize("classes", [None, 3])
def test_l1_on_wide_sparse_data_with_few_or_many_active_columns(classes):
    rng = np.random.default_rng(0)
    x = sparse.random_array((200, 9000), density=0.01, rng=rng) + sparse.coo_array(
        (np.ones(9000), (np.arange(9000) % 200, np.arange(9000)))
    )
    y, converted = rng.integers(classes or 2, size=200), jlogit.as_sparse(x)
    for l1, l2, overflows in [(0.3, 0.0, False), (0.01, 1.0, True)]:
        fit = jlogit.fit(converted, y, num_classes=classes, l1=l1, l2=l2)
        active = np.asarray(fit.model.coef).reshape(9000, -1).any(1)
        assert active.any()
        assert (active.sum() > 9000 / 8) == overflows
        assert violation(fit.model, x.toarray(), y, l1, l2) < 1e-3


@pytest.mark.optimised
def test_l1_on_raw_breast_cancer_has_liblinears_zeros():
    table = datasets.breast_cancer()
    x = table.x - table.x.mean(0)
    peer = LogisticRegression(
        l1_ratio=1,
        solver="liblinear",
        tol=1e-9,
        intercept_scaling=1e3,
        max_iter=10**4,
        random_state=0,
    ).fit(x, table.y)
    fit = jlogit.fit(table.x, table.y, l1=1)
    assert np.flatnonzero(fit.model.coef).tolist() == np.flatnonzero(peer.coef_).tolist()
    right = references.objective(peer.coef_[0], peer.intercept_[0], x, table.y, 0, 1)
    assert fit.objective == pytest.approx(right, rel=1e-5)


@pytest.mark.slow
def test_l1_shrinks_a_coefficient_whose_rows_are_predicted_perfectly():
    table = datasets.digits()
    x = table.x[:, table.x.std(0) > 0]
    fit = jlogit.fit(x, table.y, num_classes=10, l1=0.1)
    assert violation(fit.model, x, table.y, 0.1, 0) < 2e-4


@pytest.mark.optimised
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_a_tiny_column_gets_the_coefficient_that_its_penalty_allows(form):
    x, y = gaussian(200)
    without = jlogit.fit(form(x), y, l1=[1.0, 1e6, 1.0], l2=np.zeros(3))
    assert violation(without.model, x, y, np.array([1, 1e6, 1]), 0) < 1e-4
    for size in (1e-21, 1e-37):
        fit = jlogit.fit(form(x * [1, size, 1]), y, l1=np.ones(3), l2=np.zeros(3))
        assert fit.model.coef[1] == 0
        assert_allclose(fit.model.coef, without.model.coef, atol=1e-5)
    for size, l2 in ((1e-21, 0.0), (1e21, 0.0), (1e-21, 1.0)):
        fit = jlogit.fit(form(x * [1, size, 1]), y, l1=np.zeros(3), l2=np.full(3, l2))
        right, _ = newton(x * [1, l2 == 0, 1], y, l2)
        assert_allclose(fit.model.coef * np.array([1, size, 1]), right, atol=1e-4)


def test_l1_per_feature_and_of_zero():
    x, y = gaussian()
    fit = jlogit.fit(x, y, l1=[0, 1e4, 20])
    assert fit.model.coef[1] == 0
    assert violation(fit.model, x, y, np.array([0, 1e4, 20]), 0) < 1e-4
    assert jlogit.fit(x, y, l1=[0, 0, 0]).objective == pytest.approx(532.668, abs=1e-3)
    x[:, 0] = y
    with pytest.warns(jlogit.ConvergenceWarning, match="along column 0,"):
        jlogit.fit(x, y, l1=[0, 1, 1])


@pytest.mark.parametrize(
    "options", [{"l1": 4.0}, {"l1": 3.0, "num_classes": 3}, {"firth": True}], ids=str
)
def test_derivatives_match_finite_differences(options):
    x, y = gaussian(60)
    y = y + 1 * (x[:, 0] > 1) if "num_classes" in options else y

    @jax.jit
    def outputs(x, strength):
        penalty = {"l1": strength * options["l1"]} if "l1" in options else {"l2": strength}
        fit = jlogit.fit(x, y, tol=1e-12, **(options | penalty))
        return fit.model.coef, fit.objective

    with jax.enable_x64():
        assert (outputs(x, 1.0)[0] == 0).any() == ("l1" in options)
        check_grads(
            outputs,
            (x, 1.0),
            order=1 if "num_classes" in options else 2,
            modes=["rev"],
            eps=1e-5,
            rtol=1e-4,
        )


def firth_by_search(x, y, distribution):
    """The coefficients and then the intercept, by BFGS on the penalised likelihood in float64."""
    z = np.column_stack([x, np.ones(len(x))])

    def loss(w):
        s = z @ w
        information = np.exp(
            2 * distribution.logpdf(s) - distribution.logcdf(s) - distribution.logsf(s)
        )
        return (
            -distribution.logcdf(np.where(y, s, -s)).sum()
            - np.linalg.slogdet((z.T * information) @ z)[1] / 2
        )

    return optimize.minimize(loss, np.zeros(z.shape[1]), tol=1e-8).x


def test_firth_copes_with_an_outlier_and_with_a_redundant_column():
    x, y = gaussian(200)
    x[0, 0], y[0] = 1e6, True
    # The outlier is predicted perfectly, so it adds neither loss nor information.
    right = firth_by_search(x[1:], y[1:], stats.logistic)
    objective = references.objective(right[:3], right[3], x[1:], y[1:], 0)
    for columns in (x, np.column_stack([x, x[:, 1] + x[:, 2]])):
        fit = jlogit.fit(columns, y, firth=True)
        assert fit.objective == pytest.approx(objective, abs=1e-3)
        assert_allclose(
            jlogit.scores(fit.model, columns[1:]), x[1:] @ right[:3] + right[3], atol=1e-3
        )


def test_firth_adds_a_half_to_each_cell():
    assert_allclose(
        pair(jlogit.fit(DX[:6], [0, 1, 0, 1, 1, 1], firth=True)), (0, 1.609438), atol=1e-4
    )
    assert_allclose(
        pair(jlogit.fit(DX[:6], DX[:6, 0], firth=True)), (-np.log(9), np.log(45)), atol=1e-4
    )


@pytest.mark.parametrize(
    ("link", "distribution"), [(links.logit, stats.logistic), (links.probit, stats.norm)]
)
def test_firth_maximises_the_penalised_likelihood_of_separated_data(link, distribution):
    x = gaussian(30)[0]
    y = x[:, 0] > x[:, 1]
    model = jlogit.fit(x, y, firth=True, link=link).model
    assert_allclose([*model.coef, model.intercept], firth_by_search(x, y, distribution), atol=2e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"l1": -1}, "l1 must not be negative"),
        ({"firth": True, "l1": 1}, "without l1"),
        ({"firth": True, "num_classes": 2}, "binary"),
    ],
)
def test_bad_input_names_the_cause(options, message):
    with pytest.raises(ValueError, match=message):
        jlogit.fit(DX, DY, **options)
