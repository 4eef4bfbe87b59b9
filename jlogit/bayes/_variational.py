"""The Gaussian that maximises the evidence lower bound (ELBO), by natural-gradient steps.

All is in coordinates where the prior is standard normal. Each step works in those of the current
approximation, where the matrix to factor tends to the identity however the columns are scaled.
"""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_solve, solve_triangular
from jax.scipy.sparse.linalg import cg
from jaxtyping import Array, Float

from jlogit._arrays import AnyArray, einsum, matmul, record, select, static, weighted
from jlogit.bayes._belief import Belief
from jlogit.bayes._quadrature import expected_log_likelihood, over_rows, standard_deviation
from jlogit.links import Link


@record
class Evidence:
    """Rows whose scores are ``centres + loadings @ u``."""

    centres: Float[Array, " rows"]
    loadings: Float[Array, "rows weights"]
    y: Float[Array, " rows"]
    weight: Float[Array, " rows"]
    link: Link = static()


@record
class Guide:
    """``u ~ N(loc, root @ root.T)``; `log_det` is that of `root`."""

    loc: Float[Array, " weights"]
    root: Float[Array, "weights weights"]
    log_det: Float[Array, ""]

    def moved(self, shift: Array, factor: Array) -> "Guide":
        """This guide changed within its own coordinates; `factor` is triangular."""
        log_det = self.log_det + jnp.log(jnp.diag(factor)).sum()
        return Guide(self.loc + matmul(self.root, shift), matmul(self.root, factor), log_det)

    def belief(self, prior: Belief) -> Belief:
        loc, root = prior.loc + matmul(prior.root, self.loc), matmul(prior.root, self.root)
        return dataclasses.replace(prior, loc=loc, root=root)


def guide_of(belief: Belief, prior: Belief) -> Guide:
    """`belief` in the coordinates of `prior`; NaN if that is degenerate."""
    both = jnp.linalg.solve(prior.root, jnp.column_stack([belief.loc - prior.loc, belief.root]))
    return Guide(both[:, 0], both[:, 1:], jnp.linalg.slogdet(both[:, 1:])[1])


def _cautious_guide(evidence: Evidence) -> Guide:
    """The prior, narrowed until no row's score is wide. From a wide one, steps start tiny."""
    scale = lax.rsqrt(1 + (evidence.weight[:, None] * evidence.loadings**2).sum(0) / 4)
    return Guide(jnp.zeros_like(scale), jnp.diag(scale), jnp.log(scale).sum())


@record
class _Point:
    """A guide with its ELBO and natural gradient, which is zero at the optimum.

    Attributes:
        precision: The precision that the guide should have, in its own coordinates.
        residual: Roughly the nats that a full step would gain.
    """

    guide: Guide
    elbo: Array
    gradient: Array
    precision: Array
    residual: Array


def _expectations(
    evidence: Evidence, guide: Guide, orders: int
) -> tuple[Array, Array, list[Array]]:
    """The ELBO, the loadings in the guide's coordinates, and the rows' expected derivatives."""
    loadings = matmul(evidence.loadings, guide.root)
    means = evidence.centres + matmul(evidence.loadings, guide.loc)
    integrate = partial(expected_log_likelihood, evidence.link, orders)
    terms = over_rows(integrate, means, standard_deviation(loadings), evidence.y)
    terms = [weighted(evidence.weight, term) for term in terms]
    squares = (guide.loc**2).sum() + (guide.root**2).sum()
    return terms[0].sum() - (squares - len(guide.loc)) / 2 + guide.log_det, loadings, terms[1:]


def _gradient(guide: Guide, loadings: Array, slopes: Array) -> Array:
    return (slopes[:, None] * loadings).sum(0) - matmul(guide.loc, guide.root)


def _evaluate(evidence: Evidence, guide: Guide) -> _Point:
    elbo, loadings, (slopes, bends) = _expectations(evidence, guide, 3)
    gradient = _gradient(guide, loadings, slopes)
    precision = einsum("ni,nj->ij", guide.root, guide.root)
    precision -= einsum("ni,nj->ij", bends[:, None] * loadings, loadings)
    error = precision - jnp.eye(len(gradient), dtype=elbo.dtype)
    return _Point(guide, elbo, gradient, precision, (gradient**2).sum() / 2 + (error**2).sum() / 4)


def absorb(evidence: Evidence, guide: Guide) -> Guide:
    """The prior times a Gaussian stand-in for the likelihood that is accurate around `guide`."""
    _, loadings, (slopes, bends) = _expectations(evidence, guide, 3)
    # The precision can be very ill-conditioned here, so factor it without forming it.
    roots = jnp.sqrt(jnp.where(bends < 0, -bends, 1)) * (bends < 0)
    upper = jnp.linalg.qr(jnp.concatenate([guide.root, roots[:, None] * loadings]), mode="r")
    upper *= jnp.sign(jnp.diag(upper))[:, None]
    shift = cho_solve((upper, False), _gradient(guide, loadings, slopes))
    return guide.moved(shift, solve_triangular(upper, jnp.eye(len(upper), dtype=upper.dtype)))


