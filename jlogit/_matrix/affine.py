"""Products of raw rows, dense or sparse, with weights that may have one more row, the intercept."""

import dataclasses
from typing import Any, cast

import jax.numpy as jnp
from jaxtyping import Array

from jlogit._core.arrays import FULL, AnyArray, matmul
from jlogit._core.backend import is_host, xp
from jlogit._matrix.products import product, split_product
from jlogit._matrix.sparse import Sparse


def times(x: Array | Sparse, weights: Array, *, squared: bool = False) -> Array:
    """``x @ weights``, or ``x**2 @ weights``, for weights ``(features + intercept, ...)``."""
    d = x.shape[-1]
    if isinstance(x, Sparse):
        result = x.times(weights[:d], squared=squared)
    else:
        result = product(x**2 if squared else x, weights[:d])
    return result + weights[d] if len(weights) > d else result


def transposed_times(
    x: Array | Sparse, values: Array, *, intercept: bool, squared: bool = False
) -> Array:
    """The transpose of `times`, for `values` of shape ``(rows, *scores)``."""
    if isinstance(x, Sparse):
        result = x.transposed_times(values, squared=squared)
    elif values.ndim == 1:
        # Unlike a matrix product, a sum stays accurate over millions of rows.
        result = ((x**2 if squared else x) * values[:, None]).sum(0)
    else:
        result = matmul((x**2 if squared else x).T, values)
    return xp.concatenate([result, values.sum(0, keepdims=True)]) if intercept else result


def placed_times(
    x: Array | Sparse, origin: Array, coef: Array, intercept: Array, precision: str = FULL
) -> Array:
    """``x @ coef + intercept`` for the two results of `placed`; NaN for a row that is not finite.

    The intercept first cancels the origin's part, so a column far from zero keeps its digits.
    """
    if is_host():
        # Here a sparse matrix is SciPy's.
        linear = cast(Array, x) @ coef
    elif isinstance(x, Sparse):
        linear = x.by_rows.times(coef)
    else:
        linear = product(x.astype(coef.dtype), coef, precision)
    leading, rest = split_product(origin, coef)
    return linear + xp.where(xp.isfinite(linear), (intercept + leading) + rest, jnp.nan)


def as_dense(x: Array | Sparse, dtype: jnp.dtype) -> Array:
    if isinstance(x, Sparse):
        return x.times(jnp.eye(x.shape[1], dtype=dtype))
    return xp.asarray(x, dtype)


def less(x: Any, origin: AnyArray | None) -> Any:
    """``x - origin``. A `Sparse` stays as sparse as it was."""
    if origin is None:
        return x
    if isinstance(x, Sparse):
        return dataclasses.replace(x, origin=x.origin - origin)
    return x - origin[None, :]


def column_means(x: Array | Sparse, weight: Array) -> Array:
    """The weighted mean of the rows, or zero if none has any weight."""
    if not isinstance(x, Sparse):
        x = jnp.where(weight[:, None] > 0, x, 0)
    total = weight.sum()
    return transposed_times(x, weight / jnp.where(total > 0, total, 1), intercept=False)
