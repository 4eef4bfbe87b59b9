"""Each argument that describes rows, as an array of a checked shape."""

from typing import Any

import numpy as np

from jlogit._core import checks
from jlogit._core.arrays import AnyArray, ArrayLike, as_array, as_indices, is_traced
from jlogit._data import frames
from jlogit._matrix import Matrix, Sparse, as_sparse, checked_rows, is_sparse, to_scipy
from jlogit.likelihoods import Bernoulli, Likelihood


def matrix(
    x: Any, weight: ArrayLike | None = None, *, any_rank: bool = False, converts: bool = True
) -> Matrix:
    """`x` as a sparse matrix, or as a `table` or any `dense_rows`.

    Unless it `converts`, a sparse matrix that is not a `Sparse` yet becomes SciPy's CSR array.
    """
    if not is_sparse(x):
        return dense_rows(x) if any_rank else table(x)
    x = without_bad_padding(x, weight)
    return as_sparse(x) if converts or isinstance(x, Sparse) else checked_rows(x, exact=True)[0]


def without_bad_padding(x: Any, weight: ArrayLike | None) -> Any:
    """A sparse matrix without the entries of its rows of weight 0 that no `Sparse` may hold."""
    if isinstance(x, Sparse) or weight is None or is_traced(weight) or len(x.shape) != 2:
        return x
    is_ignored = np.asarray(weights(weight, x.shape[:1])) == 0
    if not is_ignored.any():
        return x
    x = to_scipy(x)
    is_dropped = np.repeat(is_ignored, np.diff(x.indptr)) & ~(np.abs(x.data) < _FLOAT32_ROOT)
    if is_dropped.any():
        x = type(x)((np.where(is_dropped, 0, x.data), x.indices, x.indptr), x.shape)
    return x


_FLOAT32_ROOT = float(np.finfo(np.float32).max) ** 0.5


def table(x: Any) -> AnyArray:
    """`x` as a dense matrix of rows."""
    x = _dense(x)
    if x.ndim != 2:
        raise ValueError(
            f"x has shape {x.shape}; expected (rows, features). For one feature pass x[:, None], "
            "and for a batch of data sets use vmap."
        )
    return x


def dense_rows(x: Any) -> AnyArray:
    """`x` as one row or any array of rows."""
    x = _dense(x)
    if x.ndim == 0:
        raise ValueError("x is a scalar; expected (rows, features) or one row, (features,).")
    return x


def _dense(x: Any) -> AnyArray:
    if is_sparse(x):
        raise ValueError(
            "x is sparse, and this call takes dense rows; pass a dense array, such as a SciPy "
            "matrix's toarray()."
        )
    frames.refuse_categories(x)
    return as_array("x", x)


def labels(y: ArrayLike, rows: tuple[int, ...], likelihood: Likelihood | None = None) -> AnyArray:
    y = y if likelihood is None else frames.ranks(y, likelihood)
    are_classes = likelihood is None or likelihood.num_outcomes is not None
    y = as_indices("y", y) if are_classes else checks.real("y", y)
    if y.shape != rows:
        remedy = "give one label per row of x"
        if y.shape == (*rows, 1):
            remedy = "use y.ravel()"
        elif y.shape == (*rows, 2):
            remedy += f". For successes and failures, {Bernoulli.FOR_COUNTS}; if one-hot, y[:, 1]"
        elif y.ndim == len(rows) + 1 and y.shape[:-1] == rows:
            remedy += ". If y is one-hot, use y.argmax(-1)"
        raise ValueError(f"y has shape {y.shape}, expected {rows}; {remedy}.")
    return y


def weights(sample_weight: ArrayLike | None, rows: tuple[int, ...]) -> AnyArray | None:
    if sample_weight is None:
        return None
    weight = checks.real("sample_weight", sample_weight)
    if weight.shape != rows:
        raise ValueError(
            f"sample_weight has shape {weight.shape}, expected {rows}; give one weight per row."
        )
    return weight


def offsets(
    offset: ArrayLike | None, rows: tuple[int, ...], likelihood: Likelihood
) -> AnyArray | None:
    if offset is None:
        return None
    offset = checks.real("offset", offset)
    shape = (*rows, *likelihood.coef_shape)
    if offset.shape not in (shape, ()):
        raise ValueError(
            f"offset has shape {offset.shape}, expected {shape}; give one offset per score."
        )
    return offset
