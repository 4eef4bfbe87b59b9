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
from jlogit._solvers import packing
from jlogit._solvers.problem import Problem

MAX_COLUMNS = 6
# Eigenvalues of a unit-diagonal Gram matrix above this are plainly not rounding.
_CLEAR = 1e-3
# Past this squared ratio of the outliers' rounding to the typical values, scores lose those too.
_UNSEEN = 1e-3


def dominance(problem: Problem, diagonal: Array) -> Float[Array, " columns"]:
    """Each column's curvature, where 1 swamps that of rows of the typical size."""
    return xp.atleast_2d(diagonal).max(0) * (problem.eps / problem.loss.weight.sum())


def num_dominated(problem: Problem, diagonal: Array) -> Array:
    """How many columns of a Hessian with that `diagonal` outliers dominate."""
    return (dominance(problem, diagonal) > 1).sum()


def are_suspected(problem: Problem, diagonal: Array) -> Bool[Array, ""]:
    return num_dominated(problem, diagonal) > 1


def are_hiding_rows(
    problem: Problem, diagonal: Array, is_involved: Bool[Array, " columns"]
) -> tuple[Array, Array]:
    """Whether outliers take a direction from the Hessian that the data has, in one of two ways.

    Args:
        is_involved: The columns that nearly cancel in some direction, if any do.

    Returns:
        Whether they overflow the Hessian or dominate several columns; and whether they dominate
        one, so far that it is a multiple of others but for rounding, as a code is of its indicator.
    """
    sizes = dominance(problem, diagonal)
    overflows, several = ~xp.isfinite(sizes).all(), are_suspected(problem, diagonal)
    lone = ~several & (is_involved & (sizes * problem.eps > _UNSEEN)).any()
    is_lost = control.cond(
        control.anywhere(several | lone),
        lambda: _lose_rank(problem, xp.where(lone & is_involved, sizes + 2, sizes)),
        lambda: xp.bool_(False),
    )
    return overflows | (is_lost & several), is_lost & lone


def _lose_rank(problem: Problem, sizes: Array) -> Array:
    """Whether the worst columns and a constant lose rank that they have with all rows of one size.

    A column or an entry is made at a time, since every fit reserves this branch's memory.
    """
    count = min(MAX_COLUMNS, len(sizes)) + 1
    picked = xp.argsort(-sizes)[: count - 1] if is_host() else lax.top_k(sizes, count - 1)[1]
    # Sums of products of two such values stay finite.
    limit = float(xp.finfo(sizes.dtype).max) ** 0.35

    def column(j: Array) -> Array:
        unit = (xp.arange(len(sizes)) == j) & (packing.inside_loop(sizes, j) > 1)
        values = xp.atleast_2d(problem.design.matvec(unit.astype(sizes.dtype)))[-1]
        return xp.where(j < 0, 1, values.clip(-limit, limit))

    columns = control.map_over(column, xp.append(picked, -1))
    heights = xp.maximum(columns.max(0), -columns.min(0))
    weight = problem.loss.weight / problem.loss.weight.max()

    def entry(index: Array) -> Array:
        levelled, i, j = index
        return xp.sum(weight * columns[i] * columns[j] / xp.where(levelled, heights**2, 1))

    indices = np.indices((2, count, count)).reshape(3, -1).T
    grams = control.map_over(entry, indices).reshape(2, count, count)
    return differ_in_rank(grams, 100 * problem.eps)


def differ_in_rank(grams: Float[AnyArray, "2 columns columns"], rounding: Any) -> Array:
    """Whether `rounding` hides a direction in the first Gram matrix that is clear in the second.

    Levelling can cost a direction of its own, so each column's unexplained share is compared too.
    """
    values, vectors = xp.linalg.eigh(_with_unit_diagonal(grams))
    shares = 1 / (vectors**2 / xp.maximum(values[:, None], rounding / 100)).sum(-1)
    is_lost = [(seen < rounding) & (levelled > _CLEAR) for seen, levelled in (values, shares)]
    return (is_lost[0] | is_lost[1]).any()


def spectrum(grams: Any) -> Array:
    """The rising eigenvalues of Gram matrices that are scaled to a diagonal of ones."""
    return xp.linalg.eigvalsh(_with_unit_diagonal(grams))


def _with_unit_diagonal(grams: Any) -> Array:
    scale = rsqrt(xp.maximum(xp.diagonal(grams, 0, -2, -1), xp.finfo(grams.dtype).tiny))
    return xp.nan_to_num(scale[..., None] * grams * scale[..., None, :])
