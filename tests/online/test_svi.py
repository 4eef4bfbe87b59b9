import chex
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from benchmarks import data, references
from jlogit import ConvergenceWarning, bayes, datasets, online
from tests.cases import DY, gaussian

KEY = jax.random.key(0)
X, Y = gaussian(200)
LEARNER = online.svi(window=32)


def start(learner=LEARNER, features=3):
    return learner.init(KEY, bayes.normal_prior(features))


def assert_same_belief(a, b, atol):
    assert_allclose(a.loc, b.loc, atol=atol)
    assert_allclose(a.covariance, b.covariance, atol=atol)


@pytest.mark.parametrize(
    "stream", [data.phishing, lambda: gaussian(3000)], ids=["phishing", "synthetic"]
)
def test_a_stream_stays_close_to_exact_bayes(stream):
    x, y = stream()
    learner = online.svi()
    state, info = online.run(learner, start(learner, x.shape[1]), x, y, batch_size=32)
    loss, mean, sd = references.exact_bayes(x, y)
    assert abs(info.log_loss.sum() - loss) < 1
    assert np.abs((learner.posterior(state).loc - mean) / sd).max() < 0.3
    assert_allclose(learner.posterior(state).std.coef, sd[:-1], rtol=0.05)


def test_intercept_only():
    learner = online.svi()
    state = start(learner, 0)
    for labels, exact in ((DY[:4], (-0.533538, 0.736983)), (DY[4:], (0, 0.592831))):
        state, _ = learner.update(state, np.zeros((4, 0)), labels)
        belief = learner.posterior(state)
        assert_allclose([belief.mean.intercept, belief.std.intercept], exact, atol=0.003)


def test_without_a_window_each_posterior_is_the_next_prior():
    learner, belief = online.svi(window=0), bayes.normal_prior(3)
    state, _ = online.run(learner, start(learner), X, Y, batch_size=50)
    for rows in np.split(np.arange(200), 4):
        belief = bayes.svi(KEY, belief, X[rows], Y[rows]).posterior
    assert_same_belief(learner.posterior(state), belief, 1e-3)


def test_updates_equal_a_run_compile_once_and_keep_their_size(compilations):
    first, info = LEARNER.update(start(), X[:2], Y[:2])
    state, losses = first, [info.log_loss]
    with compilations() as compiled:
        for rows in np.split(np.arange(2, 200), 99):
            state, info = LEARNER.update(state, X[rows], Y[rows])
            losses.append(info.log_loss)
    assert not compiled
    chex.assert_trees_all_equal_shapes_and_dtypes(state, first)
    whole, info = online.run(LEARNER, start(), X, Y, batch_size=2)
    assert_allclose(np.concatenate(losses), info.log_loss, atol=1e-3)
    assert_same_belief(LEARNER.posterior(state), LEARNER.posterior(whole), 1e-3)


@pytest.mark.parametrize("batch_size", [1, 7, 500])
def test_every_row_is_learned_once(batch_size):
    # Scores stay near zero, where the likelihood is Gaussian with curvature 1/4.
    learner, x, weight = online.svi(window=32, tol=1e-10), X / 100, np.full(200, 400)
    state = learner.init(KEY, bayes.normal_prior(3, fit_intercept=False))
    state, _ = online.run(
        learner, state, x, Y * 0 + 0.5, sample_weight=weight, batch_size=batch_size
    )
    precision = np.linalg.inv(learner.posterior(state).covariance)
    assert_allclose(precision, np.eye(3) + 100 * x.T @ x, atol=2e-3)


def test_a_row_is_predicted_before_it_is_learned():
    state, _ = LEARNER.update(start(), X[:10], Y[:10])
    _, info = LEARNER.update(state, X[10:20], Y[10:20])
    _, flipped = LEARNER.update(state, X[10:20], np.append(Y[10:15], ~Y[15:20]))
    p = LEARNER.predict_proba(state, X[10])
    assert info.log_loss[0] == pytest.approx(-np.log(p if Y[10] else 1 - p), rel=1e-5)
    assert_array_equal(info.log_loss[:5], flipped.log_loss[:5])
    assert np.exp(-info.log_loss[5]) + np.exp(-flipped.log_loss[5]) == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("x", np.nan),
        ("x", np.inf),
        ("y", 2),
        ("y", -1),
        ("sample_weight", -1),
        ("sample_weight", 0),
    ],
)
def test_a_bad_row_is_reported_and_not_learned(name, value):
    good = {"x": X[:10], "y": Y[:10].astype(float), "sample_weight": np.ones(10)}
    spoiled = {key: np.insert(values, 4, values[0], 0) for key, values in good.items()}
    spoiled[name][4] = value
    (state, info), (right, right_info) = (
        LEARNER.update(start(), **spoiled),
        LEARNER.update(start(), **good),
    )
    assert np.flatnonzero(info.skipped).tolist() == ([4] if value else [])
    assert_allclose(
        info.log_loss, np.insert(right_info.log_loss, 4, np.nan if value else 0), atol=1e-5
    )
    assert_same_belief(LEARNER.posterior(state), LEARNER.posterior(right), 1e-3)
    assert_array_equal(
        state.window.x[state.window.weight > 0], right.window.x[right.window.weight > 0]
    )


def test_signed_labels_and_empty_batches():
    state, info = online.run(LEARNER, start(), X, 2 * Y - 1, batch_size=7)
    assert_array_equal(
        info.log_loss, online.run(LEARNER, start(), X, 1 * Y, batch_size=7)[1].log_loss
    )
    same, info = LEARNER.update(state, X[:0], Y[:0])
    assert info.log_loss.shape == (0,)
    assert_same_belief(LEARNER.posterior(same), LEARNER.posterior(state), 0)


def test_unscaled_columns():
    table, learner = datasets.breast_cancer(), online.svi(window=128)
    _, info = online.run(learner, start(learner, 30), table.x, table.y, batch_size=32)
    bound = -bayes.svi(KEY, bayes.normal_prior(30), table.x, table.y).log_evidence
    assert abs(info.log_loss.sum() - bound) < 4


def test_an_update_that_does_not_converge_warns():
    learner = online.svi(window=32, max_steps=1)
    with pytest.warns(ConvergenceWarning, match="row 0"):
        learner.update(start(learner), 100 * X[:10], Y[:10])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: online.run(online.svi, start(), X, Y), "pass a learner"),
        (lambda: online.run(LEARNER, start(), X, Y, batch_size=0), "at least 1"),
        (lambda: LEARNER.update(bayes.normal_prior(3), X, Y), "learner.init"),
        (lambda: LEARNER.update(start(), X[:, :2], Y), "x has 2 features"),
        (lambda: online.svi(window=-1), "window is -1"),
    ],
)
def test_bad_input_names_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
