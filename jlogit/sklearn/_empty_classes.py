"""Fits in which a class has no weight, as in a bootstrap sample or a fold of sorted rows.

With a free intercept the optimum is then a limit: that class has probability zero, and the others
have the fit without it. So the class is left out of the fit and put back afterwards, with a finite
intercept, since scorers and calibrators refuse an infinite score.
"""

from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from jlogit.likelihoods import Categorical, Likelihood
from jlogit.regression import Logistic
from jlogit.sklearn._base import precision

# The most probability an empty class gets. It is below the clip in scikit-learn's `log_loss`, so
# a held-out row of that class costs the same under every penalty.
_NEGLIGIBLE = float(np.finfo(np.float64).epsneg)

_Mask = Bool[np.ndarray, " classes"]


def has_weight(
    y: Int[np.ndarray, " rows"], weight: Float[np.ndarray, " rows"], num_classes: int
) -> _Mask:
    """Which classes have a row of positive weight. Raises if none has."""
    if not weight.any():
        raise ValueError("every row has weight zero; check class_weight and sample_weight.")
    return np.bincount(y, weight, num_classes) > 0


def renumbered(y: Int[np.ndarray, " rows"], kept: _Mask) -> Int[np.ndarray, " rows"]:
    """Indices among the kept classes. A row of another class has no weight, so any will do."""
    return np.maximum(kept.cumsum() - 1, 0).astype(y.dtype)[y]


def of_kept(kept: _Mask, likelihood: Likelihood) -> Likelihood:
    """Two classes left of more stay a softmax, whose penalty is not the binary model's."""
    return likelihood if kept.all() else Categorical(int(kept.sum()))


def narrowed(model: Logistic, kept: _Mask) -> Logistic:
    """The model of the kept classes alone."""
    if kept.all():
        return model
    return Logistic(model.coef[:, kept], model.intercept[kept])


def widened(model: Logistic, kept: _Mask, lowest: float = 0.0) -> Logistic:
    """The softmax model of all classes, from that of the kept ones.

    Args:
        lowest: A bound below the top score of every row. Under L2 the scores sum to zero, so zero
            is one.
    """
    coef: Any = np.zeros((len(model.coef), len(kept)), model.coef.dtype)
    intercept: Any = np.full(len(kept), lowest + np.log(_NEGLIGIBLE), model.coef.dtype)
    coef[:, kept], intercept[kept] = model.coef, model.intercept
    return Logistic(coef, intercept)


def certain(kept: _Mask, num_features: int, likelihood: Likelihood, dtype: Any) -> Logistic:
    """The model that always predicts the one kept class."""
    if likelihood.coef_shape:
        score = np.where(kept, 0, np.log(_NEGLIGIBLE))
    else:
        with precision(np.float64):
            score = likelihood.link(np.float64(1 - _NEGLIGIBLE if kept[1] else _NEGLIGIBLE))
    coef = np.zeros((num_features, *likelihood.coef_shape), dtype)
    return Logistic(coef, np.array(score, dtype), likelihood=likelihood)
