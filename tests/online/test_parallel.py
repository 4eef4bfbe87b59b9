"""The filter that is parallel in time gives the sequential one's result, row by row."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

from evaluation import stream_data
from jlogit import bayes, links, online
from jlogit._core import devices
from jlogit.online import _filter, _parallel, _stream
from tests.online.test_filter import plain_filter

KEY, ADF, RNG = jax.random.key(0), online.adf(), np.random.default_rng(0)
X = RNG.normal(size=(1000, 3))
Y = 1.0 * (RNG.random(1000) < special.expit(X @ [1, -1, 0.5]))
ONES, ZEROS = np.ones(1000), np.zeros(1000)

pytestmark = pytest.mark.usefixtures("accelerator_forms")


def run(prior, x, y, **options):
    state, info = online.run(ADF, ADF.init(KEY, prior), x, y, **options)
    return state.belief, np.asarray(info.log_loss)


@jax.jit
def in_turn(prior, x, y, weight, offset):
    """The belief and the losses from one general step after another."""
    rows = _stream.cleaned(prior, x, y, weight, offset)[0]
    state, moments = _stream.scan(_filter.step, _filter.start(prior), rows)
    losses = -prior.likelihood.pick(prior.likelihood.log_predictive(*moments), rows.y)
    return state.belief, jnp.where(rows.weight > 0, losses, 0)


def assert_same_belief(belief, mean, root, tolerance):
    """In units of the standard deviations, which on raw columns differ by many powers of ten."""
    whitened = np.linalg.solve(np.asarray(root, float), np.c_[belief.root, belief.loc - mean])
    assert_allclose(whitened[:, -1], 0, atol=tolerance)
    assert_allclose(whitened[:, :-1] @ whitened[:, :-1].T, np.eye(len(root)), atol=tolerance)


def assert_is_sequential(prior, x, y, weight=ONES, offset=ZEROS, tolerance=1e-4):
    belief, losses = run(prior, x, y, sample_weight=weight, offset=offset)
    right, right_losses = in_turn(prior, x, y, weight, offset)
    assert_allclose(np.nan_to_num(losses), np.nan_to_num(right_losses), tolerance, tolerance)
    assert_same_belief(belief, right.loc, right.root, 10 * tolerance)
    return losses


@pytest.mark.optimised
def test_elec2_is_the_textbook_filter_in_a_few_sweeps(monkeypatch):
    x, y = (part[:9000] for part in stream_data.elec2())
    learned, stretches = _parallel._learned, []

    def recorded(state, stretch):
        counts = stretch.settled - stretch.start, stretch.num_sweeps
        jax.debug.callback(lambda *counts: stretches.append(counts), *counts)
        return learned(state, stretch)

    monkeypatch.setattr(_parallel, "_learned", recorded)
    belief, losses = run(bayes.normal_prior(8), x, y)
    mean, covariance, right = plain_filter(x, y)
    assert_allclose(losses, right, atol=2e-5)
    assert_same_belief(belief, mean, np.linalg.cholesky(covariance), 2e-4)
    num_rows, num_sweeps = np.sum(stretches, 0)
    assert num_rows >= len(y)
    assert num_sweeps < 50


STREAMS = {
    "age, income, year": (X * [12, 2e4, 9] + [45, 5e4, 2005], Y),
    "clock": (np.c_[X[:, :2], 1.7e9 + 60 * np.arange(1000)], Y),
    "outlier": (np.where(np.arange(1000)[:, None] == 500, [1e5, 0, 0], X), Y),
    "separable": (X, 1.0 * (X[:, 0] > 0)),
    "sorted": (X[np.argsort(Y)], np.sort(Y)),
    "constant": (np.ones_like(X), ONES),
}


@pytest.mark.parametrize("name", STREAMS)
def test_hard_streams(name):
    assert_is_sequential(bayes.normal_prior(3), *STREAMS[name])


def test_weights_offsets_and_proportions():
    rng = np.random.default_rng(1)
    weight = rng.choice([0, 0.01, 1, 3, 1000], 1000, p=[0.2, 0.2, 0.3, 0.29, 0.01])
    y = np.where(rng.random(1000) < 0.3, rng.random(1000), Y)
    offset = np.where(np.arange(1000) == 700, 200 - 400 * y, rng.normal(size=1000))
    assert_is_sequential(bayes.normal_prior(3), X, y, weight, offset)


def test_bad_rows_are_skipped_and_change_no_other():
    x, y, weight, offset = X.copy(), Y.copy(), ONES.copy(), ZEROS.copy()
    x[0, 1], x[40, 0], x[41, 2], y[300], weight[301], offset[999] = (
        np.nan,
        np.inf,
        1e30,
        2,
        -1,
        np.nan,
    )
    with pytest.warns(online.StreamWarning, match="6 of 1,?000 rows"):
        losses = assert_is_sequential(bayes.normal_prior(3), x, y, weight, offset)
    assert np.flatnonzero(np.isnan(losses)).tolist() == [0, 40, 41, 300, 301, 999]
    is_good = ~np.isnan(losses)
    padded = run(bayes.normal_prior(3), X, Y, sample_weight=1.0 * is_good, offset=ZEROS)[1]
    assert_allclose(losses[is_good], padded[is_good], atol=1e-5)


def test_no_bit_of_a_loss_depends_on_later_labels():
    losses = functools.partial(run, bayes.normal_prior(3), X, sample_weight=ONES, offset=ZEROS)
    assert_array_equal(losses(Y)[1][:600], losses(np.r_[Y[:600], 1 - Y[600:]])[1][:600])


@pytest.mark.slow
def test_rows_that_widen_the_belief_are_learned_in_turn():
    flipped = np.where(np.arange(1000) % 10, X[:, 0] > 0, X[:, 0] < 0)
    assert_is_sequential(bayes.normal_prior(3, link=links.cauchit), X, 1.0 * flipped)


def test_rows_that_do_not_settle_are_learned_in_turn(monkeypatch):
    monkeypatch.setattr(_parallel, "_MOST_SWEEPS", 1)
    assert_allclose(
        run(bayes.normal_prior(3), X[:150], Y[:150])[1],
        plain_filter(X[:150], Y[:150])[2],
        atol=1e-5,
    )


@pytest.mark.optimised
def test_wide_rows_on_a_cpu(monkeypatch):
    monkeypatch.setattr(devices, "is_cpu", lambda: True)
    x = np.c_[X[:300] * [1, 1, 100], np.random.default_rng(2).normal(size=(300, 253)) / 10]
    prior = bayes.normal_prior(256)
    assert _parallel.suits(prior)
    belief, losses = run(prior, x, Y[:300])
    mean, covariance, right = plain_filter(x, Y[:300])
    assert_allclose(losses, right, atol=1e-3)
    assert_same_belief(belief, mean, np.linalg.cholesky(covariance), 1e-3)


def test_a_batch_of_streams_and_its_derivatives():
    def total(scale):
        state = ADF.init(KEY, bayes.normal_prior(3, scale=np.float64(1)))
        return online.run(ADF, state, scale * X[:80], Y[:80])[1].log_loss.sum()

    with jax.enable_x64():
        scales = np.array([2 - 1e-5, 2 + 1e-5, 0.01])
        totals = jax.jit(jax.vmap(total))(scales)
        assert_allclose(totals, [plain_filter(s * X[:80], Y[:80])[2].sum() for s in scales], 1e-6)
        slope = (totals[1] - totals[0]) / 2e-5
        assert_allclose(jax.jit(jax.grad(total))(2.0), slope, 1e-4)
        assert_allclose(jax.jit(jax.jacfwd(total))(2.0), slope, 1e-4)
