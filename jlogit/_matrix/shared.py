"""A design whose first scores are parameters that all rows share, such as gaps of thresholds."""

from collections.abc import Callable
from typing import Any

from jaxtyping import Array

from jlogit._core.backend import xp
from jlogit._core.records import record, static
from jlogit._matrix.design import Design


@record
class WithShared:
    """Parameters are one vector: `count` shared ones, then those of `inner`, the last score's."""

    inner: Design
    count: int = static()

    @property
    def shape(self) -> tuple[int, int]:
        return self.inner.shape[0], self.count + self.inner.shape[1]

    @property
    def gram_rows(self) -> int:
        return self.inner.gram_rows

    def matvec(self, params: Array) -> Array:
        shared = xp.broadcast_to(params[: self.count, None], (self.count, self.shape[0]))
        return xp.concatenate([shared, self.inner.matvec(params[self.count :])[None]])

    def rmatvec(self, values: Array) -> Array:
        return xp.concatenate([values[:-1].sum(1), self.inner.rmatvec(values[-1])])

    def sweep(
        self, params: Array, respond: Callable[[Array, Any], Array], per_row: Any
    ) -> tuple[Array, Array]:
        scores = self.matvec(params)
        return scores, self.rmatvec(respond(scores, per_row))

    def gram(self, values: Array, to_weights: Callable[[Array], Array]) -> Array:
        """That of the last score's parameters."""
        return self.inner.gram(values, to_weights)

    def gram_diagonal(self, weights: Array) -> Array:
        return xp.concatenate([weights[:-1].sum(1), self.inner.gram_diagonal(weights[-1])])

    def for_autodiff(self) -> "WithShared":
        return WithShared(self.inner.for_autodiff(), self.count)
