"""Average marginal effects and their Jacobians, on the host in float64.

The effect of a 0/1 column is the change in probability when it goes from 0 to 1. That of any other
column is the derivative. The Jacobians are in the parameters of a `_covariance.Columns`.
"""

import math
from collections.abc import Sequence

import numpy as np
import scipy  # Its subpackages are slow to load, and this way load on first use.

from jlogit._core.backend import xp
from jlogit.regression._covariance import Columns, Information, Matrix, dense
from jlogit.regression._row_terms import Terms
from jlogit.regression._sample import Sample


def find_dummies(x: Matrix) -> np.ndarray:
    """Which columns hold both 0 and 1, and nothing else."""
    ones, non_zeros = (np.asarray(flags.sum(0)).ravel() for flags in (x == 1, x != 0))
    return (ones == non_zeros) & (ones > 0) & (ones < x.shape[0])


def derivatives(
    design: Columns, share: np.ndarray, terms: Terms, coef: np.ndarray, outcomes: Sequence[int]
) -> tuple[np.ndarray, np.ndarray]:
    """The mean derivative of each outcome's probability in each feature, and its Jacobian.

    The Jacobian has shape ``(outcomes, features, scores, features + 1)``.
    """
    features, width = coef.shape
    each, effects = np.arange(features), np.empty((len(outcomes), features))
    jacobian = np.empty((len(outcomes), features, width, features + 1))
    for i, k in enumerate(outcomes):
        gradient, hessian_row = terms.probability(k)
        slopes = share @ gradient
        effects[i] = coef @ slopes
        for m in range(width):
            jacobian[i, :, m] = coef @ (design.z.T @ (share[:, None] * hessian_row(m))).T
            jacobian[i, each, m, each + 1] += slopes[m] / design.scale
    return effects, jacobian


def changes(
    design: Columns,
    share: np.ndarray,
    terms: Terms,
    coef: np.ndarray,
    outcomes: Sequence[int],
    scores: np.ndarray,
    x: Matrix,
    dummies: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """As `derivatives`, for the mean change as each column in `dummies` goes from 0 to 1."""
    features, width = coef.shape
    effects = np.empty((len(outcomes), len(dummies)))
    jacobian = np.empty((len(outcomes), len(dummies), width, features + 1))
    columns = x.tocsc() if scipy.sparse.issparse(x) else x
    # A row is already at one of the two values, so only the other needs evaluating.
    probs, gradient = terms.response(scores)
    # These sums are short, and waking BLAS's threads for each would cost more than they do.
    for i, j in enumerate(dummies):
        flip = 1 - 2 * dense(columns[:, j : j + 1])
        signed = flip * share[:, None]
        other_probs, other_gradient = terms.response(scores + flip * coef[j][None, :])
        for place, k in enumerate(outcomes):
            effects[place, i] = np.einsum("n,n", signed[:, 0], other_probs[:, k] - probs[:, k])
            other = other_gradient(k)
            jacobian[place, i] = (design.z.T @ (signed * (other - gradient(k)))).T
            jacobian[place, i, :, j + 1] += np.einsum("n,nk->k", share, other) / design.scale[j]
    return effects, jacobian


def average(
    info: Information, terms: Terms, coef: np.ndarray, scores: np.ndarray, sample: Sample
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The effects ``(outcomes, features)``, their flat Jacobian, and which features are dummies."""
    likelihood, share = terms.likelihood, sample.weight / sample.weight.sum()
    outcomes = np.ravel(likelihood.reported(xp.arange(likelihood.num_outcomes or 0))).tolist()
    given, is_dummy = (info.design, share, terms, coef, outcomes), find_dummies(sample.x)
    effects, jacobian = derivatives(*given)
    # At a coefficient of zero, the change and its Jacobian equal the derivative's.
    if len(dummies := np.flatnonzero(is_dummy & coef.any(1))):
        effects[:, dummies], jacobian[:, dummies] = changes(*given, scores, sample.x, dummies)
    return effects, jacobian.reshape(effects.size, math.prod(jacobian.shape[2:])), is_dummy
