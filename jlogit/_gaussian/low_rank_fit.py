"""Laplace's approximation and variational inference with a diagonal plus low-rank precision.

The mean takes the diagonal guide's Newton steps, which need only products with the rows. The
precision is the prior's plus the rows' curvature: its strongest directions, in units of its own
diagonal, are kept, and the rest is folded into the diagonal part. In the variational fit that
curvature is averaged over the Gaussian itself, so the two are iterated to a fixed point.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.scipy.sparse.linalg import gmres
from jaxtyping import Array

from jlogit._core import control
from jlogit._core.arrays import AnyArray, matmul, weighted
from jlogit._gaussian import Belief, diagonal, low_rank, predictive, variational
from jlogit._gaussian.evidence import Evidence, Guide
from jlogit._quadrature import cubature
from jlogit.likelihoods import Curvature

# Passes of subspace iteration. More gain little, as a direction that is slow to emerge is weak.
_NUM_PASSES = 3
_NUMBERS_AT_ONCE = 1 << 24
# Factors on the step size, after a step that is accepted and after one that is not.
_GROWTH, _AFTER_REJECTION = 1.25, 0.4


class Fitted(NamedTuple):
    posterior: Belief
    log_evidence: Array
    converged: Array
    num_steps: Array


class _Guess(NamedTuple):
    """A mean in the units of the prior's root, and each row's curvature."""

    loc: Array
    curvature: Curvature


class _Point(NamedTuple):
    """A guess with its Gaussian and ELBO, a full `step` from it and roughly what that gains."""

    guess: _Guess
    posterior: Belief
    value: Array
    step: _Guess
    residual: Array


def laplace(
    prior: Belief, evidence: Evidence, *, tol: AnyArray | None, max_steps: AnyArray
) -> Fitted:
    guide, value, converged, steps = variational.find_mode(evidence, tol=tol, max_steps=max_steps)
    curvature = diagonal.row_terms(evidence, guide, True).curvature
    posterior, _, log_det, _ = _projected(prior, evidence, _Guess(guide.loc, curvature))
    return Fitted(posterior, value - guide.log_det + log_det, converged, steps)


def svi(prior: Belief, evidence: Evidence, *, tol: AnyArray | None, max_steps: AnyArray) -> Fitted:
    fixed = lax.stop_gradient((prior, evidence))
    eps = float(jnp.finfo(prior.loc.dtype).eps)
    # The optimum of a diagonal guide is a start that, unlike the mode, suits separable rows too.
    guide = variational.climb(fixed[1], None, jnp.asarray(1.0), 30, at_mean=False)[0].guide
    start = _Guess(guide.loc, diagonal.row_terms(fixed[1], guide, False).curvature)

    def is_converged(point: _Point, rate: Array) -> Array:
        # As in `variational.climb`: rounding leaves a residual, which shows in that no step helps.
        floor = 64 * eps**2 * jnp.abs(point.value) * len(prior.loc)
        floor = floor + jnp.where(rate < 1e-3, 1e4 * eps, 0)
        return point.residual <= (8 * eps if tol is None else tol) + floor

    def step(state: tuple[_Point, Array, Array]) -> tuple[_Point, Array, Array]:
        point, rate, count = state
        trial = _evaluate(*fixed, jax.tree.map(lambda a, b: a + rate * b, point.guess, point.step))
        is_higher = trial.value > point.value + 1e-4 + 16 * eps * jnp.abs(point.value)
        is_accepted = (count < 0) | (trial.residual < point.residual)
        is_accepted = is_accepted | (is_higher & jnp.isfinite(trial.residual))
        is_slow = (count >= 0) & (trial.residual > (1 - rate / 2) * point.residual)
        after = jnp.where(is_slow, 1 / _GROWTH, _GROWTH) * rate
        rate = jnp.where(is_accepted, after.clip(0.1, 1), _AFTER_REJECTION * rate)
        return control.select(is_accepted, trial, point), rate, count + 1

    def goes_on(state: tuple[_Point, Array, Array]) -> Array:
        point, rate, count = state
        is_hopeless = jnp.isnan(point.value) | (rate < 1e-6)
        return ~is_converged(point, rate) & ~is_hopeless & (count < max_steps)

    # The first trip evaluates the start, which saves compiling the evaluation again.
    zero = jnp.zeros((), prior.loc.dtype)
    first = _Point(start, fixed[0], zero, jax.tree.map(jnp.zeros_like, start), zero + jnp.inf)
    point, rate, count = control.while_loop(goes_on, step, (first, zero + 1, jnp.int32(-1)))
    found = _differentiable(prior, evidence, point.guess, (point.posterior, point.value))
    return Fitted(*found, is_converged(point, rate), count)


def _projected(
    prior: Belief, evidence: Evidence, guess: _Guess
) -> tuple[Belief, Array, Array, Any]:
    """The Gaussian of a guess, and its root and the log-determinant of that over the prior's.

    The last result is what `low_rank.with_floor` took from its variances, in the prior's units.
    """
    likelihood, factor = evidence.likelihood, evidence.factor
    assert factor is not None and prior.basis is not None
    hessians = control.vmap(likelihood.hessian_diagonal)(guess.curvature)
    added = diagonal.pull_back(evidence, prior.root, hessians, squared=True) + (factor**2).sum(1)
    units = lax.rsqrt(1 + jnp.abs(added))

    def of_rows(direction: Array) -> Array:
        return diagonal.hessian_product(evidence, guess.curvature, prior.root * units, direction)

    def multiply(vectors: Array) -> Array:
        at_once = max(_NUMBERS_AT_ONCE // max(evidence.centres.size, 1), 1)
        at_once = max(
            n for n in range(1, min(at_once, len(vectors.T)) + 1) if len(vectors.T) % n == 0
        )
        own = units[:, None] * factor
        products = control.map_over(of_rows, vectors.T, batch_size=at_once).T
        return products + matmul(own, matmul(own.T, vectors))

    start = jax.random.normal(jax.random.key(0), factor.shape, factor.dtype)
    kept = low_rank.leading(multiply, start, _NUM_PASSES) / units[:, None]
    # What is left of the diagonal below its rounding is not information.
    folded = added - (kept**2).sum(1)
    exact = 1 + jnp.where(folded > 64 * jnp.finfo(added.dtype).eps * added, folded, 0)
    held = low_rank.with_floor(exact, added)
    sds, lost = lax.rsqrt(held), (0, 0)
    if likelihood.ignores_shift:
        table = prior.root.reshape(-1, likelihood.num_classes)
        kept = low_rank.without_rounded_shift(kept, table)
        lost = _lost_by_shifts(table, exact, held)
    basis = low_rank.basis_of(sds[:, None] * kept)
    loc, root = prior.loc + prior.root * guess.loc, prior.root * sds
    log_det = jnp.log(sds).sum() + low_rank.log_det(basis) - low_rank.log_det(prior.basis)
    posterior = dataclasses.replace(prior, loc=loc, root=root, basis=basis)
    return posterior, sds, log_det + lost[0], lost[1]


def _lost_by_shifts(prior_sds: Array, exact: Array, held: Array) -> tuple[Array, Array]:
    """What the floor's narrowing of each shift takes from a root's log-determinant and a trace."""
    # A class whose weight is fixed leaves its feature no shift.
    is_free = (prior_sds != 0).all(1, keepdims=True)
    shares = is_free * jax.nn.softmax(-2 * jnp.log(jnp.abs(jnp.where(is_free, prior_sds, 1))), 1)
    before, after = (1 + (shares * (v.reshape(shares.shape) - 1)).sum(1) for v in (exact, held))
    return jnp.log(after / before).sum() / 2, (1 / before - 1 / after).sum()


def _evaluate(prior: Belief, evidence: Evidence, guess: _Guess) -> _Point:
    likelihood, factor, means = evidence.likelihood, evidence.factor, evidence.scores(guess.loc)
    posterior, sds, log_det, lost = _projected(prior, evidence, guess)
    assert factor is not None and posterior.basis is not None

    def of_row(scale: Array, mean: Array, y: Array) -> tuple[Array, ...]:
        value, gradient, _ = evidence.several.expected(mean, scale, y)
        return value, gradient, evidence.several.mean_curvature(mean, scale, y), (scale**2).sum(1)

    if likelihood.score_shape:
        cost = math.prod(likelihood.score_shape) * cubature.FIT_NODES
        terms = predictive.over_scales(
            of_row, posterior, evidence.loadings, means, evidence.y, cost=cost
        )
        values, gradients, curvature, variances = terms
    else:
        scales = predictive.over_scales(lambda scale: scale, posterior, evidence.loadings)
        values, gradients, hessians = evidence.one_score_terms(3, means, scales)
        curvature, variances = -hessians, scales**2
    hessians, before = map(control.vmap(likelihood.hessian_diagonal), (curvature, guess.curvature))
    terms = diagonal.RowTerms(values, gradients, -hessians, curvature)
    newton = diagonal.point_of(evidence, Guide(guess.loc, sds, log_det), terms, True)

    # The trace of the prior's precision times the covariance, less the number of weights.
    spread = (sds**2 * low_rank.variances(posterior.basis) - 1).sum() + lost
    spread = spread + (low_rank.residual(posterior.basis, sds[:, None] * factor) ** 2).sum()
    # The precision's relative error, summed over all directions.
    error = control.vmap(weighted)(evidence.weight, jnp.abs(hessians - before) * variances).sum()
    residual = jnp.abs(matmul(newton.gradient, newton.direction)) / 2 + error**2 / (4 * len(sds))
    step = _Guess(sds * newton.direction, jax.tree.map(jnp.subtract, curvature, guess.curvature))
    return _Point(guess, posterior, newton.value + log_det - spread / 2, step, residual)


@jax.custom_jvp
def _differentiable(
    prior: Belief, evidence: Evidence, guess: _Guess, found: tuple[Belief, Array]
) -> tuple[Belief, Array]:
    """`found`, as a function of the prior and the rows through the fixed point's condition."""
    return found


@_differentiable.defjvp
@control.default_promotion
def _differentiable_jvp(primals: tuple, tangents: tuple) -> tuple[Any, Any]:
    prior, evidence, guess, found = primals
    flat, unflatten = ravel_pytree(guess)

    def evaluate(prior: Belief, evidence: Evidence, flat: Array) -> tuple[Array, tuple]:
        point = _evaluate(prior, evidence, unflatten(flat))
        return ravel_pytree(point.step)[0], (point.posterior, point.value)

    def solve(multiply: Any, rhs: Array) -> Array:
        return gmres(multiply, rhs, tol=float(jnp.finfo(flat.dtype).eps) ** 0.5, maxiter=10)[0]

    linear = jax.linearize(evaluate, prior, evidence, flat)[1]
    by_guess = jax.linearize(lambda flat: evaluate(prior, evidence, flat)[0], flat)[1]
    pushed = linear(*tangents[:2], jnp.zeros_like(flat))[0]
    moved = lax.custom_linear_solve(by_guess, -pushed, solve, solve)
    return found, linear(*tangents[:2], moved)[1]
