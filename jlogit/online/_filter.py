"""Assumed density filtering with a full covariance, kept as a square root."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float

from jlogit._core.arrays import accumulate, matmul
from jlogit._core.records import record
from jlogit.bayes._belief import Belief
from jlogit.bayes._evidence import axes
from jlogit.online import _scores, _sites
from jlogit.online._rows import Rows


@record
class Filtered:
    """A belief whose mean is a compensated sum, since late rows move it by less than its last bit.

    Attributes:
        excess: How far rounding has left ``belief.loc`` above the true sum.
    """

    belief: Belief
    excess: Float[Array, " weights"]


def aligned(prior: Belief) -> Belief:
    """The same belief, with a root in which softmax contrasts can narrow far below their shift."""
    return dataclasses.replace(prior, root=axes(prior))


def start(belief: Belief) -> Filtered:
    return Filtered(belief, jnp.zeros_like(belief.loc))


def step(state: Filtered, row: Rows) -> tuple[Filtered, tuple[Array, Array]]:
    """The state after one row, and the moments of its scores before; NaN if they overflow."""
    belief = state.belief
    mean, loadings = _scores.whitened(belief, row.x, row.offset)
    spread = _scores.spread(belief, loadings)
    if belief.num_classes is None:
        site = _sites.binary(belief.link, mean, spread, row.y, row.weight)
        slope, shrink = site.slope[None], (site.curvature / (1 + jnp.sqrt(site.ratio)))[None, None]
        loadings = loadings[None]
    else:
        covariance = matmul(spread, spread.T)
        slope, precision_root = _sites.softmax(mean, covariance, row.y, row.weight)
        left, right = _sites.shrinkage(precision_root, covariance)
        shrink = matmul(left.T, right)
    is_sound = jnp.isfinite(mean.sum() + spread.sum() + slope.sum() + shrink.sum())
    slope, shrink, loadings = (jnp.where(is_sound, part, 0) for part in (slope, shrink, loadings))

    columns = matmul(belief.root, loadings.T)
    loc, excess = accumulate((belief.loc, state.excess), _product(columns, slope[:, None])[:, 0])
    root = belief.root - _product(_product(columns, shrink), loadings)
    learned = Filtered(dataclasses.replace(belief, loc=loc, root=root), excess)
    return learned, (jnp.where(is_sound, mean, jnp.nan), spread)


def _product(a: Array, b: Array) -> Array:
    # Written as a broadcast, an outer product fuses with the sum that follows it.
    return a * b if len(b) == 1 else matmul(a, b)
