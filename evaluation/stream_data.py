"""Streams for the online learners, and the loss of exact Bayes on them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special, stats

from evaluation import data
from jlogit import bayes, online

Stream = tuple[np.ndarray, np.ndarray]


def elec2() -> Stream:
    """In time order; label 1 is a rise in price."""
    rows = [line.split(",") for line in data.lines("elec2.csv.gz")[1:]]
    return np.array([row[:-1] for row in rows], float), np.array([row[-1] == "UP" for row in rows])


def a9a() -> Stream:
    x, y = data.libsvm("a9a.gz", 123)
    return x.toarray(), y


def separable(rows: int = 5000, features: int = 10) -> Stream:
    """Rows of length 1, labelled by their side of a plane."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, features))
    return x / np.linalg.norm(x, axis=1, keepdims=True), x @ rng.normal(size=features) > 0


STREAMS: dict[str, Callable[[], Stream]] = {
    "phishing": data.phishing,
    "a9a": a9a,
    "Elec2": elec2,
    "separable": separable,
}


def _spiteful(learner: online.Learner, count: int) -> np.ndarray:
    """Each label is the one that `learner` finds less likely."""

    def step(state: Any, _: None) -> tuple[Any, Any]:
        label = learner.predict_proba(state, jnp.ones(1)) < 0.5
        return learner.update(state, jnp.ones(1), label)[0], label

    start = learner.init(jax.random.key(0), bayes.normal_prior(1, fit_intercept=False))
    return np.asarray(jax.lax.scan(step, start, length=count)[1])


# Labels for a stream whose every row is x = 1.
ADVERSARIES: dict[str, Callable[[online.Learner, int], np.ndarray]] = {
    "constant": lambda _, count: np.ones(count, bool),
    "alternating": lambda _, count: np.arange(count) % 2 == 0,
    "adaptive": _spiteful,
}


def theorem_5(y: np.ndarray) -> np.ndarray:
    """The least ``2 L_w + w²/2`` at every prefix of such a stream, by bisection in float64."""
    positives, count = np.cumsum(y), np.arange(1, len(y) + 1)
    w = np.zeros(len(y))
    for step in 16 * 0.5 ** np.arange(40):
        w -= step * np.sign(2 * (count * special.expit(w) - positives) + w)
    return 2 * (count * np.logaddexp(0, w) - positives * w) + w**2 / 2


def exact_loss(x: np.ndarray, y: np.ndarray, num_draws: int = 8000) -> tuple[float, float]:
    """Minus the log evidence and its standard error, in float64 by importance sampling.

    The weights and the intercept are standard normal. The proposal starts at the Laplace
    approximation and moves to the posterior mean found by a first round of draws.
    """
    signed = np.column_stack([x, np.ones(len(x))]) * (2.0 * y - 1)[:, None]
    size = signed.shape[1]

    def loss(weights: np.ndarray) -> Any:
        return -special.log_expit(weights @ signed.T).sum(-1) + (weights**2).sum(-1) / 2

    centre, precision = np.zeros(size), np.eye(size)
    for _ in range(100):
        wrong = special.expit(-signed @ centre)
        precision = np.eye(size) + (signed.T * wrong * (1 - wrong)) @ signed
        step = np.linalg.solve(precision, wrong @ signed - centre)
        if np.abs(step).max() < 1e-6:
            break
        while loss(centre + step) > loss(centre):
            step /= 2
        centre = centre + step

    log_weights = np.zeros(0)
    for seed, count in enumerate([num_draws // 4, num_draws]):
        shape: Any = np.linalg.inv(precision)
        proposal: Any = stats.multivariate_t(centre, shape, 8 * size, seed=seed)
        draws = proposal.rvs(count).reshape(-1, size)
        losses = np.concatenate([loss(part) for part in np.array_split(draws, count // 100)])
        log_weights = -losses - size / 2 * np.log(2 * np.pi) - proposal.logpdf(draws)
        centre = special.softmax(log_weights) @ draws
    error = np.sqrt((special.softmax(log_weights) ** 2).sum() - 1 / num_draws)
    return float(np.log(num_draws) - np.logaddexp.reduce(log_weights)), float(error)
