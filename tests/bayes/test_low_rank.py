"""Diagonal plus low-rank beliefs, against dense algebra in float64 and against the full form."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.special import expit, logit, softmax

import jlogit
from jlogit import bayes, likelihoods, online
from jlogit.sklearn import BayesianLogisticRegression

KEY, ADF, RNG = jax.random.key(0), online.adf(), np.random.default_rng(0)
AGE, INCOME = RNG.normal(45, 12, 2000), RNG.normal(5e4, 2e4, 2000)
RAW = np.column_stack([AGE, INCOME, RNG.integers(1990, 2021, 2000)])
BOUGHT = RNG.random(2000) < expit((AGE - 45) / 12 + (INCOME - 5e4) / 4e4)
LEVELS = BOUGHT + (RNG.random(2000) < 0.4).astype(int)
X = RNG.normal(size=(60, 1)) + RNG.normal(size=(60, 6))
Y = RNG.random(60) < expit(X[:, 0] - X[:, 1])
CONTRASTS = np.array([[1, 1], [-1, 1], [0, -2]]) / np.sqrt([2, 6])


def low(d, rank=None, **options):
    return bayes.normal_prior(d, covariance="low_rank", rank=rank, **options)


def filtered(prior, x, y):
    state, info = online.run(ADF, ADF.init(KEY, prior), x, y)
    return ADF.posterior(state), np.asarray(info.log_loss)


def assert_same(found, right, tol):
    sds = np.sqrt(np.diag(right.covariance))
    assert_allclose((found.loc - right.loc) / sds, 0, atol=tol)
    assert_allclose((found.covariance - right.covariance) / np.outer(sds, sds), 0, atol=tol)
    for mine, other in zip(*map(jax.tree.leaves, (found.std, right.std)), strict=True):
        assert_allclose(mine, other, rtol=tol)


def assert_same_scores(found, right):
    """On raw columns float32 narrows a shift of all classes, which no prediction sees."""
    assert_allclose(found.loc, right.loc, atol=0.03)
    ignorance = (bayes.uncertainty(each, RAW[:9]).ignorance for each in (found, right))
    assert_allclose(*ignorance, rtol=0.03)
    if not found.num_classes:
        assert_same(found, right, 0.03)


def drawn_belief(d, rank, strength=1.0, **options):
    """A low-rank belief, and the full one that inverting its precision gives."""
    rng, prior = np.random.default_rng(1), low(d, rank, **options)
    size = len(prior.loc)
    sds, factor = rng.uniform(0.2, 0.6, size), strength * rng.normal(size=(size, rank))
    basis, upper = np.linalg.qr(np.vstack([factor, np.eye(rank)]))
    parts = rng.normal(size=size) / 3, sds, basis * np.sign(np.diag(upper))
    loc, root, basis = (jnp.asarray(part, jnp.float32) for part in parts)
    dense = sds[:, None] * np.linalg.cholesky(np.linalg.inv(np.eye(size) + factor @ factor.T))
    belief = dataclasses.replace(prior, loc=loc, root=root, basis=basis)
    return belief, dataclasses.replace(belief, root=jnp.asarray(dense, jnp.float32), basis=None)


@pytest.mark.parametrize(
    "options", [{}, {"num_classes": 3}, {"likelihood": likelihoods.Ordinal(3)}]
)
def test_predictions_and_draws_are_those_of_the_inverted_precision(options):
    belief, full = drawn_belief(6, 2, **options)
    assert_same(belief, full, 1e-4)
    right = bayes.predict_proba(full, X[:8], backend="numpy")
    assert_allclose(bayes.predict_proba(belief, X[:8], backend="numpy"), right, atol=1e-5)
    found = bayes.predict_proba(belief, sparse.csr_array(X[:8]), backend="jax")
    assert_allclose(found, right, atol=1e-5)
    coef = np.reshape(bayes.sample(KEY, belief, 20_000).coef, (20_000, -1))
    assert_allclose(np.cov(coef.T), full.covariance[: len(coef.T), : len(coef.T)], atol=0.012)


def test_draws_keep_their_digits_on_a_column_in_the_millions():
    x = RAW * [1, 1000, 1]
    belief, rows = bayes.laplace(low(3), x, BOUGHT).posterior, np.c_[x, np.ones(len(x))]
    p = expit(rows @ np.asarray(belief.loc, float))
    lower = np.linalg.cholesky(np.eye(4) + rows.T * (p * (1 - p)) @ rows)
    draws = bayes.sample(KEY, belief, 20_000)
    assert_allclose(np.cov((np.c_[draws.coef, draws.intercept] @ lower).T), np.eye(4), atol=0.05)


def dense_laplace(x, loc):
    """For three classes and a unit prior: the precision's root, and the log-evidence."""
    rows, loc = np.c_[x, np.ones(len(x))], np.asarray(loc, float)
    p = softmax(rows @ loc.reshape(-1, 3), 1)
    curvature = CONTRASTS.T @ (p[:, :, None] * (np.eye(3) - p[:, None])) @ CONTRASTS
    hessian = np.einsum("ni,nj,nkl->ikjl", rows, rows, curvature).reshape(8, 8)
    lower = np.linalg.cholesky(np.eye(8) + hessian)
    fit = np.log(p[np.arange(len(x)), LEVELS]).sum() - loc @ loc / 2
    return lower, fit - np.log(np.diag(lower)).sum()


