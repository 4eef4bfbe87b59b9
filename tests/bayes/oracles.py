"""Float64 routes to a posterior that share no code with jlogit."""

import numpy as np
from scipy import special


def three_classes(count=60):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(count, 2))
    x[:, 1] += x[:, 0] + 1
    scores = x @ [[1, 0, -1], [0, 0.5, 0]] + rng.gumbel(size=(count, 3))
    return x, scores.argmax(1)


def scores_of(weights, x):
    """``(draws, rows, classes)`` for flat weights; a binary model gets a first class of zeros."""
    ones = np.column_stack([x, np.ones(len(x))])
    scores = ones @ weights.reshape(len(weights), ones.shape[1], -1)
    return np.pad(scores, [(0, 0), (0, 0), (int(scores.shape[2] == 1), 0)])


def log_likelihood(scores, y, weight=1):
    labels = np.asarray(y, int)
    return (weight * special.log_softmax(scores, 2)[:, np.arange(len(labels)), labels]).sum(1)


def normal_draws(belief, count=20_000):
    """Draws from `belief` with exactly its moments, and the standard normals behind them."""
    noise = np.random.default_rng(0).normal(size=(count // 2, len(belief.loc)))
    noise = np.concatenate([noise, -noise])
    noise = noise @ np.linalg.inv(np.linalg.cholesky(noise.T @ noise / count)).T
    root = np.asarray(np.diag(belief.root) if belief.is_diagonal else belief.root, np.float64)
    return np.asarray(belief.loc) + noise @ root.T, noise, root


def moments(values, log_weights):
    weights = special.softmax(log_weights)
    mean = np.tensordot(weights, values, 1)
    return mean, np.sqrt(np.tensordot(weights, (values - mean) ** 2, 1))