def maximise(
    evidence: Evidence, guess: Guide | None, *, tol: AnyArray | None, max_steps: AnyArray
) -> tuple[Guide, Array, Array, Array]:
    """The best guide, its ELBO, whether it converged and the number of steps."""
    fixed, guess = lax.stop_gradient((evidence, guess))
    start = _cautious_guide(fixed)
    starts = [start] if guess is None else [start, guess]
    dtype = start.loc.dtype
    eps, identity = float(jnp.finfo(dtype).eps), jnp.eye(len(start.loc), dtype=dtype)
    target = 8 * eps if tol is None else tol

    def is_converged(point: _Point) -> Array:
        # Rounding the mean by its last bit leaves a residual that grows with the data.
        floor = 64 * eps**2 * jnp.abs(point.elbo) * len(identity)
        return (point.residual <= target + floor) & jnp.isfinite(point.elbo)

    def step(carry: tuple[_Point, Array, Array]) -> tuple[_Point, Array, Array]:
        point, rate, count = carry
        lower = lax.linalg.cholesky(identity + rate * (point.precision - identity))
        shift = rate * cho_solve((lower, True), point.gradient)
        moved = point.guide.moved(shift, solve_triangular(lower, identity, lower=True).T)
        trial = _evaluate(fixed, select(count < 0, select(count == -1, starts[-1], start), moved))
        # Near the optimum only the residual is above rounding; far away only the ELBO is a guide.
        rounding = 1e-4 + 16 * eps * jnp.abs(point.elbo)
        is_closer = trial.residual < point.residual
        is_higher = trial.elbo > point.elbo + rounding
        is_accepted = is_higher | (is_closer & (trial.elbo > point.elbo - 10 * rounding))
        is_accepted |= count == -len(starts)
        # A gradient that turns back means the step overshot.
        is_steady = (count < 0) | (is_accepted & ((trial.gradient * point.gradient).sum() >= 0))
        rate = jnp.where(
            is_steady, jnp.minimum(1.25 * rate, 1), jnp.where(is_accepted, 0.8, 0.4) * rate
        )
        return select(is_accepted, trial, point), rate, count + 1

    def goes_on(carry: tuple[_Point, Array, Array]) -> Array:
        point, rate, count = carry
        is_hopeless = jnp.isnan(point.elbo) | (rate < 1e-30)
        return ~is_converged(point) & ~is_hopeless & (count < max_steps)

    # The first trips evaluate the starts, which saves compiling the evaluation again.
    zero, infinity = jnp.zeros((), dtype), jnp.full((), jnp.inf, dtype)
    point = _Point(start, zero, jnp.zeros_like(start.loc), identity, infinity)
    point, _, count = lax.while_loop(goes_on, step, (point, zero + 1, jnp.int32(-len(starts))))
    return *_differentiable(evidence, point.guide, point.elbo), is_converged(point), count.clip(0)


@jax.custom_jvp
def _differentiable(evidence: Evidence, guide: Guide, elbo: Array) -> tuple[Guide, Array]:
    """The optimum as a function of `evidence`, through its optimality condition."""
    return guide, elbo


@_differentiable.defjvp
def _differentiable_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    _, frame, _ = lax.stop_gradient(primals)
    identity = jnp.eye(len(frame.loc), dtype=frame.loc.dtype)

    def guide_at(change: tuple[Array, Array]) -> Guide:
        return frame.moved(change[0], identity + jnp.tril(change[1]))

    def optimum(evidence: Evidence) -> tuple[Guide, Array]:
        def loss(change: tuple[Array, Array]) -> Array:
            return -_expectations(evidence, guide_at(change), 1)[0]

        def solve(multiply: Any, rhs: tuple[Array, Array]) -> tuple[Array, Array]:
            def definite(v: tuple[Array, Array]) -> tuple[Array, Array]:
                # The unused upper triangle is given unit curvature.
                shift, factor = multiply(v)
                return shift, factor + jnp.triu(v[1], 1)

            return lax.custom_linear_solve(definite, rhs, lambda f, b: cg(f, b)[0], symmetric=True)

        here = jnp.zeros_like(frame.loc), jnp.zeros_like(identity)
        change = lax.custom_root(jax.grad(loss), here, lambda _, change: change, solve)
        return guide_at(change), -loss(change)

    return jax.jvp(optimum, primals[:1], tangents[:1])
