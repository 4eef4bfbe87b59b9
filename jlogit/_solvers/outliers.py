"""Recognising outliers that hide the other rows from a solver.

A row that is huge in one column only rescales that column. One that is huge in several makes them
look collinear: what tells them apart is lost in the Hessian's rounding, and the solver stops short
with nothing to show for it. A code for missing values does just this.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jlogit._arrays import replace_where
from jlogit._matrix.products import sum_over_rows
from jlogit._solvers.problem import Problem

MAX_COLUMNS = 8
# Eigenvalues of a unit-diagonal Gram matrix above this are plainly not rounding.
CLEAR = 1e-3


def excess(problem: Problem, diagonal: Array) -> Float[Array, " columns"]:
    """Each column's curvature, where 1 swamps that of rows of the typical size."""
    eps = jnp.finfo(diagonal.dtype).eps
    return jnp.atleast_2d(diagonal).max(0) * (eps / problem.loss.weight.sum())


def are_suspected(problem: Problem, diagonal: Array) -> Bool[Array, ""]:
    """Whether outliers dominate several columns of a Hessian with that `diagonal`."""
    return (excess(problem, diagonal) > 1).sum() > 1


def hide_rows(problem: Problem, diagonal: Array) -> Bool[Array, ""]:
    """Whether outliers overflow the Hessian, or take a direction from it that the data has."""
    sizes = excess(problem, diagonal)

    def lose_rank() -> Array:
        largest, picked = lax.top_k(sizes, min(MAX_COLUMNS, len(sizes)))
        units = (picked[:, None] == jnp.arange(len(sizes))) & (largest[:, None] > 1)
        columns = lax.map(problem.design.matvec, units.astype(sizes.dtype))
        columns = jnp.pad(columns, ((0, 1), (0, 0)), constant_values=1)
        root = jnp.sqrt(problem.loss.weight / problem.loss.weight.max())
        # Cut down to one size, the rows all have their say.
        factors = jnp.stack([root, root / jnp.abs(columns).max(0)])
        spectra = lax.map(lambda factor: _spectrum(factor * columns), factors)
        return ((spectra[0] < 100 * jnp.finfo(sizes.dtype).eps) & (spectra[1] > CLEAR)).any()

    overflows = ~jnp.isfinite(sizes).all()
    return overflows | replace_where(are_suspected(problem, diagonal), lose_rank, overflows)


def _spectrum(columns: Float[Array, "columns rows"]) -> Array:
    """The ordered eigenvalues of the unit-diagonal Gram matrix."""
    tiny = jnp.finfo(columns.dtype).tiny
    columns /= jnp.maximum(jnp.abs(columns).max(1, keepdims=True), tiny)
    gram = sum_over_rows(columns, columns.T)
    scale = lax.rsqrt(jnp.maximum(jnp.diag(gram), 1))
    return jnp.linalg.eigvalsh(scale[:, None] * gram * scale, symmetrize_input=False)
