"""Which back end serves a call, what compiles, and that the choice changes no result."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, special

import jlogit
from jlogit import likelihoods, links
from jlogit._core import buckets

RNG = np.random.default_rng(0)
X = RNG.normal(size=(500, 4))
Y = RNG.random(500) < special.expit(X @ [1, -1, 0.5, 0])
CLASSES = (X[:, :3] + RNG.gumbel(size=(500, 3))).argmax(1)
MODELS = {
    "logit": (Y, {}),
    "cloglog": (Y, {"link": links.cloglog, "l2": 1, "offset": X[:, 0] / 3}),
    "elastic net": (Y, {"l1": 3, "l2": 1, "sample_weight": np.arange(500) % 3}),
    "firth": (Y, {"firth": True}),
    "softmax": (CLASSES, {"num_classes": 3, "l2": 1, "solver": "cg"}),
    "ordinal": (CLASSES, {"likelihood": likelihoods.Ordinal(3, links.probit)}),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_first_script_compiles_nothing_and_has_the_compiled_result(name, compilations):
    y, options = MODELS[name]
    data = {key: options[key] for key in options.keys() & {"offset", "sample_weight"}}
    with compilations() as events:
        fit = jlogit.fit(X, y, **options)
        assert fit.converged
        assert "x3" in str(jlogit.summary(fit, X, y, **data))
        probs = jlogit.predict_proba(fit.model, sparse.csr_array(X))
        labels, terms = jlogit.predict(fit.model, X), jlogit.log_likelihood(fit.model, X, y)
    assert not events
    other = jlogit.fit(X, y, **options, backend="jax")
    assert jax.tree.all(jax.tree.map(lambda a, b: jax.typeof(a) == jax.typeof(b), fit, other))
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(fit))
    assert_allclose(fit.objective, other.objective, rtol=1e-6)
    for got, right in (
        (probs, jlogit.predict_proba(other.model, X, backend="jax")),
        (labels, jlogit.predict(fit.model, X, backend="jax")),
        (terms, jlogit.log_likelihood(other.model, X, y, backend="jax")),
    ):
        assert jax.typeof(got) == jax.typeof(right)
        assert_allclose(got, right, atol=1e-4)


def test_paths_and_searches_compile_nothing(compilations):
    with compilations() as events:
        path = jlogit.fit_path(X, Y, l1="auto", num_penalties=4)
        search = jlogit.cross_validate(X, Y, 3, num_penalties=4)
        assert float(search.best_l2) == np.asarray(search.l2)[int(search.best_index)]
    assert not events
    assert np.asarray(path.converged).all()


def test_the_data_decides(compilations):
    own = links.from_log_cdf(jax.nn.log_sigmoid)
    model = jlogit.Logistic(np.ones(4, "f4"), np.zeros((), "f4"))
    for call in (
        lambda: jlogit.scores(model, jax.device_put(X[:40])),
        lambda: jlogit.scores(model, X[:70], backend="jax"),
        lambda: jlogit.predict_proba(jlogit.Logistic(model.coef, model.intercept, link=own), X),
        lambda: jlogit.scores(model, np.zeros((800_000, 4), "f4")),
    ):
        jax.clear_caches()
        with compilations() as events:
            call()
        assert events
    with compilations() as events:
        assert jlogit.fit(jax.device_put(X), Y, backend="numpy").converged
    assert not events


def test_a_bad_choice_is_named():
    with pytest.raises(ValueError, match="backend is 'torch'; choose 'auto', 'numpy' or 'jax'"):
        jlogit.fit(X, Y, backend="torch")
    with pytest.raises(ValueError, match="backend='numpy' cannot read traced"):
        jax.jit(lambda l2: jlogit.fit(X, Y, l2=l2, backend="numpy"))(1.0)
    with pytest.raises(ValueError, match="would make the sparse x"):
        jlogit.fit(sparse.eye(20_000), np.arange(20_000) % 2, backend="numpy")


@pytest.mark.parametrize(
    "convert",
    [np.asarray, jax.device_put, sparse.csr_array, lambda x: jlogit.as_sparse(sparse.csr_array(x))],
    ids=["numpy", "jax", "scipy", "converted"],
)
def test_nearby_shapes_share_their_programs(convert, compilations):
    x = (X * (np.abs(X) > 0.7)).astype(np.float32)
    for rows in 400, 401, 437, 500:
        table = convert(x[:rows])
        with compilations() as events:
            fit = jlogit.fit(table, Y[:rows], l2=1, backend="jax")
            probs = jlogit.predict_proba(fit.model, table, backend="jax")
        assert rows == 400 or not events
        right = jlogit.fit(x[:rows], Y[:rows], l2=1, backend="numpy")
        assert_allclose(fit.objective, right.objective, rtol=1e-6)
        assert_allclose(probs, jlogit.predict_proba(right.model, x[:rows]), atol=1e-5)


def test_padding_keeps_an_array_of_rows_in_shape_and_a_bad_row_in_place():
    model = jlogit.fit(X, CLASSES, num_classes=3).model
    x, offset = X[:30].reshape(5, 6, 4).copy(), X[:30, :3].reshape(5, 6, 3)
    right = special.softmax(x @ np.asarray(model.coef) + np.asarray(model.intercept) + offset, -1)
    assert_allclose(jlogit.predict_proba(model, jnp.asarray(x), offset=offset), right, atol=1e-6)
    x[2, 3, 1] = np.nan
    with pytest.raises(ValueError, match=r"x\[2, 3, 1\] is nan"):
        jlogit.predict_proba(model, x, backend="jax")


@pytest.mark.parametrize("width", [1, 100, 10_000])
def test_sizes_round_up_to_a_few(width):
    sizes = np.arange(2, 50_000, 7)
    rounded = np.array([buckets.bucket(int(size), width) for size in sizes])
    assert (rounded >= sizes).all()
    assert (rounded <= np.where(sizes * width > 2**16, 1.125 * sizes, 2 * sizes + 8)).all()
    assert len(set(rounded)) < 30 * np.log2(sizes[-1])


def test_padding_does_not_change_what_a_label_of_minus_one_means():
    model = jlogit.fit(X, Y).model
    got = jlogit.log_likelihood(model, X[:100], 2 * Y[:100] - 1, backend="jax")
    assert_allclose(got, jlogit.log_likelihood(model, X[:100], Y[:100]), atol=1e-6)


def test_a_bad_value_in_a_closure_gives_a_status_under_jit():
    x, model, prior = X.copy(), jlogit.fit(X, Y).model, jlogit.bayes.normal_prior(4)
    x[3, 0] = np.nan
    for call in jlogit.fit, jlogit.fit_path, partial(jlogit.bayes.laplace, prior):
        assert (jax.jit(partial(call, x, Y))().status == jlogit.Status.INVALID_INPUT).all()
    for probs in (
        jax.jit(lambda: jlogit.predict_proba(model, x))(),
        jax.jit(lambda: jlogit.bayes.predict_proba(prior, x))(),
    ):
        assert np.flatnonzero(np.isnan(probs)).tolist() == [3]
