"""Dense and sparse matrices with their products, and the standardised designs of the solvers."""

from typing import Any

import numpy as np
from jaxtyping import Array

from jlogit._core.arrays import AnyArray, ArrayLike, is_traced
from jlogit._core.backend import stop_gradient, xp
from jlogit._matrix import dense, padding
from jlogit._matrix.affine import (
    as_dense,
    column_means,
    less,
    placed_times,
    times,
    transposed_times,
)
from jlogit._matrix.blocks import in_groups, map_rows, over_blocks
from jlogit._matrix.compressed import Entries
from jlogit._matrix.dense import Dense, take_rows, tamed
from jlogit._matrix.design import Design
from jlogit._matrix.host import aligned_empty, to_device
from jlogit._matrix.products import product, split_product
from jlogit._matrix.shared import WithShared
from jlogit._matrix.sparse import Sparse, as_sparse, checked_rows, is_sparse, shifted, to_scipy
from jlogit._matrix.sparse_design import SparseDesign, WithDiagonal

Matrix = AnyArray | Sparse
# Also SciPy and BCOO matrices, whose modules are slow to import for the sake of a type.
MatrixLike = Any


def placed(
    x: MatrixLike,
    dtype: np.dtype,
    *,
    centre: bool,
    weight: ArrayLike | None = None,
    rows: int | None = None,
) -> tuple[Matrix, AnyArray]:
    """`to_device` for a dense or sparse matrix. With `rows`, it is padded to that many."""
    if not is_sparse(x):
        is_known = isinstance(x, np.ndarray) and weight is not None and not is_traced(weight)
        counted = np.asarray(weight).ravel() > 0 if is_known else None
        return to_device(x, dtype, centre=centre, counted=counted, size=rows)
    x = as_sparse(x) if rows is None else padding.bucketed(x, rows)
    if not centre:
        return x, np.zeros(x.shape[1], dtype)
    return x, (np.asarray(x.origin) if rows else x.origin).astype(dtype)


def standardise(
    x: Matrix, weight: Array | None, min_scale: Array, *, intercept: bool
) -> tuple[Design, Array, Array]:
    """The design of `x`, with its centre and scale."""
    if not isinstance(x, Sparse):
        return dense.standardise(xp.asarray(x), weight, min_scale, intercept=intercept)
    scale = stop_gradient(xp.maximum(x.scale, min_scale))
    design = SparseDesign(x, scale, None if intercept else x.origin, intercept)
    return design, xp.zeros_like(scale), scale
