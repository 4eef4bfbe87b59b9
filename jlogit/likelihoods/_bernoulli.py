"""Two classes, under any link."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array

from jlogit import links
from jlogit._core import control
from jlogit._core.arrays import AnyArray, weighted
from jlogit._core.backend import is_host, xp
from jlogit._core.derivatives import custom_jvp_except
from jlogit._quadrature import line
from jlogit.likelihoods._base import refuse_labels
from jlogit.likelihoods._one_score import OneScore

# Above this weight a row's likelihood can be narrower than the spacing of the general rule.
_HEAVY = 4.0
_SYMMETRIC = links.logit, links.probit, links.cauchit


@dataclasses.dataclass(frozen=True)
class Bernoulli(OneScore):
    """``P(y = 1) = F(score)``. Labels are bool, 0/1, -1/+1 or proportions.

    Attributes:
        link: The distribution function ``F``.
    """

    link: links.Link = links.logit

    FOR_COUNTS = (
        "pass the proportions, successes / trials, as y, and weight each row by its trials "
        "(a fit's sample_weight)"
    )

    def title(self, class_names: tuple[str, ...], reference: int) -> str:
        return f"Binary regression, {self.link.name} link, positive class: {class_names[1]}"

    @property
    def is_canonical(self) -> bool:
        return self.link is links.logit

    @property
    def num_outcomes(self) -> int:
        return 2

    @property
    def label_rule(self) -> str:
        return "labels are 0/1, -1/+1 or proportions"

    def encode(self, y: AnyArray, dtype: np.dtype, weight: AnyArray | float | None = None) -> Array:
        """The share of positives.

        -1 means negative only if no other way of writing a negative appears. Rows of weight zero
        have no say in that, so padding may use either coding.
        """
        labels = xp.asarray(y, dtype)
        counted = True if weight is None else weight != 0
        is_signed = ~xp.any((labels >= 0) & (labels < 1) & counted)
        negative = (labels == -1) & (is_signed | xp.logical_not(counted))
        return xp.where(negative, 0, xp.where((labels >= 0) & (labels <= 1), labels, np.nan))

    def check_labels(self, y: AnyArray, weight: AnyArray | None = None) -> None:
        labels = np.asarray(y)
        refuse_labels(
            y,
            ~((labels >= 0) & (labels <= 1) | (labels == -1)),
            weight,
            "binary labels are bool, 0/1, -1/+1 or proportions. Recode two classes as 0/1; more "
            f"need a softmax model, made with num_classes. For counts, {self.FOR_COUNTS}.",
        )
        if ((labels >= 0) & (labels < 1) & (weight is None or np.asarray(weight) != 0)).any():
            remedy = "y mixes -1 with 0 or proportions. Use 0/1 or -1/+1 throughout."
            refuse_labels(y, labels == -1, weight, remedy)

    def accepts(self, labels: set[float]) -> bool:
        return labels <= {0, 1} or labels <= {-1, 1} or all(0 <= label <= 1 for label in labels)

    def class_names(self, y: np.ndarray) -> tuple[str, ...]:
        if y.dtype == bool:
            return ("False", "True")
        return ("-1", "+1") if (y < 0).any() else ("0", "1")

    def shares(self, y: Array) -> Array:
        return xp.stack([1 - y, y])

    def derivative(self, order: int, scores: Array, y: Array) -> Array:
        return _derivative(self.link, order, scores, y)

    def log_probs(self, scores: Array, y: Array | None = None) -> Array:
        return xp.stack(self.link.derivatives(0, scores)[::-1])

    def pick(self, log_probs: Array, y: Array) -> Array:
        return weighted(y, log_probs[1]) + weighted(1 - y, log_probs[0])

    def reported(self, per_outcome: Array) -> Array:
        return per_outcome[1]

    def most_probable(self, scores: Array) -> Array:
        return scores > self.link(xp.asarray(0.5, scores.dtype))

    def response(self, scores: Array) -> tuple[Array, Callable[[int], Array]]:
        if self.link is not links.logit:
            return super().response(scores)
        # Several times as fast, which counts with a call for each of thousands of dummies.
        cdf = 1 / (1 + xp.exp(-scores))
        probs = self.shares(cdf)
        return probs, lambda k: probs[0] * cdf if k else -probs[0] * cdf

    def saturated(self, y: Array) -> Array:
        return weighted(y, xp.log(y)) + weighted(1 - y, xp.log1p(-y))

    def null_scores(self, class_weights: Array) -> Array:
        return self.link(xp.clip(class_weights[1] / class_weights.sum(), 1e-12, 1 - 1e-6))

    def retreat(self, change: Array, y: Array) -> Array:
        return xp.maximum(xp.where(y > 0, -change, 0), xp.where(y < 1, change, 0))

    def expected(self, orders: int, mean: Array, sd: Array, y: Array) -> list[Array]:
        label = jnp.ones_like(y) if self.link is links.cloglog else y
        # A wide row that is well predicted has all its loss in the tail past zero.
        side = 2 * label - 1
        focus = jnp.where(sd > 1, -side * jnp.clip(side * mean / sd - 4, 0, 2.5), 0)
        terms = line.expectations(partial(self.derivative, y=label), orders, mean, sd, focus)
        if self.link is not links.cloglog:
            return terms
        # A negative's loss is exp(score), whose mean can come from far beyond the nodes.
        negative = (y - 1) * jnp.exp(jnp.where(y < 1, mean + sd**2 / 2, 0))
        return [y * positive + negative for positive in terms]

    def log_predictive(self, mean: Array, scale: Array, y: Array | None = None) -> Array:
        # Integrate the less likely label; the other follows without cancellation.
        is_positive = self.link.log_cdf(mean) < -math.log(2)

        def log_prob(order: int, scores: Array) -> Array:
            return xp.where(is_positive, *self.link.derivatives(order, scores))

        lesser = line.summarised(log_prob, mean, scale)[0]
        is_lesser = is_positive == np.array([False, True]).reshape(2, *[1] * mean.ndim)
        return xp.where(is_lesser, lesser, xp.log1p(-xp.exp(lesser)))

    def _moments_after(
        self, mean: Array, sd: Array, y: Array, weight: Array
    ) -> tuple[Array, Array]:
        shift, ratio = line.tilted(self._of_row(y, weight), mean, sd).moments()
        # Unit curvature bounds what a row can teach, even if it is narrower than the nodes.
        found = shift, jnp.maximum(ratio, 1 / (1 + weight * sd**2))
        # Integers stand for a stream without weights, which is spared compiling the next rule.
        if not jnp.issubdtype(weight.dtype, jnp.floating):
            return found
        heavy = partial(super()._moments_after, mean, sd, y, weight)
        return control.replace_where(weight > _HEAVY, heavy, found)


@custom_jvp_except(0, 1)
def _derivative(link: links.Link, order: int, scores: Array, y: Array) -> Array:
    """The `order`-th derivative in `scores` of ``y log F + (1 - y) log(1 - F)``.

    Each order masks the unused term afresh. Masking only the value would leave zero times
    infinity in the derivatives.
    """
    if is_host() and link in _SYMMETRIC and ((y == 0) | (y == 1)).all():
        # XLA finds for itself that both tails share their work.
        side = 2 * y - 1
        value = links.log_cdf_derivative(link, order, side * scores)
        return side * value if order % 2 else value
    positive, negative = link.derivatives(order, scores)
    return weighted(y, positive) + weighted(1 - y, negative)


@partial(_derivative.defjvp, symbolic_zeros=True)
@control.default_promotion
def _derivative_jvp(
    link: links.Link, order: int, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    (scores, y), (d_scores, d_y) = primals, tangents
    value = _derivative(link, order, scores, y)
    tangent = jnp.zeros_like(value)
    if not isinstance(d_scores, SymbolicZero):
        tangent += _derivative(link, order + 1, scores, y) * d_scores
    if not isinstance(d_y, SymbolicZero):
        tangent += jnp.subtract(*link.derivatives(order, scores)) * d_y
    return value, tangent