def assert_spread(models, lower, atol):
    """The differences between the classes of `models` have the precision ``lower @ lower.T``."""
    coef, intercept = np.reshape(models.coef, (-1, 3, 3)), np.reshape(models.intercept, (-1, 1, 3))
    contrasts = np.concatenate([coef, intercept], 1).astype(float) @ CONTRASTS
    assert_allclose(np.cov((contrasts.reshape(-1, 8) @ lower).T), np.eye(8), atol=atol)


@pytest.mark.parametrize("covariance", ["full", "low_rank"])
@pytest.mark.parametrize("factor", [100, 20_000])
def test_a_softmax_keeps_its_class_differences_on_a_huge_column(covariance, factor):
    x, prior = RAW * [1, factor, 1], bayes.normal_prior(3, num_classes=3, covariance=covariance)
    result = bayes.laplace(prior, x, LEVELS)
    lower, log_evidence = dense_laplace(x, result.posterior.loc)
    assert_allclose(result.log_evidence, log_evidence, atol=0.02)
    assert_spread(bayes.sample(KEY, result.posterior, 20_000), lower, 0.05)
    root = np.kron(np.eye(4), CONTRASTS) @ np.linalg.inv(lower).T
    right = dataclasses.replace(
        result.posterior, root=np.pad(root, [(0, 0), (0, 4)]).astype(np.float32), basis=None
    )
    right = bayes.uncertainty(right, x[:9], backend="numpy").ignorance
    for backend in "numpy", "jax":
        found = bayes.uncertainty(result.posterior, x[:9], backend=backend).ignorance
        assert_allclose(found, right, rtol=0.02)


def test_softmax_draws_keep_the_shift_of_an_ordinary_column():
    x = RAW * [1, 100, 1]
    belief = bayes.laplace(bayes.normal_prior(3, num_classes=3), x, LEVELS).posterior
    plain = belief.loc + np.asarray(jax.random.normal(KEY, (50, 12))) @ np.asarray(belief.root).T
    assert_allclose(bayes.sample(KEY, belief, 50).coef[:, 0], plain[:, :3], atol=1e-6)


def test_a_softmax_chain_keeps_its_class_differences_on_a_huge_column():
    x, prior = RAW * [1, 20_000, 1], bayes.normal_prior(3, num_classes=3)
    lower, _ = dense_laplace(x, bayes.laplace(prior, x, LEVELS).posterior.loc)
    assert_spread(bayes.nuts(KEY, prior, x, LEVELS, num_warmup=100).posterior.models, lower, 0.2)


def test_a_low_rank_elbo_counts_the_whole_shift_of_a_huge_column():
    x = RAW * [1, 100, 1]
    result = bayes.svi(KEY, low(3, num_classes=3), x, LEVELS)
    assert_allclose(result.log_evidence, dense_laplace(x, result.posterior.loc)[1], atol=0.1)


def test_a_binary_belief_keeps_its_variances_on_a_column_in_the_billions():
    x = RAW * [1, 200_000, 1]
    belief, rows = bayes.laplace(low(3), x, BOUGHT).posterior, np.c_[x, np.ones(len(x))]
    p = expit(rows @ np.asarray(belief.loc, float))
    lower = np.linalg.cholesky(np.eye(4) + rows.T * (p * (1 - p)) @ rows)
    ends = logit(np.asarray(bayes.credible_interval(belief, x[:9]), float))
    sds = np.linalg.norm(np.linalg.solve(lower, rows[:9].T), axis=0)
    assert_allclose(ends[1] - ends[0], 2 * 1.96 * sds, rtol=0.01)


