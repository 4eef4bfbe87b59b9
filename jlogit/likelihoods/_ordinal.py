"""Ordered classes: the cumulative link model (McCullagh, 1980).

A row's scores are the gaps between the thresholds, which all rows share, and last
``x @ coef - thresholds[0]``. They are linear in the parameters, so the loss is convex wherever the
binary one is, and a gap keeps its digits however far the row lies. A label's probability is that of
an interval of the link's distribution, and depends only on the interval's edge and width.
"""

import dataclasses
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jlogit import links
from jlogit._core import checks, control
from jlogit._core.arrays import matmul, root_of, weighted
from jlogit._core.backend import special, xp
from jlogit._core.softmax import log_softmax
from jlogit._quadrature import cubature, line
from jlogit.likelihoods import _matching
from jlogit.likelihoods._base import SeveralScores, Site
from jlogit.likelihoods._interval import Interval

# Given the gaps, the last score has a rule of its own. So the gaps need few nodes.
_FIT_NODES, _PREDICTION_NODES, _FILTER_NODES = 6, 64, 256


class _Curvature(NamedTuple):
    """A matrix in the edge and the width, their gradients in the scores, and a diagonal."""

    edge_edge: Array
    edge_width: Array
    width_width: Array
    edge: Array
    width: Array
    diagonal: Array | float = 0.0


