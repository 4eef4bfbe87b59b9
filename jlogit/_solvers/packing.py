"""Keeping a solver's program small.

XLA makes a kernel for each value that a loop carries and three for each sum over the rows, and the
time to compile goes with their number. Values that are joined in one array share their kernels.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jlogit._core import control
from jlogit._core.backend import barrier, is_host, xp

T = TypeVar("T")

# Joining larger arrays would cost more to run than it saves.
_MOST_ENTRIES = 4096


def while_loop(goes_on: Callable[[T], Any], step: Callable[[T], T], start: T) -> T:
    """`control.while_loop`, with the scalars in one vector. Counters stay exact up to 2**24."""
    if is_host():
        return control.while_loop(goes_on, step, start)
    leaves, structure = jax.tree.flatten(start)
    scalars = {i: jnp.result_type(leaf) for i, leaf in enumerate(leaves) if np.ndim(leaf) == 0}
    dtype = max((kind for kind in scalars.values() if kind.kind == "f"), key=lambda k: k.itemsize)

    def pack(state: T) -> tuple[Array, list]:
        leaves, joined = jax.tree.leaves(state), jnp.zeros(len(scalars), dtype)
        # XLA does not fuse a long concatenation.
        for place, i in enumerate(scalars):
            joined = jnp.where(np.arange(len(scalars)) == place, leaves[i].astype(dtype), joined)
        return joined, [None if i in scalars else leaf for i, leaf in enumerate(leaves)]

    def unpack(packed: tuple[Array, list]) -> T:
        leaves = list(packed[1])
        for place, (i, kind) in enumerate(scalars.items()):
            leaves[i] = packed[0][place].astype(kind)
        return structure.unflatten(leaves)

    end = control.while_loop(
        lambda p: goes_on(unpack(p)), lambda p: pack(step(unpack(p))), pack(start)
    )
    return unpack(end)


def inside_loop(constants: T, carried: Any) -> T:
    """`constants`, tied to what a loop carries, or XLA would compute each use of them outside."""
    return barrier((constants, carried))[0]


def sums(*terms: Array) -> tuple[Array, ...]:
    """The sum of each of some arrays."""
    return _reduced("sum", terms)


def maxima(*terms: Array) -> tuple[Array, ...]:
    return _reduced("max", terms)


def identity(size: int, dtype: np.dtype) -> Array:
    """A small one is a constant, which takes no kernel."""
    return (
        xp.asarray(np.eye(size, dtype=dtype))
        if size**2 <= _MOST_ENTRIES
        else xp.eye(size, dtype=dtype)
    )


def diagonal(matrix: Array) -> Array:
    """A slice, where `jnp.diag` would take kernels for its indices."""
    return matrix.ravel()[:: len(matrix) + 1]


def _reduced(method: str, terms: tuple[Array, ...]) -> tuple[Array, ...]:
    def apart(*terms: Array) -> tuple[Array, ...]:
        return tuple(getattr(term, method)() for term in terms)

    if is_host() or len({term.shape for term in terms}) > 1 or terms[0].size > _MOST_ENTRIES:
        return apart(*terms)

    @jax.custom_batching.custom_vmap
    def joined(*terms: Array) -> tuple[Array, ...]:
        return tuple(getattr(jnp.stack(terms), method)(tuple(range(1, terms[0].ndim + 1))))

    @joined.def_vmap
    def _batched(size: int, is_batched: list[bool], *terms: Array) -> tuple[Any, Any]:
        # A batch of small problems is a large one.
        axes = [0 if flag else None for flag in is_batched]
        return jax.vmap(apart, axes, axis_size=size)(*terms), (True,) * len(terms)

    return joined(*terms)
