"""What follows from a log-likelihood of one score and its derivatives."""

import abc
from functools import partial

import jax.numpy as jnp
from jaxtyping import Array

from jlogit._core.arrays import standard_deviation, weighted
from jlogit._core.backend import special, xp
from jlogit._core.control import replace_where
from jlogit._quadrature import line
from jlogit.likelihoods._base import Likelihood, Site

# Gauss-Hermite resolves a row that leaves at least this share of its score's variance.
_LEAST_RATIO = 0.6


class OneScore(Likelihood):
    """A likelihood of one score per row, with labels encoded as floats."""

    @abc.abstractmethod
    def derivative(self, order: int, scores: Array, y: Array) -> Array:
        """The `order`-th derivative of the log-likelihood in the score, entry by entry."""

    def is_label(self, labels: Array) -> Array:
        return ~xp.isnan(labels)

    def log_prob(self, scores: Array, y: Array) -> Array:
        return self.derivative(0, scores, y)

    def gradient(self, scores: Array, y: Array) -> Array:
        return self.derivative(1, scores, y)

    def curvature(self, scores: Array, y: Array, weight: Array, floor: float = 0.0) -> Array:
        exact = -self.derivative(2, scores, y)
        if floor:
            least = floor * xp.abs(self.gradient(scores, y))
            exact = xp.where(xp.abs(exact) < least, least, exact)
        return weighted(weight, exact)

    def hessian_product(self, curvature: Array, change: Array) -> Array:
        return curvature * change

    def hessian_diagonal(self, curvature: Array) -> Array:
        return curvature

    def definite(self, curvature: Array) -> Array:
        return xp.abs(curvature)

    def scale_of(self, loadings: Array) -> Array:
        return standard_deviation(loadings)

    @property
    def nodes_per_row(self) -> int:
        return line.NODES

    def nodes(self, mean: Array, scale: Array) -> tuple[Array, Array]:
        weights, scores = line.normal_rule(mean, scale)
        return scores, weights

    def interval(self, mean: Array, scale: Array, tail: Array) -> tuple[Array, Array]:
        distance = scale * special.ndtri(tail)
        return self.link.inverse(mean + distance), self.link.inverse(mean - distance)

    def expected(self, orders: int, mean: Array, sd: Array, y: Array) -> list[Array]:
        """The mean of one row's log-likelihood and of its derivatives below order `orders`."""
        return line.expectations(partial(self.derivative, y=y), orders, mean, sd)

    def site(self, mean: Array, sd: Array, y: Array, weight: Array) -> Site:
        narrow = self._narrow_site(self._of_row(y, weight), mean, jnp.minimum(sd, 1))
        is_resolved = (sd <= 1) & (jnp.abs(narrow.slope) * sd <= 1) & (narrow.ratio >= _LEAST_RATIO)

        def wide() -> Site:
            safe = jnp.where(sd > 0, sd, 1)
            shift, ratio = self._moments_after(mean, safe, y, weight)
            return Site(shift / safe, (1 - ratio) / safe / safe, ratio)

        return replace_where(~is_resolved & (sd > 0) & (weight > 0), wide, narrow)

    def joint_site(self, mean: Array, scale: Array, y: Array, weight: Array) -> tuple[Array, Array]:
        # Potter's square-root update.
        site = self.site(mean, scale, y, weight)
        return site.slope[None], (site.curvature / (1 + jnp.sqrt(site.ratio)))[None, None]

    def _moments_after(
        self, mean: Array, sd: Array, y: Array, weight: Array
    ) -> tuple[Array, Array]:
        """The mean and variance of the standardised score once the row is seen."""
        return line.around_mode(self._of_row(y, weight), mean, sd, weight).moments()

    def _of_row(self, y: Array, weight: Array) -> line.Derivatives:
        return lambda order, scores: weighted(weight, self.derivative(order, scores, y))

    def _relative(self, function: line.Derivatives, origin: Array, scores: Array) -> Array | None:
        """The log-likelihood up to a constant, if that can be had with less rounding."""
        return None

    def _narrow_site(self, function: line.Derivatives, mean: Array, sd: Array) -> Site:
        """Gauss-Hermite on the log-likelihood's derivatives.

        Late in a stream a row moves the moments by less than their rounding error, so the changes
        are integrated and not the moments.
        """
        nodes, masses = (jnp.asarray(part, mean.dtype) for part in line.HERMITE)
        value, slope, hessian = (function(order, mean + sd * nodes) for order in range(3))
        middle = len(nodes) // 2
        relative = self._relative(function, mean, mean + sd * nodes)
        value = value if relative is None else relative
        mass = masses * jnp.exp(jnp.minimum(value - value[middle], 40))
        change = slope - slope[middle]
        total, first, second = jnp.stack([mass, mass * change, mass * (hessian + change**2)]).sum(1)
        curvature = (first / total) ** 2 - second / total
        return Site(slope[middle] + first / total, curvature, 1 - curvature * sd**2)
