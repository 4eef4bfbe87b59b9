"""Average marginal effects and their Jacobians, on the host in float64.

The effect of a 0/1 column is the change in probability when it goes from 0 to 1, with the other
levels of its factor at 0. That of any other column is the derivative. The Jacobians are in the
parameters of a `_covariance.Columns`.

A variable of a formula may move several columns. `mean_probabilities` and `mean_slopes` serve it:
they take the moved columns or their derivatives, and give Jacobians in a summary's parameters.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from jlogit._core.backend import HostArray, on_host, xp
from jlogit._matrix import is_sparse
from jlogit.likelihoods import Likelihood
from jlogit.regression._covariance import Columns, Information, Matrix, dense
from jlogit.regression._row_terms import Terms
from jlogit.regression._sample import Sample
from jlogit.regression._table import Summary

# A variance below this share of the terms that cancel in it has lost its second digit.
_ROUNDING = 100 * float(np.finfo(float).eps)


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
    given = info.design, share, terms, coef, _outcomes(likelihood)
    is_dummy = find_dummies(sample.x)
    effects, jacobian = derivatives(*given)
    x = sample.x.tocsc() if is_sparse(sample.x) else sample.x
    for levels in factors(x, is_dummy):
        # Without a coefficient there is no change, whatever the scores.
        if moving := [j for j in levels if coef[j].any()]:
            base = scores - x[:, levels] @ coef[levels]
            effects[:, moving], jacobian[:, moving] = changes(*given, base, levels, moving)
    return effects, jacobian.reshape(effects.size, math.prod(jacobian.shape[2:])), is_dummy


def _outcomes(likelihood: Likelihood) -> list[int]:
    return np.ravel(likelihood.reported(xp.arange(likelihood.num_outcomes or 0))).tolist()


def estimated_scores(summary: Summary, x: HostArray, offset: HostArray) -> HostArray:
    model, likelihood = summary.estimate, summary.estimate.likelihood
    constants = likelihood.constants(model.intercept, model.thresholds)
    return likelihood.scores(x @ model.coef + likelihood.lower(constants) + offset, constants)


@on_host()
def mean_probabilities(
    summary: Summary, x: np.ndarray, offset: np.ndarray | float, share: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each reported outcome's mean probability, with weights `share`, and its Jacobian."""
    likelihood = summary.estimate.likelihood
    probs, gradient = likelihood.response(estimated_scores(summary, x, offset))
    outcomes = _outcomes(likelihood)
    by_score = np.stack([share * gradient(k).reshape(-1, len(x)) for k in outcomes])
    jacobian = in_parameters(summary, by_score.sum(-1), by_score @ x)
    return np.asarray(probs)[outcomes] @ share, jacobian


@on_host()
def mean_slopes(
    summary: Summary,
    x: np.ndarray,
    offset: np.ndarray | float,
    share: np.ndarray,
    x_slope: np.ndarray,
    offset_slope: np.ndarray | float,
) -> tuple[np.ndarray, np.ndarray]:
    """The derivative of `mean_probabilities`, where `x` and `offset` move at these rates."""
    model, likelihood = summary.estimate, summary.estimate.likelihood
    labels = likelihood.encode(np.zeros(len(x), int), np.dtype(np.float64))
    terms = Terms(likelihood, estimated_scores(summary, x, offset).reshape(-1, len(x)).T, labels)
    rates: HostArray = x_slope @ model.coef + offset_slope
    rates = (share * likelihood.lift(rates.T)).reshape(-1, len(x)).T
    effects, by_constant, by_coef = [], [], []
    for k in _outcomes(likelihood):
        gradient, hessian_row = terms.probability(k)
        by_score = np.stack([(hessian_row(m) * rates).sum(1) for m in range(terms.width)])
        effects.append((gradient * rates).sum())
        by_constant.append(by_score.sum(1))
        by_coef.append(by_score @ x + (share * gradient.T) @ x_slope)
    return np.array(effects), in_parameters(summary, np.array(by_constant), np.array(by_coef))


def in_parameters(summary: Summary, by_constant: np.ndarray, by_coef: np.ndarray) -> np.ndarray:
    """A Jacobian in the order of `parameter_names`.

    Args:
        by_constant: That in the scores' constants, ``(quantities, scores)``.
        by_coef: That in their coefficients, ``(quantities, scores, features)``.
    """
    likelihood = summary.estimate.likelihood
    if likelihood.has_thresholds:
        units: HostArray = np.eye(by_constant.shape[1])
        return np.hstack(
            [by_constant @ likelihood.constants(0 * units[0], units).T, by_coef[:, -1]]
        )
    jacobian = np.concatenate([by_constant[..., None], by_coef], -1)[
        ..., 1 - summary.fit_intercept :
    ]
    if likelihood.ignores_shift:
        jacobian = np.delete(jacobian, summary.reference_class, 1)
    return jacobian.reshape(len(jacobian), len(summary.covariance))


def delta_variance(summary: Summary, jacobian: np.ndarray) -> np.ndarray:
    """NaN for a quantity that rests on a parameter without an error, or that rounding hides."""
    covariance = np.nan_to_num(summary.covariance)
    variance = (jacobian @ covariance * jacobian).sum(1)
    cancelling = (abs(jacobian) @ np.sqrt(abs(covariance.diagonal()))) ** 2
    is_unknown = jacobian[:, np.isnan(summary.covariance.diagonal())].any(1)
    return np.where(is_unknown | (variance < _ROUNDING * cancelling), np.nan, variance)
