"""What one row teaches about its scores, when they were normal before it and are so again after."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from jlogit import _log_probs, links
from jlogit._core import control
from jlogit._core.arrays import matmul, root_of, weighted
from jlogit._core.control import replace_where
from jlogit._core.records import record
from jlogit.bayes import _quadrature
from jlogit.links import Link

# Nodes and masses, exact to about 1e-8 for a score whose standard deviation is at most 1.
HERMITE = np.polynomial.hermite_e.hermegauss(16)
# Above this weight a row's likelihood can be narrower than the spacing of the general rule.
_HEAVY = 4.0


@record
class Site:
    """The effect of a row on a score ``N(mean, variance)``.

    Attributes:
        slope: The mean grows by ``slope * variance``.
        curvature: The variance falls by ``curvature * variance**2``.
        ratio: The new variance over the old. Given the curvature it is redundant, but one is
            accurate when a row teaches little and the other when it teaches much.
    """

    slope: Array
    curvature: Array
    ratio: Array


def binary(link: Link, mean: Array, variance: Array, y: Array, weight: Array) -> Site:
    """The site that matches the score's exact mean and variance after one binary row."""
    sd = root_of(variance)
    narrow = _narrow(link, mean, jnp.minimum(sd, 1), y, weight)
    is_resolved = (sd <= 1) & (jnp.abs(narrow.slope) * sd <= 1) & (narrow.ratio >= 0.6)

    def wide() -> Site:
        safe = jnp.where(sd > 0, sd, 1)
        shift, shrink = _quadrature.tilted_moments(link, mean, safe, y, weight)
        # Integers stand for a stream without weights; see `Rows`.
        if jnp.issubdtype(weight.dtype, jnp.floating):
            shift, shrink = replace_where(
                weight > _HEAVY, lambda: _around_mode(link, mean, safe, y, weight), (shift, shrink)
            )
        return Site(shift / safe, (1 - shrink**2) / safe / safe, shrink**2)

    return replace_where(~is_resolved & (sd > 0) & (weight > 0), wide, narrow)


def log_predictive(link: Link, mean: Array, sd: Array) -> Float[Array, " 2"]:
    """The log-probabilities of 0 and 1, by a short rule wherever that is exact."""
    nodes, masses = (jnp.asarray(part, mean.dtype) for part in HERMITE)
    # Integrate the less likely label; the other follows without cancellation.
    is_positive = link.log_cdf(mean) < -np.log(2).item()
    scores = mean + jnp.minimum(sd, 1) * nodes
    values = jnp.where(is_positive, link.log_cdf(scores), link.log_sf(scores))
    below, above = values[len(nodes) // 2 - 1], values[len(nodes) // 2]
    ratio = (masses * jnp.exp(jnp.minimum(values - above, 40))).sum() / masses.sum()
    lesser = above + jnp.log(ratio)
    narrow = jnp.where(is_positive == jnp.array([False, True]), lesser, jnp.log1p(-jnp.exp(lesser)))
    # The two middle nodes show how far a steep tail tilts the normal.
    is_resolved = (sd <= 1) & (jnp.abs(above - below) <= 0.8)
    return replace_where(
        ~is_resolved, lambda: jnp.stack(_quadrature.log_predictive(link, mean, sd)[::-1]), narrow
    )


def _narrow(link: Link, mean: Array, sd: Array, y: Array, weight: Array) -> Site:
    """Gauss-Hermite on the log-likelihood's derivatives.

    Late in a stream a row moves the moments by less than their rounding error, so the changes
    are integrated and not the moments.
    """
    nodes, masses = (jnp.asarray(part, mean.dtype) for part in HERMITE)
    value, slope, bend = (
        weighted(weight, _log_probs.bernoulli(link, order, mean + sd * nodes, y))
        for order in range(3)
    )
    middle = len(nodes) // 2
    mass = masses * jnp.exp(jnp.minimum(value - value[middle], 40))
    change = slope - slope[middle]
    total, first, second = jnp.stack([mass, mass * change, mass * (bend + change**2)]).sum(1)
    curvature = (first / total) ** 2 - second / total
    return Site(slope[middle] + first / total, curvature, 1 - curvature * sd**2)


def _around_mode(
    link: Link, mean: Array, sd: Array, y: Array, weight: Array
) -> tuple[Array, Array]:
    """`tilted_moments` by a trapezoid rule whose nodes crowd around the mode."""

    def log_likelihood(order: int, nodes: Array) -> Array:
        return weighted(weight, _log_probs.bernoulli(link, order, mean + sd * nodes, y))

    def halve(k: Array, place: Array) -> Array:
        is_rising = sd * log_likelihood(1, jnp.sinh(place)) > jnp.sinh(place)
        return place + jnp.where(is_rising, 8, -8) * jnp.exp2(-k.astype(place.dtype))

    mode = jnp.sinh(lax.stop_gradient(control.fori_loop(0, 32, halve, jnp.zeros_like(mean))))
    narrowest = lax.stop_gradient(1 / jnp.hypot(1, root_of(weight) * sd))
    grid = np.linspace(-1, 1, 128, dtype=mean.dtype) * jnp.arcsinh(7 / narrowest)
    steps = narrowest * jnp.sinh(grid)
    log_density = log_likelihood(0, mode + steps) - steps * (mode + steps / 2)
    mass = jax.nn.softmax(log_density + jnp.log(jnp.cosh(grid)))
    shift = (mass * steps).sum()
    return mode + shift, jnp.sqrt((mass * (steps - shift) ** 2).sum())


def softmax(
    mean: Float[Array, " classes"],
    covariance: Float[Array, "classes classes"],
    y: Array,
    weight: Array,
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
        # log-sum-exp is ``shares @ scores + excess``.
        slope, gain, shares, excess = carry
        direction = shares - identity[rival]
        pull = matmul(gain, direction)
        reach = matmul(covariance, pull)
        margin = matmul(direction, mean + matmul(covariance, slope)) + excess
        variance = matmul(direction, reach)
        site = binary(links.logit, margin, variance, jnp.ones_like(margin), weight)
        margin += site.slope * variance
        share = site.slope / jnp.where(weight > 0, weight, 1)
        carry = (
            slope + site.slope * pull,
            gain - site.curvature * pull[:, None] * reach,
            shares - share * direction,
            (1 - share) * excess + share * margin + jax.nn.softplus(-margin),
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
