"""Merging the columns of a wide sparse matrix that have a single entry, under an L2 penalty.

In text and hashed features most columns have one entry or none. Those of one row act only through
the sum ``t`` of their terms, and the least penalty that gives a sum is ``t**2 / (2 v)``, where
``v`` adds up each entry's square over its penalty. So one parameter a row stands in for them all,
and the smaller problem has exactly the same optimum.
"""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jlogit._core.records import record
from jlogit._matrix import SparseDesign, WithDiagonal
from jlogit._matrix.layout import gather, join
from jlogit._solvers.problem import Problem
from jlogit._solvers.progress import Solution

_LEAST_COLUMNS = 8192


@record
class Merged:
    """A problem whose parameters are one for each row, then the other columns' and the intercept.

    Attributes:
        sources: The original column of each parameter past the rows'; out of range for a spare.
        places: Each original column's parameter.
        entries: Each column's single entry, or zero.
        shares: A column's original parameter, as a multiple of that at its place.
    """

    problem: Problem
    sources: Int[Array, " shared"]
    places: Int[Array, " columns"]
    entries: Float[Array, " columns"]
    shares: Float[Array, " columns"]

    def reduced(self, params: Array) -> Array:
        """Parameters with the same scores."""
        assert isinstance(self.problem.design, WithDiagonal)
        own = self.problem.design.diagonal
        sums = jnp.zeros((*params.shape[:-1], len(own)), params.dtype)
        sums = sums.at[..., self.places].add(params * self.entries, mode="drop")
        return join([jnp.where(own > 0, sums / own, 0), _taken(params, self.sources, 0)], -1)

    def expanded(self, solution: Solution) -> Solution:
        def spread(values: Array) -> Array:
            return gather(values.T, self.places).T

        last = solution.preconditioner
        return dataclasses.replace(
            solution,
            params=self.shares * spread(solution.params),
            escape=self.shares * spread(solution.escape),
            preconditioner=dataclasses.replace(
                last, scale=spread(last.scale), diagonal=spread(last.diagonal)
            ),
        )


def merged(problem: Problem) -> Merged | None:
    """None unless merging at least halves the parameters of a wide problem without L1."""
    design, dtype = problem.design, problem.l2.dtype
    if problem.l1 is not None or not isinstance(design, SparseDesign):
        return None
    count, width = design.shape
    shared = design.num_shared_columns
    if shared is None or width < max(2 * (count + shared), _LEAST_COLUMNS):
        return None
    inner, sources, slots = design.shared_columns()
    rows, entries = design.single_entries()

    # A column without a penalty takes all of its row's sum. A sum of such terms stays finite.
    unlimited = float(jnp.finfo(dtype).max) * 2**-31
    l2 = jnp.atleast_2d(problem.l2).min(0)
    variances = jnp.where(entries == 0, 0, jnp.fmin(entries**2 / l2, unlimited))
    totals = jnp.zeros(count, dtype).at[rows].add(variances, mode="promise_in_bounds")
    own = jnp.sqrt(jnp.minimum(totals, 1))
    own_l2 = jnp.where(totals < unlimited, 1 / jnp.maximum(totals, 1), 0)
    shares = variances / gather(totals, rows) * gather(own, rows) / entries

    def joined(per_row: Array | float, values: Array, fill: float) -> Array:
        per_row = jnp.broadcast_to(jnp.asarray(per_row, dtype), (*values.shape[:-1], count))
        return join([per_row, _taken(values, sources, fill)], -1)

    # A class without rows has a further penalty, which holds its parameters at zero.
    further = (problem.l2 - l2).max(-1, keepdims=True)
    smaller = dataclasses.replace(
        problem,
        design=WithDiagonal(own, inner),
        l2=joined(own_l2 + further, problem.l2, 1),
        blur=None if problem.blur is None else joined(0, problem.blur, 0),
    )
    is_single = variances > 0
    places = jnp.where(is_single, rows, count + slots)
    return Merged(smaller, sources, places, entries, jnp.where(is_single, shares, slots > 0))


def _taken(values: Array, columns: Array, fill: float) -> Array:
    return values.at[..., columns].get(mode="fill", fill_value=fill)
