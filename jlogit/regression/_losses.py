"""The binary and softmax losses in the form that the solvers take."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jlogit import _log_probs
from jlogit._arrays import record, static, weighted
from jlogit._matrix import Design
from jlogit.links import Link


def _min_curvature(scores: Array) -> float:
    # A badly misclassified row has a slope but almost no curvature. This floor on their ratio
    # keeps Newton steps finite; the gradient, and so the optimum, is untouched.
    return 8 * float(jnp.finfo(scores.dtype).eps)


@record
class BinaryLoss:
    y: Float[Array, " rows"]
    weight: Float[Array, " rows"]
    link: Link = static()

    def values(self, scores: Array) -> Array:
        return self._derivative(0, scores)

    def gradient(self, scores: Array) -> Array:
        return self._derivative(1, scores)

    def curvature(self, scores: Array) -> Array:
        exact = self._derivative(2, scores)
        floor = _min_curvature(scores) * jnp.abs(self.gradient(scores))
        return jnp.where(jnp.abs(exact) < floor, floor, exact)

    def hessian_product(self, curvature: Array, change: Array) -> Array:
        return curvature * change

    def hessian(self, curvature: Array, design: Design, l2: Array) -> Array:
        return design.gram(jnp.abs(curvature)[:, None], lambda w: w)[0] + jnp.diag(l2)

    def hessian_diagonal(self, curvature: Array, design: Design) -> Array:
        return design.gram_diagonal(jnp.abs(curvature))

    def identify(self, params: Array) -> Array:
        return params

    def retreat(self, change: Array) -> Array:
        return jnp.maximum(jnp.where(self.y > 0, -change, 0), jnp.where(self.y < 1, change, 0))

    def take(self, rows: Array, factor: float) -> "BinaryLoss":
        return BinaryLoss(self.y[rows], self.weight[rows] * factor, self.link)

    def class_weights(self) -> Float[Array, "2"]:
        return jnp.stack([jnp.sum(self.weight * (1 - self.y)), jnp.sum(self.weight * self.y)])

    def null_intercept(self) -> Array:
        totals = self.class_weights()
        return self.link(jnp.clip(totals[1] / totals.sum(), 1e-12, 1 - 1e-6))

    def _derivative(self, order: int, scores: Array) -> Array:
        return weighted(self.weight, -_log_probs.bernoulli(self.link, order, scores, self.y))


@record
class SoftmaxLoss:
    """The curvature is the matrix of class probabilities."""

    y: Int[Array, " rows"]
    weight: Float[Array, " rows"]
    num_classes: int = static()

    def values(self, scores: Array) -> Array:
        return weighted(self.weight, -_log_probs.categorical(scores, self.y))

    def gradient(self, scores: Array) -> Array:
        # The label's entry is minus the sum of the others: p - 1 would cancel.
        is_label = self._is_label()
        others = jnp.where(is_label, 0, self._probs(scores))
        return self.weight[:, None] * jnp.where(is_label, -others.sum(1, keepdims=True), others)

    def curvature(self, scores: Array) -> Array:
        probs = self._probs(scores)
        return jnp.where(self._is_label(), jnp.maximum(probs, _min_curvature(scores)), probs)

    def hessian_product(self, curvature: Array, change: Array) -> Array:
        return self.weight[:, None] * curvature * _log_probs.centred(curvature, change)

    def hessian(self, curvature: Array, design: Design, l2: Array) -> Array:
        # The block of two classes is minus their Gram matrix under weights p_k p_l, and each row
        # of blocks sums to zero. That halves the work and avoids the cancellation in p (1 - p).
        classes, columns = self.num_classes, design.shape[1]
        first, second = np.triu_indices(classes, 1)
        roots = jnp.sqrt(self.weight)[:, None] * curvature
        grams = design.gram(roots, lambda r: (r.T[first] * r.T[second]).T)
        grams += jnp.diag(l2.mean(1) / classes)
        pair = np.zeros((classes, classes), np.int32)
        pair[first, second] = pair[second, first] = np.arange(len(first))
        same = np.eye(classes, dtype=bool)[:, :, None, None]
        blocks = jnp.where(same, 0, grams[pair])
        own = blocks.sum(1, keepdims=True)
        # A shift of all classes changes nothing. Curvature along it makes the matrix invertible
        # and, spread in proportion to the diagonal, keeps rare classes resolved.
        spread = jnp.diagonal(own[:, 0], axis1=1, axis2=2)
        share = spread / jnp.where(spread.sum(0) > 0, spread.sum(0), 1)
        shift = (spread[:, None] * share)[..., None] * jnp.eye(columns, dtype=l2.dtype)
        blocks = jnp.where(same, own, -blocks) + shift
        return blocks.transpose(2, 0, 3, 1).reshape(l2.size, l2.size)

    def hessian_diagonal(self, curvature: Array, design: Design) -> Array:
        is_top = curvature > 0.5
        rest = jnp.where(
            is_top, jnp.where(is_top, 0, curvature).sum(1, keepdims=True), 1 - curvature
        )
        return design.gram_diagonal(self.weight[:, None] * curvature * rest)

    def identify(self, params: Array) -> Array:
        return params - params.mean(-1, keepdims=True)

    def retreat(self, change: Array) -> Array:
        return change.max(1) - jnp.where(self._is_label(), change, 0).sum(1)

    def take(self, rows: Array, factor: float) -> "SoftmaxLoss":
        return SoftmaxLoss(self.y[rows], self.weight[rows] * factor, self.num_classes)

    def class_weights(self) -> Float[Array, " classes"]:
        return jnp.where(self._is_label(), self.weight[:, None], 0).sum(0)

    def null_intercept(self) -> Array:
        totals = self.class_weights()
        return self.identify(jnp.log(jnp.where(totals > 0, totals, 1e-3 * self.weight.mean())))

    def _is_label(self) -> Array:
        return self.y[:, None] == jnp.arange(self.num_classes)

    def _probs(self, scores: Array) -> Array:
        odds = jnp.exp(scores - scores.max(1, keepdims=True))
        return odds / odds.sum(1, keepdims=True)
