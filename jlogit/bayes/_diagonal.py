"""The objective and steps of a guide with independent weights, in time linear in the data.

Correlated columns would make the mean zigzag, so it takes Newton steps by conjugate gradients.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.sparse.linalg import cg
from jaxtyping import Array

from jlogit import _log_probs
from jlogit._core.arrays import root_of, standard_deviation, weighted
from jlogit.bayes import _cubature, _design
from jlogit.bayes._evidence import Change, Evidence, Guide, Point, prior_terms
from jlogit.bayes._quadrature import over_rows

_MAX_PRODUCTS = 300


def _units(evidence: Evidence, sds: Array | None = None) -> Array:
    """The weights' standard deviations, given those of ``u``."""
    assert evidence.root is not None
    root = evidence.root[0]
    return root if sds is None else root * sds.reshape(root.shape)


def _pull_back(evidence: Evidence, units: Array, terms: Array, *, squared: bool = False) -> Array:
    x, terms = evidence.loadings, jax.vmap(weighted)(evidence.weight, terms)
    sums = _design.transposed_times(x, terms, intercept=len(units) > x.shape[1], squared=squared)
    return ((units**2 if squared else units) * sums).ravel()


def cautious_guide(evidence: Evidence) -> Guide:
    """The prior, narrowed until no row's score is wide."""
    squares = _pull_back(evidence, _units(evidence), jnp.ones_like(evidence.y), squared=True)
    scale = lax.rsqrt(1 + squares / 4)
    return Guide(jnp.zeros_like(scale), scale, jnp.log(scale).sum())


def _softmax_row(means: Array, sds: Array, y: Array) -> list[Array]:
    value, slope, by_spread, (probs, mass) = _cubature.expected_terms(means, sds, y)
    average = (probs * mass).sum(1)
    # The mean Hessian is taken to have the shape of the one at the average probabilities.
    full, actual = (average * (1 - average)).sum(), (probs * (1 - probs) * mass).sum()
    share = jnp.where(full > 1e-4, actual / full, 1)
    return [value, slope, by_spread / jnp.where(sds > 0, sds, 1), average, share]


def _rows(evidence: Evidence, guide: Guide, orders: int, at_mean: bool) -> list[Array]:
    """Each row's value, slopes and bends; for softmax, also what makes up its Hessian."""
    means, sds = evidence.scores(guide.loc), None
    if not at_mean:
        variances = _units(evidence, guide.root) ** 2
        sds = root_of(_design.times(evidence.loadings, variances, squared=True))
    if means.ndim == 1:
        return evidence.binary_terms(orders, means, sds)
    if sds is not None:
        cost = means.shape[1] * _cubature.FIT_NODES
        return over_rows(_softmax_row, means, sds, evidence.y, cost=cost)
    values, slopes, probs = jax.vmap(_cubature.terms_at_mean)(means, evidence.y)
    return [values, slopes, probs * (probs - 1), probs, jnp.ones_like(values)]


def _unit_rows(rows: Array) -> Array:
    lengths = standard_deviation(rows)[..., None]
    return rows / jnp.where(lengths > 0, lengths, 1)


def _projected(unit_rows: Array, vector: Array) -> Array:
    return (
        unit_rows * (unit_rows * vector.reshape(unit_rows.shape)).sum(-1, keepdims=True)
    ).ravel()


def elbo(evidence: Evidence, guide: Guide) -> Array:
    fit = weighted(evidence.weight, _rows(evidence, guide, 1, False)[0]).sum()
    return fit + prior_terms(evidence.tails, guide, False)[0]


def evaluate(evidence: Evidence, guide: Guide, at_mean: bool, memory: Array | float = 0.0) -> Point:
    """The objective and its derivatives. The step counts the guide's precision `memory` times."""
    values, slopes, bends, *hessian = _rows(evidence, guide, 3, at_mean)
    value, sds, prior_slopes, prior_bends = prior_terms(evidence.tails, guide, at_mean)
    units = _units(evidence, sds)
    gradient = _pull_back(evidence, units, slopes) + sds * prior_slopes
    precision = -_pull_back(evidence, units, bends, squared=True) - sds**2 * prior_bends
    ridge = memory + sds**2 * jnp.abs(prior_bends)

    # Only the prior resists a shift of all classes, and far too weakly for conjugate gradients.
    # A normal prior's best shift is known, so that direction is stiffened and then set.
    is_shift_known = bool(hessian) and evidence.tails is None
    shifts = _unit_rows(
        jnp.where(units.all(-1, keepdims=True), 1 / (_units(evidence) + (units == 0)), 0)
    )
    stiff = _unit_rows(shifts * sds.reshape(units.shape))

    def multiply(direction: Array) -> Array:
        change = _design.times(evidence.loadings, units * direction.reshape(units.shape))
        if hessian:
            probs, share = hessian
            response = share[:, None] * probs * _log_probs.centred(probs, change, 1)
        else:
            response = -bends * change
        product = _pull_back(evidence, units, response) + ridge * direction
        return product + _projected(stiff, direction) if is_shift_known else product

    diagonal = lax.stop_gradient(jnp.maximum(precision + memory, ridge))
    eps = float(jnp.finfo(gradient.dtype).eps)
    step, _ = cg(multiply, gradient, tol=eps**0.5, maxiter=_MAX_PRODUCTS, M=lambda v: v / diagonal)
    # Away from the optimum a link with heavy tails can bend the wrong way. After an overflow the
    # solver returns zero, which must not pass for convergence.
    plain = gradient / diagonal
    step = jnp.where((step * gradient).sum() >= eps * (plain * gradient).sum(), step, plain)
    if is_shift_known:
        step -= _projected(shifts, guide.loc + sds * step) / sds
    value += weighted(evidence.weight, values).sum()
    return Point(guide, value, gradient, precision, (1 + memory) * step)


def natural_step(point: Point, rate: Array | float) -> Change:
    return rate * point.direction, lax.rsqrt(1 + rate * (point.precision - 1))


def absorb(evidence: Evidence, guide: Guide) -> Guide:
    _, slopes, bends, *_ = _rows(evidence, guide, 3, False)
    units = _units(evidence, guide.root)
    precision = guide.root**2 + _pull_back(evidence, units, jnp.maximum(-bends, 0), squared=True)
    gradient = _pull_back(evidence, units, slopes) - guide.root * guide.loc
    return guide.moved(gradient / precision, lax.rsqrt(precision))
