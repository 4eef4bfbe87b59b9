"""Families of positive amounts, such as waiting times."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jlogit._core import control
from jlogit._core.derivatives import derivative
from jlogit._core.records import record
from jlogit.expfam import _rows
from jlogit.expfam._family import Family, Regularisation, Scorer
from jlogit.expfam._rows import Assignment
from jlogit.expfam._special import itakura_saito, log_gamma, log_gamma_rest, log_ratio, share


class Exponential(Family):
    """Independent exponential columns. The natural parameters are minus the rates."""

    def statistic(self, x: Array) -> Array:
        return x

    def log_partition(self, natural: Array) -> Array:
        return -jnp.log(-natural).sum(-1)

    def in_support(self, x: Array) -> Array:
        return (x >= 0) & (x < jnp.inf)

    def to_mean(self, natural: Array) -> Array:
        return -1 / natural

    def to_natural(self, mean: Array) -> Array:
        return -1 / mean

    def sample(self, key: Array, natural: Array) -> Array:
        return jax.random.exponential(key, natural.shape, natural.dtype) / -natural

    def _support(self, column: int) -> str:
        return "Exponential takes finite values that are not negative"

    def _flaw(self, column: int, name: int) -> str:
        return f"column {name} is zero throughout it. Drop the column."

    def _estimate(self, moments: Array, weights: Array, options: Regularisation) -> tuple:
        stack = -weights[:, None] / moments
        return self, stack, ~jnp.isfinite(stack)

    def _mean(self, params: Array) -> Array:
        return self.to_mean(params)

    def _linear(self, columns: int) -> np.ndarray:
        return np.arange(columns)

    def _contrast(self, stack: Array) -> tuple[Array, Array]:
        slowest = stack.max(0)
        return stack - slowest, log_ratio(-stack, -slowest).sum(1)

    def _scorer(self, stack: Array) -> Scorer:
        slowest, (coef, intercept) = stack.max(0), self._contrast(stack)
        return lambda x: (
            _rows.times(x, coef) + intercept,
            (x * slowest).sum(1) - self.log_partition(slowest),
        )

    def _numpyro(self, distributions: Any, params: Array) -> Any:
        return distributions.Exponential(-params).to_event(1)


@record
class GammaParams:
    shape: Float[Array, " columns"]
    mean: Float[Array, " columns"]


@record
class GammaMoments:
    """Each class's mean and its ``log(mean) - mean(log)``, which would cancel if kept apart."""

    mean: Float[Array, "classes columns"]
    gap: Float[Array, "classes columns"]


def _shape(gap: Array) -> Array:
    """Solve ``log(shape) - digamma(shape) = gap`` by Newton's method on ``1 / shape``."""

    def step(_: Array, inverse: Array) -> Array:
        implied = lambda inverse: -derivative(log_gamma_rest)(1 / inverse)  # noqa: E731
        value, slope = jax.jvp(implied, (inverse,), (inverse,))
        return inverse * (1 - (value - gap) / slope)

    # The start is within 2% of the root.
    return 1 / control.fori_loop(
        0, 4, step, 12 * gap / (3 - gap + jnp.sqrt((gap - 3) ** 2 + 24 * gap))
    )


class Gamma(Family):
    """Independent gamma columns.

    The statistic is `x` and then ``log(x)``, with natural parameters ``-rate`` and ``shape - 1``.
    """

    def statistic(self, x: Array) -> Array:
        return jnp.concatenate([x, jnp.log(x)], -1)

    def log_partition(self, natural: Array) -> Array:
        linear, logarithmic = jnp.split(natural, 2, -1)
        return (log_gamma(logarithmic + 1) - (logarithmic + 1) * jnp.log(-linear)).sum(-1)

    def in_support(self, x: Array) -> Array:
        return (x > 0) & (x < jnp.inf)

    def in_domain(self, natural: Array) -> Array:
        linear, logarithmic = jnp.split(jnp.real(natural), 2, -1)
        return ((linear < 0) & (logarithmic > -1) & jnp.isfinite(linear + logarithmic)).all(-1)

    def to_natural(self, mean: Array) -> Array:
        values, logs = jnp.split(mean, 2, -1)
        return self._natural(GammaParams(_shape(jnp.log(values) - logs), values))

    def sample(self, key: Array, natural: Array) -> Array:
        return self._draw_one(key, natural)

    def _support(self, column: int) -> str:
        return "Gamma takes finite values above zero"

    def _flaw(self, column: int, name: int) -> str:
        return f"column {name} is constant within it. Drop the column."

    def _width(self, columns: int, count: int) -> int:
        return columns * count

    def _summarise(self, x: Array, assignment: Assignment) -> GammaMoments:
        def of_class(weights: Array) -> GammaMoments:
            shares = share(weights, weights.sum())[:, None]
            anchor = lax.stop_gradient(x[weights.argmax()])
            mean = anchor + (shares * (x - anchor)).sum(0)
            return GammaMoments(mean, (shares * itakura_saito(x, mean)).sum(0))

        return jax.vmap(of_class, 1)(assignment.matrix)

    def _merge(self, a: Any, weight_a: Array, b: Any, weight_b: Array) -> GammaMoments:
        share_a, share_b = (share(w, weight_a + weight_b)[:, None] for w in (weight_a, weight_b))
        mean_a, mean_b = jnp.where(share_a > 0, a.mean, 1), jnp.where(share_b > 0, b.mean, 1)
        mean = jnp.where(mean_a == mean_b, mean_a, share_a * mean_a + share_b * mean_b)
        gap_a, gap_b = a.gap + itakura_saito(mean_a, mean), b.gap + itakura_saito(mean_b, mean)
        return GammaMoments(mean, share_a * gap_a + share_b * gap_b)

    def _estimate(self, moments: Any, weights: Array, options: Regularisation) -> tuple:
        shape = _shape(moments.gap)
        return self, GammaParams(shape, moments.mean), ~jnp.isfinite(shape)

    def _natural(self, params: GammaParams) -> Array:
        return jnp.concatenate([-params.shape / params.mean, params.shape - 1], -1)

    def _params(self, natural: Array) -> GammaParams:
        linear, logarithmic = jnp.split(natural, 2, -1)
        return GammaParams(logarithmic + 1, (logarithmic + 1) / -linear)

    def _mean(self, params: GammaParams) -> Array:
        return params.mean

    def _linear(self, columns: int) -> np.ndarray:
        return np.arange(columns)

    def _scorer(self, stack: GammaParams) -> Scorer:
        rest = log_gamma_rest(stack.shape).sum(1)
        return lambda x: (
            -(stack.shape * itakura_saito(x[:, None], stack.mean)).sum(2) - rest,
            -jnp.log(x).sum(1),
        )

    def _kl(self, p: GammaParams, other: Family, q: GammaParams) -> Array:
        rest, slope = jax.jvp(log_gamma_rest, (p.shape,), (q.shape - p.shape,))
        return (
            q.shape * itakura_saito(p.mean, q.mean) + log_gamma_rest(q.shape) - rest - slope
        ).sum()

    def _draw(self, key: Array, stack: GammaParams, labels: Array) -> Array:
        rows = _rows.member_of(stack, labels)
        return jax.random.gamma(key, rows.shape, dtype=rows.mean.dtype) * (rows.mean / rows.shape)

    def _numpyro(self, distributions: Any, params: GammaParams) -> Any:
        return distributions.Gamma(params.shape, params.shape / params.mean).to_event(1)
