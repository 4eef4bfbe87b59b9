"""The NumPyro distributions that jlogit's models need and NumPyro lacks."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array
from numpyro.distributions import Distribution, Normal, constraints

from jlogit._core import control
from jlogit._core.arrays import AnyArray, is_traced, weighted
from jlogit._gaussian.layout import scores_first
from jlogit.likelihoods import Likelihood


class Labels(Distribution):
    """The labels of any likelihood, given its scores along the last axis.

    Unlike NumPyro's Bernoulli, it takes links, weights and proportions, and is exact at zero.
    """

    pytree_data_fields = ("scores", "weight")
    pytree_aux_fields = ("likelihood",)

    def __init__(self, scores: Array, weight: AnyArray | None, likelihood: Likelihood) -> None:
        self.scores, self.weight, self.likelihood = scores, weight, likelihood
        rows = jnp.shape(scores)[: jnp.ndim(scores) - len(likelihood.score_shape)]
        super().__init__(rows, validate_args=False)

    @constraints.dependent_property(event_dim=0)  # pyright: ignore[reportArgumentType]
    def support(self) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        count = self.likelihood.num_outcomes
        return constraints.real if count is None else constraints.integer_interval(0, count - 1)

    @control.default_promotion
    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        self.likelihood.need_outcomes("drawing labels")
        log_probs = self.likelihood.log_probs(scores_first(self.likelihood, self.scores))
        shape = (*sample_shape, *self.batch_shape)
        labels = jax.random.categorical(key, jnp.moveaxis(log_probs, 0, -1), shape=shape)
        return jnp.where(jnp.isnan(log_probs).any(0), -1, labels.astype(jnp.int32))

    @control.default_promotion
    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        likelihood, dtype = self.likelihood, self.scores.dtype
        if not is_traced(value, self.weight):
            likelihood.check_labels(value, self.weight)
        y = likelihood.encode(value, dtype, self.weight)
        shape = (*jnp.broadcast_shapes(y.shape, self.batch_shape), *likelihood.score_shape)
        scores = scores_first(likelihood, jnp.broadcast_to(self.scores, shape))
        if self.weight is None:
            return likelihood.log_prob(scores, y)
        weight = jnp.asarray(self.weight, dtype)
        log_probs = likelihood.log_prob(scores, jnp.where(weight == 0, 0, y))
        return weighted(jnp.where(weight >= 0, weight, jnp.nan), log_probs)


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
