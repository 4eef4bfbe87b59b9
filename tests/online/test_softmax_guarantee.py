"""The guard and the loss bounds for several classes, against comparators that SciPy optimises."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

from jlogit import bayes, likelihoods, online

KEY = jax.random.key(0)
ROWS, RADIUS = 3000, 3.0
PREFIXES = [1, 2, 3, 10, 30, 300, ROWS]
GUARDED = online.guarded(online.adf(), radius=RADIUS)


def least(loadings, centres, y, factor, penalty, weight: Any = 1.0):
    """The minimum of ``factor L_w + penalty |w|²`` for the scores ``centres + loadings @ w``."""
    labels = np.eye(loadings.shape[1])[y]
    scale = factor * np.broadcast_to(weight, len(y))[:, None]

    def objective(w):
        log_probs = special.log_softmax(centres + loadings @ w, 1)
        gradient = np.tensordot(scale * (np.exp(log_probs) - labels), loadings, 2)
        return penalty * w @ w - (scale * labels * log_probs).sum(), gradient + 2 * penalty * w

    start = np.zeros(loadings.shape[2])
    found = optimize.minimize(objective, start, jac=True, method="L-BFGS-B", tol=1e-14)
    # The objective is strongly convex, so this is no more than the minimum.
    return found.fun - found.jac @ found.jac / (4 * penalty)


def exact_loss(loadings, centres, y):
    """Minus the log evidence, by importance sampling around the posterior mean."""
    mean, value = np.zeros(loadings.shape[2]), np.nan
    noise = special.ndtri(stats.qmc.Sobol(len(mean), scramble=False).random(2**13) + 2**-14)
    for _ in range(3):
        log_probs = special.log_softmax(centres[..., None] + loadings @ (mean + noise).T, 1)
        log_weights = log_probs[np.arange(len(y)), y].sum(0) - noise @ mean - mean @ mean / 2
        value = np.log(len(noise)) - special.logsumexp(log_weights)
        mean = mean + special.softmax(log_weights) @ noise
    return value


def design(x, classes):
    return np.kron(np.column_stack([x, np.ones(len(x))])[:, None], np.eye(classes))


@jax.jit
def play(learner, state, x, y, offset, weight):
    """Each label and its loss. A label of -1 becomes the class that the learner least expects."""

    def step(state, row):
        x, y, offset, weight = row
        y = jnp.where(y < 0, learner.predict_proba(state, x, offset=offset).argmin(), y)
        state, info = learner.update(state, x, y, offset=offset, sample_weight=weight)
        return state, (y, info.log_loss, info.outside_radius)

    return jax.lax.scan(step, state, (x, y, offset, weight))[1]


def adversary(name, classes):
    """Rows that reach the radius with their intercept, and labels."""
    rng, turns = np.random.default_rng(0), np.arange(ROWS)
    is_varied = name in ("spiteful", "separable")
    angles = rng.uniform(0, 2 * np.pi, ROWS) if is_varied else np.zeros(ROWS)
    labels = {
        "constant": 0 * turns,
        "alternating": turns % 2,
        "switching": np.log2(turns + 1).astype(int) % classes,
        "spiteful": np.full(ROWS, -1),
        "separable": (angles / (2 * np.pi) * classes).astype(int),
    }
    return (RADIUS**2 - 1) ** 0.5 * np.column_stack([np.cos(angles), np.sin(angles)]), labels[name]


def played(learner, prior, x, y, offset: Any = 0.0, weight: Any = 1.0):
    offset, weight = np.zeros((ROWS, prior.num_classes)) + offset, np.zeros(ROWS) + weight
    y, losses, is_outside = play(learner, learner.init(KEY, prior), x, y, offset, weight)
    assert not np.any(is_outside)
    return np.asarray(y), np.cumsum(weight * np.asarray(losses))


@pytest.mark.optimised
@pytest.mark.parametrize("name", ["constant", "alternating", "switching", "spiteful", "separable"])
@pytest.mark.parametrize("classes", [pytest.param(2, marks=pytest.mark.slow), 5])
@pytest.mark.parametrize("is_misled", [False, True])
def test_the_guard_keeps_its_bound_on_hostile_streams(name, classes, is_misled):
    prior = bayes.normal_prior(2, num_classes=classes)
    if is_misled:
        # This learner is sure of the last class, so that the guard has to do all the work.
        loc = np.zeros((3, classes), np.float32)
        loc[-1, -1] = 30
        prior = dataclasses.replace(prior, loc=loc.ravel(), root=prior.root / 1000)
    x, y = adversary(name, classes)
    y, totals = played(GUARDED, prior, x, y)
    bounds = [least(design(x[:n], classes), 0, y[:n], 2, RADIUS**2) for n in PREFIXES]
    assert (totals[np.subtract(PREFIXES, 1)] <= bounds).all()
    _, info = online.run(online.adf(), online.adf().init(KEY, prior), x, y)
    alone = np.asarray(info.log_loss, float).cumsum()
    assert (totals <= alone + 1.78).all()
    assert alone[-1] > bounds[-1] or not is_misled


@pytest.mark.optimised
def test_offsets_and_light_weights_add_only_the_mixtures_share():
    rng, prior = np.random.default_rng(1), bayes.normal_prior(2, num_classes=5, scale=100)
    x, y = adversary("separable", 5)
    offset, weight = 6 * np.eye(5)[y] + rng.normal(size=(ROWS, 5)), rng.random(ROWS)
    _, totals = played(GUARDED, prior, x, y, offset, weight)
    for count in PREFIXES:
        first = design(x[:count], 5), offset[:count], y[:count]
        assert totals[count - 1] <= least(*first, 2, RADIUS**2, weight[:count]) + 0.187


def test_the_guard_takes_the_step_of_the_proof():
    x, y = adversary("separable", 3)
    prior, weights = bayes.normal_prior(2, num_classes=3, covariance="diagonal"), np.zeros(9)
    for loadings, label in zip(design(x[:20], 3), y, strict=False):
        errors = np.eye(3)[label] - special.softmax(loadings @ weights)
        weights += 0.85 / RADIUS**2 * errors @ loadings
    state, _ = online.run(GUARDED, GUARDED.init(KEY, prior), x[:20], y[:20])
    assert_allclose(state.members[1].belief.loc, weights, atol=1e-6)


def test_the_constants_of_the_proof():
    p, margin = np.linspace(1e-4, 1 - 1e-4, 10**4), np.linspace(0, 9, 10**4)
    assert 0.4072 < ((1 - p) ** 2 / -np.log(p)).max() < 0.4073
    factor = 1 / (1 - 0.85 * 0.4073)
    assert factor < 1.53 and factor / 1.7 < 0.9
    assert (0.47 * np.logaddexp(0, -margin) + 0.05 * margin**2).min() > 0.195 > -np.log(0.83)


def test_an_ordinal_model_is_refused():
    prior = bayes.normal_prior(2, likelihood=likelihoods.Ordinal(3))
    with pytest.raises(ValueError, match=r"binary logit and the softmax.*Ordinal"):
        GUARDED.init(KEY, prior)
    with pytest.raises(ValueError, match=r"a loss bound.*Ordinal"):
        online.bounds(prior, np.ones((3, 2)), np.arange(3))


@pytest.mark.parametrize(("scale", "is_correlated"), [(0.5, False), (1.5, False), (0.3, True)])
def test_each_bound_is_its_formula_and_above_exact_bayes(scale, is_correlated):
    rng, prefixes = np.random.default_rng(2), [0, 1, 10, 40]
    x, offset = np.tanh(rng.normal(size=(40, 1))), rng.normal(size=(40, 3))
    y = (x * [-2, 0, 2] + offset + rng.gumbel(size=(40, 3))).argmax(1)
    loc, root = np.zeros(6), scale * np.eye(6)
    if is_correlated:
        loc, root = rng.normal(size=6), scale * rng.normal(size=(6, 6))
    prior = dataclasses.replace(bayes.normal_prior(1, num_classes=3), loc=loc, root=root)
    result = jax.device_get(online.bounds(prior, x, y, offset=offset, prefixes=prefixes))
    assert np.isinf(result.paper_kakade_ng).all()
    for i, count in enumerate(prefixes):
        rows, labels = design(x, 3)[:count], y[:count]
        loadings, centres = rows @ root, rows @ loc + offset[:count]
        margins = loadings - loadings[np.arange(count), labels, None]
        factor = np.exp((margins**2).sum(2).max(initial=0) / 2)
        curvature = np.einsum("nkp,kl,nlq->pq", loadings, (np.eye(3) - 1 / 3) / 2, loadings)
        sharp, once, twice = (least(loadings, centres, labels, c, 0.5) for c in (factor, 1, 2))
        right = {
            "banerjee": sharp,
            "kakade_ng": once + np.linalg.slogdet(np.eye(6) + curvature)[1] / 2,
            "paper_banerjee": twice if factor <= 2 else np.inf,
        }
        exact = exact_loss(loadings, centres, labels)
        for name, value in right.items():
            assert getattr(result, name)[i] == pytest.approx(value, rel=1e-5, abs=1e-5)
            assert value >= exact - 1e-3
        assert result.best[i] == pytest.approx(exact, abs=0.1)
