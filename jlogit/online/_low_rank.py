"""Assumed density filtering with a precision that is diagonal plus low rank.

A row's precision is appended to the low-rank part. The directions that are then weakest, in the
metric of the diagonal part, are folded into it, so that each weight keeps its precision.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, Float

from jlogit._core.arrays import accumulate, matmul, root_of
from jlogit._core.control import replace_where, select
from jlogit._data import Rows
from jlogit._gaussian import Belief, layout, low_rank
from jlogit._gaussian import belief as beliefs
from jlogit._quadrature import cubature
from jlogit.likelihoods import Likelihood
from jlogit.online import _scores, _stream
from jlogit.online._filter import Filtered

# Up to this many multiplications, a QR decomposition costs little beside the rest of a step.
_SMALL_QR = 1 << 18


class _Weights(NamedTuple):
    """Their precision is ``I + factor @ factor.T`` in units of `sds`."""

    loc: Array
    compensation: Array
    sds: Array
    factor: low_rank.Factor


def filter_rows(state: Filtered, rows: Rows) -> tuple[Filtered, tuple[Array, Array]]:
    """The state after the rows, and the moments of each row's scores before it was learned."""
    belief = state.belief
    assert belief.basis is not None
    start = _Weights(belief.loc, state.compensation, belief.root, low_rank.factor_of(belief.basis))
    end, moments = _stream.scan(lambda weights, row: _step(belief, weights, row), start, rows)
    is_learned = ((rows.weight > 0) & ~jnp.isnan(moments[0].reshape(len(rows.y), -1)[:, 0])).any()
    basis = jnp.where(is_learned, low_rank.basis_of(end.factor), belief.basis)
    belief = dataclasses.replace(belief, loc=end.loc, root=end.sds, basis=basis)
    return Filtered(belief, end.compensation), moments


def _step(like: Belief, old: _Weights, row: Rows) -> tuple[_Weights, tuple[Array, Array]]:
    likelihood, (size, rank) = like.likelihood, old.factor.shape
    x = _stream.dense_row(row, like)
    mean = beliefs.linear_scores(like, x, old.loc) + likelihood.lift(row.offset)
    x = jnp.append(x, 1) if like.fit_intercept else x
    table = x[:, None] * _scores.by_column(like, old.sds, signed=False)
    contrasts = likelihood.contrasts(low_rank.unit(table.shape[1], x))

    def columns(mixing: Float[Array, "contrasts count"]) -> Float[Array, "weights count"]:
        return layout.columns_of(likelihood, table, matmul(contrasts.T, mixing))

    # The Cholesky factor of the Gram matrix of the factor, on the identity, beside the row's
    # columns. Its last block is the scale of the contrasts.
    def by_qr() -> Array:
        both = jnp.concatenate([old.factor, columns(low_rank.unit(len(contrasts), x))], 1)
        below = jnp.eye(rank, both.shape[1], dtype=x.dtype)
        return cubature.triangular_root(jnp.concatenate([both, below]).T)

    if size * (rank + len(contrasts)) ** 2 <= _SMALL_QR:
        lower = by_qr()
    else:
        by_score = layout.by_score(likelihood, old.factor).reshape(*table.shape, rank)
        cross = matmul(contrasts, (table[..., None] * by_score).sum(0))
        own = matmul(contrasts * (table**2).sum(0), contrasts.T)
        inner = low_rank.unit(rank, x) + matmul(old.factor.T, old.factor)
        gram = jnp.block([[inner, cross.T], [cross, own]])
        lower, is_lost = low_rank.by_subtraction(gram, jnp.diag(gram))
        lower = replace_where(is_lost, by_qr, lower)

    scale = likelihood.with_reference(lower[rank:, rank:]).reshape(mean.shape and (len(mean), -1))
    slope, site = _site(likelihood, mean, scale, row)
    is_sound = jnp.isfinite(mean.sum() + lower.sum() + slope.sum() + site.sum())
    slope, site, lower, table = (jnp.where(is_sound, v, 0) for v in (slope, site, lower, table))
    lower = jnp.where(is_sound, lower, low_rank.unit(len(lower), x))

    change = _covariance_times(old.factor, lower[:rank, :rank], columns(slope[:, None])[:, 0])
    change = old.sds * change
    if likelihood.ignores_shift:
        change = _without_shift(change.reshape(table.shape), old.sds.reshape(table.shape)).ravel()
    loc, compensation = accumulate((old.loc, old.compensation), change)
    rotation = _rotation(lower, site)
    rotated = matmul(old.factor, rotation[:rank]) + columns(matmul(site, rotation[rank:]))
    shrink = lax.rsqrt(1 + (rotated[:, rank:] ** 2).sum(1))
    kept = rotated[:, :rank]
    if likelihood.ignores_shift:
        kept = low_rank.without_rounded_shift(kept, old.sds.reshape(table.shape))
    new = _Weights(loc, compensation, old.sds * shrink, kept * shrink[:, None])
    return select(is_sound & (row.weight > 0), new, old), (
        jnp.where(is_sound, mean, jnp.nan),
        scale,
    )


