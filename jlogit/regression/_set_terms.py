"""The terms and the information of a conditional fit, whose unit is a set and not a row."""

from typing import Any

import numpy as np

from jlogit.likelihoods import Bernoulli
from jlogit.regression._covariance import LEAST_ROUNDING, Information
from jlogit.regression._row_terms import Terms
from jlogit.regression._sets import Covariance, SetLoss, Sets


class SetTerms(Terms):
    """`curvature` is only the diagonal of the Hessian in the scores, and `covariance` the whole."""

    def __init__(
        self, sets: Sets, scores: Any, y: np.ndarray, weight: np.ndarray, floor: float
    ) -> None:
        self.sets, self.likelihood, self.floor, self.width = sets, Bernoulli(), floor, 1
        loss = SetLoss.of(sets, y, weight)
        self.log_likelihood = np.asarray(loss.likelihood.log_prob(scores[:, 0], loss.y))
        self.magnitude = abs(self.log_likelihood)
        self.covariance = Covariance.at(sets, scores[:, 0], y, weight, floor)
        self.gradient = self.covariance.gradient[:, None]

    def curvature(self, m: int) -> np.ndarray:
        return self.covariance.variance[:, None]


class SetInformation(Information):
    _terms: Any

    def _gram(self) -> np.ndarray:
        z = self.design.z
        gram = self._terms.covariance.gram(z)
        # Under separation a column can be constant, but for rounding, on the rows still in doubt.
        varies = gram.diagonal() > LEAST_ROUNDING**2 * (self.importance @ z**2)
        return gram * np.outer(varies, varies)

    def _gram_times(self, vectors: np.ndarray) -> np.ndarray:
        z, times = self.design.z, self._terms.covariance.times
        return np.column_stack([times(z @ vector) @ z for vector in vectors.T])

    def row_meat(self, are_single: bool) -> np.ndarray:
        gradients = self._weight[:, None] ** (1 if are_single else 0.5) * self._terms.gradient
        whitened = self._terms.sets.reduce(np.add, gradients * self.design.z) @ self.root
        return whitened.T @ whitened
