"""The binary and softmax losses in the form that the solvers take."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jlogit import _log_probs
from jlogit._core.arrays import weighted
from jlogit._core.records import record, static
from jlogit._matrix import Design, pair_index
from jlogit.links import Link, logit


def _min_curvature(scores: Array) -> float:
    # A badly misclassified row has a slope but almost no curvature. This floor on their ratio
    # keeps Newton steps finite; the gradient, and so the optimum, is untouched.
    return 8 * float(jnp.finfo(scores.dtype).eps)


@record
class BinaryLoss:
    y: Float[Array, " rows"]
    weight: Float[Array, " rows"]
    link: Link = static()

    @property
    def tail_step(self) -> float:
        return 1.0 if self.link is logit else 0.03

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

    def hessian(self, curvature: Array, design: Design, l2: Array, is_tied: Array) -> Array:
        return design.gram(jnp.abs(curvature)[None], lambda w: w)[0] + jnp.diag(l2)

    def hessian_diagonal(self, curvature: Array, design: Design) -> Array:
        return design.gram_diagonal(jnp.abs(curvature))

    def identify(self, params: Array) -> Array:
        return params

    def retreat(self, change: Array) -> Array:
        return jnp.maximum(jnp.where(self.y > 0, -change, 0), jnp.where(self.y < 1, change, 0))

    def class_weights(self) -> Float[Array, "2"]:
        return jnp.stack([(self.weight * (1 - self.y)).sum(), (self.weight * self.y).sum()])

    def null_intercept(self) -> Array:
        totals = self.class_weights()
        return self.link(jnp.clip(totals[1] / totals.sum(), 1e-12, 1 - 1e-6))

    def _derivative(self, order: int, scores: Array) -> Array:
        return weighted(self.weight, -_log_probs.bernoulli(self.link, order, scores, self.y))


@record
class SoftmaxLoss:
    """Scores have shape ``(classes, rows)``, and the curvature is their probabilities."""

    y: Int[Array, " rows"]
    weight: Float[Array, " rows"]
    num_classes: int = static()

    @property
    def tail_step(self) -> float:
        return 1.0

    def values(self, scores: Array) -> Array:
        return weighted(self.weight, -_log_probs.categorical(scores, self.y, axis=0))

    def gradient(self, scores: Array) -> Array:
        # The label's entry is minus the sum of the others: p - 1 would cancel.
        is_label = self._is_label()
        others = jnp.where(is_label, 0, jax.nn.softmax(scores, axis=0))
        return self.weight * jnp.where(is_label, -others.sum(0), others)

    def curvature(self, scores: Array) -> Array:
        probs = jax.nn.softmax(scores, axis=0)
        return jnp.where(self._is_label(), jnp.maximum(probs, _min_curvature(scores)), probs)

    def hessian_product(self, curvature: Array, change: Array) -> Array:
        return self.weight * curvature * _log_probs.centred(curvature, change, axis=0)

    def hessian(self, curvature: Array, design: Design, l2: Array, is_tied: Array) -> Array:
        # The block of two classes is minus their Gram matrix under weights p_k p_l, and each row
        # of blocks sums to zero. That halves the work and avoids the cancellation in p (1 - p).
        classes, columns = l2.shape
        first, second = np.triu_indices(classes, 1)
        grams = design.gram(jnp.sqrt(self.weight) * curvature, lambda r: r[first] * r[second])
        shared = is_tied * l2.min(0, keepdims=True)
        grams += jnp.diag(shared[0] / classes)[None]
        same = np.eye(classes, dtype=bool)[:, :, None, None]
        blocks = jnp.where(same, 0, grams[pair_index(classes, diagonal=False)])
        own = blocks.sum(1, keepdims=True)
        # A shift of all classes changes nothing. Curvature along it makes the matrix invertible
        # and, spread in proportion to the diagonal, keeps rare classes resolved.
        spread = jnp.diagonal(own[:, 0], axis1=1, axis2=2)
        share = is_tied * spread / jnp.where(spread.sum(0) > 0, spread.sum(0), 1)
        shift = (spread[:, None] * share)[..., None] * jnp.eye(columns, dtype=l2.dtype)
        blocks = jnp.where(same, own, -blocks) + shift
        return blocks.transpose(0, 2, 1, 3).reshape(l2.size, l2.size) + jnp.diag(
            (l2 - shared).ravel()
        )

    def hessian_diagonal(self, curvature: Array, design: Design) -> Array:
        is_top = curvature > 0.5
        rest = jnp.where(is_top, jnp.where(is_top, 0, curvature).sum(0), 1 - curvature)
        return design.gram_diagonal(self.weight * curvature * rest)

    def identify(self, params: Array) -> Array:
        return params - params.mean(0)

    def retreat(self, change: Array) -> Array:
        return change.max(0) - jnp.where(self._is_label(), change, 0).sum(0)

    def class_weights(self) -> Float[Array, " classes"]:
        return jnp.where(self._is_label(), self.weight, 0).sum(1)

    def null_intercept(self) -> Array:
        totals = self.class_weights()
        return jnp.log(jnp.where(totals > 0, totals, 1))

    def _is_label(self) -> Array:
        return self.y == jnp.arange(self.num_classes)[:, None]
