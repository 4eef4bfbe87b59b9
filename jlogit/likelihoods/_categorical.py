"""Several classes without an order: the softmax."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jlogit import links
from jlogit._core import backend, checks, control
from jlogit._core.arrays import matmul, pair_index
from jlogit._core.backend import special, xp
from jlogit._core.softmax import centred, log_softmax
from jlogit._quadrature import cubature
from jlogit.likelihoods import _softmax_intervals, _softmax_sites
from jlogit.likelihoods._base import Gram, SeveralScores, Site

# Up to this many classes the usual nodes cover a plane, and are within 0.1 nats for wide scores.
_FEW_CLASSES = 3
# Within this distance of the mean scores, no ratio of odds leaves the range of float32.
_LARGEST_NOISE = 30.0


class _Fisher(NamedTuple):
    """The matrix ``weight * (diag(probs) - outer(probs, probs))``."""

    probs: Array
    weight: Array


@dataclasses.dataclass(frozen=True)
class Categorical(SeveralScores):
    """``P(y = k) = softmax(scores)[k]``, with coefficients for each class. Labels are indices.

    Attributes:
        num_classes: At least 2.
    """

    num_classes: int = dataclasses.field()

    ignores_shift = True

    def check(self) -> None:
        checks.count("num_classes", self.num_classes, 2)

    def title(self, class_names: tuple[str, ...], reference: int) -> str:
        return (
            f"Softmax regression (multinomial logit), {self.num_classes} classes, "
            f"reference class: {class_names[reference]}"
        )

    @property
    def is_canonical(self) -> bool:
        return True

    @property
    def coef_shape(self) -> tuple[int, ...]:
        return (self.num_classes,)

    def log_prob(self, scores: Array, y: Array) -> Array:
        return self.pick(self.log_probs(scores), xp.broadcast_to(y, scores.shape[1:]))

    def log_probs(self, scores: Array, y: Array | None = None) -> Array:
        return log_softmax(scores, 0)

    def most_probable(self, scores: Array) -> Array:
        return scores.argmax(0)

    def response(self, scores: Array) -> tuple[Array, Callable[[int], Array]]:
        probs = backend.softmax(scores)
        return probs, lambda k: probs[k] * self._residuals(probs, xp.full(probs.shape[1:], k))

    def gradient(self, scores: Array, y: Array) -> Array:
        return self._residuals(backend.softmax(scores), y)

    def _residuals(self, probs: Array, y: Array) -> Array:
        # The label's entry is the sum of the others: 1 - p would cancel.
        others = xp.where(self.shares(y), 0, probs)
        return xp.where(self.shares(y), others.sum(0), -others)

    def curvature(self, scores: Array, y: Array, weight: Array, floor: float = 0.0) -> _Fisher:
        probs = backend.softmax(scores)
        return _Fisher(xp.where(self.shares(y), xp.maximum(probs, floor), probs), weight)

    def hessian_product(self, curvature: _Fisher, change: Array) -> Array:
        return curvature.weight * curvature.probs * centred(curvature.probs, change, 0)

    def hessian_diagonal(self, curvature: _Fisher) -> Array:
        probs, weight = curvature
        is_top = probs > 0.5
        return weight * probs * xp.where(is_top, xp.where(is_top, 0, probs).sum(0), 1 - probs)

    def hessian_blocks(self, curvature: _Fisher, gram: Gram) -> Array:
        # The block of two classes is minus their Gram matrix under weights p_k p_l, and each row
        # of blocks sums to zero. That halves the work and avoids the cancellation in p (1 - p).
        first, second = np.triu_indices(self.num_classes, 1)
        grams = gram(xp.sqrt(curvature.weight) * curvature.probs, lambda r: r[first] * r[second])
        same = np.eye(self.num_classes, dtype=bool)[:, :, None, None]
        blocks = xp.where(same, 0, grams[pair_index(self.num_classes, diagonal=False)])
        return xp.where(same, blocks.sum(1, keepdims=True), -blocks)

    def null_scores(self, class_weights: Array) -> Array:
        return xp.log(xp.where(class_weights > 0, class_weights, 1))

    def retreat(self, change: Array, y: Array) -> Array:
        return change.max(0) - xp.where(self.shares(y), change, 0).sum(0)

    @property
    def needs_fine_nodes(self) -> bool:
        return self.num_classes > _FEW_CLASSES

    @property
    def nodes_per_row(self) -> int:
        return self.num_classes * cubature.PREDICTION_NODES

    def nodes(self, mean: Array, scale: Array) -> tuple[Array, Array]:
        nodes, weights = _rule(mean, scale, cubature.PREDICTION_NODES)
        return cubature.scores_at(mean, scale, nodes), weights

    def log_predictive(self, mean: Array, scale: Array, y: Array | None = None) -> Array:
        # Under wide scores a class may win at no node, and the nodes then put its loss at its
        # distance from winning: thousands of nats where ten are due. Below their resolution, a
        # class therefore gets at least its chance against its hardest rival.
        nodes, weights = _rule(mean, scale, cubature.PREDICTION_NODES)

        def in_logs() -> Array:
            scores = cubature.scores_at(mean, scale, nodes)
            return special.logsumexp(self.log_probs(scores) + xp.log(weights), axis=1)

        # The second half of the nodes mirrors the first.
        half = len(weights) // 2
        noise = cubature.scores_at(xp.zeros_like(mean), scale, nodes[:, :half])
        by_nodes = control.replace_where(
            xp.abs(noise).max() > _LARGEST_NOISE, in_logs, _by_odds(mean, noise, weights[:half])
        )
        unresolved = xp.minimum(_log_worst_chance(mean, scale), -math.log(4 * len(weights)))
        return log_softmax(xp.maximum(by_nodes, unresolved), 0)

    def interval(self, mean: Array, scale: Array, tail: Array) -> tuple[Array, Array]:
        return _softmax_intervals.central(mean, scale, tail)

    def expected(
        self, mean: Array, scale: Array, y: Array, num_nodes: int = cubature.FIT_NODES
    ) -> tuple[Array, Array, Array]:
        nodes, weights = _rule(mean, scale, num_nodes)
        log_probs, is_label = self.log_probs(cubature.scores_at(mean, scale, nodes)), self.shares(y)
        # This form of y - p is accurate when the label's probability is nearly 1.
        errors = weights * jnp.where(is_label[:, None], -jnp.expm1(log_probs), -jnp.exp(log_probs))
        by_scale = (errors * nodes).sum(1) if scale.ndim == 1 else matmul(errors, nodes.T)
        return (is_label * (weights * log_probs).sum(1)).sum(), errors.sum(1), by_scale

    def mean_curvature(self, mean: Array, scale: Array, y: Array) -> _Fisher:
        # The mean Hessian is taken to have the shape of the one at the average probabilities.
        probs, weights = self._fit_probs(mean, scale)
        average = (probs * weights).sum(1)
        full, actual = (average * (1 - average)).sum(), (probs * (1 - probs) * weights).sum()
        return _Fisher(average, jnp.where(full > 1e-4, actual / full, 1))

    def information_root(self, mean: Array, scale: Array, y: Array) -> Array:
        probs, weights = self._fit_probs(mean, scale)
        errors = jnp.eye(len(probs), dtype=probs.dtype)[1:, :, None] - probs[1:, None]
        errors = (errors * jnp.sqrt(probs * weights)).reshape(len(errors), -1)
        return cubature.triangular_root(errors).T

    def _fit_probs(self, mean: Array, scale: Array) -> tuple[Array, Array]:
        nodes, weights = _rule(mean, scale, cubature.FIT_NODES)
        return jnp.exp(self.log_probs(cubature.scores_at(mean, scale, nodes))), weights

    def site(self, mean: Array, sd: Array, y: Array, weight: Array) -> Site:
        covariance = jnp.diag(sd**2)
        slope, precision_root = _softmax_sites.contests(mean, covariance, y, weight)
        curvature = (_softmax_sites.shrinkage(precision_root, covariance)[0] ** 2).sum(0)
        return Site(slope, curvature, 1 - curvature * sd**2)

    def joint_site(self, mean: Array, scale: Array, y: Array, weight: Array) -> tuple[Array, Array]:
        covariance = matmul(scale, scale.T)
        slope, precision_root = _softmax_sites.contests(mean, covariance, y, weight)
        left, right = _softmax_sites.shrinkage(precision_root, covariance)
        return slope, matmul(left.T, right)

    def natural_site(
        self, mean: Array, covariance: Array, y: Array, weight: Array
    ) -> tuple[Array, Array, Array]:
        """`joint_site` as ``(slope, a, b)``, for scores with this `covariance`.

        Their precision grows by ``a.T @ a``, and the covariance falls by ``covariance @ b.T @ b @
        covariance``.
        """
        slope, precision_root = _softmax_sites.contests(
            mean, covariance, y, weight, _softmax_sites.win_by_probits
        )
        return slope, precision_root, _softmax_sites.shrinkage(precision_root, covariance)[0]


def _rule(mean: Array, scale: Array, count: int) -> tuple[Array, Array]:
    nodes, weights = cubature.rule(scale.shape[-1], count)
    return xp.asarray(nodes, mean.dtype), xp.asarray(weights, mean.dtype)


def _by_odds(mean: Array, noise: Array, weights: Array) -> Float[Array, " classes"]:
    """The log of the mean softmax at ``mean ± noise``, with one exponential for each pair."""
    relative = mean - backend.stop_gradient(mean.max())
    odds = xp.exp(xp.clip(noise, -_LARGEST_NOISE, _LARGEST_NOISE))
    first, second = (matmul(o, weights / matmul(xp.exp(relative), o)) for o in (odds, 1 / odds))
    return relative + xp.log(first + second)


def _log_worst_chance(mean: Array, scale: Array) -> Float[Array, " classes"]:
    """For each class, the log of its least chance of outscoring one other class."""
    if scale.ndim == 1:
        variances = scale[:, None] ** 2 + scale**2
    else:
        variances = ((scale[:, None] - scale) ** 2).sum(-1)
    # This much noise is less than the logistic's, so narrow scores are left to the nodes.
    margins = (mean[:, None] - mean) / xp.sqrt(variances + 1 / 4)
    return links.probit.log_cdf(margins.min(1))
