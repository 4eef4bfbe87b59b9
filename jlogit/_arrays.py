"""What every layer needs: pytree records, dtypes, exact products and tests for tracing."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer
from numpy.typing import ArrayLike as HostArrayLike

from jlogit import _control

T = TypeVar("T")

# What a caller may pass, and what it is once `as_array` has seen it.
ArrayLike = Array | HostArrayLike
AnyArray = Array | np.ndarray


@dataclass_transform(frozen_default=True, eq_default=False)
def record(cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass and a pytree.

    `register_dataclass` would be shorter, but its structures compare equal whatever their class.
    Then `jit` can take its program for `Bernoulli()` to serve `Poisson()`.
    """
    made: Any = dataclasses.dataclass(frozen=True, eq=False)(cls)
    fields = [field for field in dataclasses.fields(made) if field.init]
    fixed = [field.name for field in fields if field.metadata.get("static")]
    children = [field.name for field in fields if field.name not in fixed]
    keys, names = [jax.tree_util.GetAttrKey(name) for name in children], fixed + children

    def flatten(value: T) -> tuple[list, tuple]:
        # A record pickled before a field was added finds that field's default on the class.
        held = value.__getattribute__
        return list(map(held, children)), tuple(map(held, fixed))

    def flatten_with_keys(value: T) -> tuple[list, tuple]:
        parts, structure = flatten(value)
        return list(zip(keys, parts, strict=True)), structure

    def unflatten(structure: tuple, parts: Iterable) -> T:
        return made(**dict(zip(names, (*structure, *parts), strict=True)))

    jax.tree_util.register_pytree_with_keys(made, flatten_with_keys, unflatten, flatten)
    return made


def static(default: Any = dataclasses.MISSING, *, kw_only: bool = False) -> Any:
    """A field of a `record` that is part of its structure and not a leaf."""
    return dataclasses.field(default=default, kw_only=kw_only, metadata={"static": True})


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


def float_dtype(*arrays: Any) -> np.dtype:
    """The dtype to compute in: the widest float given, at least float32, else the default."""
    sizes = [
        array.dtype.itemsize
        for array in arrays
        if array is not None and jnp.issubdtype(array.dtype, jnp.floating)
    ]
    return jax.dtypes.canonicalize_dtype(np.float64 if max(sizes, default=8) > 4 else np.float32)


def first_index(flags: Any) -> tuple[int, ...]:
    return tuple(int(i) for i in np.argwhere(np.asarray(flags))[0])


def describe_first(name: str, values: Any, flags: Any) -> str:
    """The first flagged entry as text, such as ``x[3, 1] is nan``."""
    index = first_index(flags)
    return f"{name}{list(index) if index else ''} is {np.asarray(values)[index]}"


def matmul(a: Array, b: Array) -> Array:
    # A GPU's default precision keeps ten bits of each float32 factor.
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def einsum(spec: str, *operands: Array) -> Array:
    return jnp.einsum(spec, *operands, precision=lax.Precision.HIGHEST)


def accumulate(running: tuple[Array, Array], term: Array) -> tuple[Array, Array]:
    """One step of a compensated sum, whose error does not grow with its length: (total, lost)."""
    total, lost = running
    addend = term - lost
    return total + addend, ((total + addend) - total) - addend


def weighted(weight: Array, value: Array) -> Array:
    """``weight * value``, except that zero times infinity is zero."""
    return weight * jnp.where((weight == 0) & jnp.isinf(value), 0, value)


def custom_jvp_except(*fixed: int) -> Callable[[Callable[..., T]], "jax.custom_jvp[T]"]:
    """`jax.custom_jvp` with arguments that have no derivative. A `partial` would lose its type."""
    return lambda function: cast(Any, jax.custom_jvp(function, nondiff_argnums=fixed))


@jax.custom_jvp
def ratio(a: Array, b: Array) -> Array:
    """``a / b``. JAX's own derivative squares `b`, which underflows long before `b` does."""
    return a / b


@ratio.defjvp
def _ratio_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    (a, b), (da, db) = primals, tangents
    value = ratio(a, b)
    return value, ratio(da - value * db, b)


@jax.custom_batching.custom_vmap
def anywhere(flag: Array) -> Array:
    """Whether `flag` holds for any entry, looking across enclosing `vmap`s too."""
    return jnp.any(flag)


@anywhere.def_vmap
def _anywhere_batched(size: int, batched: list[bool], flag: Array) -> tuple[Array, bool]:
    return anywhere(flag), False


def replace_where(flag: Array, compute: Callable[[], T], otherwise: T) -> T:
    """``compute()`` if the scalar `flag` holds, else `otherwise`.

    Under `vmap` a plain `lax.cond` runs both branches. This skips `compute` unless some member
    of the batch needs it.
    """
    return _control.cond(
        anywhere(flag), lambda: select(flag, compute(), otherwise), lambda: otherwise
    )


def select(flag: Array, if_true: T, if_false: T) -> T:
    return jax.tree.map(lambda a, b: jnp.where(flag, a, b), if_true, if_false)


def derivative(function: Callable[[Array], Array], order: int = 1) -> Callable[[Array], Array]:
    """The derivative of a function that acts on each entry separately."""
    if order == 0:
        return function
    lower = derivative(function, order - 1)
    return lambda x: jax.jvp(lower, (x,), (jnp.ones_like(x),))[1]
