"""Design matrices: centred, scaled, with a column of ones last when there is an intercept."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jlogit._core.arrays import AnyArray
from jlogit._matrix import dense
from jlogit._matrix.dense import Dense, pair_index, take_rows
from jlogit._matrix.design import Design
from jlogit._matrix.host import to_device
from jlogit._matrix.products import product, split_product
from jlogit._matrix.sparse import Sparse, as_sparse, is_sparse, shifted, to_scipy
from jlogit._matrix.sparse_design import SparseDesign

__all__ = [
    "Dense",
    "Design",
    "Matrix",
    "MatrixLike",
    "Sparse",
    "SparseDesign",
    "as_sparse",
    "is_sparse",
    "pair_index",
    "placed",
    "product",
    "shifted",
    "split_product",
    "standardise",
    "take_rows",
    "to_device",
    "to_scipy",
]

Matrix = AnyArray | Sparse
# Also SciPy and BCOO matrices, whose modules are slow to import for the sake of a type.
MatrixLike = Any


def placed(x: Matrix, dtype: Any, *, centre: bool, counted: Any = None) -> tuple[Matrix, AnyArray]:
    """`to_device` for a dense or sparse matrix."""
    if not isinstance(x, Sparse):
        return to_device(x, dtype, centre=centre, counted=counted)
    return x, x.origin.astype(dtype) if centre else np.zeros(x.shape[1], dtype)


def standardise(
    x: Matrix, weight: Array | None, min_scale: Array, *, intercept: bool
) -> tuple[Design, Array, Array]:
    """The design of `x`, with its centre and scale."""
    if not isinstance(x, Sparse):
        return dense.standardise(jnp.asarray(x), weight, min_scale, intercept=intercept)
    scale = lax.stop_gradient(jnp.maximum(x.scale, min_scale))
    design = SparseDesign(x, scale, None if intercept else x.origin, intercept)
    return design, jnp.zeros_like(scale), scale
