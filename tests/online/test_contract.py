"""What every learner promises. All calls have one shape, so each learner compiles once."""

import functools
from typing import NamedTuple

import chex
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

from jlogit import bayes, online

KEY, ROWS = jax.random.key(0), 24
X = np.random.default_rng(0).normal(size=(6 * ROWS, 2))
NOISE = np.random.default_rng(1).gumbel(size=(6 * ROWS, 3))
LEARNERS = {
    "adf": online.adf(),
    "drift": online.adf(drift=1e-3, forgetting=1e-3),
    "svi": online.svi(window=32),
    "numpyro_svi": online.numpyro_svi(),
    "replay": online.replay(capacity=200),
    "smc": online.smc(capacity=200, num_particles=256),
    "descent": online.gradient_descent(),
    "mixture": online.mixture([online.gradient_descent(radius=radius) for radius in (None, 2)]),
    "guarded": online.guarded(online.adf(), radius=5),
    "adaptive": online.adaptive(),
}
PRIORS = {
    "binary": {},
    "diagonal": {"covariance": "diagonal"},
    "softmax": {"num_classes": 3},
    "diagonal_softmax": {"num_classes": 3, "covariance": "diagonal"},
}
QUICK = [f"{name}-binary" for name in LEARNERS if name != "drift"]
QUICK += ["drift-diagonal", "adf-softmax", "descent-softmax"]
SLOW = [f"{name}-softmax" for name in ("svi", "replay", "smc", "adaptive", "guarded")]
SLOW += ["numpyro_svi-softmax", "numpyro_svi-diagonal"]
SLOW += ["drift-binary", "guarded-diagonal", "adf-diagonal_softmax", "adaptive-diagonal_softmax"]


class Case(NamedTuple):
    learner: online.Learner
    start: object
    y: np.ndarray
    true_losses: np.ndarray

    def update(self, state, rows=slice(ROWS), **changes):
        given = {"x": X[rows], "y": self.y[rows], "sample_weight": np.ones(ROWS)}
        return self.learner.update(state, **given | changes)

    def assert_same(self, a, b, atol=1e-5):
        predict = functools.partial(self.learner.predict_proba, x=X[:ROWS])
        assert_allclose(predict(a), predict(b), atol=atol)


@pytest.fixture(
    scope="module", params=[*QUICK, *(pytest.param(c, marks=pytest.mark.slow) for c in SLOW)]
)
def case(request):
    name, kind = request.param.split("-")
    prior = bayes.normal_prior(2, **PRIORS[kind])
    scores = (X @ [[-1, 1, 0], [1, -1, 2]])[:, : prior.num_classes or 2]
    y = (scores + NOISE[:, : scores.shape[1]]).argmax(1)
    true_losses = -special.log_softmax(scores, 1)[np.arange(len(y)), y]
    return Case(LEARNERS[name], LEARNERS[name].init(KEY, prior), y.astype(float), true_losses)


def test_it_learns_compiles_once_and_keeps_its_size(case, compilations):
    state, _ = case.update(case.start)
    with compilations() as compiled:
        infos = []
        for rows in np.split(np.arange(ROWS, len(X)), 5):
            state, info = case.update(state, rows)
            infos.append(info)
    assert not compiled
    chex.assert_trees_all_equal_shapes_and_dtypes(state, case.start)
    info = jax.tree.map(lambda *parts: np.concatenate(parts), *infos)
    assert info.log_loss.mean() < case.true_losses[ROWS:].mean() + 0.12
    assert info.converged.all()
    assert not (info.skipped | info.buffer_full | info.outside_radius).any()
    coef = np.reshape(case.learner.posterior(state).mean.coef, (2, -1))
    assert (coef[0, 1] - coef[0, 0] if coef.shape[1] > 1 else coef[0, 0]) > 0.8


def test_each_row_is_predicted_from_those_before_it(case):
    _, info = case.update(case.start)
    state, _ = case.update(case.start, sample_weight=1.0 * (np.arange(ROWS) < 10))
    probs = np.asarray(case.learner.predict_proba(state, X[:ROWS]))[10]
    probs = probs if probs.ndim else np.array([1 - probs, probs])
    assert probs.sum() == pytest.approx(1, abs=1e-5)
    # Only svi refits at the end of a batch.
    tolerance = 0.05 if case.learner is LEARNERS["svi"] else 1e-4
    assert info.log_loss[10] == pytest.approx(-np.log(probs[int(case.y[10])]), abs=tolerance)
    _, other = case.update(case.start, y=np.append(case.y[:10], case.y[10:ROWS] == 0))
    assert_array_equal(info.log_loss[:10], other.log_loss[:10])


