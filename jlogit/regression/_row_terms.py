"""Each row's log-likelihood and its derivatives in the scores, as a summary needs them.

This runs on the host in float64. Arrays here have the shape ``(rows, scores)``.
"""

import functools
from collections.abc import Callable

import numpy as np

from jlogit._core.backend import HostArray, xp
from jlogit.likelihoods import Likelihood


class Terms:
    """The terms at `scores`. Outcomes less likely than `floor` count as impossible in derivatives.

    Args:
        expected: Whether `curvature` is averaged over the labels, as Fisher's information is.
    """

    def __init__(
        self,
        likelihood: Likelihood,
        scores: HostArray,
        y: HostArray,
        *,
        expected: bool = False,
        floor: float = 0.0,
    ) -> None:
        self.likelihood, self.floor, self.width = likelihood, floor, scores.shape[1]
        self._is_expected = expected and not likelihood.is_canonical
        self._scores, self._y = self._own(scores), y
        self.log_likelihood = np.asarray(likelihood.log_prob(self._scores, y))
        magnitude = likelihood.magnitude(self._scores, y)
        self.magnitude = abs(self.log_likelihood) if magnitude is None else magnitude
        self._scores, self._is_open = self._limit(self._scores, y)
        self.gradient = self._columns(likelihood.gradient(self._scores, y))
        self._curvature = likelihood.curvature(self._scores, y, xp.ones(len(y)))

    def _own(self, scores: HostArray) -> HostArray:
        """Scores in the likelihood's layout."""
        return np.ascontiguousarray(scores.T).reshape(*self.likelihood.score_shape, -1)

    def _limit(self, scores: HostArray, y: HostArray) -> tuple[HostArray, HostArray | bool]:
        """The scores that a diverging fit tends to, and the rows that still have derivatives."""
        likelihood = self.likelihood
        if not self.floor:
            return scores, True
        if likelihood.num_outcomes is None:
            is_flat = abs(likelihood.curvature(scores, y, xp.ones(len(y)))) < self.floor
            return scores, ~(is_flat & (abs(likelihood.gradient(scores, y)) < self.floor))
        log_probs = likelihood.log_probs(scores)
        if likelihood.ignores_shift:
            is_unlikely = (log_probs < np.log(self.floor)) & ~likelihood.shares(y)
            return np.where(is_unlikely, -np.inf, scores), True
        return scores, xp.exp(likelihood.pick(log_probs, y)) <= 1 - self.floor

    def _columns(self, values: HostArray, is_open: HostArray | bool | None = None) -> HostArray:
        # Zero times infinity arises only where a probability underflows, and its limit is zero.
        is_kept = (self._is_open if is_open is None else is_open) & ~np.isnan(values)
        return np.where(is_kept, values, 0).reshape(self.width, -1).T

    def _unit(self, m: int) -> HostArray:
        return self._own(np.eye(1, self.width, m))

    @functools.cached_property
    def _outcomes(self) -> list[tuple[HostArray, HostArray]]:
        """Each outcome's probability, and the gradient of its logarithm."""
        probs = xp.exp(self.likelihood.log_probs(self._scores))
        labels = (xp.full_like(self._y, k) for k in range(len(probs)))
        gradients = (self._columns(self.likelihood.gradient(self._scores, y)) for y in labels)
        return list(zip(probs[..., None], gradients, strict=True))

    def curvature(self, m: int) -> HostArray:
        """Minus the log-likelihood's second derivative in score `m` and each score."""
        if not self._is_expected:
            return self._columns(self.likelihood.hessian_product(self._curvature, self._unit(m)))
        terms = (np.where(p > 0, p * g[:, [m]] * g, 0) for p, g in self._outcomes)
        return functools.reduce(np.add, terms)

    def probability(self, k: int) -> tuple[HostArray, Callable[[int], HostArray]]:
        """The gradient of outcome `k`'s probability, and a function for each row of its Hessian."""
        likelihood, y = self.likelihood, xp.full_like(self._y, k)
        prob = xp.exp(likelihood.log_prob(self._scores, y))
        gradient = likelihood.gradient(self._scores, y)
        curvature = likelihood.curvature(self._scores, y, prob)
        slope = np.where(prob > 0, prob * gradient, 0)

        def hessian_row(m: int) -> HostArray:
            own = gradient.reshape(self.width, -1)[m] * slope
            return self._columns(own - likelihood.hessian_product(curvature, self._unit(m)))

        return self._columns(slope), hessian_row

    def response(self, scores: HostArray) -> tuple[HostArray, Callable[[int], HostArray]]:
        """The outcomes' probabilities at other `scores`, and a function for each one's gradient."""
        own, is_open = self._own(scores), True
        if self.floor:
            own, is_open = self._limit(
                own, self.likelihood.most_probable(own).astype(self._y.dtype)
            )
        probs, gradient = self.likelihood.response(own)
        if not self.floor and self.likelihood.is_canonical:
            return probs.T, lambda k: gradient(k).reshape(self.width, -1).T
        return probs.T, lambda k: self._columns(gradient(k), is_open)
