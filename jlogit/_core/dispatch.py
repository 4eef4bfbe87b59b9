"""Which back end serves a call, in what precision, and how results come back from the host."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jlogit._core import buckets, checks, control
from jlogit._core.arrays import float_dtype, is_traced, owned
from jlogit._core.backend import is_host, on_host

T = TypeVar("T")

# Work that takes longer than this in NumPy is compiled.
HOST_SECONDS = 0.25


def stays_on_host(
    backend: str, x: Any, others: Any, *, seconds: float, is_built_in: bool = True
) -> bool:
    """Whether a call runs in NumPy.

    Args:
        backend: The caller's choice.
        x: The rows, as they were read. If they are JAX's, the call compiles.
        others: The other arguments, which follow `x` unless they are traced or sharded.
        seconds: About how long the call takes in NumPy, going by shapes alone.
        is_built_in: False if the call runs a user's own JAX function.
    """
    checks.choice("backend", backend, ("auto", "numpy", "jax"))
    can_read = is_readable(x, others)
    if backend == "numpy" and not can_read:
        raise ValueError(
            "backend='numpy' cannot read traced or sharded arguments; under jit, vmap or grad "
            "and on a mesh, leave backend out."
        )
    if backend != "auto":
        return backend == "numpy"
    is_host_data = not any(isinstance(leaf, Array) for leaf in jax.tree.leaves(x))
    return can_read and is_host_data and is_built_in and seconds < HOST_SECONDS


def is_readable(*trees: Any) -> bool:
    """Whether no array is traced or sharded."""
    arrays = [leaf for leaf in jax.tree.leaves(trees) if isinstance(leaf, Array)]
    return not is_traced(arrays) and all(len(array.devices()) == 1 for array in arrays)


def is_eager() -> bool:
    """False inside the caller's `jit` or loop, where even concrete arguments give tracers."""
    return not is_traced(jax.device_put(np.False_))


def either(function: Callable[..., T], **options: Any) -> Callable[..., T]:
    """`function` as it is on the host, and elsewhere under `control.jit` with these options."""
    compiled = control.jit(function, **options)
    return lambda *args: (function if is_host() else compiled)(*args)


def in_numpy(function: Callable[..., T], *args: Any) -> T:
    """``function(*args)`` on the host, with every floating array among `args` in float64."""
    with on_host():
        return function(*jax.tree.map(_widened, args))


def _widened(leaf: Any) -> Any:
    if not isinstance(leaf, Array | np.ndarray | np.generic):
        return leaf
    return np.asarray(leaf, np.float64 if jnp.issubdtype(leaf.dtype, np.floating) else None)


def to_jax(tree: T, dtype: np.dtype) -> T:
    """Host results as JAX arrays, with floats in `dtype`. Nothing compiles."""

    def narrowed(leaf: Any) -> np.ndarray:
        leaf = np.asarray(leaf)
        return leaf.astype({"f": dtype, "i": np.int32}.get(leaf.dtype.kind, leaf.dtype))

    with np.errstate(over="ignore"):
        return jax.device_put(jax.tree.map(narrowed, tree))


def light(function: Callable[..., T], typed_by: int = 1, **options: Any) -> Callable[..., T]:
    """`control.jit` for a function written against `xp` that is too cheap to be worth compiling.

    On host arrays and small concrete ones it runs in NumPy. The first `typed_by` arguments give
    the result its dtype.
    """
    compiled = control.jit(function, **options)

    @functools.wraps(function)
    def run(*args: Any) -> T:
        if is_host():
            return function(*args)
        if not buckets.may_pad(args):
            return compiled(*owned(args))
        return to_jax(in_numpy(function, *args), float_dtype(*jax.tree.leaves(args[:typed_by])))

    return run


def exceeds_float32(*trees: Any) -> bool:
    """Whether some host array is float64, or of integers that float32 may round."""
    return any(
        not isinstance(leaf, Array) and hasattr(leaf, "dtype") and not np.can_cast(leaf.dtype, "f4")
        for leaf in jax.tree.leaves(trees)
    )


def float64_scope(is_needed: bool) -> contextlib.AbstractContextManager[None]:
    """JAX with 64 bits inside the scope, if they are needed. Read results out before leaving it."""
    return jax.enable_x64() if is_needed else contextlib.nullcontext()
