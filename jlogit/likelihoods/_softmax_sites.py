"""What one softmax row teaches about its normal scores."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from jlogit._core import control
from jlogit._core.arrays import matmul, root_of
from jlogit.likelihoods._base import Site
from jlogit.likelihoods._bernoulli import Bernoulli

# A logistic variable is a normal one whose variance v has the density Σ (-1)^(k+1) k² exp(-k²v/2).
# The trapezoid rule in log v on these nodes gives its distribution function to within 1e-8.
_VARIANCES, _SQUARES = np.geomspace(0.2, 44, 16), np.arange(1, 41)[:, None] ** 2
_MASSES = -_VARIANCES * ((-1) ** _SQUARES * _SQUARES * np.exp(-_SQUARES * _VARIANCES / 2)).sum(0)
# That error is absolute, so a less likely win takes the general rule.
_LEAST_CHANCE = 1e-3


def win(margin: Array, variance: Array, weight: Array) -> Site:
    """The site of a contest that is won."""
    return Bernoulli().site(margin, root_of(variance), jnp.ones_like(margin), weight)


def win_by_probits(margin: Array, variance: Array, weight: Array) -> Site:
    """`win` in a few kernels at any width, since a mixture of probits has a closed-form mean."""
    units = lax.rsqrt(_VARIANCES.astype(margin.dtype) + jnp.maximum(variance, 0))
    z = margin * units
    density = units * jnp.exp(-(z**2) / 2) / (2 * jnp.pi) ** 0.5
    terms = jnp.stack([lax.erfc(-z / 2**0.5) / 2, density, density * z * units])
    chance, first, second = (terms * (_MASSES / _MASSES.sum()).astype(z.dtype)).sum(1)
    slope = jnp.where(weight > 0, first / chance, 0)
    curvature = jnp.where(weight > 0, slope**2 + second / chance, 0)
    return control.replace_where(
        (weight > 0) & ~((weight == 1) & (chance >= _LEAST_CHANCE)),
        lambda: win(margin, variance, weight),
        Site(slope, curvature, 1 - curvature * variance),
    )


def contests(
    mean: Float[Array, " classes"],
    covariance: Float[Array, "classes classes"],
    y: Array,
    weight: Array,
    site_of: Callable[[Array, Array, Array], Site] = win,
) -> tuple[Float[Array, " classes"], Float[Array, "rivals classes"]]:
    """The effect of a softmax row, as ``(slope, precision_root)``.

    The mean grows by ``covariance @ slope`` and the precision by ``precision_root.T @
    precision_root``.

    The label's probability is exactly a product of binary contests. In each, the log-sum-exp of
    the label's score and those of the rivals so far beats the next rival. Each contest is one
    binary site, with the log-sum-exp linearised. Weighting a contest's precision by the chance of
    winning all later ones restores the softmax's Hessian. So the result is exact for two classes
    and for a narrow belief, and for a wide one it truncates at each class boundary in turn.
    """
    identity = jnp.eye(len(mean), dtype=mean.dtype)
    rivals = jnp.argsort(jnp.where(jnp.arange(len(mean)) == y, jnp.inf, -mean))[:-1]

    def contest(carry: tuple[Array, ...], rival: Array) -> tuple[tuple[Array, ...], tuple]:
        # The scores are now N(mean + covariance @ slope, covariance @ gain), and the running
        # log-sum-exp is ``shares @ scores + correction``.
        slope, gain, shares, correction = carry
        direction = shares - identity[rival]
        loading = matmul(gain, direction)
        covariances = matmul(covariance, loading)
        margin = matmul(direction, mean + matmul(covariance, slope)) + correction
        variance = matmul(direction, covariances)
        site = site_of(margin, variance, weight)
        margin += site.slope * variance
        share = site.slope / jnp.where(weight > 0, weight, 1)
        carry = (
            slope + site.slope * loading,
            gain - site.curvature * loading[:, None] * covariances,
            shares - share * direction,
            (1 - share) * correction + share * margin + jax.nn.softplus(-margin),
        )
        return carry, (direction, site.curvature / site.ratio, 1 - share)

    start = jnp.zeros_like(mean), identity, identity[y], jnp.zeros((), mean.dtype)
    (slope, *_), (directions, precisions, wins) = control.scan(contest, start, rivals)
    later = jnp.append(lax.cumprod(wins, reverse=True)[1:], 1)
    return slope, root_of(later * precisions)[:, None] * directions


def shrinkage(
    precision_root: Float[Array, "rivals classes"], covariance: Float[Array, "classes classes"]
) -> tuple[Array, Array]:
    """Matrices ``(a, b)`` that apply a softmax row to standard normal weights.

    With scores ``loadings @ weights``, the new covariance is ``I - loadings.T @ a.T @ a @
    loadings``, and ``I - loadings.T @ a.T @ b @ loadings`` is a square root of it (Andrews' form).
    """
    identity = jnp.eye(len(precision_root), dtype=covariance.dtype)
    inner = identity + matmul(matmul(precision_root, covariance), precision_root.T)
    lower = jnp.linalg.cholesky(inner)
    return (
        solve_triangular(lower, precision_root, lower=True),
        solve_triangular(lower + identity, precision_root, lower=True),
    )
