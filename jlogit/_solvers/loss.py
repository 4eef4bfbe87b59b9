"""A likelihood's weighted loss on some rows, and its Hessian in a design's parameters."""

import numpy as np
from jaxtyping import Array, Float

from jlogit._core import control
from jlogit._core.arrays import weighted
from jlogit._core.backend import xp
from jlogit._core.records import record, static
from jlogit._matrix import Design
from jlogit._solvers import packing
from jlogit.likelihoods import Curvature, Likelihood

# A badly misclassified row has a gradient but almost no curvature. A floor on their ratio, of this
# many roundings, keeps Newton steps finite. The gradient, and so the optimum, is untouched.
_CURVATURE_FLOOR = 8


@record
class RowLoss:
    """Minus the weighted log-likelihood of encoded labels. Scores have the rows last."""

    y: Array
    weight: Float[Array, " rows"]
    likelihood: Likelihood = static()

    @property
    def score_shape(self) -> tuple[int, ...]:
        return (*self.likelihood.score_shape, len(self.weight))

    @property
    def mean_weight(self) -> Array:
        """The mean over the rows that count, which makes a tolerance blind to padding and units."""
        return self.weight.sum() / (self.weight > 0).sum().astype(self.weight.dtype)

    def inside_loop(self, carried: Array) -> "RowLoss":
        return RowLoss(packing.inside_loop(self.y, carried), self.weight, self.likelihood)

    def values(self, scores: Array) -> Float[Array, " rows"]:
        return weighted(self.weight, -self.likelihood.log_prob(scores, self.y))

    def magnitudes(self, scores: Array, values: Array) -> Float[Array, " rows"]:
        """What the rounding of each of the `values` at `scores` is in proportion to."""
        found = self.likelihood.magnitude(scores, self.y)
        return values if found is None else weighted(self.weight, found)

    def gradient(self, scores: Array) -> Float[Array, "*scores rows"]:
        return weighted(self.weight, -self.likelihood.gradient(scores, self.y))

    def curvature(self, scores: Array) -> Curvature:
        floor = _CURVATURE_FLOOR * float(xp.finfo(scores.dtype).eps)
        return self.likelihood.curvature(scores, self.y, self.weight, floor)

    def hessian_product(self, curvature: Curvature, change: Array) -> Float[Array, "*scores rows"]:
        return self.likelihood.hessian_product(curvature, change)

    def hessian_diagonal(self, curvature: Curvature, design: Design) -> Array:
        definite = self.likelihood.definite(curvature)
        return design.gram_diagonal(self.likelihood.hessian_diagonal(definite))

    def hessian(
        self, curvature: Curvature, design: Design, l2: Array, is_tied: Array
    ) -> Float[Array, "params params"]:
        """A positive semi-definite stand-in for the penalised Hessian, parameters flattened.

        In the columns that are tied, it need only be right for what `identify` leaves.
        """
        curvature = self.likelihood.definite(curvature)
        blocks = self.likelihood.hessian_blocks(curvature, design.gram)
        if self.likelihood.ignores_shift:
            common = is_tied * l2.min(0, keepdims=True)
            blocks, l2 = _with_shift_held(blocks, common[0], is_tied), l2 - common
        hessian = blocks.transpose(0, 2, 1, 3).reshape(len(blocks) * blocks.shape[-1], -1)
        if self.likelihood.num_shared:
            hessian = self._with_shared(hessian, curvature, design)
        return hessian + packing.identity(l2.size, l2.dtype) * l2.ravel()

    def _with_shared(self, inner: Array, curvature: Curvature, design: Design) -> Array:
        """The Hessian `inner`, bordered by the rows and columns of the shared parameters."""
        count = self.likelihood.num_shared
        border = control.map_over(
            lambda unit: design.rmatvec(self.hessian_product(curvature, unit[:, None])),
            xp.eye(count, count + 1, dtype=inner.dtype),
        )
        corner, edge = border[:, :count], border[:, count:]
        # Beside an `inner` that is only estimated, an exact edge could make the whole indefinite.
        edge = edge * (design.gram_rows == design.shape[0])
        return xp.block([[corner, edge], [edge.T, inner]])

    def identify(self, params: Array) -> Array:
        """`params` without the part that no loss of this kind can depend on."""
        return params - params.mean(0) if self.likelihood.ignores_shift else params

    def class_weights(self) -> Float[Array, " outcomes"]:
        return (self.likelihood.shares(self.y) * self.weight).sum(1)


def _with_shift_held(blocks: Array, l2: Array, is_tied: Array) -> Array:
    """`blocks` with the penalty `l2` on the classes' differences, and curvature along a shift.

    A shift of all classes changes nothing. Curvature along it makes the matrix invertible and,
    spread in proportion to the diagonal, keeps rare classes resolved.
    """
    classes, identity = len(blocks), xp.eye(len(l2), dtype=l2.dtype)
    centring = (np.eye(classes) - 1 / classes).astype(l2.dtype)
    blocks = blocks + centring[:, :, None, None] * xp.diag(l2)
    diagonal = xp.diagonal(xp.diagonal(blocks), 0, 0, 1)
    share = is_tied * diagonal / xp.where(diagonal.sum(0) > 0, diagonal.sum(0), 1)
    return blocks + (diagonal[:, None] * share)[..., None] * identity