def _site(likelihood: Likelihood, mean: Array, scale: Array, row: Rows) -> tuple[Array, Array]:
    """The row's slope in the contrasts, and a square root of the precision that it gives them."""
    if not likelihood.score_shape:
        site = likelihood.site(mean, scale, row.y, row.weight)
        return site.slope[None], root_of(site.curvature / site.ratio)[None, None]
    slope, shrink = likelihood.joint_site(mean, scale, row.y, row.weight)
    last = slice(-scale.shape[1], None)
    shrink, covariance = shrink[last, last], matmul(scale[last], scale[last].T)
    taken = matmul(covariance, shrink)
    inverse = jnp.linalg.inv(low_rank.unit(len(taken), taken) - taken)
    precision = matmul(matmul(inverse.T, shrink + shrink.T - matmul(shrink.T, taken)), inverse)
    values, vectors = jnp.linalg.eigh(lax.stop_gradient(precision))
    roots = root_of(values)
    change = _change(precision, vectors, roots[:, None] + roots, roots[-1])
    return slope[last], matmul(vectors, jnp.diag(roots) + change)


def _covariance_times(factor: Array, lower: Array, vector: Array) -> Array:
    """Woodbury's identity, refined twice, since on raw columns nearly all of `vector` cancels."""
    coefficients = jnp.zeros(len(lower), vector.dtype)
    for _ in range(3):
        step = cho_solve((lower, True), matmul(vector, factor) - coefficients)
        vector, coefficients = vector - matmul(factor, step), coefficients + step
    return vector


def _without_shift(change: Array, sds: Array) -> Array:
    """No row shifts all of a feature's classes, but rounding would, until scores lose digits."""
    is_free = (sds != 0).all(1, keepdims=True)
    shares = jax.nn.softmax(-2 * jnp.log(jnp.abs(jnp.where(is_free, sds, 1))), 1)
    return change - is_free * (shares * change).sum(1, keepdims=True)


def _rotation(lower: Array, site: Array) -> Array:
    """The right singular vectors of the factor beside the row's part, the strongest first."""
    count, rank = len(site), len(lower) - len(site)
    root = jnp.concatenate([lower[:rank], matmul(site.T, lower[rank:])]).T
    root = jnp.concatenate([root, jnp.eye(count, len(lower), rank, dtype=root.dtype)])
    _, values, vectors = jnp.linalg.svd(lax.stop_gradient(root), full_matrices=False)
    # Turning the kept directions, or the folded ones, among themselves changes nothing.
    is_kept = jnp.arange(len(values)) < rank
    gaps = jnp.where(is_kept[:, None] != is_kept, values**2 - values[:, None] ** 2, 0)
    change = _change(matmul(root.T, root), vectors.T, gaps, values[rank] ** 2)
    return vectors.T + matmul(vectors.T, change)


def _change(matrix: Array, vectors: Array, gaps: Array, size: Array) -> Array:
    """Zero, with the derivative of `matrix` in its eigenvectors' axes divided by `gaps`.

    JAX's own derivative of a decomposition is NaN where two eigenvalues are equal, as at the prior.
    """
    change = matmul(matmul(vectors.T, matrix - lax.stop_gradient(matrix)), vectors)
    is_apart = jnp.abs(gaps) > 16 * jnp.finfo(gaps.dtype).eps * size
    return jnp.where(is_apart, change / jnp.where(is_apart, gaps, 1), 0)
