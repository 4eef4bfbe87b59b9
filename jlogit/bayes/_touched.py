"""Leaving out the weights that sparse rows do not touch, so that work follows the non-zeros."""

import dataclasses
import math
from typing import Any

import numpy as np

from jlogit._core import buckets, dispatch
from jlogit._core.arrays import is_traced
from jlogit._data import Rows
from jlogit._gaussian import Belief, low_rank
from jlogit._gaussian import belief as beliefs
from jlogit._matrix import is_sparse, to_scipy

# Finding the columns takes about as long as a pass over this many weights for each non-zero.
_WEIGHTS_PER_ENTRY = 8


def narrowed(posterior: Any, rows: Rows) -> tuple[Any, Rows]:
    """The marginal belief about the columns that occur, and the rows on those, if that pays."""
    if not (isinstance(posterior, Belief) and is_sparse(rows.x)) or is_traced(posterior, rows):
        return posterior, rows
    if beliefs.is_full(posterior) or posterior.origin is not None or not buckets.may_pad(rows):
        return posterior, rows
    x = to_scipy(rows.x)
    if (x.nnz + 64) * _WEIGHTS_PER_ENTRY > x.shape[1]:
        return posterior, rows
    columns, places = np.unique(x.indices, return_inverse=True)
    classes, width = math.prod(posterior.likelihood.coef_shape), buckets.bucket(len(columns) + 1)
    used = (classes * columns[:, None].astype(np.int64) + np.arange(classes)).ravel()
    constants = np.arange(beliefs.num_coefficients(posterior), len(posterior.loc))

    def taken(values: Any) -> np.ndarray:
        values = np.asarray(values)
        return np.concatenate([buckets.padded(values[used], width * classes), values[constants]])

    basis = None
    if posterior.basis is not None:
        basis, is_lost = dispatch.in_numpy(low_rank.restricted, taken(posterior.basis))
        if is_lost:
            return posterior, rows
        basis = basis.astype(posterior.loc.dtype)
    parts = {"loc": taken(posterior.loc), "root": taken(posterior.root), "basis": basis}
    x = type(x)((x.data, places, x.indptr), (x.shape[0], width))
    return dataclasses.replace(posterior, **parts, feature_names=None), dataclasses.replace(
        rows, x=x
    )