@pytest.mark.optimised
@pytest.mark.parametrize("y, options", [(BOUGHT, {}), (LEVELS, {"num_classes": 3})])
def test_on_raw_columns_a_whole_rank_is_the_full_form(y, options):
    prior, full = low(3, **options), bayes.normal_prior(3, **options)
    (found, losses), (right, right_losses) = filtered(prior, RAW, y), filtered(full, RAW, y)
    assert_allclose(losses.sum(), right_losses.sum(), atol=0.5)
    assert_same_scores(found, right)
    probs = jax.jit(bayes.predict_proba)(found, RAW[:9])
    assert_allclose(probs, bayes.predict_proba(right, RAW[:9]), atol=2e-3)
    found, right = bayes.laplace(prior, RAW, y), bayes.laplace(full, RAW, y)
    assert_allclose(found.log_evidence, right.log_evidence, atol=0.05)
    assert_same_scores(found.posterior, right.posterior)


@pytest.mark.parametrize("y, options", [(BOUGHT, {}), (LEVELS, {"num_classes": 3})])
def test_a_diagonal_filter_on_raw_columns_loses_what_a_full_one_does(y, options):
    prior = bayes.normal_prior(3, covariance="diagonal", **options)
    (found, losses), (right, least) = (
        filtered(each, RAW, y) for each in (prior, bayes.normal_prior(3, **options))
    )
    assert losses.mean() < least.mean() + 0.01
    assert jax.tree.structure(found) == jax.tree.structure(prior)
    assert_allclose(bayes.predict_proba(found, RAW), bayes.predict_proba(right, RAW), atol=0.02)


def test_a_wide_diagonal_filter_moves_its_origin_to_raw_columns():
    x, prior = np.pad(RAW, [(0, 0), (0, 70)]), bayes.normal_prior(73, covariance="diagonal")
    state, info = online.run(ADF, ADF.init(KEY, prior), x[:1999], BOUGHT[:1999])
    assert info.log_loss.mean() < 0.613 + 0.05
    last = ADF.update(state, x[1999], True)[1].log_loss
    assert_allclose(ADF.predict_proba(state, x[1999]), np.exp(-last), rtol=1e-4)


def test_the_estimators_diagonal_stream_ends_near_its_fit_on_sorted_rows():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 3))
    y = rng.random(2000) < expit(x @ [1, -1, 0.5])
    model = BayesianLogisticRegression(covariance="diagonal", method="laplace")
    for rows in np.argsort(y, kind="stable").reshape(-1, 500):
        model.partial_fit(x[rows], y[rows], classes=[False, True])
    assert model.posterior_.is_diagonal
    probs, sds = model.predict_proba(x), model.coef_std_
    assert np.abs(probs - model.fit(x, y).predict_proba(x)).mean() < 0.02
    assert_allclose(sds, model.coef_std_, rtol=0.15)


def test_the_filter_folds_the_weakest_direction_and_skips_bad_rows():
    nodes, masses = np.polynomial.hermite_e.hermegauss(100)
    loc, diagonal, factor = np.zeros(7), np.full(7, 4.0), np.zeros((7, 2))
    for x, y in zip(np.column_stack([X, np.ones(60)]), Y, strict=True):
        column = np.linalg.solve(np.diag(diagonal) + factor @ factor.T, x)
        sd = np.sqrt(x @ column)
        mass = masses * expit((2 * y - 1) * (x @ loc + sd * nodes))
        shift = np.average(nodes, weights=mass)
        ratio = np.average((nodes - shift) ** 2, weights=mass)
        loc, both = (
            loc + column * shift / sd,
            np.column_stack([factor, x * (1 / ratio - 1) ** 0.5 / sd]),
        )
        both = both @ np.linalg.svd(both / np.sqrt(diagonal)[:, None])[2].T
        diagonal, factor = diagonal + both[:, 2] ** 2, both[:, :2]
    x, y = sparse.csr_array(np.insert(X, 9, np.nan, 0)), np.insert(Y, 9, True)
    with pytest.warns(online.StreamWarning):
        found = filtered(low(6, 2, scale=0.5), x, y)[0]
    assert_allclose(found.loc, loc, atol=1e-3)
    assert_allclose(
        np.linalg.inv(found.covariance), np.diag(diagonal) + factor @ factor.T, atol=0.02
    )


