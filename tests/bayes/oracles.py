"""Float64 routes to a posterior that share no code with jlogit."""

import numpy as np
from scipy import special, stats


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


def years(count=3000):
    rng = np.random.default_rng(0)
    year = rng.integers(1990, 2021, count)
    return year[:, None].astype(float), rng.random(count) < special.expit(0.03 * (year - 2005))


def slope_on_a_grid(x, y, slopes, log_prior, intercept_scale):
    """The mean and sd of one column's slope, under a normal prior on the centred intercept."""
    values, index = np.unique(x[:, 0] - x.mean(), return_inverse=True)
    intercepts = np.linspace(-1, 1, 81)
    scores = slopes[:, None, None] * values + intercepts[:, None]
    fit = special.log_expit(scores) @ np.bincount(index, y)
    fit += special.log_expit(-scores) @ np.bincount(index, ~y)
    fit = special.logsumexp(fit - (intercepts / intercept_scale) ** 2 / 2, 1)
    return moments(slopes, fit + log_prior(slopes))


def far_mode():
    """A column in small units, and its slope's mean and sd under the default Student-t prior."""
    rng = np.random.default_rng(0)
    z = rng.integers(-2, 3, 400)
    x, y = 1e-4 * z[:, None], rng.random(400) < special.expit(z)
    return x, y, *slope_on_a_grid(x, y, np.arange(0, 2e4, 5), stats.t(3).logpdf, 5)
