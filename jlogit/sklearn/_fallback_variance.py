"""A little variance for a Gaussian in the directions where its rows show none."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Float

from jlogit import expfam

# A thousandth of the column's standard deviation. On the digits this is as accurate as GaussianNB,
# which adds a share of the widest column's variance and so depends on the columns' units.
_DEFAULT_SHARE = 1e-6
# A computed eigenvalue is off by up to this many roundings of the largest one.
_EIGENVALUE_ROUNDINGS = 8


def filled(totals: expfam.Statistics, share: float | None) -> expfam.Statistics:
    """`totals` with `share` of a column's variance wherever a Gaussian has no variance.

    None means the default share, except for QDA, whose singular class would claim no new row.
    """
    weights = np.asarray(totals.weights, float)
    return dataclasses.replace(
        totals, moments=_filled_moments(totals.family, totals.moments, weights, share)
    )


def _filled_moments(
    family: expfam.Family, moments: Any, weights: Float[np.ndarray, " classes"], share: float | None
) -> Any:
    if isinstance(family, expfam.Product):
        parts = zip(family.families, moments, strict=True)
        return tuple(_filled_moments(*part, weights, share) for part in parts)
    if not isinstance(family, expfam.Gaussian):
        return moments
    if share is None:
        share = 0 if family.covariance == "per_class" else _DEFAULT_SHARE
    if share == 0:
        return moments

    scatter, dtype = np.asarray(moments.scatter, float), moments.scatter.dtype
    is_diagonal = family.covariance == "diagonal"
    squares = np.atleast_2d(scatter if is_diagonal else scatter.diagonal(0, -2, -1))
    mass = weights.sum(keepdims=True) if family.covariance == "shared" else weights
    fallback = share * mass[:, None] * _column_variances(moments, squares.sum(0), weights)
    if is_diagonal:
        result = np.where(squares > 0, squares, fallback)
    else:
        matrices = scatter.reshape(len(mass), *scatter.shape[-2:])
        eps = float(np.finfo(dtype).eps)
        pairs = zip(matrices, fallback, strict=True)
        result = np.reshape([_full_rank(*pair, share, eps) for pair in pairs], scatter.shape)
    return dataclasses.replace(moments, scatter=result.astype(dtype))


def _column_variances(
    moments: Any, within: Float[np.ndarray, " columns"], weights: Float[np.ndarray, " classes"]
) -> Float[np.ndarray, " columns"]:
    """Over all classes, or 1 for a constant column, which cancels in Bayes' rule at any value."""
    anchor, offset = np.asarray(moments.anchor, float), np.asarray(moments.offset, float)
    means = (anchor - anchor[0]) + (offset - offset[0])
    between = weights @ (means - np.average(means, 0, weights)) ** 2
    variances = (within + between) / weights.sum()
    return np.where(variances > 0, variances, 1)


def _full_rank(
    scatter: Float[np.ndarray, "columns columns"],
    fallback: Float[np.ndarray, " columns"],
    share: float,
    eps: float,
) -> Float[np.ndarray, "columns columns"]:
    """Fill the constant columns, then the null space of the correlation matrix."""
    scatter = scatter + np.diag(np.where(scatter.diagonal() > 0, 0, fallback))
    scale = np.sqrt(scatter.diagonal())
    values, vectors = np.linalg.eigh(scatter / np.outer(scale, scale))
    # Clear of what `expfam.estimate` calls singular, even after the result is rounded.
    limit = eps * (2 * expfam.SINGULAR_ROUNDINGS + _EIGENVALUE_ROUNDINGS * values[-1])
    is_null = values < limit
    root = scale[:, None] * vectors[:, is_null] * np.sqrt(max(share, limit) - values[is_null])
    return scatter + root @ root.T
