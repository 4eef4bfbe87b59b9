"""Weights that change between rows."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array

from jlogit._core.arrays import root_of
from jlogit._core.records import record
from jlogit._gaussian import Belief


@record
class Drift:
    """After each row, the belief moves the share `forgetting` of the way back to `prior`, and the
    weights take a random step whose covariance is `rate` times the prior's."""

    prior: Belief
    rate: Array
    forgetting: Array

    def after(self, num_rows: Array) -> tuple[Array, Array]:
        """The factor on the distance from the prior mean, and the prior covariances added."""
        log_kept = jnp.log1p(-self.forgetting)
        forgotten = -jnp.expm1(num_rows * log_kept)
        is_forgetting = self.forgetting > 0
        num_steps = jnp.where(
            is_forgetting,
            forgotten / jnp.where(is_forgetting, self.forgetting, 1),
            num_rows * (1 + (num_rows - 1) * log_kept / 2),
        )
        return jnp.exp(num_rows * log_kept / 2), forgotten + self.rate * num_steps

    def applied(self, belief: Belief, num_rows: int) -> Belief:
        """A belief with a full covariance, `num_rows` later."""
        kept, added = self.after(jnp.asarray(num_rows, belief.loc.dtype))
        loc = belief.loc + (kept - 1) * (belief.loc - self.prior.loc)
        roots = jnp.concatenate([kept * belief.root, root_of(added) * self.prior.root], 1)
        return dataclasses.replace(belief, loc=loc, root=square(roots))


def square(wide_root: Array) -> Array:
    """A lower triangular square root of ``wide_root @ wide_root.T``, without forming that."""
    return jnp.linalg.qr(wide_root.T, mode="r").T
