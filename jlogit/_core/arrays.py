"""Reading arrays, choosing dtypes, and arithmetic that keeps its digits."""

from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from numpy.typing import ArrayLike as HostArrayLike

from jlogit._core.backend import is_host, xp

# What a caller may pass, and what it is once `as_array` has seen it.
ArrayLike = Array | HostArrayLike
AnyArray = Array | np.ndarray

# The precision of matrix products. A GPU's default keeps ten bits of each float32 factor.
FULL = "highest"


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(trees))


def as_array(name: str, value: Any) -> AnyArray:
    """`value` as a real array. Host data stays on the host and keeps its precision."""
    if isinstance(value, Array):
        array = value
    elif isinstance(value, list | tuple) and is_traced(value):
        array = jnp.asarray(value)
    elif np.ma.is_masked(value):
        raise ValueError(f"{name} has masked entries; drop or fill them first.")
    else:
        try:
            array = np.asarray(value)
            if array.dtype == object:
                # The NA of pandas's nullable columns does not convert to a float.
                if hasattr(value, "isna"):
                    array = np.where(cast(Any, value).isna(), np.nan, array)
                array = array.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} is not a rectangular array of numbers: {error}") from None
    if array.dtype.kind not in "biuf" and not jnp.issubdtype(array.dtype, jnp.floating):
        raise ValueError(f"{name} has dtype {array.dtype}; encode it as real numbers.")
    return array


def as_indices(name: str, value: Any) -> AnyArray:
    """Like `as_array`, but a 64-bit index cannot wrap into range when JAX narrows it."""
    array = as_array(name, value)
    if isinstance(array, np.ndarray) and array.dtype.kind in "iu" and array.itemsize > 4:
        limit = np.iinfo(np.int32)
        return array.clip(limit.min, limit.max).astype(np.int32)
    return array


def owned(tree: Any) -> Any:
    """`tree` with copies of its NumPy arrays. JAX may adopt one as it is, and read it later."""
    return jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, tree)


def class_indices(values: AnyArray, count: int) -> Array:
    """Indices of classes, tags or groups as int32, with -1 for a bad one."""
    index = xp.asarray(values).astype(np.int32)
    return xp.where((index == values) & (index >= 0) & (index < count), index, -1)


def float_dtype(*arrays: Any) -> np.dtype:
    """The dtype to compute in: the widest float given, at least float32, else the default."""
    if is_host():
        return np.dtype(np.float64)
    sizes = [
        array.dtype.itemsize
        for array in arrays
        if array is not None and jnp.issubdtype(array.dtype, jnp.floating)
    ]
    return jax.dtypes.canonicalize_dtype(np.float64 if max(sizes, default=8) > 4 else np.float32)


def resolution(array: Any) -> float:
    """The relative rounding of the entries as given. Half precision counts as float32."""
    is_single = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize <= 4
    return float(np.finfo(np.float32 if is_single else np.float64).eps)


def first_index(flags: Any) -> tuple[int, ...]:
    return tuple(int(i) for i in np.argwhere(np.asarray(flags))[0])


def describe_first(name: str, values: Any, flags: Any) -> str:
    """The first flagged entry as text, such as ``x[3, 1] is nan``."""
    index = first_index(flags)
    return f"{name}{list(index) if index else ''} is {np.asarray(values)[index]}"


def chosen_precision(dtype: np.dtype) -> str:
    """The caller's `jax.default_matmul_precision` for float32, if they set one, or else full.

    It is for products that are results. Those that a status rests on keep full precision. Read it
    inside a jitted function, which JAX traces again for each setting.
    """
    chosen = jax.config.values["jax_default_matmul_precision"]
    return chosen if chosen is not None and dtype == np.float32 else FULL


def matmul(a: Array, b: Array, precision: str = FULL) -> Array:
    return a @ b if is_host() else jnp.matmul(a, b, precision=precision)


def einsum(spec: str, *operands: Array, precision: str = FULL) -> Array:
    if is_host():
        return xp.einsum(spec, *operands, optimize=True)
    return jnp.einsum(spec, *operands, precision=precision)


def accumulate(running: tuple[Array, Array], term: Array) -> tuple[Array, Array]:
    """One step of Kahan's compensated sum, whose error does not grow with its length."""
    total, lost = running
    addend = term - lost
    return total + addend, ((total + addend) - total) - addend


def weighted(weight: Array, value: Array) -> Array:
    """``weight * value``, except that a weight of zero also cancels an infinity or a NaN."""
    if is_host() and not np.isnan(np.asarray(product := weight * value)).any():
        return product
    return weight * xp.where((weight == 0) & ~xp.isfinite(value), 0, value)


def root_of(variance: Array) -> Array:
    """The square root, with a finite derivative at zero."""
    return xp.where(variance <= 0, 0, xp.sqrt(xp.where(variance <= 0, 1, variance)))


def standard_deviation(loadings: Array) -> Array:
    """The norm of the last axis, with a finite derivative at zero."""
    return root_of((loadings**2).sum(-1))


def pair_index(size: int, *, diagonal: bool) -> np.ndarray:
    """The position of each unordered pair in the order of `np.triu_indices`."""
    first, second = np.triu_indices(size, 0 if diagonal else 1)
    index = np.zeros((size, size), np.int32)
    index[first, second] = index[second, first] = np.arange(len(first))
    return index
