"""The problem every solver takes: ``sum_i loss_i(offset_i + z_i @ params)`` plus a penalty."""

import dataclasses

import jax
from jaxtyping import Array, Bool, Float, Int

from jlogit._core.backend import xp
from jlogit._core.records import record, static
from jlogit._matrix import Dense, Design, take_rows
from jlogit._solvers.loss import RowLoss


@record
class Problem:
    """The penalty is ``l2/2 * params**2 + l1 * |params|``, summed.

    Attributes:
        free: Which of the parameters with an L1 penalty may move; by default all.
        blur: How far rounding may have moved each column's entries, through their distance from
            zero before they were centred.
        resolution: The relative rounding of the entries, if coarser than the arithmetic's.
    """

    design: Design
    loss: RowLoss
    offset: Float[Array, "*scores rows"] | None
    l2: Float[Array, "*classes columns"]
    l1: Float[Array, "*classes columns"] | None = None
    free: Bool[Array, "*classes columns"] | None = None
    blur: Float[Array, "*classes columns"] | None = None
    resolution: float = static(0.0)

    @property
    def eps(self) -> float:
        """The precision to solve in. One finer than the entries' would fit their rounding."""
        return max(float(xp.finfo(self.l2.dtype).eps), self.resolution)

    def offset_rounding(self, diagonal: Array) -> Array:
        """What `blur` adds to a Hessian's `diagonal`, whose last column is the intercept's."""
        return xp.zeros_like(diagonal) if self.blur is None else self.blur**2 * diagonal[..., -1:]

    def is_blurred(self, diagonal: Array) -> Array:
        """Which columns vary, but by less than their `blur`."""
        return (diagonal > 0) & (diagonal < self.offset_rounding(diagonal))

    @property
    def is_penalised(self) -> Array:
        return self.l2 > 0 if self.l1 is None else (self.l2 > 0) | (self.l1 > 0)

    @property
    def is_tied(self) -> Array:
        """Where the optimum is one that `loss.identify` leaves alone. L1 picks another."""
        return xp.ones(self.l2.shape, bool) if self.l1 is None else self.l1 == 0

    def project(self, values: Array) -> Array:
        """The part of a step or gradient in the directions that may move."""
        if self.l1 is None:
            return self.loss.identify(values)
        loose = values if self.free is None else xp.where(self.free, values, 0)
        return xp.where(self.is_tied, self.loss.identify(values), loose)

    def scores(self, params: Array) -> Array:
        return _shifted(self.design.matvec(params), self.offset)

    def penalty(self, params: Array) -> Array:
        smooth = 0.5 * xp.sum(self.l2 * params**2)
        return smooth if self.l1 is None else smooth + xp.sum(self.l1 * xp.abs(params))

    def value(self, params: Array, scores: Array) -> Array:
        return self.loss.values(scores).sum() + self.penalty(params)

    def gradient(self, params: Array, scores: Array) -> Array:
        smooth = self.pull_back(self.loss.gradient(scores), params)
        return smooth if self.l1 is None else smooth + self.l1 * xp.sign(params)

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

    def lightly_penalised(self) -> "Problem":
        """With a tenth of a row's weight as ridge, which keeps a separated optimum finite."""
        return dataclasses.replace(self, l2=self.l2 + 0.1 * self.loss.mean_weight)

    def take(self, rows: Int[Array, " sample"]) -> "Problem":
        """An estimate of the whole problem from some rows of each shard."""
        assert isinstance(self.design, Dense)
        shards = self.design.shards
        loss, offset = jax.tree.map(
            lambda leaf: take_rows(leaf, rows, shards, -1), (self.loss, self.offset)
        )
        factor = self.design.shape[0] / len(loss.weight)
        loss = dataclasses.replace(loss, weight=loss.weight * factor)
        return dataclasses.replace(self, design=self.design.take(rows), loss=loss, offset=offset)

    def _penalised(self, total: Array, params: Array) -> Array:
        return self.project(total + self.l2 * params)


def _shifted(product: Array, offset: Array | None) -> Array:
    return product if offset is None else product + offset


def dot(a: Array, b: Array) -> Array:
    # A plain sum is accurate over millions of float32 terms, and a matrix product is not.
    return (a * b).sum()
