"""The learners that revisit rows, against exact Bayes."""

import chex
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

from evaluation import references, stream_data
from jlogit import ConvergenceWarning, bayes, datasets, online
from jlogit.online import _reservoir, _stream
from tests.cases import gaussian, newton

KEY = jax.random.key(0)
X, Y = gaussian(200)
EXACT_LOSS, MEAN, SD = references.exact_bayes(X, Y)
KEEPERS = [online.replay(capacity=150), online.smc(capacity=150, num_particles=1024)]
VAGUE = bayes.normal_prior(3, scale=10.0)


def run(learner, x=X, y=Y, prior=None, **options):
    state = learner.init(KEY, prior or bayes.normal_prior(x.shape[1]))
    state, info = online.run(learner, state, x, y, **options)
    return learner.posterior(state), info


def assert_near_exact(belief, info, loss_tolerance=0.4):
    assert info.log_loss.sum() == pytest.approx(EXACT_LOSS, abs=loss_tolerance)
    assert np.abs((belief.loc - MEAN) / SD).max() < 0.25
    assert_allclose(np.sqrt(np.diag(belief.covariance)), SD, rtol=0.12)


@pytest.mark.parametrize("learner", KEEPERS)
def test_a_full_buffer_is_reported_and_learning_goes_on(learner):
    with pytest.warns(online.StreamWarning, match="full from row 150"):
        belief, info = run(learner)
    assert_array_equal(info.buffer_full, np.arange(200) >= 150)
    assert_near_exact(belief, info)


def spoiled(row, value):
    return np.where(np.arange(200)[:, None] == row, value, X)


@pytest.mark.filterwarnings("ignore::jlogit.online.StreamWarning")
@pytest.mark.parametrize("learner", KEEPERS)
def test_a_row_whose_score_overflows_is_not_kept(learner):
    ours, right = (run(learner, spoiled(2, value), prior=VAGUE) for value in (5e18, np.nan))
    assert np.flatnonzero(ours[1].skipped).tolist() == [2]
    chex.assert_trees_all_equal(ours[0], right[0])


@pytest.mark.filterwarnings("ignore::jlogit.online.StreamWarning")
def test_the_belief_survives_a_refit_that_overflows():
    # This row's score overflows under the prior, but not once 100 rows have narrowed it.
    x = spoiled(100, np.sign(MEAN[:3]) * (2 * Y[100] - 1) * 5e18)
    with pytest.warns(ConvergenceWarning):
        belief, _ = run(KEEPERS[0], x, prior=VAGUE)
    assert np.abs((belief.loc - MEAN) / SD).max() < 1
    # No row has left the window by row 20, so its refit too starts from the prior.
    x = spoiled(20, np.sign(MEAN[:3]) * (2 * Y[20] - 1) * 5e18)
    with pytest.warns(ConvergenceWarning):
        belief, _ = svi(x, Y, np.ones(200), prior=VAGUE, tol=1e-6)
    assert np.abs((belief.loc - MEAN) / SD).max() < 1


def svi(x, y, weight, prior=None, **options):
    return run(online.svi(window=32, **options), x, y, prior, sample_weight=weight, batch_size=7)


def test_svi_is_near_exact_and_learns_every_row_once():
    assert_near_exact(*svi(X, Y, np.ones(200), tol=1e-6))
    # Scores stay near zero, where the likelihood is Gaussian with curvature 1/4.
    belief, _ = svi(X / 100, np.full(200, 0.5), np.full(200, 400), tol=1e-6)
    rows = np.column_stack([X / 100, np.ones(200)])
    precision = np.linalg.inv(np.asarray(belief.covariance, float))
    assert_allclose(np.diag(precision), 1 + 100 * (rows**2).sum(0), rtol=2e-3)
    with pytest.warns(ConvergenceWarning, match="row 0"):
        assert not svi(100 * X, Y, np.ones(200), tol=1e-6, max_steps=1)[1].converged[0]


def test_svi_resumes_exactly_between_batches():
    learner, weight = online.svi(window=32, tol=1e-6), np.ones(200)
    whole, info = svi(X, Y, weight, tol=1e-6)
    state = learner.init(KEY, bayes.normal_prior(3))
    for is_now in (np.arange(200) < 91, np.arange(200) >= 91):
        state, part = online.run(learner, state, X, Y, sample_weight=1.0 * is_now, batch_size=7)
        assert_allclose(part.log_loss[is_now], info.log_loss[is_now], atol=1e-5)
    assert_allclose(learner.posterior(state).loc, whole.loc, atol=1e-5)


