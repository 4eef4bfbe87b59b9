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
from jaxtyping import Array, Float

from jlogit._core import control
from jlogit._core.arrays import AnyArray
from jlogit._gaussian.evidence import Change, Guide, Point, compose, unit_like

_MAX_PRODUCTS = 200
_LEAST_RATE = 1e-6

_Evaluate = Callable[[Guide], Point]
# A change's two parts side by side, so that one kernel serves both.
_Joined = Float[Array, "weights columns"]


class Search(NamedTuple):
    """Newton's steps. Each is halved until it rises, and the climb evaluates every trial.

    Attributes:
        gain: The nats that the whole `direction` promises.
        rate: The share of it to try next. At 1 a new direction is due.
    """

    direction: _Joined
    gain: Array
    rate: Array
    has_begun: Array
    converged: Array
    is_stuck: Array


def waiting(guide: Guide) -> Search:
    zero, no = jnp.zeros((), guide.loc.dtype), jnp.bool_(False)
    direction = jnp.zeros_like(jnp.column_stack([guide.loc, guide.root]))
    return Search(direction, zero, zero + 1, no, no, no)


def proposed(
    evaluate: _Evaluate, point: Point, search: Search, is_turn: Array, otherwise: Change
) -> tuple[Change, Search]:
    """The next change of `point` to try, if it is Newton's turn."""

    def halved() -> tuple[Change, _Joined, Array]:
        is_due = is_turn & (search.rate == 1)
        direction, gain = _direction(evaluate, point, search.direction, is_due)
        shift, stretch = _parts(search.rate * direction, point.guide)
        # The covariance moves in a straight line. Under cloglog, so does a steep loss's exponent.
        # Conjugate gradients let rounding's skew part grow, which this factorisation drops.
        covariance = unit_like(stretch) + 2 * stretch
        factor = jnp.sqrt(covariance) if covariance.ndim == 1 else lax.linalg.cholesky(covariance)
        return (shift, factor), direction, gain

    change, direction, gain = control.cond(
        control.anywhere(is_turn), halved, lambda: (otherwise, search.direction, search.gain)
    )
    search = search._replace(direction=direction, gain=gain, has_begun=is_turn)
    return control.select(is_turn, change, otherwise), search


def judged(search: Search, is_higher: Array, target: AnyArray | float) -> tuple[Search, Array]:
    """`search` after a trial, and whether that ends a step."""
    is_step = is_higher | (search.rate / 2 <= _LEAST_RATE) | ~search.has_begun
    # A small gain that no step can realise is rounding.
    rounding = jnp.where(is_higher, 0, 1e4 * float(jnp.finfo(search.gain.dtype).eps))
    search = search._replace(
        rate=jnp.where(is_step, 1, search.rate / 2),
        converged=is_step & (search.gain <= target + rounding),
        is_stuck=is_step & ~is_higher,
    )
    return search, is_step


def _parts(joined: _Joined, guide: Guide) -> Change:
    return joined[:, 0], joined[:, 1:].reshape(guide.root.shape)


def _hessian_product(evaluate: _Evaluate, point: Point, change: _Joined) -> _Joined:
    """Minus the ELBO's Hessian times `change`."""
    guide, (shift, stretch) = point.guide, _parts(change, point.guide)
    motion = Guide(compose(guide.root, shift), compose(guide.root, stretch), 0 * guide.log_det)
    _, response = jax.jvp(evaluate, (guide,), (motion,))
    # The response is in the moving guide's coordinates, so their own change is taken out.
    curvature = response.precision - compose(point.precision, stretch) + stretch
    by_shift = compose(stretch, point.gradient) - response.gradient
    return jnp.column_stack([by_shift, (curvature + curvature.T) / 2])


def _direction(
    evaluate: _Evaluate, point: Point, last: _Joined, is_due: Array
) -> tuple[_Joined, Array]:
    """Newton's step by conjugate gradients, or else the `last`, and the nats that it promises."""
    gradient = jnp.column_stack([point.gradient, unit_like(point.precision) - point.precision])

    def step(state: tuple) -> tuple:
        change, residual, search, count = state
        product, size = _hessian_product(evaluate, point, search), (residual**2).sum()
        curvature = (search * product).sum()
        # Heavy tails can curve the wrong way. The last step then goes a unit length uphill.
        length = jnp.where(curvature > 0, size / curvature, lax.rsqrt((search**2).sum()))
        residual = residual - length * product
        following = residual + (residual**2).sum() / size * search
        count = jnp.where(curvature > 0, count + 1, _MAX_PRODUCTS)
        return change + length * search, residual, following, count

    def goes_on(state: tuple) -> Array:
        # Steep directions dominate the gradient, so the residual is compared with the gain.
        change, residual, _, count = state
        return ((residual**2).sum() > 1e-3 * (change * gradient).sum()) & (count < _MAX_PRODUCTS)

    start = jnp.where(is_due, 0, last), gradient, gradient, jnp.where(is_due, 0, _MAX_PRODUCTS)
    change = control.while_loop(goes_on, step, start)[0]
    return change, jnp.abs((change * gradient).sum()) / 2
