"""A model's arguments, split into arrays that are traced and values that are compiled in."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jlogit._core.arrays import as_array
from jlogit._core.records import record, static

# The positional and the keyword arguments, as a pytree whose leaves are all arrays.
Batch = tuple[tuple[Any, ...], dict[str, Any]]


@record
class Constant:
    """An argument that may set a shape or pick a branch, such as an int or a string."""

    value: Any = static()


@record
class Blank:
    """An array of which only the shape and dtype are kept."""

    shape: tuple[int, ...] = static()
    dtype: str = static()


def read(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
    def of_leaf(path: Any, leaf: Any) -> Any:
        if isinstance(leaf, float | np.ndarray | np.generic | jax.Array | jax.ShapeDtypeStruct):
            return leaf
        name = f"the model's argument {jax.tree_util.keystr(path[1:])}"
        if hasattr(leaf, "__array__"):
            return as_array(name, leaf)
        try:
            hash(leaf)
        except TypeError:
            raise ValueError(
                f"{name} is a {type(leaf).__name__}; pass an array or a pytree of them, and a "
                "sparse matrix as jlogit.as_sparse(x)."
            ) from None
        return Constant(leaf)

    return jax.tree.map_with_path(of_leaf, (args, kwargs))


def call(model: Callable[..., Any], batch: Batch) -> Any:
    def of_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Blank):
            return jnp.zeros(leaf.shape, leaf.dtype)
        return leaf.value if isinstance(leaf, Constant) else leaf

    args, kwargs = jax.tree.map(of_leaf, batch, is_leaf=lambda v: isinstance(v, Blank | Constant))
    return model(*args, **kwargs)


def resized(batch: Batch, size: int, new_size: int) -> Batch:
    """The shapes of `batch`, with each first axis of `size` changed."""

    def of_leaf(leaf: Any) -> jax.ShapeDtypeStruct:
        shape = np.shape(leaf)
        shape = (new_size, *shape[1:]) if shape[:1] == (size,) else shape
        return jax.ShapeDtypeStruct(shape, jnp.result_type(leaf))

    return jax.tree.map(of_leaf, batch)


def recounted(batch: Batch, size: int, new_size: int) -> Batch:
    """`batch` with each int that equals `size` changed."""

    def of_leaf(leaf: Any) -> Any:
        is_size = isinstance(leaf, Constant) and type(leaf.value) is int and leaf.value == size
        return Constant(new_size) if is_size else leaf

    return jax.tree.map(of_leaf, batch, is_leaf=lambda leaf: isinstance(leaf, Constant))


def needed_by(function: Callable[[Batch], Any], batch: Batch) -> Batch:
    """`batch` with a `Blank` for each array whose values do not reach the result of `function`."""
    jaxpr = jax.make_jaxpr(function)(batch).jaxpr

    def ids(variables: Sequence[Any]) -> set[int]:
        return set(map(id, variables))

    live = ids(jaxpr.outvars)
    for equation in reversed(jaxpr.eqns):
        if live & ids(equation.outvars):
            live |= ids(equation.invars)
    leaves, structure = jax.tree.flatten(batch)
    return structure.unflatten(
        jnp.array(leaf, jnp.result_type(leaf))
        if id(variable) in live
        else Blank(np.shape(leaf), jnp.result_type(leaf).name)
        for leaf, variable in zip(leaves, jaxpr.invars, strict=True)
    )