@pytest.mark.parametrize("count", [200, 2000])
@pytest.mark.parametrize("sign", [1, -1])
def test_svi_learns_a_stream_sorted_by_label(count, sign):
    # The window and the sample hold 32 and 256 rows, so the longer stream does not fit in them.
    x, y = gaussian(count)
    learner = online.svi(window=32, tol=1e-6)
    state = start = learner.init(KEY, bayes.normal_prior(3))
    for rows in np.argsort(sign * y, kind="stable").reshape(-1, 200):
        state, _ = online.run(
            learner, state, x[rows], y[rows], sample_weight=np.ones(200), batch_size=7
        )
    chex.assert_trees_all_equal_shapes(state, start)
    (coef, intercept), loc = newton(x, y, l2=1.0), np.asarray(learner.posterior(state).loc)
    errors = special.expit(x @ loc[:3] + loc[3]) - special.expit(x @ coef + intercept)
    assert np.abs(errors).mean() < (0.03 if count == 200 else 0.06)


def test_the_sample_of_old_rows_draws_them_by_weight():
    prior, weight = bayes.normal_prior(1), np.tile([1.0, 0, 3, 4], 3000)
    # Each row's feature is its weight, and its offset is its place in the stream.
    place = np.linspace(0, 1, len(weight))
    rows, _ = _stream.cleaned(prior, weight[:, None], None, weight, place)
    empty = _stream.empty(prior, 1000)
    sample, anchors, count = jax.jit(_reservoir.added)(empty, empty.offset, 0, rows, prior)
    assert (count, sample.weight.sum()) == (9000, weight.sum())
    assert np.average(sample.x[:, 0], weights=sample.weight) == pytest.approx(26 / 8, abs=0.1)
    assert np.average(sample.offset, weights=sample.weight) == pytest.approx(0.5, abs=0.03)
    assert_array_equal(anchors, sample.offset)


def test_smc_weighs_a_label_that_no_particle_foresees():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 3))
    y = rng.random(60) < special.expit(x[:, 0])
    _, info = run(
        online.smc(capacity=60, num_particles=1024), x, y, bayes.normal_prior(3, scale=1e4)
    )
    assert info.converged.all()
    # Minus the log evidence, by importance sampling in float64.
    assert info.log_loss.sum() == pytest.approx(72.80, abs=2)


@pytest.mark.slow
@pytest.mark.parametrize("num_classes", [None, 3])
def test_svi_in_one_run_equals_its_batches_one_by_one(num_classes):
    learner, y = online.svi(window=32), Y + (X[:, 2] > 1) * bool(num_classes)
    state = learner.init(KEY, bayes.normal_prior(3, num_classes=num_classes))
    whole, info = online.run(learner, state, X, y, batch_size=25)
    for rows in np.split(np.arange(200), 8):
        state, part = learner.update(state, X[rows], y[rows])
        assert_allclose(part.log_loss, info.log_loss[rows], atol=1e-3)
    assert_allclose(state.belief.loc, whole.belief.loc, atol=1e-3)


def test_without_a_window_each_posterior_is_the_next_prior():
    belief = bayes.normal_prior(3)
    for rows in np.split(np.arange(200), 4):
        belief = bayes.svi(KEY, belief, X[rows], Y[rows]).posterior
    ours, _ = run(online.svi(window=0), batch_size=50)
    assert_allclose(ours.loc, belief.loc, atol=1e-3)
    assert_allclose(ours.covariance, belief.covariance, atol=1e-3)


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize("name", stream_data.STREAMS)
def test_replay_and_the_variational_bound_are_near_exact(name):
    x, y = stream_data.STREAMS[name]()
    exact, error = stream_data.exact_loss(x, y, 4000)
    assert error < 0.05
    # Elec2 drifts, which a filter would gain from. Exact Bayes loses the same in any order.
    order = np.random.default_rng(0).permutation(len(y)) if name == "Elec2" else slice(None)
    _, info = run(online.replay(capacity=len(y)), x[order], y[order])
    assert info.log_loss.sum() == pytest.approx(exact, abs=1)
    assert -0.1 < online.bounds(bayes.normal_prior(x.shape[1]), x, y).variational - exact < 0.35


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize("learner", [online.svi(window=128), online.replay(capacity=569)])
def test_unscaled_columns(learner):
    table = datasets.breast_cancer()
    _, info = run(learner, table.x, table.y, batch_size=32)
    bound = online.bounds(bayes.normal_prior(30), table.x, table.y).variational
    assert abs(info.log_loss.sum() - bound) < 4