def test_with_a_rank_for_each_row_a_wide_filter_is_the_full_one():
    rng = np.random.default_rng(2)
    x, y = rng.normal(size=(10, 200)) / 10, rng.integers(0, 3, 10)
    x[6:, 0] = 1e3
    found, right = (
        filtered(prior, x, y)
        for prior in (low(200, 20, num_classes=3), bayes.normal_prior(200, num_classes=3))
    )
    assert_allclose(found[1], right[1], atol=1e-3)
    assert_same(found[0], right[0], 2e-3)


def test_a_truncated_laplace_fit_keeps_each_precision_and_never_invents_any():
    y = LEVELS[:60]
    found = bayes.laplace(low(6, 4, num_classes=3), X, y).posterior
    x = np.column_stack([X, np.ones(60)])
    p = softmax(x @ np.reshape(found.loc, (7, 3)).astype(float), 1)
    curvature = p[:, :, None] * (np.eye(3) - p[:, None])
    hessian = np.einsum("ni,nj,nkl->ikjl", x, x, curvature).reshape(21, 21)
    precision = np.linalg.inv(np.asarray(found.covariance, float))
    assert_allclose(np.diag(precision), 1 + np.diag(hessian), rtol=1e-3)
    units = (1 + np.diag(hessian)) ** -0.5
    kept = (precision - np.diag(np.asarray(found.root) ** -2.0)) * np.outer(units, units)
    values, vectors = np.linalg.eigh(hessian * np.outer(units, units))
    assert np.linalg.eigvalsh(hessian * np.outer(units, units) - kept).min() > -1e-3
    assert_allclose(np.diag(vectors.T @ kept @ vectors)[-2:], values[-2:], rtol=0.01)


def test_svi_chained_with_a_whole_rank_is_the_full_form():
    found, right = low(6), bayes.normal_prior(6)
    for rows in slice(30), slice(30, None):
        fits = [bayes.svi(KEY, prior, X[rows], Y[rows]) for prior in (found, right)]
        assert_allclose(fits[0].log_evidence, fits[1].log_evidence, atol=2e-3)
        found, right = (fit.posterior for fit in fits)
        assert_same(found, right, 5e-3)


@pytest.mark.parametrize("method", ["adf", "laplace", pytest.param("svi", marks=pytest.mark.slow)])
def test_gradients_through_a_truncated_belief_match_differences(method):
    def loss(scale):
        prior, x, y = low(6, 2, scale=scale), X[:20], Y[:20]
        if method == "adf":
            return online.run(ADF, ADF.init(KEY, prior), x, y)[1].log_loss.sum()
        fit = bayes.laplace(prior, x, y) if method == "laplace" else bayes.svi(KEY, prior, x, y)
        return fit.log_evidence + fit.posterior.std.coef.sum() + fit.posterior.loc[0]

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(loss)))(jnp.array([0.68, 0.7, 0.72]))
    assert_allclose(slopes[1], (values[2] - values[0]) / 0.04, rtol=0.02)


@pytest.mark.parametrize(
    "call",
    [
        lambda: online.svi().init(KEY, low(2)),
        lambda: online.adaptive().init(KEY, low(2)),
        lambda: online.adf(drift=0.1).init(KEY, low(2)),
        lambda: bayes.laplace(low(6), X, Y, backend="numpy"),
        lambda: bayes.svi(KEY, low(6), X, Y, batch_size=8),
        lambda: bayes.laplace_prior(2, covariance="low_rank"),
        lambda: bayes.normal_prior(2, rank=1),
    ],
)
def test_what_cannot_take_a_low_rank_says_so(call):
    with pytest.raises(ValueError, match=r"low.rank"):
        call()


