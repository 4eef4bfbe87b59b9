"""Quantiles of a softmax model's probabilities under jointly normal scores.

A class's log-odds are its score less the log-sum-exp of the others. Given the differences among
those others they are exactly normal, so only the differences need the nodes of `cubature`
(conditional Monte Carlo). That is several times as accurate as a quantile of the nodes themselves.
"""

from jaxtyping import Array, Float

from jlogit._core import control
from jlogit._core.arrays import matmul
from jlogit._core.backend import softmax, solve_lower, special, stop_gradient, xp
from jlogit._quadrature import cubature

# The first bracket is about 7 standard deviations wide, and the last a two-thousandth of one.
_BISECTIONS = 14


def central(
    mean: Float[Array, " classes"], scale: Array, tail: Array
) -> tuple[Float[Array, " classes"], Float[Array, " classes"]]:
    """For each class, the probabilities that have the mass `tail` below them and above them."""
    nodes = cubature.even_nodes(scale.shape[-1], cubature.PREDICTION_NODES)
    nodes = xp.asarray(nodes, mean.dtype)
    sds, noise = _own_noise(scale, nodes)
    centres = _log_odds(cubature.scores_at(mean, scale, nodes)) - noise
    ends = _quantiles(xp.concatenate([centres, -centres]), xp.tile(sds, 2), tail)
    return special.expit(ends[: len(sds)]), special.expit(-ends[len(sds) :])


def _log_odds(scores: Float[Array, "classes nodes"]) -> Float[Array, "classes nodes"]:
    # Taking the top class's own term from the total would leave only rounding of the others.
    is_top = xp.arange(len(scores))[:, None] == scores.argmax(0)[None, :]
    top = scores.max(0, keepdims=True)
    odds = xp.exp(scores - top)
    rest = xp.log(odds.sum(0, keepdims=True) - xp.where(is_top, 0, odds)) + top
    below_top = special.logsumexp(xp.where(is_top, -xp.inf, scores), 0, keepdims=True)
    return scores - xp.where(is_top, below_top, rest)


def _own_noise(scale: Array, nodes: Array) -> tuple[Array, Float[Array, "classes nodes"]]:
    """The part of each score that is independent of the other scores' differences.

    Returns its standard deviation and its value at each node.
    """
    if scale.ndim == 1:
        return scale, scale[:, None] * nodes
    unit = xp.eye(scale.shape[1], dtype=scale.dtype)
    inverse = solve_lower(scale[1:], unit)
    # Moving the nodes along row k of this changes the contrasts as a rise of 1 in score k does.
    directions = xp.concatenate([-inverse.sum(1, keepdims=True), inverse], 1).T
    variances = 1 / (directions**2).sum(1)
    return xp.sqrt(variances), variances[:, None] * matmul(directions, nodes)


def _quantiles(centres: Float[Array, "classes nodes"], sds: Array, tail: Array) -> Array:
    """Each class's quantile under an even mixture of normals around its `centres`."""
    fixed, share = stop_gradient((centres, tail))
    widths = xp.maximum(stop_gradient(sds), xp.finfo(sds.dtype).eps)

    def standardised(values: Array) -> Array:
        return (values[:, None] - fixed) / widths[:, None]

    def bisect(_: int, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (bracket[0] + bracket[1]) / 2
        is_low = special.ndtr(standardised(middle)).mean(1) < share
        return xp.where(is_low, middle, bracket[0]), xp.where(is_low, bracket[1], middle)

    shift = widths * special.ndtri(share)
    low, high = control.fori_loop(
        0, _BISECTIONS, bisect, (fixed.min(1) + shift, fixed.max(1) + shift)
    )
    found = (low + high) / 2
    # By the implicit function theorem, the quantile moves with the normals that are dense there.
    z = standardised(found)
    log_densities = -(z**2) / 2
    motion = (softmax(log_densities.T).T * (centres + z * sds[:, None])).sum(1)
    density = xp.exp(log_densities).mean(1) / (widths * (2 * xp.pi) ** 0.5)
    motion = motion + tail / xp.where(density > 0, density, xp.inf)
    return found + (motion - stop_gradient(motion))
