"""The problem every solver takes: ``sum_i loss_i(offset_i + z_i @ params) + l2/2 |params|^2``."""

from typing import Protocol, Self

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jlogit._arrays import record
from jlogit._matrix import Design


class RowLoss(Protocol):
    """A weighted loss for each row, as a function of that row's scores."""

    @property
    def weight(self) -> Float[Array, " rows"]: ...

    def values(self, scores: Array) -> Float[Array, " rows"]: ...

    def gradient(self, scores: Array) -> Float[Array, "rows *classes"]: ...

    def curvature(self, scores: Array) -> Array:
        """Whatever the next three methods need to know of the second derivatives."""
        ...

    def hessian_product(self, curvature: Array, change: Array) -> Float[Array, "rows *classes"]: ...

    def hessian(self, curvature: Array, design: Design, l2: Array) -> Float[Array, "params params"]:
        """A positive semi-definite stand-in for the penalised Hessian, parameters flattened."""
        ...

    def hessian_diagonal(self, curvature: Array, design: Design) -> Array: ...

    def identify(self, params: Array) -> Array:
        """`params` without the part that no loss of this kind can depend on."""
        ...

    def retreat(self, change: Array) -> Float[Array, " rows"]:
        """How far a change of scores moves each row in a direction where its loss is unbounded."""
        ...

    def take(self, rows: Int[Array, " sample"], factor: float) -> Self:
        """The loss of some rows, with weights multiplied by `factor`."""
        ...


@record
class Problem:
    design: Design
    loss: RowLoss
    offset: Float[Array, "rows *classes"] | None
    l2: Float[Array, "columns *classes"]

    def scores(self, params: Array) -> Array:
        product = self.design.matvec(params)
        return product if self.offset is None else product + self.offset

    def penalty(self, params: Array) -> Array:
        return 0.5 * jnp.sum(self.l2 * params**2)

    def value(self, params: Array, scores: Array) -> Array:
        return self.loss.values(scores).sum() + self.penalty(params)

    def gradient(self, params: Array, scores: Array) -> Array:
        return self._pull_back(self.loss.gradient(scores), params)

    def hessian_product(self, curvature: Array, direction: Array, change: Array) -> Array:
        """The Hessian times `direction`, given the `change` of scores along it."""
        return self._pull_back(self.loss.hessian_product(curvature, change), direction)

    def take(self, rows: Int[Array, " sample"]) -> "Problem":
        """An estimate of the whole problem from some of its rows."""
        loss = self.loss.take(rows, self.design.shape[0] / len(rows))
        offset = None if self.offset is None else self.offset[rows]
        return Problem(self.design.take(rows), loss, offset, self.l2)

    def _pull_back(self, row_terms: Array, params: Array) -> Array:
        return self.loss.identify(self.design.rmatvec(row_terms) + self.l2 * params)


def dot(a: Array, b: Array) -> Array:
    # A plain sum is accurate over millions of float32 terms, and a matrix product is not.
    return jnp.sum(a * b)
