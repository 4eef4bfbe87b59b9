"""What a solver may ask of a design matrix ``Z``.

Classes come first in every array here. Sums over classes then run along whole rows of memory,
which is several times as fast on a CPU, and per-row or per-column factors broadcast as they are.
"""

from collections.abc import Callable
from typing import Any, Protocol

from jaxtyping import Array, Float

Params = Float[Array, "*classes columns"]
Scores = Float[Array, "*classes rows"]


class Design(Protocol):
    @property
    def shape(self) -> tuple[int, int]:
        """Rows and columns, counting the intercept's."""
        ...

    @property
    def gram_rows(self) -> int:
        """How many rows `gram` reads. If not all, its result is an estimate."""
        ...

    def matvec(self, params: Params) -> Scores:
        """``params @ Z.T``."""
        ...

    def rmatvec(self, values: Scores) -> Params:
        """``values @ Z``."""
        ...

    def sweep(
        self, params: Params, respond: Callable[[Scores, Any], Scores], per_row: Any
    ) -> tuple[Scores, Params]:
        """``s = matvec(params)`` and ``rmatvec(respond(s, per_row))``, in one pass if possible.

        `respond` may see a block of rows at a time; rows are the last axis of `per_row`'s leaves.
        """
        ...

    def gram(
        self, values: Float[Array, "width rows"], to_weights: Callable[[Array], Array]
    ) -> Float[Array, "count columns columns"]:
        """``Z.T @ diag(w) @ Z`` for each row ``w`` of ``to_weights(values)``, a block at a time."""
        ...

    def gram_diagonal(self, weights: Scores) -> Params:
        """``weights @ Z**2``."""
        ...

    def for_autodiff(self) -> "Design":
        """The same matrix in a form whose products are cheap to differentiate."""
        ...
