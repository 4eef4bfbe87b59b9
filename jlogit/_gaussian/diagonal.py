"""The objective and steps of a guide with independent weights, in time linear in the data.

Correlated columns would make the mean zigzag, so it takes Newton steps by conjugate gradients.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import scipy
from jaxtyping import Array

from jlogit._core import control
from jlogit._core.arrays import matmul, root_of, standard_deviation, weighted
from jlogit._core.backend import is_host, rsqrt, stop_gradient, xp
from jlogit._gaussian import layout
from jlogit._gaussian.evidence import Change, Evidence, Guide, Point, prior_terms
from jlogit._matrix import map_rows, times, transposed_times
from jlogit._quadrature import cubature
from jlogit.likelihoods import Curvature

_MAX_PRODUCTS, _FEW_PRODUCTS = 300, 30
# Far from the optimum an exact Newton step is no better than a rough one (inexact Newton). A point
# is far if a plain gradient step promises this many nats, beyond this share of the objective.
_FAR, _FAR_SHARE, _ROUGH_TOL = 10.0, 1e-3, 0.1
# Centring leaves a column at least this share of its curvature, which keeps the digits of the rest.
_LEAST_SHARE = 1e-2

_Linear = Callable[[Array], Array]


class RowTerms(NamedTuple):
    """Each row's mean log-likelihood, gradient and Hessian's diagonal, and its curvature."""

    values: Array
    gradients: Array
    hessians: Array
    curvature: Curvature


def _prior_sds(evidence: Evidence) -> Array:
    assert evidence.root is not None
    return evidence.root


def _times(evidence: Evidence, weights: Array, *, squared: bool = False) -> Array:
    table = layout.by_score(evidence.likelihood, weights, signed=not squared)
    return times(evidence.loadings, table, squared=squared)


def pull_back(evidence: Evidence, sds: Array, terms: Array, *, squared: bool = False) -> Array:
    """The weighted sum of the rows' `terms`, in weights whose units are `sds`."""
    x, terms = evidence.loadings, control.vmap(weighted)(evidence.weight, terms)
    has_constants = len(layout.by_score(evidence.likelihood, sds)) > x.shape[1]
    sums = transposed_times(x, terms, intercept=has_constants, squared=squared)
    sums = layout.by_weight(evidence.likelihood, sums, signed=not squared)
    return (sds**2 if squared else sds) * sums


def cautious_guide(evidence: Evidence) -> Guide:
    """The prior, narrowed until no row's score is wide."""
    ones = xp.ones_like(evidence.centres)
    scale = rsqrt(1 + pull_back(evidence, _prior_sds(evidence), ones, squared=True) / 4)
    return Guide(xp.zeros_like(scale), scale, xp.log(scale).sum())


def row_terms(evidence: Evidence, guide: Guide, at_mean: bool) -> RowTerms:
    means, sds = evidence.scores(guide.loc), None
    if not at_mean:
        sds = root_of(_times(evidence, (_prior_sds(evidence) * guide.root) ** 2, squared=True))
    if not evidence.likelihood.score_shape:
        values, gradients, hessians = evidence.one_score_terms(3, means, sds)
        return RowTerms(values, gradients, hessians, -hessians)
    likelihood = evidence.several

    def at_the_mean(mean: Array, y: Array) -> RowTerms:
        value, gradient, curvature = likelihood.latent_terms(mean, y)
        return RowTerms(value, gradient, -likelihood.hessian_diagonal(curvature), curvature)

    def averaged(mean: Array, sd: Array, y: Array) -> RowTerms:
        value, gradient, by_sd = likelihood.expected(mean, sd, y)
        hessians = by_sd / xp.where(sd > 0, sd, 1)
        return RowTerms(value, gradient, hessians, likelihood.mean_curvature(mean, sd, y))

    if sds is None:
        return control.vmap(at_the_mean)(means, evidence.y)
    return map_rows(averaged, means, sds, evidence.y, cost=means.shape[1] * cubature.FIT_NODES)


def _unit_rows(rows: Array) -> Array:
    lengths = standard_deviation(rows)[..., None]
    return rows / xp.where(lengths > 0, lengths, 1)


def _projected(unit_rows: Array, vector: Array) -> Array:
    return (
        unit_rows * (unit_rows * vector.reshape(unit_rows.shape)).sum(-1, keepdims=True)
    ).ravel()


def _shifts(evidence: Evidence, sds: Array) -> tuple[Array, Array]:
    """For each column, the shift of all its classes in ``u`` and in the guide's coordinates."""
    prior, own = (layout.by_score(evidence.likelihood, v) for v in (_prior_sds(evidence), sds))
    is_free = prior * own != 0
    shifts = _unit_rows(xp.where(is_free.all(-1, keepdims=True), 1 / (prior + ~is_free), 0))
    return shifts, _unit_rows(shifts * own)


def elbo(evidence: Evidence, guide: Guide) -> Array:
    fit = weighted(evidence.weight, row_terms(evidence, guide, False).values).sum()
    return fit + prior_terms(evidence.tails, guide, False)[0]


