"""Newton's method on the ELBO, in a guide's mean and root together.

Natural gradients treat the two apart. On separable rows under a wide prior they are tied: a score
may widen only as fast as its mean leaves zero. The ELBO is then nearly flat along
that direction and very steep across it.

A change is a shift of the mean and a symmetric stretch ``E`` of the root, to ``root @ (I + E)``.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jlogit._core import control
from jlogit._core.arrays import AnyArray
from jlogit._core.control import select
from jlogit._gaussian.evidence import Change, Guide, Point, compose, unit_like

_MAX_PRODUCTS = 200
_LEAST_RATE = 1e-6

_Evaluate = Callable[[Guide], Point]


class _Ascent(NamedTuple):
    point: Point
    converged: Array
    steps: Array
    is_moving: Array


def finish(
    evaluate: _Evaluate,
    point: Point,
    converged: Array,
    steps: Array,
    *,
    tol: AnyArray | None,
    max_steps: AnyArray,
) -> tuple[Point, Array, Array]:
    """Go on from where a climb stopped, unless it `converged`."""
    eps = float(jnp.finfo(point.value.dtype).eps)
    target = 8 * eps if tol is None else tol

    def step(state: _Ascent) -> _Ascent:
        change, gain = _direction(evaluate, state.point)
        trial = _search(evaluate, state.point, change)
        is_higher = _is_higher(trial, state.point)
        # A small gain that no step can realise is rounding.
        converged = gain <= target + jnp.where(is_higher, 0, 1e4 * eps)
        return _Ascent(select(is_higher, trial, state.point), converged, state.steps + 1, is_higher)

    def goes_on(state: _Ascent) -> Array:
        return ~state.converged & state.is_moving & (state.steps < max_steps)

    start = _Ascent(point, converged, steps, jnp.isfinite(point.value))
    end = control.while_loop(goes_on, step, start)
    return end.point, end.converged, end.steps


def _dot(first: Change, second: Change) -> Array:
    return (first[0] * second[0]).sum() + (first[1] * second[1]).sum()


def _plus(first: Change, factor: Array, second: Change) -> Change:
    return first[0] + factor * second[0], first[1] + factor * second[1]


def _hessian_product(evaluate: _Evaluate, point: Point, change: Change) -> Change:
    """Minus the ELBO's Hessian times `change`."""
    guide, (shift, stretch) = point.guide, change
    motion = Guide(compose(guide.root, shift), compose(guide.root, stretch), 0 * guide.log_det)
    _, response = jax.jvp(evaluate, (guide,), (motion,))
    # The response is in the moving guide's coordinates, so their own change is taken out.
    curvature = response.precision - compose(point.precision, stretch) + stretch
    return compose(stretch, point.gradient) - response.gradient, (curvature + curvature.T) / 2


def _direction(evaluate: _Evaluate, point: Point) -> tuple[Change, Array]:
    """Newton's step by conjugate gradients, and the nats that it promises."""
    gradient = point.gradient, unit_like(point.precision) - point.precision

    def step(state: tuple) -> tuple:
        change, residual, search, count = state
        product, size = _hessian_product(evaluate, point, search), _dot(residual, residual)
        curvature = _dot(search, product)
        # Heavy tails can curve the wrong way. The last step then goes a unit length uphill.
        length = jnp.where(curvature > 0, size / curvature, lax.rsqrt(_dot(search, search)))
        residual = _plus(residual, -length, product)
        following = _plus(residual, _dot(residual, residual) / size, search)
        count = jnp.where(curvature > 0, count + 1, _MAX_PRODUCTS)
        return _plus(change, length, search), residual, following, count

    def goes_on(state: tuple) -> Array:
        # Steep directions dominate the gradient, so the residual is compared with the gain.
        change, residual, _, count = state
        return (_dot(residual, residual) > 1e-3 * _dot(change, gradient)) & (count < _MAX_PRODUCTS)

    start = jax.tree.map(jnp.zeros_like, gradient), gradient, gradient, 0
    change = control.while_loop(goes_on, step, start)[0]
    return change, jnp.abs(_dot(change, gradient)) / 2


def _is_higher(trial: Point, point: Point) -> Array:
    return (trial.value > point.value) & jnp.isfinite(trial.residual)


def _search(evaluate: _Evaluate, point: Point, change: Change) -> Point:
    """The first higher point as `change` is halved, or else the last one tried."""

    def halve(state: tuple[Point, Array]) -> tuple[Point, Array]:
        # The covariance moves in a straight line. Under cloglog, so does a steep loss's exponent.
        rate = state[1]
        covariance = unit_like(change[1]) + 2 * rate * change[1]
        factor = jnp.sqrt(covariance) if covariance.ndim == 1 else lax.linalg.cholesky(covariance)
        return evaluate(point.guide.moved(rate * change[0], factor)), rate / 2

    def goes_on(state: tuple[Point, Array]) -> Array:
        return ~_is_higher(state[0], point) & (state[1] > _LEAST_RATE)

    return control.while_loop(goes_on, halve, (point, jnp.ones_like(point.value)))[0]
