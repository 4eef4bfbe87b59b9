"""Recognising outliers that hide the other rows from a solver.

A row that is huge in one column only rescales that column. One that is huge in several makes them
look collinear: what tells them apart is lost in the Hessian's rounding, and the solver stops short
with nothing to show for it. A code for missing values does just this.
"""

from typing import Any

import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jlogit._core import control
from jlogit._core.arrays import AnyArray
from jlogit._core.backend import is_host, rsqrt, xp
from jlogit._core.control import replace_where
from jlogit._solvers.problem import Problem

MAX_COLUMNS = 6
# Eigenvalues of a unit-diagonal Gram matrix above this are plainly not rounding.
_CLEAR = 1e-3


def dominance(problem: Problem, diagonal: Array) -> Float[Array, " columns"]:
    """Each column's curvature, where 1 swamps that of rows of the typical size."""
    eps = xp.finfo(diagonal.dtype).eps
    return xp.atleast_2d(diagonal).max(0) * (eps / problem.loss.weight.sum())


def are_suspected(problem: Problem, diagonal: Array) -> Bool[Array, ""]:
    """Whether outliers dominate several columns of a Hessian with that `diagonal`."""
    return (dominance(problem, diagonal) > 1).sum() > 1


def are_hiding_rows(problem: Problem, diagonal: Array) -> Bool[Array, ""]:
    """Whether outliers overflow the Hessian, or take a direction from it that the data has."""
    sizes = dominance(problem, diagonal)
    overflows = ~xp.isfinite(sizes).all()
    return overflows | replace_where(
        are_suspected(problem, diagonal), lambda: _lose_rank(problem, sizes), overflows
    )


def _lose_rank(problem: Problem, sizes: Array) -> Array:
    """Whether the worst columns and a constant lose rank that they have with all rows of one size.

    A column or an entry is made at a time, since every fit reserves this branch's memory.
    """
    count, info = min(MAX_COLUMNS, len(sizes)) + 1, xp.finfo(sizes.dtype)
    picked = xp.argsort(-sizes)[: count - 1] if is_host() else lax.top_k(sizes, count - 1)[1]
    picked = xp.append(picked, 0)
    # Sums of products of two such values stay finite.
    limit = float(info.max) ** 0.35

    def column(j: Array) -> Array:
        unit = (xp.arange(len(sizes)) == picked[j]) & (sizes[picked[j]] > 1)
        values = xp.atleast_2d(problem.design.matvec(unit.astype(sizes.dtype)))[-1]
        return xp.where(j == count - 1, 1, values.clip(-limit, limit))

    columns = control.map_over(column, xp.arange(count))
    heights = xp.maximum(columns.max(0), -columns.min(0))
    weight = problem.loss.weight / problem.loss.weight.max()

    def entry(index: Array) -> Array:
        levelled, i, j = index
        return xp.sum(weight * columns[i] * columns[j] / xp.where(levelled, heights**2, 1))

    grams = control.map_over(entry, np.indices((2, count, count)).reshape(3, -1).T).reshape(
        2, count, count
    )
    return differ_in_rank(grams, 100 * info.eps)


def differ_in_rank(grams: Float[AnyArray, "2 columns columns"], rounding: Any) -> Array:
    """Whether `rounding` hides a direction in the first Gram matrix that is clear in the second."""
    seen, levelled = spectrum(grams)
    return ((seen < rounding) & (levelled > _CLEAR)).any()


def spectrum(grams: Any) -> Array:
    """The rising eigenvalues of Gram matrices that are scaled to a diagonal of ones."""
    scale = rsqrt(xp.maximum(xp.diagonal(grams, 0, -2, -1), xp.finfo(grams.dtype).tiny))
    return xp.linalg.eigvalsh(xp.nan_to_num(scale[..., None] * grams * scale[..., None, :]))
