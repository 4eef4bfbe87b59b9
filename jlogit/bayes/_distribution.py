"""jlogit's likelihoods as a NumPyro distribution."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array
from numpyro.distributions import Distribution, constraints

from jlogit._arrays import AnyArray, weighted
from jlogit.likelihoods import bernoulli_log_prob, categorical_log_prob
from jlogit.links import Link


class Labels(Distribution):
    """Unlike NumPyro's Bernoulli, it takes links, weights and proportions, and is exact at zero."""

    pytree_data_fields = ("scores", "weight")
    pytree_aux_fields = ("link", "num_classes")

    def __init__(
        self, scores: Array, weight: AnyArray | None, link: Link, num_classes: int | None
    ) -> None:
        self.scores, self.weight, self.link, self.num_classes = scores, weight, link, num_classes
        shape = jnp.shape(scores)
        super().__init__(shape if num_classes is None else shape[:-1], validate_args=False)

    @constraints.dependent_property(is_discrete=True, event_dim=0)  # pyright: ignore[reportArgumentType]
    def support(self) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        return constraints.integer_interval(0, (self.num_classes or 2) - 1)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        shape = (*sample_shape, *self.batch_shape)
        if self.num_classes is not None:
            return jax.random.categorical(key, self.scores, shape=shape)
        return jax.random.bernoulli(key, self.link.inverse(self.scores), shape).astype(jnp.int32)

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        if self.num_classes is None:
            log_probs = bernoulli_log_prob(self.scores, value, link=self.link)
        else:
            log_probs = categorical_log_prob(self.scores, value)
        if self.weight is None:
            return log_probs
        weight = jnp.asarray(self.weight, log_probs.dtype)
        return weighted(jnp.where(weight >= 0, weight, jnp.nan), log_probs)
