"""Gaussian densities in bulk, and the quadratic family's natural parameters."""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jlogit._arrays import anywhere, einsum, matmul, record
from jlogit._matrix import pair_index
from jlogit.expfam import _rows
from jlogit.expfam._family import Scorer
from jlogit.expfam._moments import invert

HALF_LOG_TAU = math.log(2 * math.pi) / 2
# Scores about a common centre cancel too far if a class lies this many nats from it.
_SPREAD = 32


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
    whitener, centre = invert(root), lax.stop_gradient(means.mean(0))
    whitened = _rows.times(means - centre, whitener)
    coef = matmul(whitened, whitener)
    gaps = ((whitened[:, None] - whitened) ** 2).sum(2) / 2
    distances = (whitened**2).sum(1) / 2
    is_spread = anywhere(distances.max() > _SPREAD)

    def score(x: Array) -> tuple[Array, Array]:
        rough = _rows.times(x - centre, coef) - distances

        def from_nearest() -> tuple[Array, Array]:
            # Measured from the nearest mean, two close classes stay apart beside a distant third.
            nearest = rough.argmax(1)
            linear = _rows.times(x - means[nearest], coef)
            own = jnp.take_along_axis(linear, nearest[:, None], 1)
            return (linear - own) - gaps[nearest], nearest

        scores, nearest = lax.cond(is_spread, from_nearest, lambda: (rough, jnp.zeros(len(x), int)))
        deviations = x - jnp.where(is_spread, means[nearest], centre)
        return scores, -(_rows.times(deviations, whitener) ** 2).sum(1) / 2 - log_volume(root)

    return score


def diagonal_scorer(means: Array, scales: Array) -> Scorer:
    inverse, volume = 1 / scales, (jnp.log(scales) + HALF_LOG_TAU).sum(1)
    return lambda x: (
        -(((x[:, None] - means) * inverse) ** 2).sum(2) / 2 - volume,
        jnp.zeros_like(x[:, 0]),
    )


def full_scorer(means: Array, roots: Array) -> Scorer:
    whiteners, volume, centre = invert(roots), log_volume(roots), lax.stop_gradient(means.mean(0))
    centres = einsum("ked,kd->ke", whiteners, means - centre)

    def score(x: Array) -> tuple[Array, Array]:
        whitened = einsum("nd,ked->nke", x - centre, whiteners) - centres
        return -(whitened**2).sum(2) / 2 - volume, jnp.zeros_like(x[:, 0])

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
    return lax.scan(eliminate, (linear, precision), jnp.arange(len(linear)))[1].sum()
