"""Fitting a softmax model in which some classes have no rows.

Such a class's intercept tends to minus infinity, and the other parameters tend to the fit without
that class. The solver is given that limit, so it ends at an optimum, which has derivatives.
"""

import dataclasses

from jaxtyping import Array, Bool, Float

from jlogit._core.arrays import AnyArray
from jlogit._core.backend import stop_gradient, xp
from jlogit._core.control import replace_where
from jlogit._solvers.problem import Problem

Params = Float[Array, "classes columns"]
Flags = Bool[Array, " classes"]


def rule_out(problem: Problem, totals: Float[Array, " classes"]) -> Problem:
    """`problem` with scores of ``-inf`` for the classes whose total weight is zero.

    No loss then depends on their parameters, so a penalty holds those at zero.
    """
    is_empty = (totals == 0)[:, None]
    offset = problem.offset
    if offset is None:
        offset = xp.zeros((len(totals), problem.design.shape[0]), totals.dtype)
    return dataclasses.replace(
        problem,
        offset=xp.where(is_empty, -xp.inf, offset),
        l2=problem.l2 + is_empty * totals.mean(),
    )


def centred(values: Float[Array, " classes *columns"], is_empty: Flags) -> Array:
    """Zero for the empty classes, and for the others `values` less their mean."""
    has_rows = ~xp.expand_dims(is_empty, tuple(range(1, values.ndim)))
    return xp.where(has_rows, values - values.mean(0, where=has_rows, keepdims=True), 0)


def without(problem: Problem, params: Params, is_empty: Flags) -> Params:
    """A model's `params` as a start for the result of `rule_out`."""
    return xp.where(problem.is_tied | is_empty[:, None], centred(params, is_empty), params)


def restored(problem: Problem, params: Params, is_empty: Flags, offset: AnyArray | None) -> Params:
    """The optimum, with finite intercepts that leave an empty class one rounding of probability.

    That holds on every row that was fitted. `offset` is the caller's, with classes last.
    """

    def intercepts() -> Array:
        best = problem.scores(stop_gradient(params)).max(0)
        own = xp.asarray(0 if offset is None else stop_gradient(offset), best.dtype)
        gaps = best[:, None] - xp.broadcast_to(own, (len(best), len(params)))
        least = gaps.min(0, where=(problem.loss.weight > 0)[:, None], initial=xp.inf)
        return least + xp.log(xp.finfo(best.dtype).eps)

    far = replace_where(is_empty.any(), intercepts, xp.zeros_like(params[:, -1]))
    far = xp.pad(far[:, None], ((0, 0), (params.shape[1] - 1, 0)))
    return xp.where(is_empty[:, None], far, params)
