"""What a solver may ask of a design matrix ``Z``."""

from collections.abc import Callable
from typing import Protocol

from jaxtyping import Array, Float, Int


class Design(Protocol):
    @property
    def shape(self) -> tuple[int, int]:
        """Rows and columns, counting the intercept's."""
        ...

    def matvec(self, params: Float[Array, "columns *classes"]) -> Float[Array, "rows *classes"]:
        """``Z @ params``."""
        ...

    def rmatvec(self, values: Float[Array, "rows *classes"]) -> Float[Array, "columns *classes"]:
        """``Z.T @ values``."""
        ...

    def gram(
        self, values: Float[Array, "rows width"], to_weights: Callable[[Array], Array]
    ) -> Float[Array, "count columns columns"]:
        """``Z.T @ diag(w) @ Z`` for each column ``w`` of ``to_weights(values)``.

        `to_weights` sees one block of rows at a time and must map a row of zeros to zeros.
        """
        ...

    def gram_diagonal(
        self, weights: Float[Array, "rows *classes"]
    ) -> Float[Array, "columns *classes"]:
        """``(Z ** 2).T @ weights``."""
        ...

    def take(self, rows: Int[Array, " sample"]) -> "Design":
        """The design of some of the rows."""
        ...

    def for_autodiff(self) -> "Design":
        """The same matrix in a form whose products are cheap to differentiate."""
        ...
