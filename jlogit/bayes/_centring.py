"""Coordinates for group effects that suit small and large groups alike.

Non-centred effects sample well while a group's rows say little. Once the rows fix the group's
scores, its effects must move against the shared weights and the spread, along a narrow curved
valley, which these coordinates follow. Like `_whitening`, they leave the posterior as it is.
"""

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, Float, Int

from jlogit._core.arrays import einsum
from jlogit._core.records import record
from jlogit._gaussian.evidence import Evidence


@record
class Centring:
    """What the rows say about each group's effects, in units of the prior's `group_scale`.

    Attributes:
        information: The precision that they give each effect while its others are unknown.
        projector: Summed over a group, it turns a change of the scores into one of the effects.
    """

    information: Float[Array, "groups effects"]
    projector: Float[Array, "rows effects"]
    groups: Int[Array, " rows"]

    def place(self, position: Array, spread: Array, change: Array) -> tuple[Array, Array]:
        """The standardised effects at `position`, and the log-Jacobian.

        `change` is how far the shared weights have moved each row's scores from the pilot's.
        """
        terms = einsum("ne,n...->ne...", self.projector, change)
        moved = jax.ops.segment_sum(terms, self.groups, len(position))
        precision = 1 + spread**2 * self.information
        width, gain = jax.lax.rsqrt(precision), spread * self.information / precision
        if position.ndim == 2:
            return width * position - gain * moved, jnp.log(width).sum()
        # Rows say nothing about a shift of all classes, so that stays non-centred.
        shift = position.mean(-1, keepdims=True)
        moved -= moved.mean(-1, keepdims=True)
        effects = shift + width[..., None] * (position - shift) - gain[..., None] * moved
        return effects, (position.shape[-1] - 1) * jnp.log(width).sum()


def centring_of(
    evidence: Evidence, scores: Array, columns: Array, groups: Array, num_groups: int
) -> Centring:
    """From the curvature at the pilot's `scores`. `columns` multiply the effects."""
    likelihood = evidence.likelihood
    curvature = likelihood.curvature(likelihood.constrain(scores.T), evidence.y, evidence.weight)
    own = likelihood.lower(likelihood.hessian_diagonal(curvature))
    own = own.sum(0) / (len(own) - 1) if likelihood.ignores_shift else own
    weighted_columns = jnp.maximum(own, 0)[:, None] * columns
    precision = jax.ops.segment_sum(
        weighted_columns[:, :, None] * columns[:, None], groups, num_groups
    )
    # The raised diagonal keeps columns that are collinear within a group factorable in float32.
    unit = jnp.broadcast_to(jnp.eye(columns.shape[1], dtype=columns.dtype), precision.shape)
    lower = jnp.linalg.cholesky(precision * (1 + 1e-3 * unit) + unit)
    covariance = cho_solve((lower, True), unit)
    information = jnp.maximum(1 / jnp.diagonal(covariance, axis1=1, axis2=2) - 1, 0)
    return Centring(information, einsum("nij,nj->ni", covariance[groups], weighted_columns), groups)
