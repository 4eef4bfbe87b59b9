"""Padding and the NumPy step change nothing. The reference is `jit`, which has neither."""

import copy
import pickle

import chex
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jlogit import bayes, online
from tests.cases import gaussian

KEY, ADF, PRIOR = jax.random.key(0), online.adf(), bayes.normal_prior(3)
X, Y = gaussian(200)


@pytest.mark.parametrize(
    ("learner", "covariance"),
    [
        (online.adf(drift=0.01, forgetting=0.05), "diagonal"),
        (online.svi(window=8), "full"),
    ],
)
def test_padding_leaves_the_state_and_the_report_alone(learner, covariance):
    start = learner.init(KEY, bayes.normal_prior(3, covariance=covariance))

    def run(x):
        return online.run(learner, start, x, Y[:97], offset=X[:97, 0], batch_size=5)

    chex.assert_trees_all_close(run(X[:97]), jax.jit(run)(X[:97]), rtol=1e-4, atol=1e-4)


def test_errors_and_warnings_name_the_given_shapes_and_rows(compilations):
    state = ADF.init(KEY, PRIOR)
    with pytest.raises(ValueError, match=r"y has shape \(10,\), expected \(11,\)"):
        ADF.update(state, X[:11], Y[:10])
    with pytest.raises(ValueError, match=r"offset has shape \(6,\), expected \(2, 3\)"):
        ADF.predict_proba(state, X[:6].reshape(2, 3, 3), offset=np.zeros(6))
    for count in (11, 12):
        match = rf"1 of {count} rows, first row 10.*y\[10\] is 2"
        with compilations() as compiled, pytest.warns(online.StreamWarning, match=match):
            ADF.update(state, X[:count], np.where(np.arange(count) == 10, 2, Y[:count]))
    assert not compiled


def test_predictions_keep_their_axes():
    state, _ = ADF.update(ADF.init(KEY, PRIOR), X[:11], Y[:11])
    x, offset = X[:15].reshape(3, 5, 3), X[:5].T
    right = bayes.predict_proba(ADF.posterior(state), X[:15], offset=offset.ravel())
    assert_allclose(ADF.predict_proba(state, x, offset=offset), np.reshape(right, (3, 5)), 1e-5)


@pytest.mark.parametrize("key", [KEY, jax.random.PRNGKey(1), jax.random.key(2, impl="rbg")])
def test_padding_changes_no_draw(key):
    for x in X[:5], X[:175].reshape(5, 7, 5, 3):
        assert_array_equal(online.thompson(key, PRIOR, x), jax.jit(online.thompson)(key, PRIOR, x))


def test_padding_changes_no_round_of_a_bandit():
    learner = online.gradient_descent()
    given = KEY, learner, learner.init(KEY, PRIOR), X[:33].reshape(11, 3, 3), Y[:33].reshape(11, 3)

    def policy(key, belief, rows):
        return jax.random.randint(key, (), 0, len(rows))

    def play(*given):
        return online.run_bandit(*given, policy=policy)

    chex.assert_trees_all_close(play(*given), jax.jit(play)(*given), rtol=1e-5, atol=1e-6)


def settled():
    return online.run(ADF, ADF.init(KEY, PRIOR), X[:128], Y[:128])[0]


def test_settled_rows_need_no_program_and_match_the_compiled_filter(compilations):
    state = start = settled()
    infos = []
    with compilations() as compiled:
        for row, label in zip(X[72:], 2 * Y[72:] - 1, strict=True):
            state, info = ADF.update(state, row, label)
            infos.append(info)
        leaves = jax.tree.leaves((state, info.log_loss, info.skipped))
    assert not compiled
    assert all(isinstance(leaf, jax.Array) for leaf in leaves)
    right, info = online.run(ADF, start, X[72:], Y[72:])
    chex.assert_trees_all_equal_shapes_and_dtypes(state, right)
    chex.assert_trees_all_close(state, right, atol=2e-6)
    chex.assert_trees_all_close(jax.tree.map(lambda *v: np.stack(v), *infos), info, rtol=2e-5)


def test_a_state_from_the_host_is_an_ordinary_one():
    start = settled()

    def fresh():
        return ADF.update(start, X[0], 1)[0]

    state, right = fresh(), np.asarray(fresh().belief.loc)
    # What a trace reads first must not stay a tracer.
    assert_array_equal(jax.jit(lambda: state.belief.loc + 0)(), right)
    assert_array_equal(state.belief.loc, right)
    for restored in pickle.loads(pickle.dumps(fresh())), copy.deepcopy(fresh()):
        assert_array_equal(restored.belief.loc, right)
    chex.assert_trees_all_equal(ADF.update(fresh(), X[1], 0), ADF.update(state, X[1], 0))
    with pytest.raises(AttributeError, match="belife"):
        _ = fresh().belife
    with pytest.raises(ValueError, match="x has 2 features"):
        ADF.update(fresh(), X[0, :2], 1)
    with pytest.raises(ValueError, match="whether they drift"):
        online.adf(drift=0.1).update(fresh(), X[0], 1)
    with pytest.warns(online.StreamWarning, match="bad label"):
        assert ADF.update(fresh(), X[0], 2)[1].skipped


@pytest.mark.optimised
@pytest.mark.skipif(jax.__version__ != "0.10.2", reason="each compiler has its own count")
def test_the_size_of_the_program_of_svi():
    if jax.default_backend() != "cpu":
        pytest.skip("reads the CPU's compiled program")
    learner = online.svi()
    state = jax.eval_shape(learner.init, KEY, bayes.normal_prior(8))
    run = jax.jit(lambda *given: online.run(*given, batch_size=32))
    text = run.lower(learner, state, np.ones((512, 8)), np.ones(512)).compile().as_text()
    assert text.count(" fusion(") <= 405
