"""Recognising outliers that hide the other rows from a solver.

A row that is huge in one column only rescales that column. One that is huge in several makes them
look collinear: what tells them apart is lost in the Hessian's rounding, and the solver stops short
with nothing to show for it. A code for missing values does just this.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jlogit._core.control import replace_where
from jlogit._solvers.problem import Problem

MAX_COLUMNS = 6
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
    overflows = ~jnp.isfinite(sizes).all()
    return overflows | replace_where(
        are_suspected(problem, diagonal), lambda: _lose_rank(problem, sizes), overflows
    )


def _lose_rank(problem: Problem, sizes: Array) -> Array:
    """Whether the worst columns, with one of ones, have less rank than with rows cut to one size.

    A column or an entry is made at a time, since every fit reserves this branch's memory.
    """
    count, info = min(MAX_COLUMNS, len(sizes)) + 1, jnp.finfo(sizes.dtype)
    largest, picked = lax.top_k(sizes, count - 1)
    limit = float(info.max) ** 0.35

    def column(j: Array) -> Array:
        unit = (jnp.arange(len(sizes)) == picked[j]) & (largest[j] > 1)
        values = problem.design.matvec(unit.astype(sizes.dtype))
        return jnp.where(j == count - 1, 1, values.clip(-limit, limit))

    columns = lax.map(column, jnp.arange(count))
    heights = jnp.maximum(columns.max(0), -columns.min(0))
    weight = problem.loss.weight / problem.loss.weight.max()

    def entry(index: Array) -> Array:
        levelled, i, j = index
        return jnp.sum(weight * columns[i] * columns[j] / jnp.where(levelled, heights**2, 1))

    grams = lax.map(entry, np.indices((2, count, count)).reshape(3, -1).T).reshape(2, count, count)
    scale = lax.rsqrt(jnp.maximum(jnp.diagonal(grams, 0, 1, 2), info.tiny))
    grams = scale[:, :, None] * grams * scale[:, None]
    seen, levelled = jnp.linalg.eigvalsh(grams, symmetrize_input=False)
    return ((seen < 100 * info.eps) & (levelled > CLEAR)).any()