@dataclasses.dataclass(frozen=True)
class Ordinal(SeveralScores):
    """``P(y <= k) = F(model.thresholds[k] - x @ model.coef)``, as in R's `polr`.

    Labels are the indices of the ordered classes. The model has no intercept. A belief about it is
    Gaussian in the coefficients, the first threshold and the logs of the gaps.

    Attributes:
        num_classes: At least 2.
        link: The distribution function ``F``. Logit gives proportional odds.

    Examples:
        >>> import jlogit
        >>> result = jlogit.fit(np.zeros((4, 0)), [0, 1, 1, 2], likelihood=Ordinal(3))
        >>> [round(threshold, 4) for threshold in result.model.thresholds.tolist()]
        [-1.0986, 1.0986]
    """

    num_classes: int = dataclasses.field()
    link: links.Link = links.logit

    has_thresholds = True

    def check(self) -> None:
        super().check()
        checks.count("num_classes", self.num_classes, 2)

    def title(self, class_names: tuple[str, ...], reference: int) -> str:
        return f"Ordinal regression, {self.link.name} link, classes: {' < '.join(class_names)}"

    @property
    def num_shared(self) -> int:
        return self.num_classes - 2

    @property
    def score_shape(self) -> tuple[int, ...]:
        return (self.num_classes - 1,)

    def lift(self, linear: Array, axis: int = 0) -> Array:
        linear = xp.expand_dims(linear, axis)
        padding = [(0, 0)] * linear.ndim
        padding[axis] = (self.num_shared, 0)
        return xp.pad(linear, padding)

    def lower(self, scores: Array, axis: int = 0) -> Array:
        return xp.moveaxis(scores, axis, 0)[-1]

    def constants(self, intercept: Array, thresholds: Array | None) -> Array:
        assert thresholds is not None
        return xp.concatenate([xp.diff(thresholds), intercept[..., None] - thresholds[..., :1]], -1)

    def from_constants(self, constants: Array) -> tuple[Array, Array]:
        steps = xp.concatenate([-constants[..., -1:], constants[..., :-1]], -1)
        return xp.zeros_like(constants[..., 0]), steps.cumsum(-1)

    def scores(self, linear: Array, constants: Array) -> Array:
        gaps = constants[:-1].reshape(self.num_shared, *[1] * linear.ndim)
        return xp.concatenate([xp.broadcast_to(gaps, (len(gaps), *linear.shape)), linear[None]])

    def _gradients(self, y: Array, dtype: np.dtype) -> tuple[Array, Array]:
        """Those of each label's edge and width, in the scores."""
        above = xp.arange(1, self.num_classes).reshape(-1, *[1] * y.ndim)
        is_gap = above <= self.num_shared
        return xp.where(is_gap, above < y, -1).astype(dtype), (is_gap & (above == y)).astype(dtype)

    def _interval(self, scores: Array, y: Array) -> Interval:
        y = xp.broadcast_to(y, scores.shape[1:])
        edge, width = (weighted(part, scores).sum(0) for part in self._gradients(y, scores.dtype))
        return Interval(self.link, edge, width, y > 0, y < self.num_classes - 1)

    def log_prob(self, scores: Array, y: Array) -> Array:
        return xp.where(y < 0, np.nan, self._interval(scores, y).log_prob())

    def log_probs(self, scores: Array, y: Array | None = None) -> Array:
        gaps, zero = scores[:-1], xp.zeros_like(scores[-1:])
        edges = xp.concatenate([zero, zero, gaps]).cumsum(0) - scores[-1]
        index = xp.arange(self.num_classes).reshape(-1, *[1] * (scores.ndim - 1))
        widths = xp.concatenate([zero, gaps, zero])
        return Interval(self.link, edges, widths, index > 0, index <= self.num_shared).log_prob()

    def gradient(self, scores: Array, y: Array) -> Array:
        by_edge, by_width = self._interval(scores, y).log_prob_and_gradient()[1:]
        edge, width = self._gradients(y, scores.dtype)
        return weighted(edge, by_edge) + weighted(width, by_width)

    def curvature(self, scores: Array, y: Array, weight: Array, floor: float = 0.0) -> _Curvature:
        a, b, c = (weighted(weight, entry) for entry in self._interval(scores, y).curvature(floor))
        return _Curvature(a, b, c, *self._gradients(y, scores.dtype))

    def hessian_product(self, curvature: _Curvature, change: Array) -> Array:
        c = curvature
        edge, width = (c.edge * change).sum(0), (c.width * change).sum(0)
        return (
            c.edge * (c.edge_edge * edge + c.edge_width * width)
            + c.width * (c.edge_width * edge + c.width_width * width)
            + c.diagonal * change
        )

    def hessian_diagonal(self, curvature: _Curvature) -> Array:
        # No score moves both the edge and the width.
        c = curvature
        return c.edge_edge * c.edge**2 + c.width_width * c.width**2 + c.diagonal

    def definite(self, curvature: _Curvature) -> _Curvature:
        first, second = xp.abs(curvature.edge_edge), xp.abs(curvature.width_width)
        most = root_of(first * second)
        mixed = xp.clip(curvature.edge_width, -most, most)
        return _Curvature(first, mixed, second, curvature.edge, curvature.width)

    def fewest_classes(self, fit_intercept: bool) -> int:
        return self.num_classes

    def null_scores(self, class_weights: Array) -> Array:
        below = class_weights.cumsum()
        shares = xp.clip(below[:-1] / below[-1], 1e-12, 1 - 1e-6)
        scores = self.constants(xp.zeros_like(shares[0]), self.link(shares))
        # Rounding must not close the gap of a very rare class.
        return xp.concatenate([xp.maximum(scores[:-1], xp.finfo(scores.dtype).eps), scores[-1:]])

    def retreat(self, change: Array, y: Array) -> Array:
        moved = self._interval(change, y)
        rise, fall = moved.edge, -(moved.edge + moved.width)
        return xp.maximum(xp.where(moved.has_lower, rise, 0), xp.where(moved.has_upper, fall, 0))

    def constrain(self, latent: Array) -> Array:
        return xp.concatenate([xp.exp(latent[:-1]), latent[-1:]])

    def unconstrain(self, scores: Array) -> Array:
        return xp.concatenate([xp.log(scores[:-1]), scores[-1:]])

    def to_scores(self, weights: Array, *, signed: bool = True) -> Array:
        return xp.concatenate([weights[1:], -weights[:1] if signed else weights[:1]])

    def to_weights(self, constants: Array, *, signed: bool = True) -> Array:
        return xp.concatenate([-constants[-1:] if signed else constants[-1:], constants[:-1]])

    def latent_gradient(self, latent: Array, y: Array) -> Array:
        return self.latent_terms(latent, y)[1]

    def latent_terms(self, latent: Array, y: Array) -> tuple[Array, Array, _Curvature]:
        value, gradient, c = super().latent_terms(self.constrain(latent), y)
        # A gap is the exponential of its latent score, and so is its own derivative.
        gaps, one = xp.exp(latent[:-1]), xp.ones_like(latent[-1:])
        factor, diagonal = (
            xp.concatenate(p) for p in ([gaps, one], [-gaps * gradient[:-1], 0 * one])
        )
        c = c._replace(edge=factor * c.edge, width=factor * c.width, diagonal=diagonal)
        return value, factor * gradient, c

    @property
    def nodes_per_row(self) -> int:
        return self.num_classes * _PREDICTION_NODES * line.NODES

    def _given_gaps(self, mean: Array, scale: Array, count: int) -> _matching.Slices:
        """Nodes for the gaps, at each of which the last score is normal."""
        nodes, weights = (xp.asarray(p, mean.dtype) for p in _gap_rule(self.num_shared, count))
        scale = xp.diag(scale) if scale.ndim == 1 else scale
        scores = self.constrain(cubature.scores_at(mean, scale[:, :-1], nodes))
        return _matching.Slices(nodes, weights, scores, scale[-1, -1])

    def _along_last(self, scores: Array, y: Array) -> tuple[line.Derivatives, Array]:
        """The log-likelihood as the last score alone varies, and that score's present value.

        It is measured from the middle of the label's interval, where the rules' nodes are dense.
        """
        found = self._interval(scores, y)

        def log_prob(_: int, distance: Array) -> Array:
            return found._replace(edge=-distance - found.width / 2).log_prob()

        return log_prob, -found.edge - found.width / 2

    def nodes(self, mean: Array, scale: Array) -> tuple[Array, Array]:
        slices = self._given_gaps(mean, scale, _PREDICTION_NODES)
        middles = slices.scores[:-1].sum(0) / 2
        masses, last = control.vmap(partial(line.normal_rule, sd=slices.sd))(
            slices.scores[-1] - middles
        )
        gaps = xp.repeat(slices.scores[:-1], line.NODES, 1)
        last, masses = last + middles[:, None], slices.weights[:, None] * masses
        return xp.concatenate([gaps, last.reshape(1, -1)]), masses.ravel()

    def log_predictive(self, mean: Array, scale: Array, y: Array | None = None) -> Array:
        slices = self._given_gaps(mean, scale, _PREDICTION_NODES)

        def given(scores: Array, label: Array) -> Array:
            return line.summarised(*self._along_last(scores, label), slices.sd)[0]

        labels = np.repeat(np.arange(self.num_classes), len(slices.weights))
        pairs = control.vmap(given)(xp.tile(slices.scores.T, (self.num_classes, 1)), labels)
        log_probs = pairs.reshape(self.num_classes, -1) + xp.log(slices.weights)
        return log_softmax(special.logsumexp(log_probs, 1), 0)

    def interval(self, mean: Array, scale: Array, tail: Array) -> tuple[Array, Array]:
        nodes = cubature.even_nodes(len(mean), cubature.FINE_NODES)
        probs = xp.exp(self.log_probs(self.constrain(cubature.scores_at(mean, scale, nodes))))
        lower, upper = xp.quantile(probs, xp.stack([tail, 1 - tail]), 1)
        return lower, upper

    def expected(
        self, mean: Array, scale: Array, y: Array, num_nodes: int = cubature.FIT_NODES
    ) -> tuple[Array, Array, Array]:
        slices = self._given_gaps(mean, scale, _FIT_NODES)
        edge, width = self._gradients(y, mean.dtype)

        def given(scores: Array) -> tuple[Array, Array, Array]:
            found = self._interval(scores, y)
            middle = found.edge + found.width / 2
            rule = line.moving_rule(middle, slices.sd)
            # One more node, at the mean, takes the mass that the others miss.
            middles = jnp.append(rule.scores, jax.lax.stop_gradient(middle))
            terms = jnp.stack(
                found._replace(edge=middles - found.width / 2).log_prob_and_gradient()
            )
            changes = rule.weights * (terms[:, :-1] - terms[:, -1:])
            value, by_edge, by_width = terms[:, -1] + changes.sum(1)
            gradient = scores.at[-1].set(1) * (edge * by_edge + width * by_width)
            return value, gradient, (changes[1] * rule.nodes).sum()

        values, gradients, by_sd = jax.vmap(given, 1, -1)(slices.scores)
        gradients *= slices.weights
        by_last = jnp.zeros_like(mean).at[-1].set((slices.weights * by_sd).sum())
        by_scale = jnp.column_stack([matmul(gradients, slices.nodes.T), by_last])
        by_scale = jnp.diag(by_scale) if scale.ndim == 1 else by_scale
        return (slices.weights * values).sum(), gradients.sum(1), by_scale

    def mean_curvature(self, mean: Array, scale: Array, y: Array) -> _Curvature:
        # Gauss-Newton at the median gaps. What it leaves out sums to nearly zero at an optimum.
        scores = self.constrain(mean)
        found = self._interval(scores, y)
        sd = scale[-1] if scale.ndim == 1 else root_of((scale[-1] ** 2).sum())
        masses, middles = line.normal_rule(found.edge + found.width / 2, sd)
        entries = found._replace(edge=middles - found.width / 2).curvature(0.0)
        factor = scores.at[-1].set(1)
        edge, width = (factor * part for part in self._gradients(y, mean.dtype))
        a, b, c = (weighted(masses, entry).sum() for entry in entries)
        return self.definite(_Curvature(a, b, c, edge, width))

    def information_root(self, mean: Array, scale: Array, y: Array) -> Array:
        c = self.mean_curvature(mean, scale, y)
        first = root_of(c.edge_edge)
        mixed = c.edge_width / jnp.where(first > 0, first, 1)
        second = root_of(c.width_width - mixed**2)
        return jnp.stack([first * c.edge + mixed * c.width, second * c.width])

    def _update(self, mean: Array, lower: Array, y: Array, weight: Array) -> _matching.Update:
        def by_nodes(mean: Array, lower: Array, weight: Array) -> _matching.Update:
            slices = self._given_gaps(mean, lower, _FILTER_NODES)
            return _matching.by_nodes(slices, lambda scores: self._along_last(scores, y), weight)

        def terms(mean: Array, lower: Array) -> tuple[Array, Array]:
            _, gradient, curvature = self.latent_terms(mean, y)
            return gradient, jax.vmap(self.hessian_product, (None, 1), 1)(curvature, lower)

        return _matching.update(by_nodes, terms, mean, lower, weight)

    def site(self, mean: Array, sd: Array, y: Array, weight: Array) -> Site:
        sd = jnp.maximum(sd, jnp.finfo(sd.dtype).eps)
        return self._update(mean, jnp.diag(sd), y, weight).independent(sd)

    def joint_site(self, mean: Array, scale: Array, y: Array, weight: Array) -> tuple[Array, Array]:
        return self._update(mean, scale, y, weight).joint(scale)


def _gap_rule(dimensions: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    if dimensions == 0:
        return np.zeros((0, 1)), np.ones(1)
    if dimensions > 1:
        return cubature.rule(dimensions, count)
    nodes, masses = np.polynomial.hermite_e.hermegauss(min(count, len(line.HERMITE[0])))
    return nodes[None], masses / masses.sum()
