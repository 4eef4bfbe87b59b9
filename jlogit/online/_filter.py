"""Assumed density filtering with a full covariance, kept as a square root."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float

from jlogit._core.arrays import accumulate, matmul
from jlogit._core.records import record
from jlogit._data import Rows
from jlogit._gaussian import belief as beliefs
from jlogit._gaussian.belief import Belief
from jlogit._gaussian.evidence import axes


@record
class Filtered:
    """A belief whose mean is Kahan's sum, since late rows move it by less than its last bit.

    Attributes:
        compensation: How far rounding has left ``belief.loc`` above the true sum.
    """

    belief: Belief
    compensation: Float[Array, " weights"]


def aligned(prior: Belief) -> Belief:
    """The same belief, with a root in which softmax contrasts can narrow far below their shift."""
    return dataclasses.replace(prior, root=axes(prior))


def start(belief: Belief) -> Filtered:
    return Filtered(belief, jnp.zeros_like(belief.loc))


def step(state: Filtered, row: Rows) -> tuple[Filtered, tuple[Array, Array]]:
    """The state after one row, and the moments of its scores before; NaN if they overflow."""
    belief = state.belief
    mean, loadings = beliefs.whiten(belief, row.x, row.offset)
    scale = belief.likelihood.scale_of(loadings)
    slope, shrink = belief.likelihood.joint_site(mean, scale, row.y, row.weight)
    loadings = jnp.atleast_2d(loadings)
    is_sound = jnp.isfinite(mean.sum() + scale.sum() + slope.sum() + shrink.sum())
    slope, shrink, loadings = (jnp.where(is_sound, part, 0) for part in (slope, shrink, loadings))

    columns = matmul(belief.root, loadings.T)
    loc, compensation = accumulate(
        (belief.loc, state.compensation), _product(columns, slope[:, None])[:, 0]
    )
    root = belief.root - _product(_product(columns, shrink), loadings)
    learned = Filtered(dataclasses.replace(belief, loc=loc, root=root), compensation)
    return learned, (jnp.where(is_sound, mean, jnp.nan), scale)


def _product(a: Array, b: Array) -> Array:
    # Written as a broadcast, an outer product fuses with the sum that follows it.
    return a * b if len(b) == 1 else matmul(a, b)