def evaluate(evidence: Evidence, guide: Guide, at_mean: bool, memory: Array | float = 0.0) -> Point:
    """The objective and its derivatives. The step counts the guide's precision `memory` times."""
    return point_of(evidence, guide, row_terms(evidence, guide, at_mean), at_mean, memory)


def hessian_product(evidence: Evidence, curvature: Curvature, units: Array, vector: Array) -> Array:
    """The rows' `curvature` times a `vector` of weights in these `units`."""
    change = _times(evidence, units * vector)
    response = control.vmap(evidence.likelihood.hessian_product)(curvature, change)
    return pull_back(evidence, units, response)


def point_of(
    evidence: Evidence, guide: Guide, terms: RowTerms, at_mean: bool, memory: Array | float = 0.0
) -> Point:
    likelihood = evidence.likelihood
    value, sds, prior_gradients, prior_hessians = prior_terms(evidence.tails, guide, at_mean)
    units = _prior_sds(evidence) * sds
    gradient = pull_back(evidence, units, terms.gradients) + sds * prior_gradients
    precision = -pull_back(evidence, units, terms.hessians, squared=True) - sds**2 * prior_hessians
    ridge = memory + sds**2 * xp.abs(prior_hessians)
    factor = None
    if evidence.factor is not None:
        factor, along = sds[:, None] * evidence.factor, matmul(guide.loc, evidence.factor)
        value = value - ((along**2).sum() + (0 if at_mean else (factor**2).sum())) / 2
        gradient, precision = gradient - matmul(factor, along), precision + (factor**2).sum(1)

    # Only the prior resists a shift of all classes, and far too weakly for conjugate gradients.
    # A normal prior's best shift is known, so that direction is given curvature and then set.
    shifts = _shifts(evidence, sds) if likelihood.ignores_shift and evidence.tails is None else None

    def multiply(direction: Array) -> Array:
        product = hessian_product(evidence, terms.curvature, units, direction) + ridge * direction
        if factor is not None:
            product = product + matmul(factor, matmul(direction, factor))
        return product if shifts is None else product + _projected(shifts[1], direction)

    diagonal = stop_gradient(xp.maximum(precision + memory, ridge))
    eps = float(xp.finfo(gradient.dtype).eps)
    plain, value = gradient / diagonal, value + weighted(evidence.weight, terms.values).sum()
    is_far = (plain * gradient).sum() / 2 > _FAR + _FAR_SHARE * xp.abs(value)
    tol = xp.where(is_far, _ROUGH_TOL, eps**0.5).astype(gradient.dtype)
    precondition = _preconditioner(evidence, units, terms.hessians, diagonal, ridge)
    step = _solve(
        multiply, gradient, precondition, tol, xp.where(is_far, _FEW_PRODUCTS, _MAX_PRODUCTS)
    )
    # Away from the optimum a link with heavy tails can curve the wrong way. After an overflow the
    # solver returns zero, which must not pass for convergence.
    step = xp.where((step * gradient).sum() >= eps * (plain * gradient).sum(), step, plain)
    if shifts is not None:
        step = step - _projected(shifts[0], guide.loc + sds * step) / sds
    return Point(guide, value, gradient, precision, (1 + memory) * step)


def _preconditioner(
    evidence: Evidence, units: Array, hessians: Array, diagonal: Array, ridge: Array
) -> _Linear:
    """The inverse of a Hessian with this `diagonal`, if its columns were independent once centred.

    For each score that is a diagonal matrix plus one of rank one, from the columns' means.
    """
    likelihood = evidence.likelihood
    if likelihood.has_thresholds:
        return lambda vector: vector / diagonal
    curvatures = xp.maximum(-hessians, 0)
    totals = control.vmap(weighted)(evidence.weight, curvatures).sum(0)
    sums, diagonal, ridge = (
        layout.by_score(likelihood, v)
        for v in (pull_back(evidence, units, curvatures), diagonal, ridge)
    )
    means = sums * rsqrt(xp.where(totals > 0, totals, 1))
    centred = xp.maximum(diagonal - means**2, xp.maximum(ridge, _LEAST_SHARE * diagonal))
    along = means / centred * rsqrt(1 + (means**2 / centred).sum(0))
    centred, along = stop_gradient((centred, along))

    def solve(vector: Array) -> Array:
        table = vector.reshape(centred.shape)
        return (table / centred - along * (along * table).sum(0)).ravel()

    return solve


def _solve(multiply: _Linear, rhs: Array, precondition: _Linear, tol: Any, most: Any) -> Array:
    if not is_host():
        return control.cg(multiply, rhs, tol=tol, maxiter=most, M=precondition)
    linalg: Any = scipy.sparse.linalg
    matrix, inverse = (
        linalg.LinearOperator(2 * rhs.shape, function, dtype=rhs.dtype)
        for function in (multiply, precondition)
    )
    return linalg.cg(matrix, rhs, rtol=tol, maxiter=int(most), M=inverse)[0]


def natural_step(point: Point, rate: Array | float) -> Change:
    return rate * point.direction, rsqrt(1 + rate * (point.precision - 1))
