"""Going through rows a block at a time, which bounds the scratch memory and stays in cache."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jlogit._core import control, devices
from jlogit._core.arrays import accumulate
from jlogit._core.backend import is_host

F = TypeVar("F", bound=Callable[..., Any])

_NUMBERS_AT_ONCE, _ON_AN_ACCELERATOR = 1 << 18, 1 << 24
# On an accelerator, groups only bound the memory, and each launches a whole program's kernels.
_GROUP_ON_AN_ACCELERATOR = 1 << 26
# A CPU kernel is several times as slow if whole vectors do not make up its length.
_VECTOR = 16

# Zeroes, along the last axis, the rows that an earlier block has had.
Once = Callable[[Array], Array]
# (a block of `leading`, that of `trailing`, once) -> values for each row, and terms to be summed.
Visit = Callable[[Any, Any, Once], tuple[Any, Any]]


class _Totals(NamedTuple):
    joined: Any
    sums: Any


def over_blocks(
    visit: Visit, leading: Any, trailing: Any, most: int, merge: Callable[..., Any] | None = None
) -> tuple[Any, Any]:
    """Visit equal blocks of at most `most` rows; join their values and sum their terms.

    Rows are the first axis of `leading`'s leaves, and the last of `trailing`'s and of the values'.
    The last block overlaps the one before, so no padding is needed. Terms that do not add are
    combined by `merge`, under which zeros must change nothing.
    """
    rows = len(jax.tree.leaves(leading)[0])
    if rows <= most:
        return visit(leading, trailing, lambda values: values)
    grain = _VECTOR if most >= _VECTOR**2 else 1
    count = -(-rows // (most // grain * grain))
    size = -(-rows // (count * grain)) * grain

    def visit_block(index: Array) -> tuple[Any, Any]:
        start = jnp.minimum(index * size, rows - size)
        is_new = start + jnp.arange(size) >= index * size
        return visit(
            jax.tree.map(lambda v: lax.dynamic_slice_in_dim(v, start, size), leading),
            jax.tree.map(lambda v: lax.dynamic_slice_in_dim(v, start, size, -1), trailing),
            lambda values: jnp.where(is_new, values, 0),
        )

    def step(index: Array, totals: _Totals) -> _Totals:
        values, terms = visit_block(index)
        write = partial(lax.dynamic_update_slice_in_dim, start_index=index * size, axis=-1)
        sums = (merge or _compensated_sums)(totals.sums, terms)
        return _Totals(jax.tree.map(write, totals.joined, values), sums)

    values, terms = jax.eval_shape(visit_block, 0)
    joined = jax.tree.map(lambda v: jnp.zeros((*v.shape[:-1], rows), v.dtype), values)
    if merge is not None:
        return control.fori_loop(
            0, count, step, _Totals(joined, jax.tree.map(jnp.zeros_like, terms))
        )
    zeros = [(jnp.zeros_like(term),) * 2 for term in jax.tree.leaves(terms)]
    joined, sums = control.fori_loop(0, count, step, _Totals(joined, zeros))
    return joined, jax.tree.unflatten(jax.tree.structure(terms), [total for total, _ in sums])


def _compensated_sums(sums: list[tuple[Array, Array]], terms: Any) -> list[tuple[Array, Array]]:
    return list(map(accumulate, sums, jax.tree.leaves(terms)))


def in_groups(function: F, cost: int) -> F:
    """`function`, for which a `vmap` runs a few members at a time, if each needs `cost` numbers.

    Their scratch then stays in cache, and a slow member holds up only its own group. The arguments
    must have no derivatives, and `function` must close over no tracer.
    """
    # A loop over a batch that is sharded would gather it.
    if jax.device_count() > 1:
        return function
    most = max((_NUMBERS_AT_ONCE if devices.is_cpu() else _GROUP_ON_AN_ACCELERATOR) // cost, 1)
    grouped = jax.custom_batching.custom_vmap(function)

    @grouped.def_vmap
    @control.default_promotion
    def _batched(size: int, is_batched: list[Any], *args: Any) -> tuple[Any, Any]:
        (leaves, structure), flags = jax.tree.flatten(args), jax.tree.leaves(is_batched)

        def member(own: dict[int, Array]) -> Any:
            return function(*structure.unflatten(own.get(i, v) for i, v in enumerate(leaves)))

        def visit(group: dict[int, Array], *_: Any) -> tuple[Any, None]:
            return jax.vmap(member, out_axes=-1)(group), None

        batch = {i: leaf for i, leaf in enumerate(leaves) if flags[i]}
        found = over_blocks(visit, batch, None, most)[0]
        moved = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), found)
        return moved, jax.tree.map(lambda _: True, found)

    return grouped  # pyright: ignore[reportReturnType]


def map_rows(function: Callable[..., Any], *per_row: Any, cost: int) -> Any:
    """Map a function over rows, a few at a time, given that each needs `cost` numbers."""
    numbers = _NUMBERS_AT_ONCE if is_host() or devices.is_cpu() else _ON_AN_ACCELERATOR
    rows, at_once = len(per_row[0]), max(numbers // cost, 8)
    if is_host():
        # Without rows, one of NaN gives the shapes.
        given = per_row if rows else jax.tree.map(_blank_row, per_row)
        found = control.map_over(lambda row: function(*row), given)
        return jax.tree.map(lambda leaf: leaf[:rows], found)
    if rows <= at_once:
        return jax.vmap(function)(*per_row)
    # A remainder would compile `function` a second time.
    at_once = next((n for n in range(at_once, at_once // 2, -1) if rows % n == 0), at_once)
    in_batches = partial(lax.map, lambda row: function(*row), batch_size=at_once)
    return devices.over_shards(in_batches, per_row)


def _blank_row(values: np.ndarray) -> np.ndarray:
    return np.full((1, *values.shape[1:]), np.nan if values.dtype.kind == "f" else 0, values.dtype)
