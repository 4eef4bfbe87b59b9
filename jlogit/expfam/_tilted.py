"""The exponential family that any base distribution generates."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jlogit._core import buckets
from jlogit._core.arrays import matmul
from jlogit._core.records import static
from jlogit.expfam import _rows
from jlogit.expfam._family import Family, Params, Scorer
from jlogit.expfam._joint import Joint
from jlogit.expfam._special import choose


class Points(Family):
    """All the mass on one row, so that a weighted sample is a mixture like any other."""

    def statistic(self, x: Array) -> Array:
        return x

    @property
    def _has_divergence(self) -> bool:
        return False

    def _support(self, column: int) -> str:
        return "a sample takes finite values, without NaN or inf"

    def _mean(self, params: Array) -> Array:
        return params

    def _mean_statistic(self, params: Array) -> Array:
        return params

    def _scorer(self, stack: Array) -> Scorer:
        def score(x: Array) -> tuple[Array, Array]:
            # A sample held in float32 still knows the float64 rows that it was made from.
            rounded = lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, jnp.finfo(jnp.float32).nmant)
            is_same = (x[:, None] == stack).all(2)
            is_same |= (rounded[:, None] == stack).all(2) & ~is_same.any(1, keepdims=True)
            return jnp.where(is_same, jnp.zeros((), x.dtype), -jnp.inf), jnp.zeros_like(x[:, 0])

        return score

    def _tilt(self, params: Array, step: Array) -> tuple[Array, Array]:
        return params, matmul(params, step)

    def _draw(self, key: Array, stack: Array, labels: Array) -> Array:
        return stack[labels]


class Tilted(Family):
    """The densities ``base(x) exp(statistic(x) @ natural)``, normalised.

    Attributes:
        base: A mixture, whose classes are summed out.
        is_linear: Whether the statistic is `x` itself and not that of the base's family.
        shift: Rows arrive less this, when the statistic is `x`.
    """

    base: Joint
    is_linear: bool = static()
    shift: Float[Array, " columns"] | None = None

    @property
    def _inner(self) -> Family:
        return self.base.family

    def statistic(self, x: Array) -> Array:
        if not self.is_linear:
            return self._inner.statistic(x)
        return x if self.shift is None else x + self.shift

    def log_partition(self, natural: Array) -> Array:
        return jax.nn.logsumexp(self._components(natural)[1])

    def log_base(self, x: Array) -> Array:
        scores, common = self._inner._scorer(self.base.params)(_rows.flat(x))
        scores += jax.nn.log_softmax(self.base.log_weights)
        return (jax.nn.logsumexp(scores, 1) + common).reshape(x.shape[:-1])

    def in_support(self, x: Array) -> Array:
        return self._inner.in_support(x)

    def sample(self, key: Array, natural: Array) -> Array:
        return self._draw_one(key, natural)

    def _components(self, natural: Array) -> tuple[Params, Array]:
        """A tilted mixture is a mixture of the tilted members: those, and their log-weights."""
        base, step, gain = self.base, natural, 0.0
        if self.is_linear:
            columns = base.num_columns
            step = jnp.zeros(self._inner._size(columns), natural.dtype)
            step = step.at[self._inner._linear(columns)].set(natural)
            origin = jnp.asarray(self._inner._origin(columns), base.log_weights.dtype)
            gain = matmul(natural, origin if self.shift is None else origin + self.shift)
        stack, gains = jax.vmap(self._inner._tilt, (0, None))(base.params, step)
        log_priors = jax.nn.log_softmax(base.log_weights)
        return stack, jnp.where(log_priors == -jnp.inf, -jnp.inf, log_priors + gains + gain)

    @property
    def _takes_sparse(self) -> bool:
        return self._inner._takes_sparse

    @property
    def _has_divergence(self) -> bool:
        return False

    def _support(self, column: int) -> str:
        return self._inner._support(column)

    def _statistic_names(self, names: tuple[str, ...]) -> tuple[str, ...] | None:
        return names if self.is_linear else self._inner._statistic_names(names)

    def _is_possible(self, x: Any) -> Array:
        return self._inner._is_possible(x)

    def _size(self, columns: int) -> int:
        return columns if self.is_linear else self._inner._size(columns)

    def _columns(self, size: int) -> int:
        return self.base.num_columns

    def _width(self, columns: int, count: int) -> int:
        return self._size(columns) + self._inner._width(columns, len(self.base.log_weights))

    def _movable(self, columns: int) -> np.ndarray:
        return self._inner._movable(columns)

    def _origin(self, columns: int) -> Any:
        return self._inner._origin(columns)

    def _moved(self, shift: Array) -> "Tilted":
        base = dataclasses.replace(self.base, family=self._inner._moved(shift))
        return Tilted(base, self.is_linear, shift if self.is_linear else None)

    def _padded(self) -> "Tilted":
        base = self.base
        if not (isinstance(self._inner, Points) and buckets.may_pad(base)):
            return self
        size = buckets.bucket(*base.params.shape)
        points: Any = buckets.padded(base.params, size)
        logs: Any = buckets.padded(base.log_weights, size, fill=-np.inf)
        return dataclasses.replace(self, base=Joint(Points(), points, logs, base.num_columns, size))

    def _mean(self, params: Array) -> Array:
        stack, log_weights = self._components(params)
        return (jax.nn.softmax(log_weights)[:, None] * jax.vmap(self._inner._mean)(stack)).sum(0)

    def _draw(self, key: Array, stack: Array, labels: Array) -> Array:
        first, second = jax.random.split(key)
        members, log_weights = jax.vmap(self._components)(stack)
        picks = labels * log_weights.shape[1] + choose(first, jax.nn.softmax(log_weights), labels)
        members = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), members)
        return self._inner._draw(second, members, picks)

    def _numpyro(self, distributions: Any, params: Array) -> Any:
        stack, log_weights = self._components(params)
        if len(log_weights) == 1:
            return self._inner._numpyro(distributions, _rows.member_of(stack, 0))
        mixing = distributions.Categorical(logits=log_weights)
        return distributions.MixtureSameFamily(mixing, self._inner._numpyro(distributions, stack))