@pytest.mark.optimised
def test_products_of_one_softmax_curvature_with_a_batch_of_vectors_are_right():
    likelihood, changes = likelihoods.Categorical(3), RNG.normal(size=(12, 2048, 3))
    scores, ones = jnp.asarray(changes[0]), jnp.ones(2048)
    curvature = jax.vmap(likelihood.curvature)(scores, ones, ones)
    found = jax.jit(jax.vmap(jax.vmap(likelihood.hessian_product), (None, 0)))(curvature, changes)
    p = softmax(changes[0], 1)
    assert_allclose(found, p * (changes - (p * changes).sum(-1, keepdims=True)), atol=1e-5)


def test_a_low_rank_belief_is_stored(tmp_path):
    belief, full = drawn_belief(6, 2)
    jlogit.save(tmp_path / "belief", belief)
    assert_same(jlogit.load(tmp_path / "belief"), full, 1e-4)


@pytest.mark.parametrize("form", ["diagonal", "low_rank", "pinned", "full"])
def test_sparse_arms_are_chosen_as_often_as_they_are_best(form):
    belief, full = drawn_belief(6, 2, 300.0 if form == "pinned" else 1.0, fit_intercept=False)
    if form == "diagonal":
        belief = full = dataclasses.replace(belief, basis=None, is_diagonal=True)
    belief = full if form == "full" else belief
    # A draw for each arm would let the large shared feature decide.
    x = np.array([[9, 1, 0, 0, 0, 1], [9, 0, 1, 0, 0, 0], [9, 0, 1, 1, 1, 0], [9, 0, 0, 0, 0, 0.0]])
    x[:, 5] *= form == "pinned"
    weights = np.random.default_rng(3).multivariate_normal(
        full.loc, full.covariance, 50_000, tol=1e-5
    )
    right = np.bincount((weights @ x.T).argmax(1)) / 50_000
    keys, rows = jax.random.split(KEY, 4000), jlogit.as_sparse(sparse.csr_array(x))
    arms = jax.jit(jax.vmap(online.thompson, (0, None, None)))(keys, belief, rows)
    assert_allclose(np.bincount(arms) / 4000, right, atol=0.025)
    assert [online.thompson(key, belief, sparse.csr_array(x)) for key in keys[:8]] == list(arms[:8])
    with pytest.raises(ValueError, match="nan"):
        online.thompson(KEY, belief, sparse.csr_array(np.where(x == 1, np.nan, x)))


@pytest.mark.parametrize("is_diagonal", [True, False])
def test_sparse_rows_need_only_their_own_weights(is_diagonal):
    belief = drawn_belief(700, 2, num_classes=2)[0]
    if is_diagonal:
        belief = dataclasses.replace(belief, basis=None, is_diagonal=True)
    x = sparse.random_array((4, 700), density=0.005, rng=np.random.default_rng(4)).tocsr()
    right = bayes.uncertainty(belief, x.toarray())
    unread = 2 * np.setdiff1d(np.arange(700), x.indices)
    belief = dataclasses.replace(
        belief, root=np.where(np.isin(np.arange(1402), unread), np.float32("nan"), belief.root)
    )
    assert_allclose(bayes.uncertainty(belief, x).ignorance, right.ignorance, rtol=1e-3)


@pytest.mark.parametrize("options", [{}, {"num_classes": 3}])
def test_a_batch_to_label_holds_no_duplicates(options):
    belief, x = (
        drawn_belief(6, 2, **options)[0],
        np.repeat(X[:12] * np.arange(1, 13)[:, None] / 9, 5, 0),
    )
    chosen = np.asarray(bayes.select_batch(KEY, belief, x, 14))
    assert chosen[0] // 5 == bayes.uncertainty(belief, x).ignorance.argmax() // 5
    assert len(set(chosen[:12] // 5)) == 12
    assert len(set(chosen)) == 14


def test_a_batch_to_label_spreads_over_what_is_unknown():
    x = np.array([[3, 0, 0], [2.85, 0, 0], [2.7, 0, 0], [0, 2.5, 0], [0, 0, 2.3]])
    prior = bayes.normal_prior(3, covariance="diagonal", fit_intercept=False)
    assert bayes.select_batch(KEY, prior, sparse.csr_array(x), 3).tolist() == [0, 3, 4]
    traced = jax.jit(bayes.select_batch, static_argnums=3)
    assert traced(KEY, prior, np.where(x == 2.5, np.nan, x), 5).tolist() == [0, 4, 1, 2, 3]
    with pytest.raises(ValueError, match="only 5 rows"):
        bayes.select_batch(KEY, prior, x, 6)
