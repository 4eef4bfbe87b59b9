"""The problem every solver takes: ``sum_i loss_i(offset_i + z_i @ params)`` plus a penalty."""

import dataclasses
from typing import Any, ClassVar, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jlogit._core.records import record
from jlogit._matrix import Dense, Design, take_rows


class RowLoss(Protocol):
    """A weighted loss of each row's scores: a pytree whose leaves have rows as the last axis."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    @property
    def weight(self) -> Float[Array, " rows"]: ...

    @property
    def tail_step(self) -> float:
        """The least that a Newton step moves a score whose loss is vanishing."""
        ...

    def values(self, scores: Array) -> Float[Array, " rows"]: ...

    def gradient(self, scores: Array) -> Float[Array, "*classes rows"]: ...

    def curvature(self, scores: Array) -> Array:
        """Whatever the next three methods need to know of the second derivatives."""
        ...

    def hessian_product(self, curvature: Array, change: Array) -> Float[Array, "*classes rows"]: ...

    def hessian(
        self, curvature: Array, design: Design, l2: Array, is_tied: Array
    ) -> Float[Array, "params params"]:
        """A positive semi-definite stand-in for the penalised Hessian, parameters flattened.

        In the columns that are tied, it need only be right for what `identify` leaves.
        """
        ...

    def hessian_diagonal(self, curvature: Array, design: Design) -> Array: ...

    def identify(self, params: Array) -> Array:
        """`params` without the part that no loss of this kind can depend on."""
        ...

    def retreat(self, change: Array) -> Float[Array, " rows"]:
        """How far a change of scores moves each row in a direction where its loss is unbounded."""
        ...


@record
class Problem:
    """The penalty is ``l2/2 * params**2 + l1 * |params|``, summed.

    Attributes:
        free: Which of the parameters with an L1 penalty may move; by default all.
    """

    design: Design
    loss: RowLoss
    offset: Float[Array, "*classes rows"] | None
    l2: Float[Array, "*classes columns"]
    l1: Float[Array, "*classes columns"] | None = None
    free: Bool[Array, "*classes columns"] | None = None

    @property
    def is_penalised(self) -> Array:
        return self.l2 > 0 if self.l1 is None else (self.l2 > 0) | (self.l1 > 0)

    @property
    def is_tied(self) -> Array:
        """Where the optimum is one that `loss.identify` leaves alone. L1 picks another."""
        return jnp.ones(self.l2.shape, bool) if self.l1 is None else self.l1 == 0

    def project(self, values: Array) -> Array:
        """The part of a step or gradient in the directions that may move."""
        if self.l1 is None:
            return self.loss.identify(values)
        loose = values if self.free is None else jnp.where(self.free, values, 0)
        return jnp.where(self.is_tied, self.loss.identify(values), loose)

    def scores(self, params: Array) -> Array:
        return _shifted(self.design.matvec(params), self.offset)

    def penalty(self, params: Array) -> Array:
        smooth = 0.5 * jnp.sum(self.l2 * params**2)
        return smooth if self.l1 is None else smooth + jnp.sum(self.l1 * jnp.abs(params))

    def value(self, params: Array, scores: Array) -> Array:
        return self.loss.values(scores).sum() + self.penalty(params)

    def gradient(self, params: Array, scores: Array) -> Array:
        smooth = self.pull_back(self.loss.gradient(scores), params)
        return smooth if self.l1 is None else smooth + self.l1 * jnp.sign(params)

    def scores_and_gradient(self, params: Array) -> tuple[Array, Array]:
        """Both, in one pass over the data."""

        def respond(product: Array, part: tuple[RowLoss, Array | None]) -> Array:
            loss, offset = part
            return loss.gradient(_shifted(product, offset))

        product, total = self.design.sweep(params, respond, (self.loss, self.offset))
        return _shifted(product, self.offset), self._penalised(total, params)

    def pull_back(self, row_terms: Array, params: Array) -> Array:
        """Carry the rows' first or second derivatives to the parameters and add the penalty's."""
        return self._penalised(self.design.rmatvec(row_terms), params)

    def take(self, rows: Int[Array, " sample"]) -> "Problem":
        """An estimate of the whole problem from some rows of each shard."""
        assert isinstance(self.design, Dense)
        shards = self.design.shards
        loss, offset = jax.tree.map(
            lambda leaf: take_rows(leaf, rows, shards, -1), (self.loss, self.offset)
        )
        factor = self.design.shape[0] / len(loss.weight)
        loss = dataclasses.replace(loss, weight=loss.weight * factor)
        return Problem(self.design.take(rows), loss, offset, self.l2)

    def _penalised(self, total: Array, params: Array) -> Array:
        return self.project(total + self.l2 * params)


def _shifted(product: Array, offset: Array | None) -> Array:
    return product if offset is None else product + offset


def dot(a: Array, b: Array) -> Array:
    # A plain sum is accurate over millions of float32 terms, and a matrix product is not.
    return jnp.sum(a * b)
