"""Integrals of a log-likelihood against one normal score, at any width.

A link bends within a few units of zero while the normal may be thousands wide, which defeats
Gauss-Hermite. The trapezoid rule in ``asinh(score)`` resolves both scales.

The nodes take a new first axis, so the rules that predictions use broadcast over arrays of rows.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Array

from jlogit._core import control
from jlogit._core.arrays import root_of
from jlogit._core.backend import softmax, stop_gradient, xp
from jlogit._core.derivatives import ratio

NODES = 64
# The nodes cover this many standard deviations on each side.
_SPAN = 6.5
# Within this distance of a score of zero the nodes are evenly spaced.
_CORE = 2.0
# Nodes and masses, exact to about 1e-8 for a score whose standard deviation is at most 1.
HERMITE = np.polynomial.hermite_e.hermegauss(16)
# If a log-likelihood differs by more at Hermite's two middle nodes, it tilts the normal past them.
_MAX_TILT = 0.8
# A log-likelihood is rough if it rounds by this many nats, and quadratic between two scores if its
# second derivatives there differ by less than this share.
_ROUGH, _NEARLY_EQUAL = 1e-3, 0.1

# (order, scores) -> that derivative of one row's log-likelihood.
Derivatives = Callable[[int, Array], Array]


class Masses(NamedTuple):
    """A standard normal times a likelihood, as masses on nodes, in units of ``exp(log_unit)``."""

    nodes: Array
    masses: Array
    log_unit: Array

    @property
    def log_total(self) -> Array:
        return self.log_unit + xp.log(_total(self.masses))

    def moments(self) -> tuple[Array, Array]:
        """The mean and the variance."""
        total = _total(self.masses)
        mean = _total(self.masses * self.nodes) / total
        return mean, _total(self.masses * (self.nodes - mean) ** 2) / total


def _beside(per_node: np.ndarray, mean: Array) -> Array:
    return xp.asarray(per_node.reshape(-1, *[1] * mean.ndim), mean.dtype)


def _is_wide(middle: Array, sd: Array) -> Array:
    return (sd > 1) & (xp.abs(middle) < 2 * _SPAN * sd)


def _rule(mean: Array, sd: Array, focus: Array | float = 0.0) -> tuple[Array, Array, Array]:
    """Nodes for a standard normal ``e``, the scores ``mean + sd * e``, and the nodes' spacing.

    The nodes cover the neighbourhood of ``e = focus``. Nothing here has a derivative.
    """
    mean, sd, focus = stop_gradient((mean, sd, focus))
    grid = _beside(np.linspace(-1, 1, NODES), mean)
    middle = mean + sd * focus
    is_wide = _is_wide(middle, sd)
    low, high = xp.arcsinh((middle + _beside(np.array([-_SPAN, _SPAN]), middle) * sd) / _CORE)
    growth = xp.exp((high + low) / 2 + (high - low) / 2 * grid)
    even, stretched = focus + _SPAN * grid, _CORE * (growth - 1 / growth) / 2
    width = xp.where(is_wide, sd, 1)
    stretch = _CORE * (growth + 1 / growth) / 2 / width * (high - low) / 2
    return (
        xp.where(is_wide, (stretched - mean) / width, even),
        xp.where(is_wide, stretched, mean + sd * even),
        xp.where(is_wide, stretch, _SPAN) * (2 / (NODES - 1) * (2 * xp.pi) ** -0.5),
    )


def normal_rule(mean: Array, sd: Array) -> tuple[Array, Array]:
    """Weights and scores for a mean over ``N(mean, sd**2)``."""
    nodes, _, spacing = _rule(mean, sd)
    return softmax(xp.log(spacing) - nodes**2 / 2), mean + sd * nodes


class Rule(NamedTuple):
    """Nodes ``e`` of a standard normal with their weights, and the scores ``mean + sd * e``.

    Under a wide normal, a second derivative's mean is a tiny difference of large terms. So there
    the density is differentiated in place of the function: the scores stay, and their mass moves.
    """

    nodes: Array
    weights: Array
    scores: Array
    is_wide: Array


def moving_rule(mean: Array, sd: Array, focus: Array | float = 0.0) -> Rule:
    nodes, scores, spacing = _rule(mean, sd, focus)
    is_wide = _is_wide(mean + sd * focus, sd)
    fixed_mean, fixed_sd = stop_gradient((mean, sd))
    motion, width = mean - fixed_mean + (sd - fixed_sd) * nodes, xp.where(is_wide, sd, 1)
    scores = scores + xp.where(is_wide, 0, motion)
    nodes = nodes - xp.where(is_wide, motion, 0) / width
    weights = spacing * xp.exp(-(nodes**2) / 2) * (1 + (stop_gradient(width) - width) * (1 / width))
    return Rule(nodes, weights, scores, is_wide)


def expectations(
    function: Derivatives, orders: int, mean: Array, sd: Array, focus: Array | float = 0.0
) -> list[Array]:
    """Normal means of ``function(k, score)``, a `k`-th derivative, for k below `orders`."""
    nodes, weights, scores, is_wide = moving_rule(mean, sd, focus)
    # The nodes are sparse far from zero, so the mass that they miss is put at the mean.
    fixed_mean = stop_gradient(mean)
    centres = [xp.where(is_wide, function(k, fixed_mean), 0) for k in range(min(orders, 2))]
    terms = [function(k, scores) - centre for k, centre in enumerate(centres)]
    if orders > 2:
        by_parts = terms[1] * nodes / xp.where(is_wide, sd, 1)
        terms.append(xp.where(is_wide, by_parts, function(2, scores)))
    return [(weights * t).sum() + centre for t, centre in zip(terms, [*centres, 0], strict=False)]


def _total(terms: Array) -> Array:
    """The sum over the nodes. XLA spends two kernels on a sum of more than 32 terms."""
    return (terms if len(terms) <= 32 else xp.add(*xp.split(terms, 2))).sum(0)


def tilted(function: Derivatives, mean: Array, sd: Array) -> Masses:
    """The standardised score times a likelihood that bends near a score of zero."""

    def log_likelihood(nodes: Array) -> Array:
        return function(0, mean + sd * nodes)

    # A surprising label moves the mass many standard deviations toward a score of zero.
    farthest = xp.where(sd > 0, xp.clip(ratio(-mean, sd), -256, 256), 0)
    farthest = stop_gradient(farthest)
    candidates = farthest * _beside(np.linspace(0, 1, NODES) ** 2, mean)
    best = xp.argmax(log_likelihood(candidates) - candidates**2 / 2, 0)
    focus = farthest * (best.astype(mean.dtype) / (NODES - 1)) ** 2
    nodes, _, spacing = _rule(mean, sd, focus)
    return _scaled(nodes, spacing, log_likelihood(nodes) - nodes**2 / 2)


def _scaled(nodes: Array, spacing: Array, log_density: Array) -> Masses:
    top = stop_gradient(xp.maximum(*xp.split(log_density, 2)).max(0))
    top = xp.where(top > -xp.inf, top, 0)
    return Masses(nodes, spacing * xp.exp(log_density - top), top)


def differences(function: Derivatives, origin: Array, scores: Array) -> Array:
    """The log-likelihood at `scores` less that at `origin`.

    A very sharp one, as of a count of millions, is a difference of large terms whose rounding
    hides its shape. Where it is nearly quadratic, its gradient is then integrated instead.
    """
    (value, first, second), (at, first_at, second_at) = (
        [function(order, place) for order in range(3)] for place in (scores, origin)
    )
    step, rounding = scores - origin, xp.finfo(origin.dtype).eps * (1 + xp.abs(origin))
    is_rough = rounding * xp.abs(second_at) > _ROUGH
    is_quadratic = xp.abs(second - second_at) < _NEARLY_EQUAL * xp.abs(second_at)
    integral = step / 2 * (first + first_at) - step**2 / 12 * (second - second_at)
    return xp.where(is_rough & is_quadratic, integral, value - at)


def around_mode(function: Derivatives, mean: Array, sd: Array, curvature: Array) -> Masses:
    """`tilted` for a likelihood of any place and width, on nodes that crowd around the mode.

    They resolve the `curvature` given or that at the mode, whichever is greater.
    """

    def bisect(k: Array, place: Array) -> Array:
        is_rising = sd * function(1, mean + sd * xp.sinh(place)) > xp.sinh(place)
        return place + xp.where(is_rising, 8, -8) * xp.exp2(-k.astype(place.dtype))

    mode = xp.sinh(stop_gradient(control.fori_loop(0, 32, bisect, xp.zeros_like(mean))))
    curvature = xp.maximum(curvature, -function(2, mean + sd * mode))
    narrowest = stop_gradient(1 / xp.hypot(1, root_of(curvature) * sd))
    end = xp.arcsinh(7 / narrowest)
    grid = _beside(np.linspace(-1, 1, 2 * NODES), mean) * end
    steps = narrowest * xp.sinh(grid)
    spacing = narrowest * xp.cosh(grid) * end * (2 / (2 * NODES - 1) * (2 * xp.pi) ** -0.5)
    peak = mean + sd * mode
    log_density = differences(function, peak, peak + sd * steps) - steps * (mode + steps / 2)
    found = _scaled(mode + steps, spacing, log_density)
    return found._replace(log_unit=found.log_unit + function(0, peak) - mode**2 / 2)


def summarised(function: Derivatives, mean: Array, sd: Array) -> tuple[Array, Array, Array]:
    """The `log_total` and `moments` of `tilted`, by Gauss-Hermite wherever that is exact."""
    nodes, masses = (_beside(part, mean) for part in HERMITE)
    values = function(0, mean + xp.minimum(sd, 1) * nodes)
    below, above = values[len(nodes) // 2 - 1], values[len(nodes) // 2]
    narrow = Masses(nodes, masses / masses.sum() * xp.exp(xp.minimum(values - above, 40)), above)
    is_resolved = (sd <= 1) & (xp.abs(above - below) <= _MAX_TILT)

    def summary(found: Masses) -> tuple[Array, Array, Array]:
        return found.log_total, *found.moments()

    return control.replace_where(
        ~is_resolved, lambda: summary(tilted(function, mean, sd)), summary(narrow)
    )
