"""Assumed density filtering with a full covariance, kept as a square root."""

import dataclasses

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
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


# The state after some rows, and the mean and scale of each row's scores before its turn.
Learned = tuple[Filtered, tuple[Array, Array]]


def aligned(prior: Belief) -> Belief:
    """The same belief, with a root in which softmax contrasts can narrow far below their shift."""
    return dataclasses.replace(prior, root=axes(prior))


def start(belief: Belief) -> Filtered:
    return Filtered(belief, jnp.zeros_like(belief.loc))


def step(state: Filtered, row: Rows) -> Learned:
    """The state after one row, and the moments of its scores before; NaN if they overflow."""
    belief = state.belief
    mean, loadings = beliefs.whiten(belief, row.x, row.offset)
    scale = belief.likelihood.scale_of(loadings)
    slope, shrink = belief.likelihood.joint_site(mean, scale, row.y, row.weight)
    loadings = jnp.atleast_2d(loadings)
    is_sound = jnp.isfinite(mean.sum() + scale.sum() + slope.sum() + shrink.sum())
    slope, shrink, loadings = (jnp.where(is_sound, part, 0) for part in (slope, shrink, loadings))

    columns = matmul(belief.root, loadings.T)
    change = _product(columns, slope[:, None])[:, 0]
    root = belief.root - _product(_product(columns, shrink), loadings)
    return moved(state, change, root), (jnp.where(is_sound, mean, jnp.nan), scale)


def moved(state: Filtered, change: Array, root: Array) -> Filtered:
    """The state with `change` added to its mean, and a new root."""
    loc, compensation = accumulate((state.belief.loc, state.compensation), change)
    return Filtered(dataclasses.replace(state.belief, loc=loc, root=root), compensation)


def informed(state: Filtered, information: Float[Array, "weights weights+1"]) -> Filtered:
    """The state after Gaussian sites, whose natural parameters are summed in `information`.

    It holds their precision and then their pull, the precision times the mean, in the coordinates
    where the belief is standard normal.
    """
    both = jnp.column_stack([state.belief.root.T, information[:, -1]])
    both = solve_triangular(factor(information[:, :-1]), both, lower=True)
    return moved(state, matmul(both[:, -1], both[:, :-1]), both[:, :-1].T)


def factor(gain: Array) -> Array:
    """The Cholesky factor of the identity plus `gain`."""
    identity = jnp.eye(len(gain), dtype=gain.dtype)
    return lax.linalg.cholesky(identity + gain, symmetrize_input=False)


def _product(a: Array, b: Array) -> Array:
    # Written as a broadcast, an outer product fuses with the sum that follows it.
    return a * b if len(b) == 1 else matmul(a, b)
