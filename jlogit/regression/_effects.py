"""Average marginal effects and their Jacobians, on the host in float64.

The effect of a 0/1 column is the change in probability when it goes from 0 to 1, with the other
levels of its factor at 0. That of any other column is the derivative. The Jacobians are in the
parameters of a `_covariance.Columns`.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from jlogit._core.backend import xp
from jlogit._matrix import is_sparse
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


def factors(x: Matrix, is_dummy: np.ndarray) -> Iterator[list[int]]:
    """The dummies, in runs of adjacent columns of which no row has two: the levels of a factor."""
    levels, is_taken = [], np.zeros(x.shape[0], bool)
    for j in np.flatnonzero(is_dummy).tolist():
        is_level = dense(x[:, j : j + 1])[:, 0] > 0
        if levels and (j != levels[-1] + 1 or (is_taken & is_level).any()):
            yield levels
            levels, is_taken = [], np.zeros_like(is_taken)
        levels.append(j)
        is_taken |= is_level
    if levels:
        yield levels


def changes(
    design: Columns,
    share: np.ndarray,
    terms: Terms,
    coef: np.ndarray,
    outcomes: Sequence[int],
    base: np.ndarray,
    levels: list[int],
    wanted: list[int],
) -> tuple[np.ndarray, np.ndarray]:
    """As `derivatives`, for the mean change from a factor's base level to each `wanted` level.

    `base` holds the scores with the columns of all its `levels` at 0.
    """
    features, width = coef.shape
    effects = np.empty((len(outcomes), len(wanted)))
    jacobian = np.empty((len(outcomes), len(wanted), width, features + 1))
    places, (probs, gradient) = np.add(levels, 1), terms.response(base)
    # These sums are short, and waking BLAS's threads for each would cost more than they do.
    for i, j in enumerate(wanted):
        level_probs, level_gradient = terms.response(base + coef[j][None, :])
        for place, k in enumerate(outcomes):
            effects[place, i] = np.einsum("n,n", share, level_probs[:, k] - probs[:, k])
            at_level = share[:, None] * level_gradient(k)
            change = at_level - share[:, None] * gradient(k)
            block = (design.z.T @ change).T
            # The factor's own columns are set, and not as the rows have them.
            block[:, places] = -block[:, :1] * (design.centre / design.scale)[levels]
            block[:, j + 1] += at_level.sum(0) / design.scale[j]
            jacobian[place, i] = block
    return effects, jacobian


def average(
    info: Information, terms: Terms, coef: np.ndarray, scores: np.ndarray, sample: Sample
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The effects ``(outcomes, features)``, their flat Jacobian, and which features are dummies."""
    likelihood, share = terms.likelihood, sample.weight / sample.weight.sum()
    outcomes = np.ravel(likelihood.reported(xp.arange(likelihood.num_outcomes or 0))).tolist()
    given, is_dummy = (info.design, share, terms, coef, outcomes), find_dummies(sample.x)
    effects, jacobian = derivatives(*given)
    x = sample.x.tocsc() if is_sparse(sample.x) else sample.x
    for levels in factors(x, is_dummy):
        # Without a coefficient there is no change, whatever the scores.
        if moving := [j for j in levels if coef[j].any()]:
            base = scores - x[:, levels] @ coef[levels]
            effects[:, moving], jacobian[:, moving] = changes(*given, base, levels, moving)
    return effects, jacobian.reshape(effects.size, math.prod(jacobian.shape[2:])), is_dummy
