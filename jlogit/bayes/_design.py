"""Products of dense or sparse rows with weights, which have one more row for an intercept."""

import jax.numpy as jnp
from jaxtyping import Array

from jlogit._core.arrays import matmul
from jlogit._matrix import Sparse, product


def times(x: Array | Sparse, weights: Array, *, squared: bool = False) -> Array:
    """``x @ weights``, or ``x**2 @ weights``, for weights ``(features + intercept, ...)``."""
    d = x.shape[-1]
    coef = weights[:d]
    if not isinstance(x, Sparse):
        result = product(x**2 if squared else x, coef)
    elif squared:
        origin = _along_features(x.origin, coef)
        result = x.by_rows.squared().times(coef) + 2 * x.by_rows.times(origin * coef)
        result += (origin**2 * coef).sum(0)
    else:
        result = x.by_rows.times(coef) + matmul(x.origin.astype(coef.dtype), coef)
    return result + weights[d] if len(weights) > d else result


def transposed_times(
    x: Array | Sparse, values: Array, *, intercept: bool, squared: bool = False
) -> Array:
    """The transpose of `times`, for `values` of shape ``(rows, *classes)``."""
    total = values.sum(0, keepdims=True)
    if isinstance(x, Sparse):
        result, origin = x.by_columns.times(values), _along_features(x.origin, values)
        if squared:
            result = x.by_columns.squared().times(values) + origin * (2 * result + origin * total)
        else:
            result += origin * total
    elif values.ndim == 1:
        # Unlike a matrix product, a sum stays accurate over millions of rows.
        result = ((x**2 if squared else x) * values[:, None]).sum(0)
    else:
        result = matmul((x**2 if squared else x).T, values)
    return jnp.concatenate([result, total]) if intercept else result


def dense(x: Array | Sparse, dtype: jnp.dtype) -> Array:
    if not isinstance(x, Sparse):
        return jnp.asarray(x, dtype)
    return times(x, jnp.eye(x.shape[1], dtype=dtype))


def _along_features(origin: Array, like: Array) -> Array:
    return origin.astype(like.dtype).reshape(-1, *[1] * (like.ndim - 1))