def test_a_resumed_run_equals_an_unbroken_one(case):
    is_early = np.arange(ROWS) < 13
    whole, info = case.update(case.start)
    state, early = case.update(case.start, sample_weight=1.0 * is_early)
    state, late = case.update(state, sample_weight=1.0 * ~is_early)
    # The break gives svi one more refit. It is compared at equal batches in test_exactness.
    rows = is_early if case.learner is LEARNERS["svi"] else slice(None)
    assert_allclose((early.log_loss + late.log_loss)[rows], info.log_loss[rows], atol=1e-4)
    case.assert_same(state, whole, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("x", np.nan, r"x\[4, 0\] is nan"),
        ("x", -np.inf, r"x\[4, 0\] is -inf"),
        ("x", 1e30, r"x\[4, 0\] is 1e"),
        ("y", 3, r"bad label \(y\[4\] is 3"),
        ("y", -2, "bad label"),
        ("y", np.nan, "bad label"),
        ("sample_weight", -1, r"sample_weight\[4\] is -1"),
    ],
)
def test_a_bad_row_is_reported_and_not_learned(case, name, value, cause):
    is_bad = np.arange(ROWS) == 4
    spoiled = {"x": X[:ROWS], "y": case.y[:ROWS], "sample_weight": np.ones(ROWS)}[name].copy()
    spoiled[4] = value
    with pytest.warns(online.StreamWarning, match=f"1 of 24 rows, first row 4.*{cause}"):
        state, info = case.update(case.start, **{name: spoiled})
    right, padded = case.update(case.start, sample_weight=1.0 * ~is_bad)
    assert_array_equal(info.skipped, is_bad)
    assert padded.log_loss[4] == 0
    assert not padded.skipped.any()
    assert_array_equal(info.log_loss, np.where(is_bad, np.nan, padded.log_loss))
    case.assert_same(state, right, atol=0)


def test_padding_teaches_nothing_whatever_it_holds(case):
    state, _ = case.update(case.start)
    same, info = case.update(state, x=np.full((ROWS, 2), np.nan), sample_weight=np.zeros(ROWS))
    assert not info.skipped.any()
    case.assert_same(same, state, atol=1e-6)


@pytest.mark.filterwarnings("ignore::jlogit.online.StreamWarning")
def test_unscaled_columns(case):
    # The prior leaves the small column no say, so the labels follow the large one alone.
    scores = (X[:, :1] * [-2, 2, 0])[:, : len(set(case.y))]
    y = (scores + NOISE[:, : scores.shape[1]]).argmax(1)
    state, losses = case.start, []
    for rows in np.split(np.arange(len(X)), 6):
        state, info = case.update(state, rows, x=X[rows] * [1e4, 1e-2], y=1.0 * y[rows])
        losses.append(info.log_loss)
    # The first rows go to narrowing a prior that is 10,000 times too wide.
    least = -special.log_softmax(scores, 1)[np.arange(len(y)), y][2 * ROWS :].mean()
    guessing = np.log(scores.shape[1])
    # Drift is relative to that prior, so it keeps the belief wide.
    share = 0.1 if case.learner is LEARNERS["drift"] else 0.5
    assert np.mean(losses[2:]) < guessing - share * (guessing - least)


def test_bad_arguments_name_the_cause(case):
    with pytest.raises(ValueError, match=r"x\[1, 0\] is nan"):
        case.learner.predict_proba(case.start, np.where(X[1, 0] == X, np.nan, X)[:ROWS])
    with pytest.raises(ValueError, match="x has 1 features"):
        case.learner.update(case.start, X[:, :1], case.y)
    with pytest.raises(ValueError, match="one label per row"):
        case.learner.update(case.start, X, case.y[1:])
    with pytest.raises(ValueError, match=r"learner\.init"):
        case.learner.update(bayes.normal_prior(2), X, case.y)
    with pytest.raises(ValueError, match="pass a key"):
        case.learner.init(0, bayes.normal_prior(2))
