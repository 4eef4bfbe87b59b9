"""Float64 answers by routes that share no code with jlogit."""

from typing import Any

import numpy as np
from scipy import optimize, special, stats


def objective(coef: Any, intercept: Any, x: Any, y: np.ndarray, l2: float, l1: float = 0) -> float:
    """The penalised loss; a `coef` of shape (features, classes) means softmax."""
    coef = np.asarray(coef, np.float64)
    scores = x @ coef + np.asarray(intercept, np.float64)
    if coef.ndim == 1:
        losses = np.logaddexp(0, scores) - y * scores
    else:
        losses = special.logsumexp(scores, 1) - scores[np.arange(len(y)), y]
    return float(losses.sum() + l2 / 2 * (coef**2).sum() + l1 * np.abs(coef).sum())


def exact_bayes(x: np.ndarray, y: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    """The summed loss of exact Bayes, and the posterior mean and sd, by importance sampling.

    The prior is standard normal and the intercept comes last.
    """
    signed = np.column_stack([x, np.ones(len(x))]) * (2 * y - 1)[:, None]
    size = signed.shape[1]

    def loss(weights: np.ndarray) -> Any:
        return np.logaddexp(0, -weights @ signed.T).sum(-1) + (weights**2).sum(-1) / 2

    mode = optimize.minimize(loss, np.zeros(size)).x
    p = special.expit(signed @ mode)
    covariance = np.linalg.inv(np.eye(size) + (signed.T * p * (1 - p)) @ signed)
    proposal: Any = stats.multivariate_t(mode, covariance, df=12, seed=0)  # pyright: ignore
    draws = proposal.rvs(40_000).reshape(-1, size)
    losses = np.concatenate([loss(part) for part in np.split(draws, 20)])
    log_weights = -losses - size / 2 * np.log(2 * np.pi) - proposal.logpdf(draws)
    weights = special.softmax(log_weights)
    mean = weights @ draws
    total = np.log(len(draws)) - np.logaddexp.reduce(log_weights)
    return float(total), mean, np.sqrt(weights @ (draws - mean) ** 2)
