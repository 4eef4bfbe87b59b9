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
        is_nan = jnp.isnan(self.scores)
        if self.num_classes is None:
            labels = jax.random.bernoulli(key, self.link.inverse(self.scores), shape)
        else:
            labels, is_nan = jax.random.categorical(key, self.scores, shape=shape), is_nan.any(-1)
        return jnp.where(is_nan, -1, labels.astype(jnp.int32))

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        if self.weight is None:
            return self._unweighted(value)
        weight = jnp.asarray(self.weight, self.scores.dtype)
        # Padding may hold any label, and 1 is valid in every coding.
        log_probs = self._unweighted(jnp.where(weight == 0, 1, value))
        return weighted(jnp.where(weight >= 0, weight, jnp.nan), log_probs)

    def _unweighted(self, labels: Any) -> Array:
        if self.num_classes is None:
            return bernoulli_log_prob(self.scores, labels, link=self.link)
        return categorical_log_prob(self.scores, labels)
