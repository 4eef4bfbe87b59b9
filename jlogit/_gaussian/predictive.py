"""The one predictive integral: from a belief and rows to the outcomes' log-probabilities."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array, Float

from jlogit._core import control
from jlogit._core.arrays import matmul, root_of
from jlogit._core.backend import is_host, xp
from jlogit._gaussian import layout, low_rank
from jlogit._gaussian.belief import Belief, score_loadings, whiten
from jlogit._matrix import Sparse, as_dense, compressed, less, map_rows, times
from jlogit.likelihoods import Likelihood

# NumPy takes rows of one score in blocks of this many, whose nodes stay in cache.
_HOST_ROWS = 256


def moments(belief: Belief, x: Array | Sparse, offset: Array) -> tuple[Array, Array]:
    """The mean and the scale of each row's latent scores, as a likelihood takes them."""
    likelihood = belief.likelihood
    means = times(x, layout.by_score(likelihood, belief.loc)) + likelihood.lift(offset, 1)
    if belief.basis is not None:
        return means, over_scales(lambda scale: scale, belief, x)
    x = less(x, belief.origin)
    if belief.is_diagonal:
        variances = layout.by_score(likelihood, belief.root**2, signed=False)
        return means, root_of(times(x, variances, squared=True))
    if not likelihood.score_shape:
        return means, likelihood.scale_of(times(x, belief.root))

    def scale(row: Array) -> Array:
        return likelihood.scale_of(whiten(belief, row, None)[1])

    cost = likelihood.score_shape[0] * len(belief.loc)
    return means, map_rows(scale, as_dense(x, belief.loc.dtype), cost=cost)


def over_scales(
    function: Callable[..., Any], belief: Belief, x: Array | Sparse, *more: Array, cost: int = 0
) -> Any:
    """`function` of the scale of each row's scores under a low-rank belief, and of its `more`."""
    likelihood, basis = belief.likelihood, belief.basis
    assert basis is not None
    count, rank = math.prod(likelihood.score_shape), basis.shape[1]
    variances = layout.by_score(likelihood, belief.root**2, signed=False)
    table = layout.by_score(likelihood, belief.root[:, None] * low_rank.blocks(basis)[0])
    table, contrasts = (
        table.reshape(len(table), -1),
        likelihood.contrasts(low_rank.unit(count, basis)),
    )

    def scale(own: Array, cross: Array, row: Callable[[], Array]) -> Array:
        own, cross = (
            matmul(contrasts * own, contrasts.T),
            matmul(contrasts, cross.reshape(-1, rank)),
        )
        lower, is_lost = low_rank.by_subtraction(own - matmul(cross, cross.T), xp.diag(own))
        found = likelihood.with_reference(lower) if likelihood.score_shape else lower[0, 0]
        return control.replace_where(
            is_lost, lambda: likelihood.scale_of(score_loadings(belief, row())), found
        )

    def of_dense(row: Array, *more: Array) -> Any:
        sums = times(row, variances, squared=True), times(row, table)
        return function(scale(*sums, lambda: row), *more)

    moved, cost = less(x, belief.origin), max(cost, count * len(basis))
    if not isinstance(x, Sparse):
        return map_rows(of_dense, as_dense(moved, basis.dtype), *more, cost=cost)
    rows = compressed.of_sparse(x)

    def of_sparse(own: Array, cross: Array, span: Array, *more: Array) -> Any:
        def row() -> Array:
            return less(
                compressed.dense_row(span, rows.entries, x.shape[1], basis.dtype), belief.origin
            )

        return function(scale(own, cross, row), *more)

    sums = times(moved, variances, squared=True), times(moved, table)
    return map_rows(of_sparse, *sums, rows.spans, *more, cost=cost)


def over_rows(
    function: Callable[..., Any], means: Array, scales: Array, *more: Any, cost: int
) -> Any:
    """`function` of each row's mean, scale and `more`; NaN where those two are not finite.

    For one score, `function` must broadcast over a last axis of rows.
    """
    if is_host() and means.ndim == 1:
        count, is_finite = len(means) // _HOST_ROWS + 1, xp.isfinite(means + scales)
        per_row = means, scales, *more
        blocks = ([None] * count if v is None else xp.array_split(v, count) for v in per_row)
        return jax.tree.map(
            lambda *parts: xp.where(is_finite, xp.concatenate(parts, -1), xp.nan).T,
            *map(function, *blocks),
        )

    def of_row(mean: Array, scale: Array, *more: Any) -> Any:
        return if_finite(function(mean, scale, *more), mean.sum() + scale.sum())

    return map_rows(of_row, means, scales, *more, cost=cost)


def log_probs(
    likelihood: Likelihood, means: Array, scales: Array, y: Array | None = None, cost: int = 0
) -> Float[Array, "rows outcomes"]:
    """`Likelihood.log_predictive` of each row. A higher `cost` takes fewer rows at a time."""
    cost = max(cost, likelihood.nodes_per_row)
    return over_rows(likelihood.log_predictive, means, scales, y, cost=cost)


def if_finite(result: Any, values: Array) -> Any:
    is_finite = xp.isfinite(values).all()
    return jax.tree.map(lambda leaf: xp.where(is_finite, leaf, xp.nan), result)
