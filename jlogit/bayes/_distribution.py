"""The distribution of weights whose prior is on centred columns."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array
from numpyro.distributions import Distribution, Normal, constraints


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
