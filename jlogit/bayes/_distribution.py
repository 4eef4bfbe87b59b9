"""jlogit's binary likelihood as a NumPyro distribution."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array
from numpyro.distributions import Distribution, constraints

from jlogit._arrays import AnyArray, weighted
from jlogit.likelihoods import bernoulli_log_prob
from jlogit.links import Link


class Bernoulli(Distribution):
    """Unlike NumPyro's, it takes any link, weights and proportions, and is exact at zero."""

    support = constraints.boolean  # pyright: ignore[reportAssignmentType, reportIncompatibleMethodOverride]
    pytree_data_fields = ("scores", "weight")
    pytree_aux_fields = ("link",)

    def __init__(self, scores: Array, weight: AnyArray | None, link: Link) -> None:
        self.scores, self.weight, self.link = scores, weight, link
        super().__init__(batch_shape=jnp.shape(scores), validate_args=False)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        shape = (*sample_shape, *self.batch_shape)
        return jax.random.bernoulli(key, self.link.inverse(self.scores), shape).astype(jnp.int32)

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        log_probs = bernoulli_log_prob(self.scores, value, link=self.link)
        if self.weight is None:
            return log_probs
        weight = jnp.asarray(self.weight, log_probs.dtype)
        return weighted(jnp.where(weight >= 0, weight, jnp.nan), log_probs)
