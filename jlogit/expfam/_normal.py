"""Gaussian densities in bulk, and the quadratic family's natural parameters."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jlogit._core import control
from jlogit._core.arrays import einsum, matmul, pair_index
from jlogit._core.control import anywhere
from jlogit._core.records import record
from jlogit.expfam import _rows
from jlogit.expfam._family import Scorer
from jlogit.expfam._moments import invert

HALF_LOG_TAU = math.log(2 * math.pi) / 2
# Scores about a common centre cancel too far if a class lies this many nats from it.
_SPREAD = 32
# A row this many nats from every class has sums of squares too large to compare.
_REMOTE = 512


@record
class GaussianParams:
    """A Gaussian.

    Attributes:
        offset: The mean, less the family's origin.
        root: The covariance's Cholesky factor, or the standard deviations if it is diagonal.
            None if it is shared, since the family then holds it.
    """

    offset: Float[Array, " columns"]
    root: Float[Array, " columns *columns_again"] | None


def log_volume(root: Array) -> Array:
    """The log of the density's normaliser, from a triangular root."""
    return (jnp.log(jnp.diagonal(root, axis1=-2, axis2=-1)) + HALF_LOG_TAU).sum(-1)


def shared_scorer(means: Array, root: Array) -> Scorer:
    whitener, centre = invert(root), means.mean(0)
    is_spread = anywhere((_rows.times(means - centre, whitener) ** 2).sum(1).max() / 2 > _SPREAD)
    # Less the mean that is nearest to zero, no other mean rounds by more than it already has.
    smallest = means[(_rows.times(means, whitener) ** 2).sum(1).argmin()]
    centre = lax.stop_gradient(jnp.where(is_spread, smallest, centre))
    whitened = _rows.times(means - centre, whitener)
    coef = matmul(whitened, whitener)
    gaps = ((whitened[:, None] - whitened) ** 2).sum(2) / 2
    distances = (whitened**2).sum(1) / 2

    def score(x: Array) -> tuple[Array, Array]:
        rough = _rows.times(x - centre, coef) - distances

        def from_nearest() -> tuple[Array, Array]:
            # Measured from the nearest mean, two close classes stay apart beside a distant third.
            nearest = rough.argmax(1)
            linear = _rows.times(x - means[nearest], coef)
            own = jnp.take_along_axis(linear, nearest[:, None], 1)
            return (linear - own) - gaps[nearest], nearest

        scores, nearest = control.cond(
            is_spread, from_nearest, lambda: (rough, jnp.zeros(len(x), int))
        )
        deviations = x - jnp.where(is_spread, means[nearest], centre)
        return scores, -(_rows.times(deviations, whitener) ** 2).sum(1) / 2 - log_volume(root)

    return score


def diagonal_scorer(means: Array, scales: Array) -> Scorer:
    inverse = 1 / scales
    return _quadratic_scorer(lambda x: (x[:, None] - means) * inverse, scales)


def full_scorer(means: Array, roots: Array) -> Scorer:
    # No mean lies further from this centre than from zero, so none loses digits to it.
    centre = lax.stop_gradient(jnp.clip(0, means.min(0), means.max(0)))
    whiteners = invert(roots)
    centres = einsum("ked,kd->ke", whiteners, means - centre)
    return _quadratic_scorer(
        lambda x: einsum("nd,ked->nke", x - centre, whiteners) - centres,
        jnp.diagonal(roots, axis1=1, axis2=2),
    )


def _quadratic_scorer(whiten: Callable[[Array], Array], scales: Array) -> Scorer:
    """From each class's standard normal coordinates of the rows, and the scales of those."""
    logs = jnp.log(scales)
    volumes, volume = (logs - logs[0]).sum(1), (logs[0] + HALF_LOG_TAU).sum()

    def score(x: Array) -> tuple[Array, Array]:
        distances = (whiten(x) ** 2).sum(2) / 2

        def from_nearest() -> tuple[Array, Array]:
            # A large term that classes share, as when a row departs from a column that was
            # constant, must cancel before it meets the terms that tell them apart.
            terms = whiten(x) ** 2 / 2
            own = jnp.take_along_axis(terms, distances.argmin(1)[:, None, None], 1)
            own = lax.stop_gradient(jnp.where(jnp.isinf(own), 0, own))
            return (terms - own).sum(2), own.sum((1, 2))

        is_remote = anywhere(distances.min(1).max() > _REMOTE)
        rest, own = control.cond(
            is_remote, from_nearest, lambda: (distances, jnp.zeros_like(x[:, 0]))
        )
        return -rest - volumes, -own - volume

    return score


def columns_of(size: int) -> int:
    """The `d` for which ``d + d (d + 1) / 2`` is `size`."""
    return (math.isqrt(9 + 8 * size) - 3) // 2


def pack(linear: Array, precision: Array) -> Array:
    """The coefficients of ``linear @ x - x @ precision @ x / 2`` on the quadratic statistic."""
    first, second = np.triu_indices(len(linear))
    pairs = precision[first, second]
    return jnp.concatenate([linear, -jnp.where(first == second, pairs / 2, pairs)])


def unpack(natural: Array) -> tuple[Array, Array]:
    columns = columns_of(len(natural))
    pairs = natural[columns:][pair_index(columns, diagonal=True)]
    return natural[:columns], -jnp.where(np.eye(columns, dtype=bool), 2 * pairs, pairs)


def full_log_partition(natural: Array) -> Array:
    """Integrate out one column at a time.

    Inside the domain every pivot has a positive real part, so the sum of their logarithms is on
    the analytic branch. The logarithm of a complex determinant would not be.
    """

    def eliminate(state: tuple[Array, Array], j: Array) -> tuple[tuple[Array, Array], Array]:
        linear, precision = state
        pivot, factors = precision[j, j], precision[j] / precision[j, j]
        state = linear - factors * linear[j], precision - jnp.outer(factors, precision[j])
        return state, (linear[j] * linear[j] / pivot - jnp.log(pivot)) / 2

    linear, precision = unpack(natural)
    return control.scan(eliminate, (linear, precision), jnp.arange(len(linear)))[1].sum()
