"""The NumPyro distributions that jlogit's models need and NumPyro lacks."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array
from numpyro.distributions import Distribution, Normal, constraints

from jlogit._core.arrays import AnyArray, weighted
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


class Uncentred(Distribution):
    """Weights that are standard normal once the columns are centred.

    The event is read as tables of ``(len(origin), classes)``. In each, the row `intercept` is
    standard normal around minus the sum of the others times `origin`, which is zero in that row.
    """

    pytree_data_fields = ("origin",)
    pytree_aux_fields = ("intercept", "classes")

    def __init__(self, shape: tuple[int, ...], origin: Array, intercept: int, classes: int) -> None:
        self.origin, self.intercept, self.classes = origin, intercept, classes
        super().__init__(event_shape=shape, validate_args=False)

    @constraints.dependent_property(is_discrete=False)  # pyright: ignore[reportArgumentType]
    def support(self) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        return constraints.independent(constraints.real, self.event_dim)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        noise = jax.random.normal(key, (*sample_shape, *self.event_shape), self.origin.dtype)
        return self._moved(noise, -self.origin)

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        one = jnp.ones((), self.origin.dtype)
        log_probs = Normal(0 * one, one).log_prob(self._moved(jnp.asarray(value), self.origin))
        return jnp.sum(log_probs, tuple(range(-self.event_dim, 0)))

    def _moved(self, values: Array, origin: Array) -> Array:
        tables = values.reshape(-1, len(origin), self.classes)
        shifts = (origin[None, :, None] * tables).sum(1)
        return tables.at[:, self.intercept].add(shifts).reshape(values.shape)
