"""Where a computation will run. The answers choose between forms that are right anywhere.

On a mesh, the compiler turns a sum over sharded rows into one small message. A loop over blocks
of rows would make it gather them, so such a loop runs on each shard, through `over_shards`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jlogit._core import control
from jlogit._core.arrays import is_traced
from jlogit._core.backend import is_host

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_BAD_ELSEWHERE = (
    "the input, which lies on several hosts, holds a bad value, such as a NaN, an unknown label or "
    "a single class. To find it, make this call on each host's own data before it is sharded."
)


def is_cpu() -> bool:
    """Whether to lay work out for a CPU's caches, and not for an accelerator's few wide kernels."""
    device = jax.config.values["jax_default_device"] or jax.default_backend()
    return getattr(device, "platform", device) == "cpu"


def reduces_rows(kernel: F) -> F:
    """Let the body of a jitted kernel take sharded rows. Every device gets the whole result."""
    return _on_any_mesh(kernel, keeps_rows=False)


def maps_rows(kernel: F) -> F:
    """Like `reduces_rows`, but the result's leading axes are rows, and stay where they were."""
    return _on_any_mesh(kernel, keeps_rows=True)


def _on_any_mesh(kernel: Any, *, keeps_rows: bool) -> Any:
    # Explicit axes want each product and gather to name its sharding. Inside they are automatic.
    @functools.wraps(kernel)
    def run(*args: Any, **kwargs: Any) -> Any:
        arrays = [leaf for leaf in jax.tree.leaves((args, kwargs)) if isinstance(leaf, Array)]
        shardings = [jax.typeof(array).sharding for array in sorted(arrays, key=lambda a: -a.size)]
        spread = [s for s in shardings if s.mesh.explicit_axes or _automatic_size(s.mesh) > 1]
        if not spread:
            return kernel(*args, **kwargs)
        mesh = spread[0].mesh
        inner = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
        with jax.sharding.use_abstract_mesh(inner):
            args, kwargs = jax.tree.map(_untyped, (args, kwargs))
            result = kernel(*args, **kwargs)
            if not keeps_rows:
                result = lax.with_sharding_constraint(result, PartitionSpec())
        if not mesh.explicit_axes:
            return result
        axis = next((s.spec[0] for s in spread if keeps_rows and any(s.spec[:1])), ())
        return jax.tree.map(lambda leaf: _typed(leaf, mesh, axis), result)

    return run


def _untyped(leaf: Any) -> Any:
    """`leaf` on the current mesh, whose axes are automatic. No data moves."""
    if (
        isinstance(leaf, Array)
        and jax.typeof(leaf).sharding.mesh != jax.sharding.get_abstract_mesh()
    ):
        return jax.sharding.reshard(leaf, PartitionSpec())
    return leaf


def _typed(leaf: Array, mesh: Any, axis: str | tuple[str, ...]) -> Array:
    size = math.prod(mesh.shape[name] for name in jax.tree.leaves(axis))
    fits = axis and leaf.ndim and len(leaf) % size == 0
    spec = PartitionSpec(axis) if fits else PartitionSpec()
    return jax.sharding.reshard(leaf, NamedSharding(mesh, spec))


def _automatic_size(mesh: Any) -> int:
    return math.prod(mesh.shape[name] for name in mesh.auto_axes)


def num_shards(rows: int) -> int:
    """Inside a kernel, a number of equal stretches of the rows that each lie on one device."""
    # A trace shows the mesh, but not which of its automatic axes split the rows.
    mesh = jax.sharding.get_abstract_mesh()
    return math.gcd(rows, _automatic_size(mesh)) if rows and not is_host() else 1


def split_rows(per_row: T, shards: int, axis: int = 0) -> T:
    """Each leaf with its axis of rows turned into two, of shards and of their rows."""

    def split(leaf: Array) -> Array:
        at = axis % leaf.ndim
        return leaf.reshape(
            *leaf.shape[:at], shards, leaf.shape[at] // shards, *leaf.shape[at + 1 :]
        )

    return jax.tree.map(split, per_row)


def over_shards(function: Callable[..., T], *per_row: Any) -> T:
    """``function(*per_row)``, shard by shard, where rows lead in the arguments and the result."""
    shards = num_shards(len(jax.tree.leaves(per_row)[0]))
    if shards == 1:
        return function(*per_row)
    parts = jax.vmap(function)(*split_rows(per_row, shards))
    return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), parts)


def sum_shards(function: Callable[..., T], *per_row: Any) -> T:
    """``function(*per_row)``, shard by shard, where the result is a sum over the rows."""
    shards = num_shards(len(jax.tree.leaves(per_row)[0]))
    if shards == 1:
        return function(*per_row)
    return jax.tree.map(lambda leaf: leaf.sum(0), jax.vmap(function)(*split_rows(per_row, shards)))


def merge_shards(function: Callable[..., T], merge: Callable[[T, T], T], *per_row: Any) -> T:
    """Like `sum_shards`, for results that `merge` combines. Zeros must leave one unchanged."""
    shards = num_shards(len(jax.tree.leaves(per_row)[0]))
    if shards == 1:
        return function(*per_row)
    parts = jax.vmap(function)(*split_rows(per_row, shards))

    def add(index: Array, total: T) -> T:
        # A slice would bring all parts to every device; this sum sends one at a time.
        is_next = jnp.arange(shards) == index
        part = jax.tree.map(lambda leaf: jnp.where(is_next, leaf.T, 0).T.sum(0), parts)
        return merge(total, part)

    empty = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape[1:], leaf.dtype), parts)
    return control.fori_loop(0, shards, add, empty)


def require_local(tree: Any, message: str = _BAD_ELSEWHERE) -> None:
    """Raise `message` unless this process can read all of `tree`, as to find a bad value."""
    for leaf in jax.tree.leaves(tree):
        is_concrete = isinstance(leaf, Array) and not is_traced(leaf)
        if is_concrete and not (leaf.is_fully_addressable or leaf.is_fully_replicated):
            raise ValueError(message)
