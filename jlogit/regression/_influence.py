"""Leverage, Cook's distance and residuals.

Row i has the information W in its scores, whose estimates have the covariance S. Its leverage is
the trace of W S. Leaving the row out, and taking one Newton step, moves the estimate by ``u' S u``
squared standard errors, where ``u = (I - W S)^-1 g`` for the row's gradient g (Pregibon, 1981).
"""

from typing import Any

import numpy as np
from jaxtyping import Float

from jlogit._core.arrays import ArrayLike
from jlogit._core.backend import HostArray, on_host
from jlogit._core.records import record
from jlogit._matrix import MatrixLike
from jlogit.regression._conditional import ConditionalFit
from jlogit.regression._fitted import Fitted
from jlogit.regression._result import Fit
from jlogit.regression._table import as_frame

_BLOCK_ENTRIES = 1 << 20
# A row whose leverage is within this of 1 fixes a parameter alone.
_ALONE = 1e-9


@record
class Influence:
    """Diagnostics of each row. A row of weight 0 has zeros.

    Attributes:
        leverage: The row's share of the parameters. The sum is the summary's degrees of freedom.
        cooks_distance: How far the estimate moves without the row, in squared standard errors per
            parameter, after one Newton step. NaN for a row that determines a parameter alone.
        deviance_residual: The root of the row's part of the deviance. It is positive if a higher
            score would suit the row, and always so for softmax.
        pearson_residual: Likewise for Pearson's chi-squared. Both are NaN for your own likelihood.
    """

    leverage: Float[np.ndarray, " rows"]
    cooks_distance: Float[np.ndarray, " rows"]
    deviance_residual: Float[np.ndarray, " rows"]
    pearson_residual: Float[np.ndarray, " rows"]

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def to_frame(self) -> Any:
        """`to_dict` as a frame of pandas."""
        return as_frame(self.to_dict())


@on_host()
def influence(
    fit: Fit,
    x: MatrixLike,
    y: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
) -> Influence:
    """Leverage, Cook's distance and residuals, as R's `hatvalues`, `cooks.distance` and `resid`.

    They use Fisher's information, with any L2 penalty. A weighted row, or one of several trials,
    counts whole. The arguments are those of `summary`.

    Examples:
        >>> import jlogit
        >>> x, y = [[0], [0], [1], [1], [1], [1]], [1, 0, 1, 1, 1, 0]
        >>> influence(jlogit.fit(x, y), x, y).leverage.round(3)
        array([0.5 , 0.5 , 0.25, 0.25, 0.25, 0.25])
    """
    if isinstance(fit, ConditionalFit):
        raise ValueError(
            "the rows of a conditional fit are not independent, so they have no influence of their "
            "own. For residuals, subtract predict_conditional from y."
        )
    has_outcomes = isinstance(fit, Fit) and fit.model.likelihood.num_outcomes is not None
    fitted = Fitted("influence", fit, x, y, sample_weight, offset, None, expected=has_outcomes)
    fitted.require_optimum()
    if fit.firth:
        fitted.check_was_fitted()
    columns = np.zeros((4, fitted.num_rows))
    columns[:, fitted.sample.kept] = *_leverage_and_distance(fitted), *_residuals(fitted)
    return Influence(*columns)


def _leverage_and_distance(fitted: Fitted) -> tuple[np.ndarray, np.ndarray]:
    info, terms, weight = fitted.information, fitted.terms, fitted.weight[:, None]
    z, root, width = info.design.z, np.split(info.root, terms.width), terms.width
    curvature = np.stack([weight * terms.curvature(m) for m in range(width)], 1)
    size = max(_BLOCK_ENTRIES // max(width * info.root.shape[1], 1), 1)
    covariance = np.empty_like(curvature)
    for part in (slice(first, first + size) for first in range(0, len(weight), size)):
        loadings = np.stack([z[part] @ own for own in root], 1)
        covariance[part] = loadings @ loadings.mT
    hat = curvature @ covariance
    rest = np.eye(width) - hat
    is_alone = abs(np.linalg.det(rest)) < _ALONE
    rest[is_alone] = np.eye(width)
    gradient = np.linalg.solve(rest, (weight * terms.gradient)[..., None])
    distance = (gradient.mT @ covariance @ gradient)[:, 0, 0] / info.degrees_of_freedom
    return np.einsum("nkk->n", hat), np.where(is_alone, np.nan, distance)


def _residuals(fitted: Fitted) -> np.ndarray:
    likelihood, y, weight = fitted.likelihood, fitted.sample.y, fitted.sample.weight
    if likelihood.num_outcomes is None:
        return np.full((2, len(y)), np.nan)
    scores: HostArray = fitted.scores.T.reshape(*likelihood.score_shape, -1)
    deviance = np.maximum(2 * (likelihood.saturated(y) - fitted.terms.log_likelihood), 0)
    probs, shares = np.exp(likelihood.log_probs(scores)), likelihood.shares(y)
    pearson = np.where(shares == probs, 0, (shares - probs) ** 2 / probs).sum(0)
    slope = likelihood.lower(likelihood.gradient(scores, y))
    sign = 1 if likelihood.coef_shape else np.sign(slope)
    return sign * np.sqrt(weight * np.stack([deviance, pearson]))
