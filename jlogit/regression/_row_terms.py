"""Each row's log-likelihood and its derivatives in the scores, on the host in float64.

Scores have shape ``(rows, outputs)``: one output for a binary model, else one per class.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import scipy  # Its subpackages are slow to load, and this way load on first use.

from jlogit import _log_probs
from jlogit._core import control
from jlogit.links import Link, logit


@partial(control.jit, static_argnames="link")
def _link_derivatives(scores: np.ndarray, y: np.ndarray, link: Link) -> jax.Array:
    labels = (y, jnp.ones_like(y), jnp.zeros_like(y))
    return jnp.array(
        [[_log_probs.bernoulli(link, order, scores, t) for order in range(3)] for t in labels]
    )


class BinaryTerms:
    """Outcomes less likely than `floor` count as impossible in the derivatives."""

    def __init__(
        self, scores: np.ndarray, y: np.ndarray, link: Link, expected: bool, floor: float
    ) -> None:
        with jax.enable_x64():
            seen, positive, negative = np.asarray(_link_derivatives(scores[:, 0], y, link))
        settled = np.exp(seen[0]) > 1 - floor
        cdf = np.exp(positive[0])
        # Zero times infinity arises only where a probability underflows, and its limit is zero.
        with np.errstate(invalid="ignore", over="ignore"):
            density, bend = cdf * positive[1], cdf * (positive[2] + positive[1] ** 2)
            curvature = -positive[1] * negative[1] if expected else -seen[2]
        self._density, self._bend, self._curvature = (
            np.where(settled | np.isnan(values), 0, values) for values in (density, bend, curvature)
        )
        self.log_likelihood = seen[0]
        self.gradient = np.where(settled, 0, seen[1])[:, None]

    def curvature(self, k: int) -> np.ndarray:
        """Minus the log-likelihood's second derivative in score `k` and each score."""
        return self._curvature[:, None]

    def slope(self, k: int) -> np.ndarray:
        """The derivative of probability `k` in each score."""
        return self._density[:, None]

    def bend(self, k: int, m: int) -> np.ndarray:
        """The derivative of `slope` in score `m`."""
        return self._bend[:, None]


class SoftmaxTerms:
    """As `BinaryTerms`. Observed and expected curvature are the same here."""

    def __init__(self, scores: np.ndarray, y: np.ndarray, floor: float) -> None:
        log_probs = scipy.special.log_softmax(scores, axis=1)
        is_label = y[:, None] == np.arange(scores.shape[1])
        probs = np.exp(log_probs)
        probs[(probs < floor) & ~is_label] = 0
        self.probs = probs / probs.sum(1, keepdims=True)
        self.log_likelihood = log_probs[is_label]
        self.gradient = is_label - self.probs

    def curvature(self, k: int) -> np.ndarray:
        values = -self.probs[:, [k]] * self.probs
        # Summing the other classes keeps 1 - p accurate when p is nearly 1.
        values[:, k] = 0
        values[:, k] = -values.sum(1)
        return values

    slope = curvature

    def bend(self, k: int, m: int) -> np.ndarray:
        p = self.probs
        both = p[:, k] * p[:, m]
        change = p[:, k] * (k == m) - both
        values = p * (both - change)[:, None]
        values[:, k] += change
        values[:, m] -= both
        return values


Terms = BinaryTerms | SoftmaxTerms


def row_terms(
    scores: np.ndarray, y: np.ndarray, link: Link, *, expected: bool = False, floor: float = 0.0
) -> Terms:
    if scores.shape[1] == 1:
        return BinaryTerms(scores, y, link, expected, floor)
    return SoftmaxTerms(scores, y, floor)


# The probabilities, and a function like `BinaryTerms.slope`.
Response = tuple[np.ndarray, Callable[[int], np.ndarray]]


@partial(control.jit, static_argnames="link")
def _cdf_and_density(scores: np.ndarray, link: Link) -> tuple[jax.Array, jax.Array]:
    return jax.jvp(link.inverse, (scores,), (jnp.ones_like(scores),))


def response(scores: np.ndarray, link: Link, floor: float) -> Response:
    """The part of `row_terms` that needs no labels, at a fraction of the cost."""
    if scores.shape[1] > 1:
        terms = SoftmaxTerms(scores, scores.argmax(1), floor)
        return terms.probs, terms.slope
    if link is logit:
        # Several times as fast, which counts with a call for each of thousands of dummies.
        cdf = scipy.special.expit(scores)
        density = cdf * (1 - cdf)
    else:
        with jax.enable_x64():
            cdf, density = map(np.asarray, _cdf_and_density(scores, link))
    density = np.where((cdf <= floor) | (cdf >= 1 - floor), 0, density)
    return cdf, lambda _: density


def null_log_likelihood(
    y: np.ndarray, weight: np.ndarray, offset: np.ndarray, link: Link, fit_intercept: bool
) -> float:
    """The best log-likelihood that the offset and an intercept, if there is one, can reach."""
    outputs = offset.shape[1]
    if fit_intercept and not offset.any():
        totals = [weight @ y, weight @ (1 - y)] if outputs == 1 else np.bincount(y, weight)
        return float(scipy.special.xlogy(totals, totals / weight.sum()).sum())

    def evaluate(intercept: np.ndarray) -> tuple[float, Terms]:
        terms = row_terms(offset + intercept, y, link, expected=True)
        return float(weight @ terms.log_likelihood), terms

    if not fit_intercept:
        return evaluate(np.zeros(outputs))[0]
    intercept = -np.average(offset, axis=0, weights=weight)
    value, terms = evaluate(intercept)
    for _ in range(100):
        gradient = weight @ terms.gradient
        information = np.array([weight @ terms.curvature(k) for k in range(outputs)])
        step = np.linalg.lstsq(information, gradient, rcond=1e-12)[0]
        if not gradient @ step > 1e-13 * abs(value):
            break
        while (trial := evaluate(intercept + step))[0] < value:
            step /= 2
        intercept, (value, terms) = intercept + step, trial
    return value
