"""Float64 for float64 or integer host data, while JAX's own 64-bit types are off.

`precise` wraps a public call. It runs the call with those types on, and gives back float32 arrays.
A model that float32 cannot hold leaves the call through `kept`, in NumPy's float64.
"""

import contextlib
import dataclasses
import enum
import functools
import inspect
import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jlogit._core import dispatch
from jlogit._core.arrays import float_dtype, is_traced
from jlogit._matrix import Sparse, is_sparse
from jlogit.regression import refuse_rounding

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

# Float32 rounds a score of this size by up to 6e-5.
LARGEST_SCORE = 1024.0
# With fewer numbers than this, float64 costs less than finding out whether float32 will do.
LARGE = 1 << 21


class _Mode(enum.Enum):
    AS_GIVEN = enum.auto()
    TRYING_FLOAT32 = enum.auto()
    WIDENED = enum.auto()


class _TooCoarseError(Exception):
    """Ends an attempt in float32."""


_mode = ContextVar("mode", default=_Mode.AS_GIVEN)


def precise(
    *data: str,
    tries_float32: Callable[[Any], bool] = lambda _: False,
    tests_float32_data: bool = False,
) -> Callable[[F], F]:
    """Make a call compute in float64 if its data holds such numbers, or a model's flag asks.

    Args:
        data: The names of its rows and models. Weights and options have no say.
        tries_float32: Whether float32 comes first for this `x`. The call then tests it with
            `require_of_float32`.
        tests_float32_data: Whether float32 data gets that test, and float64 if it fails.
    """

    def decorate(function: Any) -> Any:
        signature = inspect.signature(function)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if _mode.get() is not _Mode.AS_GIVEN or float_dtype() == np.float64:
                return function(*args, **kwargs)
            bound = signature.bind(*args, **kwargs)
            given, is_flagged = bound.arguments, needs_float64(*args, *kwargs.values())
            is_wide = is_flagged or any(_is_wide(given.get(name)) for name in data)
            if not (is_wide or tests_float32_data):
                return function(*args, **kwargs)
            if is_traced(args, kwargs) or not dispatch.is_eager():
                return refuse_rounding("the model") if is_flagged else function(*args, **kwargs)
            if not is_wide or (tries_float32(given.get("x")) and not is_flagged):
                with contextlib.suppress(_TooCoarseError, ValueError), _in(_Mode.TRYING_FLOAT32):
                    return function(*args, **kwargs)
            with dispatch.float64_scope(True), _in(_Mode.WIDENED):
                given.update({name: _widened(value) for name, value in given.items()})
                return _narrowed(function(*bound.args, **bound.kwargs))

        return call

    return decorate


def is_large(x: Any) -> bool:
    return not is_sparse(x) and math.prod(getattr(x, "shape", ())) >= LARGE


def is_widened() -> bool:
    """Whether this call computes in float64 for a caller who gets float32."""
    return _mode.get() is _Mode.WIDENED


def is_judged() -> bool:
    """Whether this call is free to choose between float32 and float64."""
    return _mode.get() is not _Mode.AS_GIVEN


def dtype_of(*arrays: Any) -> np.dtype:
    """The dtype to compute in."""
    return np.dtype(np.float64) if is_widened() else float_dtype(*arrays)


def result_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype in which the caller gets what is computed in `dtype`."""
    return np.dtype(np.float32) if is_widened() else dtype


def require_of_float32(is_enough: Callable[[], Any]) -> None:
    """If float32 is being tried and the test fails, start the call again in float64."""
    if _mode.get() is _Mode.TRYING_FLOAT32 and not is_enough():
        raise _TooCoarseError


def needs_float64(*values: Any) -> bool:
    """Whether any of `values`, or a record inside one, has that flag set."""
    return any(
        vars(value).get("needs_float64") or needs_float64(*_parts(value).values())
        if _is_record(value)
        else _is_of_records(value) and needs_float64(*value)
        for value in values
    )


def kept(value: T, is_needed: bool = True) -> T:
    """`value` in NumPy arrays, which `precise` does not round, if that is needed."""
    return _mapped(np.array, value) if is_needed and is_widened() else value


def flagged(model: T) -> T:
    """A float64 `model` in NumPy arrays, with its flag set."""
    host: Any = _mapped(np.array, model)
    return dataclasses.replace(host, needs_float64=True)


def flagged_if(model: T, is_needed: Callable[[], Any]) -> T:
    """`flagged`, if the caller would get float32 and the test says that this cannot hold it."""
    return flagged(model) if is_widened() and (needs_float64(model) or is_needed()) else model


@np.errstate(over="ignore")
def rounded(tree: T) -> T:
    """`tree` with float32's digits, in float64."""
    return _mapped(lambda leaf: np.asarray(leaf, np.float32).astype(np.float64), tree)


@contextlib.contextmanager
def _in(mode: _Mode) -> Iterator[None]:
    token = _mode.set(mode)
    try:
        yield
    finally:
        _mode.reset(token)


def _is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type | Sparse)


def _is_of_records(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(map(_is_record, value[:1]))


def _parts(record: Any) -> dict[str, Any]:
    fields = dataclasses.fields(record)
    return {f.name: getattr(record, f.name) for f in fields if f.init and "role" not in f.metadata}


def _is_wide(value: Any) -> bool:
    """Whether an array, a frame, a list or a model is one that JAX would compute in float64."""
    if hasattr(value, "dtypes"):
        return any(str(dtype).lower() != "float32" for dtype in np.ravel(value.dtypes))
    if isinstance(value, Array | Sparse):
        return False
    if hasattr(value, "dtype"):
        return value.dtype == np.float64 or getattr(value.dtype, "kind", None) in tuple("biuO")
    if isinstance(value, list | tuple):
        return any(isinstance(item, int | float) or _is_wide(item) for item in value)
    leaves = jax.tree.leaves(getattr(value, "emissions", value))
    return any(isinstance(leaf, np.ndarray) and leaf.dtype == np.float64 for leaf in leaves)


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to the arrays of floats. Unlike `jax.tree.map`, this keeps column names."""
    if _is_record(value):
        parts = {name: _mapped(function, part) for name, part in _parts(value).items()}
        return dataclasses.replace(value, **parts)
    if isinstance(value, Array | np.ndarray):
        return function(value) if jnp.issubdtype(value.dtype, np.floating) else value
    if jax.tree_util.all_leaves([value]):
        return value
    return jax.tree.map(functools.partial(_mapped, function), value, is_leaf=_is_record)


def _widened(argument: Any) -> Any:
    """A model in float64. Rows are cast later, as they are padded."""
    if not (_is_record(argument) or _is_of_records(argument)):
        return argument
    return _mapped(lambda leaf: jax.device_put(np.array(leaf, np.float64)), argument)


def _narrowed(result: T) -> T:
    def narrowed(leaf: Any) -> Any:
        if not isinstance(leaf, Array) or leaf.dtype != np.float64:
            return leaf
        is_sharded = len(leaf.devices()) > 1
        return leaf.astype(np.float32) if is_sharded else dispatch.to_jax(leaf, np.dtype("float32"))

    return _mapped(narrowed, result)
