"""Checks of arguments: shapes always, and values when they are concrete."""

import math
from collections.abc import Collection
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jlogit._core.arrays import AnyArray, as_array, as_indices, describe_first, is_traced

T = TypeVar("T")


def real(name: str, value: Any) -> AnyArray:
    # One host dtype, so that l2=1 and l2=1.0 share a compilation and large counts do not wrap.
    array = as_array(name, value)
    return array.astype(np.float64, copy=False) if isinstance(array, np.ndarray) else array


def number(
    name: str, value: Any, low: float, high: float = math.inf, *, above: bool = False
) -> AnyArray:
    """One number from `low`, or `above` it, to below `high`. If traced and outside, it is NaN."""
    array = real(name, value)
    is_inside = ((array > low) if above else (array >= low)) & (array < high)
    if array.shape or not (is_traced(is_inside) or is_inside):
        raise ValueError(
            f"{name} is {value}; give one number in {'(' if above else '['}{low}, {high})."
        )
    return jnp.where(is_inside, array, jnp.nan) if is_traced(is_inside) else array.copy()


def count(name: str, value: Any, least: int = 1, most: float = math.inf) -> int:
    """A static integer from `least` to `most`."""
    if not (_is_whole(value) and hasattr(value, "__index__") and least <= value <= most):
        limits = f"of at least {least}" if most == math.inf else f"from {least} to {most:,}"
        known = ", known outside any trace" * is_traced(value)
        raise ValueError(f"{name} is {value!r}; give an integer {limits}{known}.")
    return int(value)


def _is_whole(value: Any) -> bool:
    if is_traced(value) or np.ndim(value):
        return False
    return isinstance(value, int) or (np.asarray(value).dtype.kind in "iuf" and value % 1 == 0)


def shape(name: str, value: Any) -> tuple[int, ...]:
    """The shape of a stack of draws, from one count or several."""
    sizes = tuple(value) if np.iterable(value) else (value,)
    if not all(_is_whole(size) and size >= 0 for size in sizes):
        raise ValueError(
            f"{name} is {value}; give the number of draws, or a tuple of such numbers."
        )
    return tuple(map(int, sizes))


def choice(name: str, value: T, options: Collection[Any]) -> T:
    if not isinstance(value, str | None) or value not in options:
        *first, last = (repr(option) for option in options if option is not None)
        raise ValueError(f"{name} is {value!r}; choose {', '.join(first)} or {last}.")
    return value


def key(value: Any) -> None:
    dtype = getattr(value, "dtype", None)
    if dtype is None or not (jnp.issubdtype(dtype, jax.dtypes.prng_key) or dtype == jnp.uint32):
        raise ValueError(f"key is a {type(value).__name__}; pass a key such as jax.random.key(0).")


def untraced(call: str, *arguments: Any) -> None:
    if is_traced(arguments):
        raise ValueError(f"{call} runs on the host; call it outside jit, vmap and grad.")


def per_feature(name: str, value: Any, num_features: int) -> AnyArray:
    array = real(name, value)
    if array.shape not in ((), (num_features,)):
        raise ValueError(
            f"{name} has shape {array.shape}; give one number or one per feature, "
            f"({num_features},)."
        )
    return array.copy() if isinstance(array, np.ndarray) else array


def stopping(tol: Any, max_steps: Any, default_steps: int) -> tuple[AnyArray | None, AnyArray]:
    """A solver's options as arrays, so that changing them does not compile again."""
    tolerance = None if tol is None else real("tol", tol)
    if tolerance is not None and (tolerance.shape or not (is_traced(tolerance) or tolerance >= 0)):
        raise ValueError(f"tol is {tol}; give one number that is not negative.")
    limit = default_steps if max_steps is None else max_steps
    if not is_traced(limit) or np.ndim(limit):
        most = np.iinfo(np.int32).max
        limit = np.minimum(limit, most) if np.asarray(limit).dtype.kind == "f" else limit
        limit = min(count("max_steps", int(limit) if _is_whole(limit) else limit), most)
    return tolerance, as_indices("max_steps", limit)


def finite(name: str, values: Any, dtype: np.dtype, counted: np.ndarray | None = None) -> None:
    """Raise for an entry that `dtype` cannot hold, unless its row is not `counted`."""
    if values is None or is_traced(values):
        return
    host = np.asarray(values)
    bad = ~(np.abs(host) <= jnp.finfo(dtype).max)
    if counted is not None and host.ndim:
        bad[~counted] = False
    if bad.any():
        raise ValueError(
            f"{describe_first(name, host, bad)}; {name} must be finite in {dtype}, without NaN or "
            "inf. Drop or replace such values."
        )


def finite_rows(name: str, values: Any, dtype: np.dtype, weight: Any) -> None:
    """`finite` for the rows whose `weight` is not zero, if that is known."""
    if not is_traced(weight):
        finite(name, values, dtype, None if weight is None else np.asarray(weight) != 0)


def non_negative(name: str, values: Any, dtype: np.dtype) -> None:
    finite(name, values, dtype)
    if values is not None and not is_traced(values) and (np.asarray(values) < 0).any():
        found = describe_first(name, values, np.asarray(values) < 0)
        raise ValueError(f"{found}; {name} must not be negative.")
