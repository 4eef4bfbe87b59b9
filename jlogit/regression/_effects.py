"""Average marginal effects and their Jacobians, on the host in float64.

The effect of a 0/1 column is the change in probability when it goes from 0 to 1. That of any other
column is the derivative. The Jacobians are in the parameters of a `_covariance.Design`.
"""

from collections.abc import Callable

import numpy as np
import scipy  # Its subpackages are slow to load, and this way load on first use.

from jlogit.regression._covariance import Design, Matrix, dense
from jlogit.regression._row_terms import Response, Terms


def find_dummies(x: Matrix) -> np.ndarray:
    """Which columns hold both 0 and 1, and nothing else."""
    ones, non_zeros = (np.asarray(flags.sum(0)).ravel() for flags in (x == 1, x != 0))
    return (ones == non_zeros) & (ones > 0) & (ones < x.shape[0])


def derivatives(
    design: Design, share: np.ndarray, terms: Terms, coef: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The mean derivative of each probability in each feature, and its Jacobian.

    The Jacobian has shape ``(outputs, features, outputs, features + 1)``.
    """
    features, outputs = coef.shape
    each = np.arange(features)
    slopes = np.array([share @ terms.slope(k) for k in range(outputs)])
    jacobian = np.empty((outputs, features, outputs, features + 1))
    for k in range(outputs):
        for m in range(k + 1):
            block = coef @ (design.z.T @ (share[:, None] * terms.bend(k, m))).T
            block[each, each + 1] += slopes[k, m] / design.scale
            jacobian[k, :, m] = jacobian[m, :, k] = block
    return slopes @ coef.T, jacobian


def changes(
    design: Design,
    share: np.ndarray,
    respond: Callable[[np.ndarray], Response],
    coef: np.ndarray,
    scores: np.ndarray,
    x: Matrix,
    dummies: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """As `derivatives`, for the mean change as each column in `dummies` goes from 0 to 1."""
    features, outputs = coef.shape
    effects = np.empty((outputs, len(dummies)))
    jacobian = np.empty((outputs, len(dummies), outputs, features + 1))
    columns = x.tocsc() if scipy.sparse.issparse(x) else x
    # A row is already at one of the two values, so only the other needs evaluating.
    probs, slope = respond(scores)
    # These sums are short, and waking BLAS's threads for each would cost more than they do.
    for i, j in enumerate(dummies):
        flip = 1 - 2 * dense(columns[:, j : j + 1])
        signed = flip * share[:, None]
        other_probs, other_slope = respond(scores + flip * coef[j][None, :])
        effects[:, i] = np.einsum("n,nk->k", signed[:, 0], other_probs - probs)
        for k in range(outputs):
            other = other_slope(k)
            jacobian[k, i] = (design.z.T @ (signed * (other - slope(k)))).T
            jacobian[k, i, :, j + 1] += np.einsum("n,nk->k", share, other) / design.scale[j]
    return effects, jacobian
