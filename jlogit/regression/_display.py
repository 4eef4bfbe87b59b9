"""From a model's parameters to those that its summary shows.

Both are tables with a row per score and a column for the constant and for each feature. A softmax
model is shown against a reference class, and an ordinal one with its thresholds.
"""

import dataclasses
import math

import jax
import numpy as np

from jlogit.regression._model import Logistic
from jlogit.regression._result import Fit


class Display:
    def __init__(self, fit: Fit, reference_class: int) -> None:
        self._model = model = jax.tree.map(lambda leaf: np.asarray(leaf, float), fit.model)
        likelihood, width = model.likelihood, math.prod(model.likelihood.score_shape)
        constants = likelihood.constants(model.intercept, model.thresholds).reshape(width, 1)
        coef = likelihood.lift(model.coef.T).reshape(width, len(model.coef))
        self.params = np.hstack([constants, coef])
        self._of_constants = self._of_coef = np.eye(width)
        if likelihood.ignores_shift:
            self._of_coef[:, reference_class] -= 1
        if likelihood.has_thresholds:
            self._of_constants = np.transpose(likelihood.from_constants(np.eye(width))[1])
            self._of_coef[: likelihood.num_shared] = 0
        is_fitted = np.broadcast_to([fit.fit_intercept, *[True] * coef.shape[1]], self.params.shape)
        self.is_shown = self.depends_on(is_fitted)

    @property
    def values(self) -> np.ndarray:
        return np.hstack(
            [self._of_constants @ self.params[:, :1], self._of_coef @ self.params[:, 1:]]
        )

    def depends_on(self, flags: np.ndarray) -> np.ndarray:
        """Which of the shown parameters depend on a flagged one."""
        parts = abs(self._of_constants) @ flags[:, :1], abs(self._of_coef) @ flags[:, 1:]
        return np.hstack(parts) > 0

    def jacobian(self, to_raw: np.ndarray) -> np.ndarray:
        """That of the flattened `values`, in parameters that `to_raw` maps to each score's."""
        jacobian = np.kron(self._of_coef, to_raw)
        jacobian[:: len(to_raw)] = np.kron(self._of_constants, to_raw[:1])
        return jacobian

    def as_model(self, values: np.ndarray, *, fixed: float) -> Logistic:
        """A table like `values` as a model. Beside thresholds the intercept is `fixed`."""
        model = self._model
        coef = values[model.likelihood.num_shared :, 1:].T.reshape(model.coef.shape)
        if model.thresholds is None:
            intercept = values[:, 0].reshape(model.intercept.shape)
            return dataclasses.replace(model, coef=coef, intercept=intercept)
        intercept = np.array(fixed, float)
        return dataclasses.replace(model, coef=coef, intercept=intercept, thresholds=values[:, 0])
