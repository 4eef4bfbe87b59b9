"""The log-probability of an interval under a link's distribution, and its derivatives.

``F(upper) - F(lower)`` would cancel in either tail. It equals
``F(upper) * (1 - F(lower)) * (1 - exp(-delta))``, where `delta` is the difference between the
log-odds of ``F`` at the two ends, and each of those factors is accurate.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array

from jlogit._core.backend import stop_gradient, xp
from jlogit.links import Link

# The upper end is ignored if the tail above it is smaller, by this many nats, than that above the
# lower end.
_NEGLIGIBLE = 80.0


class _Order(NamedTuple):
    """One order of derivative: of the outer factors' logs, of the upper log-odds, of `delta`."""

    upper: Array
    lower: Array
    upper_odds: Array
    delta: Array


class Interval(NamedTuple):
    """From `edge` to ``edge + width``. Without one of its ends, the width is zero."""

    link: Link
    edge: Array
    width: Array
    has_lower: Array
    has_upper: Array

    def log_prob(self) -> Array:
        (value,), is_closed = self._terms(1)
        return _log_prob(value, is_closed)

    def log_prob_and_gradient(self) -> tuple[Array, Array, Array]:
        """The value, and its derivatives in the edge and in the width."""
        (value, first), is_closed = self._terms(2)
        rate = _rate(value.delta, is_closed)
        return (
            _log_prob(value, is_closed),
            first.upper + first.lower + rate * first.delta,
            first.upper + rate * first.upper_odds,
        )

    def curvature(self, floor: float) -> tuple[Array, Array, Array]:
        """Minus the Hessian's three entries. Its diagonal is at least `floor` times the slopes."""
        (value, first, second), is_closed = self._terms(3)
        rate = _rate(value.delta, is_closed)
        upper = -second.upper - rate * second.upper_odds
        by_edge, by_width = rate * first.delta, rate * first.upper_odds
        edge_edge = by_edge * (by_edge + first.delta) - rate * second.delta
        least = floor * xp.abs(first.upper)
        return (
            edge_edge - second.upper - second.lower + least + floor * xp.abs(first.lower),
            upper + by_edge * (by_width + first.upper_odds) + least,
            upper + by_width * (by_width + first.upper_odds) + least,
        )

    def _terms(self, orders: int) -> tuple[list[_Order], Array]:
        """The terms of each order below `orders`, and where both ends matter."""
        link, low, high = self.link, self.edge, self.edge + self.width
        # Beyond a negligible end the link's derivatives may overflow, so it is not evaluated there.
        beyond_low, beyond_high = (link.log_sf(stop_gradient(end)) for end in (low, high))
        is_far = self.has_lower & (beyond_low - beyond_high > _NEGLIGIBLE)
        has_upper = self.has_upper & ~(is_far | (self.has_lower & (beyond_low == -np.inf)))
        is_closed = self.has_lower & has_upper & xp.isfinite(low)
        # For so narrow an interval the ends' rounding would show, and the trapezoid rule is exact.
        eps = float(xp.finfo(low.dtype).eps)
        is_thin = self.width < xp.maximum(eps ** (1 / 3), eps ** (1 / 2) * xp.abs(low))
        ends = xp.stack([xp.where(self.has_lower, low, 0), xp.where(has_upper, high, 0)])
        tails = [link.derivatives(order, ends) for order in range(min(orders + 1, 3))]
        odds = [xp.where(is_closed, log_cdf - log_sf, 0) for log_cdf, log_sf in tails]

        def terms(order: int) -> _Order:
            delta = odds[order][1] - odds[order][0]
            if order < 2:
                delta = xp.where(is_thin, self.width * odds[order + 1].mean(0), delta)
            return _Order(
                xp.where(has_upper, tails[order][0][1], 0),
                xp.where(self.has_lower, tails[order][1][0], 0),
                odds[order][1],
                xp.where(is_closed, delta, 1),
            )

        return [terms(order) for order in range(orders)], is_closed


def _log_prob(value: _Order, is_closed: Array) -> Array:
    return value.upper + value.lower + xp.where(is_closed, xp.log(-xp.expm1(-value.delta)), 0)


def _rate(delta: Array, is_closed: Array) -> Array:
    """The derivative of ``log(1 - exp(-delta))``."""
    return xp.where(is_closed, xp.exp(-delta) / -xp.expm1(-delta), 0)
